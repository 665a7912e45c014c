//! `build` and `shell`.

use super::arguments::{Build, Common};
use super::session::{Session, cache_cap};
use super::{FAILED, look};
use crate::disk;
use crate::engine::{Options, Summary};
use crate::exec::cancel;
use crate::model::{Listener, NodeId, Status, secrets};
use crate::pipeline::Pipeline;
use crate::ui::{LastBuild, Report};
use crate::workspace::Workspace;
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;

pub(super) const LAST_BUILD: &str = "last-build";

pub(super) fn build(common: &Common, arguments: &Build) -> Result<u8> {
    let pipeline = Pipeline::load(common.request()?)?;
    let targets = pipeline.select(&arguments.nodes.names)?;
    let named = |is_on: bool| targets.iter().copied().filter(|_| is_on).collect();
    let options = Options {
        jobs: arguments.jobs.map(usize::from),
        keep_going: arguments.keep_going,
        force: named(arguments.force),
        only: named(arguments.only),
        all: arguments.all,
        offline: arguments.offline,
        locked: arguments.locked,
        no_trace: arguments.no_trace,
        accept_host: arguments.accept_host,
        describe: arguments.report.is_some(),
        ..Options::default()
    };
    if arguments.dry_run {
        return look::dry_run(
            &Session::inspect(common, pipeline)?.with(&arguments.shared),
            options,
            &targets,
            arguments,
        )
        .map(|()| 0);
    }
    let session = Session::claim(common, pipeline)?.with(&arguments.shared);
    let summary = run(&session, options, &targets)?;
    let graph = &session.pipeline.graph;
    if let Some(path) = &arguments.report {
        write_json(path, &Report::of(&summary, graph))?;
    }
    let (path, last) = (
        Workspace::state_file(session.pipeline.project(), LAST_BUILD),
        LastBuild::of(&summary, graph, &common.defines, &arguments.nodes.names),
    );
    if disk::read_sealed(&path).as_ref() != Some(&last) {
        disk::replace(&path, &session.workspace.own(""), &disk::seal(&last))?;
    }
    let status = status(&summary);
    // The process is about to end, and freeing a large graph piece by piece takes a good part of a no-op.
    std::mem::forget((session.pipeline, summary));
    Ok(status)
}

pub(super) fn write_json(path: &camino::Utf8Path, value: &impl serde::Serialize) -> Result<()> {
    let text = secrets::mask_json(&serde_json::to_string_pretty(value)?).into_owned() + "\n";
    Ok(disk::with_parents(path.as_std_path(), || fs_err::write(path, &text))?)
}

/// Builds, says how it went, and keeps the cache within its size.
pub(super) fn run(session: &Session, options: Options, targets: &[NodeId]) -> Result<Summary> {
    let cap = cache_cap()?;
    let summary = session.conclude(session.engine(options)?.build(&session.pipeline, targets))?;
    if let Some(collected) = session.store.keep_within(cap)?.filter(|collected| collected.freed > 0) {
        let (freed, cap) = (bytesize::ByteSize(collected.freed), bytesize::ByteSize(cap));
        session.console.note(None, &format!("dropped the least recently used {freed} to keep the cache within {cap}"));
    }
    session.console.summarize(&summary, &session.pipeline.graph);
    Ok(summary)
}

pub(super) fn status(summary: &Summary) -> u8 {
    match summary.count(Status::Failed) + summary.count(Status::Skipped) {
        _ if cancel::is_requested() => cancel::EXIT_STATUS,
        0 => 0,
        _ => FAILED,
    }
}

pub(super) fn shell(common: &Common, name: &str, command: &[OsString]) -> Result<u8> {
    let pipeline = Pipeline::load(common.request()?)?;
    let id = pipeline.select_one(name)?;
    let session = Session::claim(common, pipeline)?;
    let engine = session.engine(Options::default())?;
    let (summary, shell) = session.conclude(engine.open_shell(&session.pipeline, id))?;
    let Some(shell) = shell else { return Ok(status(&summary)) };

    let interactive = ["bash", "--norc", "--noprofile"].map(OsString::from);
    let (program, arguments) = command.split_first().unwrap_or((&interactive[0], &interactive[1..]));
    let mut process = std::process::Command::new(program);
    process.args(arguments).env_clear().envs(&shell.environment.0).current_dir(&shell.folder);
    if command.is_empty() {
        process.env("PS1", format!("(kiln {name}) \\w\\$ ")).envs(std::env::var_os("TERM").map(|term| ("TERM", term)));
    }
    let ended = process.status().with_context(|| format!("cannot run {}", program.display()));
    engine.close_shell(shell)?;
    let ended = ended?;
    Ok(ended.code().or(ended.signal().map(|signal| 128 + signal)).map_or(FAILED, |code| code as u8))
}
