//! GitHub Actions: folded logs, error annotations and a step summary.

use super::{excerpt, time};
use crate::engine::Summary;
use crate::model::{Digest, Graph, Status};
use std::io::Write;
use std::path::Path;

const FOLDED_LINES: usize = 1000;
const MOST_ROWS: usize = 200;

pub(super) fn is_here() -> bool {
    std::env::var_os("GITHUB_ACTIONS").is_some_and(|value| value == "true")
}

/// Text that the runner must not take commands from. Nothing in it can guess the token that ends the pause.
pub(super) fn inert(text: &str) -> String {
    if !text.contains("::") && !text.contains("##[") {
        return text.to_owned();
    }
    let token = Digest::of(text.as_bytes());
    format!("::stop-commands::{token}\n{text}::{token}::\n")
}

fn escaped(text: &str) -> String {
    text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A")
}

pub(super) fn folded_log(node: &str, log: &Path) -> String {
    let lines: String = excerpt::tail(log, FOLDED_LINES).0.iter().map(|line| format!("{line}\n")).collect();
    if lines.is_empty() { lines } else { format!("::group::log of {node}\n{}::endgroup::\n", inert(&lines)) }
}

pub(super) fn annotation(node: &str, message: &str) -> String {
    format!("::error title=kiln%3A {node} failed::{}\n", escaped(message))
}

pub(super) fn write_summary(summary: &Summary, graph: &Graph, headline: &str) -> std::io::Result<()> {
    let Some(path) = std::env::var_os("GITHUB_STEP_SUMMARY") else { return Ok(()) };
    // As character references, no punctuation can end a cell or start markup.
    let cell = |text: &str| {
        text.chars()
            .map(|c| {
                if c.is_ascii_punctuation() && !"-./,;()".contains(c) || c == '\n' {
                    format!("&#{};", c as u32)
                } else {
                    c.into()
                }
            })
            .collect::<String>()
    };
    let mut text = format!("### kiln: {headline}\n\n");
    let mut shown: Vec<_> = summary.nodes.iter().filter(|node| node.status != Status::Cached).collect();
    shown.sort_by_key(|node| (node.status != Status::Failed, std::cmp::Reverse(node.took)));
    text += if shown.is_empty() { "" } else { "| node | outcome | time | why |\n|---|---|---|---|\n" };
    for node in shown.into_iter().take(MOST_ROWS) {
        let why = node.failure.as_ref().map_or(&node.reason, |failure| &failure.message);
        text += &format!(
            "| {} | {} | {} | {} |\n",
            cell(&graph[node.id].name),
            node.status.name(),
            time(node.took),
            cell(why)
        );
    }
    writeln!(fs_err::OpenOptions::new().append(true).create(true).open(path)?, "{text}")
}
