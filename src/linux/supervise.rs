//! Runs a command untraced, beneath a second kiln process that adopts its orphans.
//!
//! The supervisor holds one end of a socket. When the other end closes, because kiln asked or died, it kills every
//! descendant. When the command ends it sends back the wait status, or a negated `errno` if it never started.
//! If it then has to kill a process that is no daemon, it sends that too.

use super::leftovers::{self, Fate};
use super::spawn::{Child, Filter, LIFELINE_FD, Launch};
use super::{Family, OWN_PROGRAM, process, ptrace};
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The first argument that makes `kiln` a supervisor.
pub const SUPERVISOR: &str = "--supervise";

/// With `spare_daemons`, what the command leaves running outlives it, unless it was stopped.
pub fn run_untraced(launch: &Launch, family: &Family, spare_daemons: bool) -> io::Result<ExitStatus> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let own = [SUPERVISOR.into(), if spare_daemons { "spare" } else { "end" }.into(), launch.program.into()];
    let arguments: Vec<OsString> = own.into_iter().chain(launch.arguments.iter().cloned()).collect();
    let child = Child::create(
        &Launch { program: OWN_PROGRAM.as_ref(), arguments: &arguments, ..*launch },
        Filter::None,
        Some(theirs.as_fd()),
    )?;
    drop(theirs);
    let is_doomed = {
        let mut members = family.members();
        (members.leader, members.lifeline) = (Some(child.pid), Some(ours.try_clone()?));
        members.doomed
    };
    if is_doomed {
        family.kill();
    }
    child.release();
    let (_, own_status) = ptrace::wait(child.pid).unwrap_or((0, libc::SIGKILL));
    family.members().leader = None;
    child.start_error()?;
    let mut answer = [0; 4];
    ours.set_nonblocking(true)?;
    let answer = ours.read_exact(&mut answer).map(|()| i32::from_ne_bytes(answer));
    let mut rest = Vec::new();
    let _ = ours.read_to_end(&mut rest);
    family.members().leftover = crate::disk::unseal(&rest);
    match answer {
        Ok(errno @ ..0) => Err(io::Error::from_raw_os_error(-errno)),
        Ok(status) => Ok(ExitStatus::from_raw(status)),
        Err(_) => Ok(ExitStatus::from_raw(if own_status == 0 { libc::SIGKILL } else { own_status })),
    }
}

/// The supervisor's `main`. `arguments` follow [`SUPERVISOR`].
pub fn supervise(arguments: &[OsString]) -> io::Result<()> {
    let [mode, program, arguments @ ..] = arguments else { return Err(io::ErrorKind::InvalidInput.into()) };
    // SAFETY: `run_untraced` put the socket at this number, and nothing else in this process owns it.
    let mut lifeline = unsafe { UnixStream::from_raw_fd(LIFELINE_FD) };
    rustix::io::fcntl_setfd(&lifeline, rustix::io::FdFlags::CLOEXEC)?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let is_stopped = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(libc::SIGTERM, is_stopped.clone())?;

    let leader = match std::process::Command::new(program).args(arguments).spawn() {
        Ok(child) => child.id() as i32,
        Err(error) => return lifeline.write_all(&(-error.raw_os_error().unwrap_or(libc::EINVAL)).to_ne_bytes()),
    };
    let mut watched = lifeline.try_clone()?;
    std::thread::spawn(move || {
        let _ = watched.read_to_end(&mut Vec::new());
        end_descendants();
        std::process::exit(0);
    });
    while let Some((pid, status)) = ptrace::wait(-1) {
        if pid == leader {
            let is_heard = lifeline.write_all(&status.to_ne_bytes()).is_ok();
            // A leader that was killed may be the other thread's work, which must not be cut short.
            if mode != "spare" || !is_heard || is_stopped.load(Ordering::SeqCst) || libc::WIFSIGNALED(status) {
                break;
            }
            return Ok(());
        }
    }
    let (ended, result) = (Instant::now(), std::env::var_os("out").map(std::path::PathBuf::from));
    while has_children() && !is_stopped.load(Ordering::SeqCst) {
        if let Fate::End(leftover) = leftovers::fate(process::descendants, ended.elapsed(), result.as_deref()) {
            leftover.inspect(|leftover| _ = lifeline.write_all(&crate::disk::seal(leftover)));
            break;
        }
        std::thread::sleep((ended.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
    end_descendants();
    Ok(())
}

/// Reaps those that have ended.
fn has_children() -> bool {
    loop {
        match rustix::process::wait(rustix::process::WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            outcome => return outcome.is_ok(),
        }
    }
}

/// Orphans become our children, so killing children until there are none ends them all.
fn end_descendants() {
    let is_child = |pid: &i32| process::state(*pid).is_some_and(|state| state.parent as u32 == std::process::id());
    while has_children() {
        process::descendants().into_iter().filter(is_child).for_each(|pid| ptrace::kill(pid, libc::SIGKILL));
        std::thread::sleep(Duration::from_millis(2));
    }
}
