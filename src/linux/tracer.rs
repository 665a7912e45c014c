//! Runs a command under ptrace, on the calling thread, until its last descendant has ended.

use super::notify::Listener;
use super::spawn::{Child, Filter, Launch};
use super::{Intent, Refusal, Watcher, decode, machine, notify, ptrace};
use crate::model::Set;
use libc::pid_t;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Instant;

/// `EXITKILL` ends every descendant if kiln dies, however it dies.
const OPTIONS: i32 = libc::PTRACE_O_TRACESECCOMP
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_EXITKILL;

/// The processes of one command, for another thread to measure or end.
#[derive(Default)]
pub struct Family(Mutex<Members>);

#[derive(Default)]
pub(super) struct Members {
    pub leader: Option<pid_t>,
    /// An untraced command's supervisor kills everything when this closes.
    pub lifeline: Option<UnixStream>,
    pub doomed: bool,
    threads: Set<pid_t>,
    programs: Set<pid_t>,
    leader_ended: Option<Instant>,
    lost_a_member: bool,
}

impl Family {
    pub(super) fn members(&self) -> MutexGuard<'_, Members> {
        self.0.lock().unwrap()
    }

    /// Asks the command to end.
    pub fn terminate(&self) {
        if let Some(leader) = self.members().leader {
            ptrace::kill(-leader, libc::SIGTERM);
        }
    }

    /// Ends every process, and any that they still manage to start.
    pub fn kill(&self) {
        let mut members = self.members();
        members.doomed = true;
        members.threads.iter().for_each(|&thread| ptrace::kill(thread, libc::SIGKILL));
        if let Some(lifeline) = &members.lifeline {
            let _ = lifeline.shutdown(std::net::Shutdown::Write);
        }
    }

    /// When the first process ended, if it has.
    pub fn leader_ended(&self) -> Option<Instant> {
        self.members().leader_ended
    }

    /// Whether a process was killed, and not by kiln.
    pub fn lost_a_member(&self) -> bool {
        self.members().lost_a_member
    }

    /// The memory that its traced programs hold now.
    pub fn memory(&self) -> u64 {
        let programs: Vec<pid_t> = self.members().programs.iter().copied().collect();
        programs.into_iter().map(machine::resident_memory).sum()
    }
}

pub fn run_traced(launch: &Launch, family: &Family, watcher: &mut dyn Watcher) -> io::Result<ExitStatus> {
    let watcher = Mutex::new(watcher);
    Listener::lend(&watcher, |listener| {
        let child = Child::create(launch, listener.map_or(Filter::Own, Filter::InheritedFrom), None)?;
        if let Err(error) = ptrace::request(libc::PTRACE_SEIZE, child.pid, OPTIONS as usize) {
            let start_error = child.start_error();
            // A child that failed early is already gone, and only needs reaping.
            if start_error.is_err() {
                ptrace::wait(child.pid);
            }
            return Err(start_error.err().unwrap_or(error));
        }
        family.members().leader = Some(child.pid);
        let exit = follow(&child, family, &watcher);
        child.start_error().map(|()| exit)
    })
}

/// Steers the child and all its descendants to their ends.
fn follow(child: &Child, family: &Family, watcher: &Mutex<&mut dyn Watcher>) -> ExitStatus {
    let mut arguments = Vec::with_capacity(4096);
    let admit = |pid| {
        let mut members = family.members();
        members.threads.insert(pid);
        if members.doomed {
            ptrace::kill(pid, libc::SIGKILL);
        }
    };
    admit(child.pid);
    child.release();

    let mut exit = ExitStatus::from_raw(libc::SIGKILL);
    while let Some((pid, status)) = ptrace::wait(-1) {
        if !libc::WIFSTOPPED(status) {
            let mut members = family.members();
            members.threads.remove(&pid);
            members.lost_a_member |= members.programs.remove(&pid)
                && !members.doomed
                && ExitStatus::from_raw(status).signal() == Some(libc::SIGKILL);
            if members.leader == Some(pid) {
                (exit, members.leader, members.leader_ended) =
                    (ExitStatus::from_raw(status), None, Some(Instant::now()));
            }
            continue;
        }
        let signal = libc::WSTOPSIG(status);
        match status >> 16 {
            0 => {
                notify::undo_interruption(pid);
                ptrace::resume(pid, signal);
                continue;
            }
            libc::PTRACE_EVENT_SECCOMP => {
                if let Some(errno) = decode::judge(pid, *watcher.lock().unwrap()) {
                    ptrace::refuse(pid, errno);
                }
            }
            libc::PTRACE_EVENT_EXEC => {
                let mut members = family.members();
                // A thread that execs takes over its process's id, and its own vanishes unreported.
                members.threads.remove(&(ptrace::event_message(pid) as pid_t));
                members.threads.insert(pid);
                members.programs.insert(pid);
                drop(members);
                arguments.clear();
                // `take` keeps the standard library from asking for a size that the file does not have.
                let _ = std::fs::File::open(format!("/proc/{pid}/cmdline"))
                    .and_then(|file| file.take(u64::MAX).read_to_end(&mut arguments));
                watcher.lock().unwrap().started(&arguments);
            }
            // Job control: the process stays stopped until it gets SIGCONT, as it would untraced.
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => {
                admit(pid);
                let _ = ptrace::request(libc::PTRACE_LISTEN, pid, 0);
                continue;
            }
            libc::PTRACE_EVENT_STOP => admit(pid),
            _ => {}
        }
        ptrace::resume(pid, 0);
    }
    exit
}

/// Why commands cannot be traced here, if they cannot. Found out once, by trying.
pub fn why_not_traceable() -> Option<&'static str> {
    #[derive(Default)]
    struct Trial(Option<Result<(), String>>);
    impl Watcher for Trial {
        fn access(&mut self, _: &[u8], _: Intent, _: bool) -> Refusal {
            self.0 = Some(Ok(()));
            None
        }
        fn blinded(&mut self, by: &str) {
            self.0 = Some(Err(by.to_owned()));
        }
    }
    static VERDICT: OnceLock<Result<(), String>> = OnceLock::new();
    let verdict = VERDICT.get_or_init(|| {
        // Running a folder fails, but only after the tracer has seen the attempt.
        let (root, stderr) = (std::path::Path::new("/"), io::stderr());
        let launch = Launch {
            program: root,
            arguments: &[],
            environment: &Default::default(),
            folder: root,
            stdio: [stderr.as_fd(); 3],
            job_server: None,
        };
        let mut trial = Trial::default();
        let outcome = run_traced(&launch, &Family::default(), &mut trial);
        trial.0.unwrap_or_else(|| {
            Err(outcome.map_or_else(|error| format!("ptrace or seccomp: {error}"), |_| "no call was seen".to_owned()))
        })
    });
    verdict.as_ref().err().map(String::as_str)
}
