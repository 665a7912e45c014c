//! The quick way to see a system call: seccomp's notifications.
//!
//! A ptrace stop wakes the tracer on another CPU, and then the program, which costs far more than the call. With a
//! notification both take turns on one CPU. ptrace still follows the processes, and sees every call where
//! notifications cannot be had.

use super::calls::{self, Call};
use super::{Intent, Refusal, Watcher, decode, ptrace};
use libc::pid_t;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::sync::{LazyLock, Mutex};

/// Only x86-64 lets a tracer undo an interruption, and some container runtimes forbid taking a descriptor.
pub(super) static IS_AVAILABLE: LazyLock<bool> =
    LazyLock::new(|| cfg!(target_arch = "x86_64") && take(std::process::id() as pid_t, libc::STDERR_FILENO).is_ok());

/// A copy of another process's descriptor.
pub(super) fn take(pid: pid_t, descriptor: RawFd) -> io::Result<OwnedFd> {
    let process = pidfd_open(Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidInput)?, PidfdFlags::empty())?;
    Ok(pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty())?)
}

fn notified_call(number: i64) -> Option<Call> {
    calls::table().find(|(known, call)| *known == number && call.is_notified()).map(|(_, call)| *call)
}

/// Answers notifications until `ended` can be read.
pub(super) fn serve(listener: &OwnedFd, ended: &OwnedFd, watcher: &Mutex<&mut dyn Watcher>) {
    // Kernels before 6.6 refuse this, and are only slower for it.
    // SAFETY: this request takes a plain number.
    let share_cpu = |is_on: bool| unsafe {
        libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, u64::from(is_on))
    };
    share_cpu(true);
    let mut previous = 0;
    loop {
        let mut sources = [PollFd::new(listener, PollFlags::IN), PollFd::new(ended, PollFlags::IN)];
        let had_to_queue = poll(&mut sources, Some(&Timespec::default())).is_ok_and(|ready| ready > 0);
        if !had_to_queue && poll(&mut sources, None).is_err() {
            continue;
        } else if !sources[0].revents().contains(PollFlags::IN) {
            return;
        }
        // SAFETY: all zeroes is a valid request, and the kernel demands it. It then writes one request.
        let (request, outcome) = unsafe {
            let mut request: libc::seccomp_notif = std::mem::zeroed();
            let outcome = libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut request);
            (request, outcome)
        };
        // A signal has taken the call back.
        if outcome != 0 {
            continue;
        }
        let call = notified_call(request.data.nr.into()).expect("the filter follows the same table");
        let refusal = decode::judge_call(request.pid as pid_t, call, request.data.args, *watcher.lock().unwrap());
        let flags = if refusal.is_none() { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
        let answer = libc::seccomp_notif_resp { id: request.id, val: 0, error: -refusal.unwrap_or(0), flags };
        // One that came while another was served has a CPU of its own to go back to.
        let is_from_elsewhere = std::mem::replace(&mut previous, request.pid) != request.pid && had_to_queue;
        is_from_elsewhere.then(|| share_cpu(false));
        // SAFETY: the kernel reads one answer. It fails only if the thread was killed meanwhile.
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) };
        is_from_elsewhere.then(|| share_cpu(true));
    }
}

/// For a thread that is about to get a signal. If that has cut its wait for us short, the call would fail with
/// `EINTR`, which no program expects of `stat`. It is started again instead, unless it opens a named pipe.
pub(super) fn undo_interruption(pid: pid_t) {
    struct OpensPipe(bool);
    impl Watcher for OpensPipe {
        fn access(&mut self, path: &[u8], _: Intent, _: bool) -> Refusal {
            // These lead elsewhere for us than for the program.
            let is_its_own = path.starts_with(b"/dev/") || path.starts_with(b"/proc/");
            self.0 = !is_its_own
                && std::fs::metadata(std::ffi::OsStr::from_bytes(path)).is_ok_and(|file| file.file_type().is_fifo());
            None
        }
    }
    let Some((number, arguments)) = ptrace::interrupted_call(pid) else { return };
    let Some(call) = notified_call(number) else { return };
    let mut opens_pipe = OpensPipe(false);
    if let Call::Open(..) = call {
        decode::judge_call(pid, call, arguments, &mut opens_pipe);
    }
    if !opens_pipe.0 {
        ptrace::restart_call(pid);
    }
}
