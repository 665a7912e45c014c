//! What becomes of the processes that a command leaves running when its first one ends.
//!
//! One that started a session of its own is a daemon, and is ended almost at once. Any other may be finishing the
//! command's work, as a process substitution does, so it is waited for.

use super::{Pid, process};
use std::path::Path;
use std::time::Duration;

const TIME_FOR_DAEMONS: Duration = Duration::from_millis(250);
pub const TIME_FOR_LEFTOVERS: Duration = Duration::from_secs(5);

const SHELLS: &[&str] = &["bash", "sh", "dash", "ash", "zsh"];

/// A process that had to be killed, and was no daemon.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Leftover {
    pub name: String,
    /// It was computing, in the middle of a script, or writing a file of the result.
    pub was_at_work: bool,
}

pub(super) enum Fate {
    Wait,
    End(Option<Leftover>),
}

/// `waited` is how long ago the command's first process ended, and `result` the folder that it fills.
pub(super) fn fate(pids: impl FnOnce() -> Vec<Pid>, waited: Duration, result: Option<&Path>) -> Fate {
    if waited < TIME_FOR_DAEMONS {
        return Fate::Wait;
    }
    let own_session = process::state(std::process::id() as Pid).map(|own| own.session);
    let leftover = |pid: Pid| {
        let state = process::state(pid).filter(|state| state.letter != 'Z')?;
        let is_writing = result.is_some_and(|result| process::writes_into(pid, result));
        let was_at_work = is_writing || matches!(state.letter, 'R' | 'D' | 't') || SHELLS.contains(&&*state.name);
        (is_writing || Some(state.session) == own_session).then_some(Leftover { name: state.name, was_at_work })
    };
    match pids().into_iter().filter_map(leftover).max_by_key(|leftover| leftover.was_at_work) {
        Some(_) if waited < TIME_FOR_LEFTOVERS => Fate::Wait,
        leftover => Fate::End(leftover),
    }
}
