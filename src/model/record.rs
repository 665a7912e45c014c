//! What the cache remembers of one run: its result, and what it was seen to use.

use super::{Bytes, Digest};
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub result: Digest,
    /// The stored list of facts about the host. Most nodes share theirs.
    pub host_facts: Option<Digest>,
    pub project_facts: Vec<Fact>,
    /// Its commands ran without tracing, so the facts are not known.
    pub untraced: bool,
    /// It was made in a kept work folder or accepted for another host, so it is not pushed to a shared cache.
    pub local_only: bool,
    pub carries: Vec<String>,
    pub tie: Option<Tie>,
    pub millis: u64,
    pub peak_memory: u64,
}

impl Record {
    /// Whether the two hold on exactly the same machines.
    pub fn has_conditions_of(&self, other: &Record) -> bool {
        (self.host_facts, &self.project_facts, self.untraced, &self.tie)
            == (other.host_facts, &other.project_facts, other.untraced, &other.tie)
    }
}

/// A result that works only in the project where it was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tie {
    pub project: String,
    pub file: Bytes,
}

/// A question that a command put to the machine, and the answer that it got.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fact {
    pub probe: Probe,
    pub seen: Seen,
}

/// Paths are absolute on the host and relative in the project.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Probe {
    /// The first hit for a name along `PATH`.
    Search(Bytes),
    /// Where that hit lies, for a program that uses files beside it.
    Location(Bytes),
    /// What is at a path, with links followed.
    Path(Bytes),
    /// Where a link points.
    Link(Bytes),
    /// The names in a folder.
    Listing(Bytes),
    /// The workers that ran it, which stand in for the host.
    Pool(String),
    /// The first hit for a name in the folders above the project.
    Upward(Bytes),
    Cpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Seen {
    Absent,
    Folder,
    File {
        digest: Digest,
        executable: bool,
    },
    /// A link's target, a folder's names or the CPU's features.
    Text(Digest),
    /// A device, pipe or socket, or something that cannot be read.
    Other,
}

impl Probe {
    pub fn path(&self) -> Option<&Bytes> {
        match self {
            Probe::Path(path) | Probe::Link(path) | Probe::Listing(path) => Some(path),
            Probe::Search(_) | Probe::Location(_) | Probe::Upward(_) | Probe::Pool(_) | Probe::Cpu => None,
        }
    }

    pub fn is_about_host(&self) -> bool {
        self.path().is_none_or(|path| path.starts_with(b"/"))
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Probe::Search(name) => write!(f, "`{name}` on PATH"),
            Probe::Location(name) => write!(f, "the place of `{name}` on PATH"),
            Probe::Path(path) => write!(f, "{path}"),
            Probe::Link(path) => write!(f, "the link {path}"),
            Probe::Listing(path) if path.is_empty() => write!(f, "the list of files in the project"),
            Probe::Listing(path) => write!(f, "the list of files in {path}"),
            Probe::Upward(name) => write!(f, "{name} above the project"),
            Probe::Pool(name) => write!(f, "the remote workers `{name}`"),
            Probe::Cpu => write!(f, "the CPU (for -march=native)"),
        }
    }
}

impl Seen {
    /// How to say that this became `now`.
    pub fn became(self, now: Seen) -> &'static str {
        match (self, now) {
            (Seen::Absent, _) => "appeared",
            (_, Seen::Absent) => "is gone",
            _ => "changed",
        }
    }
}
