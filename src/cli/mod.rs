//! From arguments to calls. Progress goes to standard error, and answers to standard output.

mod arguments;
mod build;
mod edit;
mod look;
mod pins;
mod session;
mod setup;
mod shared;
mod upkeep;
mod watch;

use crate::exec::cancel::{self, Interrupted};
use crate::model::{Misuse, secrets};
use crate::{engine, linux};
use anyhow::Result;
use arguments::{Arguments, Command};
use clap::Parser;
use std::io::Write;

const FAILED: u8 = 1;
const MISUSED: u8 = 2;

/// Returns the exit status.
pub fn main() -> u8 {
    let words: Vec<_> = std::env::args_os().collect();
    if words.get(1).is_some_and(|first| first == linux::SUPERVISOR) {
        return if linux::supervise(&words[2..]).is_ok() { 0 } else { FAILED };
    }
    setup::complete_if_asked();
    let is_worker = words.get(1).is_some_and(|first| first == engine::WORKER);
    match if is_worker { engine::work().map(|()| 0) } else { run(Arguments::parse_from(words)) } {
        Ok(status) => status,
        Err(error) if error.is::<Interrupted>() => cancel::EXIT_STATUS,
        // The reader of an answer has had enough.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            0
        }
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {}", secrets::mask(&format!("{error:#}")));
            if error.is::<Misuse>() { MISUSED } else { FAILED }
        }
    }
}

/// Returns the exit status.
fn run(Arguments { common, command }: Arguments) -> Result<u8> {
    match command {
        Command::Build(arguments) => return build::build(&common, &arguments),
        Command::Watch(arguments) => return watch::watch(&common, &arguments),
        Command::Fetch { nodes, locked } => return pins::fetch(&common, &nodes.names, locked),
        Command::Update(nodes) => return pins::update(&common, &nodes.names),
        Command::Shell { node, command } => return build::shell(&common, &node.name, &command),
        Command::Edit { node, folder: Some(folder), .. } => return edit::start(&common, &node.name, &folder),
        Command::Edit { node, .. } => edit::stop(&common, &node.name)?,
        Command::Diff(node) => edit::diff(&common, &node.name)?,
        Command::Check(format) => look::check(&common, format)?,
        Command::List(format) => look::list(&common, format)?,
        Command::Graph { nodes, format, json } => {
            look::graph(&common, &nodes.names, if json { arguments::GraphFormat::Json } else { format })?
        }
        Command::Explain { node, format, shared } => look::explain(&common, &node.name, format, &shared)?,
        Command::Log(node) => look::log(&common, &node.name)?,
        Command::Report { output, trace } => look::report(&common, output, trace)?,
        Command::Compare { first, second, format } => look::compare(&first, &second, format)?,
        Command::Cache(action) => upkeep::cache(&common, &action)?,
        Command::Clean { nodes, work } => upkeep::clean(&common, &nodes.names, work)?,
        Command::Init => setup::init(&common)?,
        Command::Schema => answer_json(&crate::pipeline::schema())?,
        Command::Completions { shell } => setup::completions(&shell)?,
    }
    Ok(0)
}

fn answer(text: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(secrets::mask(text).as_bytes())?)
}

fn answer_json(value: &impl serde::Serialize) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", secrets::mask_json(&serde_json::to_string_pretty(value)?))?)
}

/// Rows with their columns lined up.
fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        row.iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect::<String>()
            .trim_end()
            .to_owned()
            + "\n"
    };
    rows.iter().map(line).collect()
}
