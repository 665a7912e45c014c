//! What running one node needs beyond its commands. It has never heard of the graph.
//!
//! ninja, make and Bazel know only the edges that someone wrote down, and the tracer saw every read. So a kept work
//! folder has a [`History`], which says after each run whether anything in it was made from a file that has changed.

mod answers;
mod bazel;
mod history;
mod intake;
mod ninja;
mod past;
mod review;
mod set_aside;

pub use answers::Files;
pub use history::{History, Ruling};
pub use review::Ending;
pub use set_aside::SetAside;
