//! Runs one process to its end, while a second thread passes its output to the log and enforces stops.

use super::cancel::{self, Interrupted};
use super::{Environment, Grant, Log, find_in, missing_tool};
use crate::linux::{self, Family, Launch, Leftover, Watcher};
use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::ffi::{OsStr, OsString};
use std::io::{PipeReader, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// How often a quiet command is looked at.
const TICK: Duration = Duration::from_millis(50);
/// How long a command has between SIGTERM and SIGKILL.
const TIME_TO_STOP: Duration = Duration::from_secs(2);
const MEMORY_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Command {
    /// What to call it in messages.
    pub label: String,
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub environment: Environment,
    pub folder: PathBuf,
    /// Its standard input.
    pub input: Vec<u8>,
}

pub enum Mode<'a> {
    Traced(&'a mut dyn Watcher),
    Untraced,
    /// Untraced, and daemons that it starts may live on: credential helpers, a deployed server.
    Free,
}

/// What the commands of one node share.
pub struct Runner<'a> {
    pub log: &'a Log<'a>,
    grant: Option<&'a Grant<'a>>,
    timeout: Option<(Instant, Duration)>,
    peak_memory: AtomicU64,
    lost_a_process: AtomicBool,
    killed_idler: OnceLock<String>,
}

#[derive(Debug)]
pub struct CommandFailed {
    pub label: String,
    pub status: ExitStatus,
}

impl std::fmt::Display for CommandFailed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.status.code(), self.status.signal()) {
            (Some(code), _) => write!(f, "{} exited with status {code}", self.label),
            (_, signal) => write!(
                f,
                "{} was killed by {}",
                self.label,
                signal.and_then(signal_hook::low_level::signal_name).unwrap_or("a signal")
            ),
        }
    }
}

impl std::error::Error for CommandFailed {}

impl Command {
    /// Looks a bare name up on the environment's `PATH`.
    pub fn new(program: &str, environment: Environment, folder: &Path) -> Result<Command> {
        let path = if program.contains('/') {
            folder.join(program)
        } else {
            find_in(environment.search_path(), program).ok_or_else(|| missing_tool(program))?
        };
        let label = program.rsplit('/').next().unwrap_or(program).to_owned();
        Ok(Command {
            label,
            program: path,
            arguments: Vec::new(),
            environment,
            folder: folder.to_owned(),
            input: Vec::new(),
        })
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Command {
        self.environment.set(name, value);
        self
    }

    pub fn labelled(self, label: impl Into<String>) -> Command {
        Command { label: label.into(), ..self }
    }
}

impl<'a> Runner<'a> {
    pub fn new(log: &'a Log<'a>, grant: Option<&'a Grant<'a>>, timeout: Option<Duration>) -> Runner<'a> {
        let timeout = timeout.map(|limit| (Instant::now(), limit));
        let (peak_memory, lost_a_process, killed_idler) = Default::default();
        Runner { log, grant, timeout, peak_memory, lost_a_process, killed_idler }
    }

    /// Fails once the build is interrupted or the node's time is up.
    pub fn check(&self) -> Result<()> {
        cancel::check()?;
        match self.timeout {
            Some((start, limit)) if start.elapsed() >= limit => {
                Err(anyhow!("it timed out after {}", humantime::format_duration(limit)))
            }
            _ => Ok(()),
        }
    }

    pub fn peak_memory(&self) -> u64 {
        self.peak_memory.load(Ordering::Relaxed)
    }

    /// Whether something other than kiln killed one of its processes.
    pub fn lost_a_process(&self) -> bool {
        self.lost_a_process.load(Ordering::Relaxed)
    }

    /// The name of a process that a command left waiting for something, and that was killed.
    pub fn killed_idler(&self) -> Option<&str> {
        self.killed_idler.get().map(String::as_str)
    }

    pub fn run(&self, command: &Command, mode: Mode) -> Result<()> {
        self.run_with(command, mode, [None, None])
    }

    /// Returns the command's standard output. Its errors go to the log.
    pub fn output(&self, command: &Command) -> Result<Vec<u8>> {
        let captured = linux::memory_file()?;
        self.run_with(command, Mode::Free, [Some(&captured), None])?;
        read_back(captured)
    }

    /// For a command that may well fail: returns its standard output, or else its errors. Nothing is logged.
    pub fn attempt(&self, command: &Command) -> Result<Result<Vec<u8>, String>> {
        let (output, errors) = (linux::memory_file()?, linux::memory_file()?);
        match self.run_with(command, Mode::Free, [Some(&output), Some(&errors)]) {
            Ok(()) => Ok(Ok(read_back(output)?)),
            Err(error) if error.is::<CommandFailed>() => {
                Ok(Err(String::from_utf8_lossy(&read_back(errors)?).trim().to_owned()))
            }
            Err(error) => Err(error),
        }
    }

    fn run_with(&self, command: &Command, mode: Mode, redirected: [Option<&std::fs::File>; 2]) -> Result<()> {
        self.check()?;
        let input = if command.input.is_empty() { std::fs::File::open("/dev/null")? } else { filled(&command.input)? };
        let (reader, writer) = std::io::pipe()?;
        let [output, errors] = redirected.map(|file| file.map_or(writer.as_fd(), AsFd::as_fd));
        let (family, has_ended) = (Family::default(), AtomicBool::new(false));
        let launch = Launch {
            program: &command.program,
            arguments: &command.arguments,
            environment: &command.environment.0,
            folder: &command.folder,
            stdio: [input.as_fd(), output, errors],
            job_server: self.grant.and_then(Grant::job_server),
        };
        let (wake_reader, wake_writer) = std::io::pipe()?;
        let run = || {
            let status = match mode {
                Mode::Traced(watcher) => linux::run_traced(&launch, &family, watcher),
                Mode::Untraced => linux::run_untraced(&launch, &family, false),
                Mode::Free => linux::run_untraced(&launch, &family, true),
            };
            has_ended.store(true, Ordering::SeqCst);
            drop(wake_writer);
            status
        };
        let result = command.environment.get("out").map(Path::new);
        let watch = || self.watch([reader, wake_reader], &family, &has_ended, result);
        let (watched, status) = crate::parallel::both(watch, run);
        // A command that was stopped has failed, even if it caught the signal and exited with 0.
        watched?;
        cancel::check()?;
        let status = status
            .with_context(|| format!("cannot start {} in {}", command.program.display(), command.folder.display()))?;
        self.lost_a_process
            .fetch_or(family.lost_a_member() || status.signal() == Some(libc::SIGKILL), Ordering::Relaxed);
        match family.leftover() {
            _ if !status.success() => Err(CommandFailed { label: command.label.clone(), status }.into()),
            Some(Leftover { name, was_at_work: true }) => Err(anyhow!(
                "`{name}` was still at work {} after {} had ended, and was killed; `wait` for it, or `kill` it",
                humantime::format_duration(linux::TIME_FOR_LEFTOVERS),
                command.label
            )),
            idler => {
                idler.inspect(|idler| _ = self.killed_idler.set(idler.name.clone()));
                Ok(())
            }
        }
    }

    /// Returns why it stopped the command, if it did.
    fn watch(
        &self,
        [mut output, wake]: [PipeReader; 2],
        family: &Family,
        has_ended: &AtomicBool,
        result: Option<&Path>,
    ) -> Result<()> {
        let mut stream = super::log::Stream::default();
        let mut buffer = Vec::new();
        let mut stopped: Option<(anyhow::Error, Instant)> = None;
        let mut measured = Instant::now();
        // After the end, only what is in the pipe is read: a daemon may go on writing for ever.
        let mut left_to_read = None;
        loop {
            if left_to_read.is_none() && has_ended.load(Ordering::SeqCst) {
                left_to_read = Some(rustix::io::ioctl_fionread(&output)? as usize);
            }
            if left_to_read == Some(0) {
                break;
            }
            let mut ready = [PollFd::new(&output, PollFlags::IN), PollFd::new(&wake, PollFlags::IN)];
            let _ = poll(&mut ready, Some(&Timespec { tv_sec: 0, tv_nsec: TICK.as_nanos() as _ }));
            let mut trouble = if left_to_read.is_none() { self.check() } else { Ok(()) };
            if ready[0].revents().contains(PollFlags::IN) {
                buffer.resize(1 << 16, 0);
                let count = output.read(&mut buffer)?;
                left_to_read = left_to_read.map(|left| left.saturating_sub(count));
                trouble = trouble.and(self.log.pass(&mut stream, Some(&buffer[..count])));
            }
            if let (Err(error), None) = (trouble, &stopped) {
                family.terminate();
                stopped = Some((error, Instant::now()));
            }
            if stopped.as_ref().is_some_and(|(_, since)| since.elapsed() > TIME_TO_STOP) {
                family.kill();
            }
            family.end_leftovers(result);
            if measured.elapsed() > MEMORY_INTERVAL {
                let memory = family.memory();
                self.peak_memory.fetch_max(memory, Ordering::Relaxed);
                self.grant.inspect(|grant| grant.report_memory(memory));
                measured = Instant::now();
            }
        }
        self.log.pass(&mut stream, None)?;
        stopped.map_or(Ok(()), |(error, _)| Err(if cancel::is_requested() { Interrupted.into() } else { error }))
    }
}

fn filled(bytes: &[u8]) -> Result<std::fs::File> {
    let mut file = linux::memory_file()?;
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

fn read_back(mut file: std::fs::File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
