//! From what a command asks of the kernel to the facts in its record, and to what it may not do.

mod conclude;
mod interpreter;
mod left_out;
mod observer;
mod resolve;
mod zones;

pub use conclude::{Trace, Use};
pub use observer::Observer;
pub use zones::Bounds;

/// A `PATH` entry, under `out/.kiln/`, between the dependencies' and the caller's. It never exists. A program that
/// looks for a name there is searching, which tells that apart from opening `/usr/bin/NAME` outright.
pub const SEARCH_MARKER: &str = "path/bin";
