//! Everything that only Linux has: starting, tracing and ending processes, and a few facts about the machine.
//!
//! It reports what programs ask of the kernel, and leaves what that means to its caller.

mod calls;
mod decode;
mod filter;
mod machine;
mod notify;
mod ptrace;
mod spawn;
mod supervise;
mod tracer;

pub use machine::{available_memory, cpu_features, out_of_memory_kills};
pub use spawn::{JOB_SERVER_FD, Launch, ask};
pub use supervise::{SUPERVISOR, run_untraced, supervise};
pub use tracer::{Family, run_traced, why_not_traceable};

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

/// What a program is about to do with a path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Intent {
    /// `stat`, `access`, `readlink`, `chdir` and their like.
    Look,
    Read,
    Run,
    List,
    /// Open for writing. `replaces` if the old content is discarded, `reads` if it can be read.
    Write {
        replaces: bool,
        reads: bool,
    },
    /// Create a name that must not exist: a folder, link, pipe or socket.
    Create,
    /// Be the target of a rename.
    Replace,
    Remove,
    /// Be the source of a rename.
    Move,
    /// Be the source of a hard link.
    Share,
    /// Change mode, owner, times, attributes or length.
    Alter,
}

/// An `errno` with which a system call is to fail instead of running.
pub type Refusal = Option<i32>;

pub trait Watcher: Send {
    /// `path` is absolute, but may hold links and `..`. `follow` says whether a link at its end is followed.
    fn access(&mut self, path: &[u8], intent: Intent, follow: bool) -> Refusal;
    fn connect(&mut self, _address: std::net::SocketAddr) -> Refusal {
        None
    }
    /// A program started, with these NUL-separated arguments.
    fn started(&mut self, _arguments: &[u8]) {}
    /// `source` is about to appear at another path too.
    fn mounted(&mut self, _source: &[u8]) {}
    /// Something happened after which the trace may be incomplete.
    fn blinded(&mut self, _by: &str) {}
}

/// Nanoseconds on the coarse clock that stamps files.
pub fn file_clock() -> i64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}

/// Makes `target` share the blocks of `source`, if the file system can.
pub fn clone_file(source: &std::fs::File, target: &std::fs::File) -> bool {
    rustix::fs::ioctl_ficlone(target, source).is_ok()
}

/// A file that lives in memory and has no name.
pub fn memory_file() -> std::io::Result<std::fs::File> {
    Ok(rustix::fs::memfd_create("kiln", rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

/// A path by which this process and its children can open one of its descriptors anew.
pub fn descriptor_path(descriptor: &impl AsRawFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), descriptor.as_raw_fd()).into()
}

/// Opens a pipe anew for both reading and writing, with flags of its own.
pub fn reopen_pipe(path: &std::path::Path, blocking: bool) -> std::io::Result<OwnedFd> {
    use rustix::fs::{Mode, OFlags};
    Ok(rustix::fs::open(
        path,
        OFlags::RDWR | OFlags::CLOEXEC | if blocking { OFlags::empty() } else { OFlags::NONBLOCK },
        Mode::empty(),
    )?)
}

/// The running program's own file, even if it was replaced since.
pub const OWN_PROGRAM: &str = "/proc/self/exe";
