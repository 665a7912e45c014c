//! What people and programs see of a build: progress, plain lines, JSON and HTML.

mod bars;
mod compare;
mod console;
mod excerpt;
mod github;
pub mod graph;
mod html;
mod report;

pub use compare::compare;
pub use console::{Console, Verbosity};
pub use html::{html, perfetto};
pub use report::{LastBuild, NodeReport, Report};

use std::time::Duration;

/// A length of time in at most two units.
pub fn time(duration: Duration) -> String {
    match (duration.as_secs(), duration.as_millis()) {
        (0, millis) => format!("{millis}ms"),
        (1..60, _) => format!("{:.1}s", duration.as_secs_f64()),
        (seconds @ 60..3600, _) => format!("{}m {:02}s", seconds / 60, seconds % 60),
        (seconds, _) => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// "1 node", "2 nodes".
pub fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

/// A command's output without what would steer a terminal.
pub fn printable(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    ::console::strip_ansi_codes(&text).chars().filter(|&c| !c.is_control() || matches!(c, '\n' | '\t')).collect()
}
