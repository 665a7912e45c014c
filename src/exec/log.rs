//! A node's log: masked, written as it comes, and created only if there is something to say.

use crate::disk;
use crate::model::secrets::Masker;
use crate::model::{Event, Listener};
use anyhow::{Context, Result};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

/// A longer line is passed on before it ends.
const LONGEST_HELD: usize = 8 << 10;

pub struct Log<'a> {
    node: &'a str,
    path: PathBuf,
    listener: &'a dyn Listener,
    file: Mutex<Option<std::fs::File>>,
    /// The source copy, and the user's folder that it is a copy of. Both end in `/`.
    origin: OnceLock<(String, String)>,
}

/// One command's output on its way to the log.
#[derive(Default)]
pub(super) struct Stream {
    masker: Masker,
    unfinished_line: Vec<u8>,
}

impl<'a> Log<'a> {
    /// Removes the log of the node's previous run.
    pub fn begin(node: &'a str, path: PathBuf, listener: &'a dyn Listener) -> Log<'a> {
        let _ = std::fs::remove_file(&path);
        Log::unused(node, path, listener)
    }

    /// For commands that are not expected to say anything. The previous log stays unless one does.
    pub fn unused(node: &'a str, path: PathBuf, listener: &'a dyn Listener) -> Log<'a> {
        Log { node, path, listener, file: Mutex::new(None), origin: OnceLock::new() }
    }

    /// `None` while it is empty.
    pub fn path(&self) -> Option<&Path> {
        self.file.lock().unwrap().is_some().then_some(&self.path)
    }

    /// From now on, a compiler's messages about files in `copy` name the user's own in `original`.
    pub fn point_at(&self, original: &Path, copy: &Path) {
        let _ = self.origin.set((copy.join("").display().to_string(), original.join("").display().to_string()));
    }

    /// Adds a line of kiln's own.
    pub fn say(&self, line: &str) -> Result<()> {
        self.append(format!("{}\n", crate::model::secrets::mask(line)).as_bytes())
    }

    /// Shows progress that is not worth keeping.
    pub fn show(&self, line: &str) {
        self.listener.hear(Event::Progress { node: self.node, text: line });
    }

    /// Tells the user, and not the log.
    pub fn note(&self, text: &str) {
        self.listener.note(Some(self.node), text);
    }

    /// Takes in the output of a command that ran elsewhere, which `run` hands over in pieces.
    pub fn relay<T>(&self, run: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<T>) -> Result<T> {
        let mut stream = Stream::default();
        let outcome = run(&mut |bytes| self.pass(&mut stream, Some(bytes)));
        self.pass(&mut stream, None).and(outcome)
    }

    /// Adds the next piece of a command's output; `None` at its end.
    pub(super) fn pass(&self, stream: &mut Stream, bytes: Option<&[u8]>) -> Result<()> {
        let masked = bytes.map(|bytes| stream.masker.feed(bytes)).unwrap_or_else(|| stream.masker.finish());
        let Some((copy, original)) = self.origin.get() else { return self.append(&masked) };
        let held = &mut stream.unfinished_line;
        held.extend(masked);
        let whole_lines = memchr::memrchr2(b'\n', b'\r', held).map_or(0, |end| end + 1);
        let ready = if bytes.is_none() || held.len() - whole_lines > LONGEST_HELD { held.len() } else { whole_lines };
        let mut text = Vec::with_capacity(ready);
        for line in held.drain(..ready).as_slice().split_inclusive(|&byte| byte == b'\n') {
            match str::from_utf8(line).ok().and_then(|line| redirected(line, copy, original)) {
                Some(line) => text.extend(line.bytes()),
                None => text.extend(line),
            }
        }
        self.append(&text)
    }

    fn append(&self, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let mut guard = self.file.lock().unwrap();
        let context = || format!("cannot write the log {}", self.path.display());
        let file = match &mut *guard {
            Some(file) => file,
            unopened => unopened
                .insert(disk::with_parents(&self.path, || std::fs::File::create(&self.path)).with_context(context)?),
        };
        file.write_all(bytes).with_context(context)?;
        self.listener.hear(Event::Output { node: self.node, bytes });
        Ok(())
    }
}

/// Changes only the `FILE:LINE` of a message, so that a command line in the log can still be run as it stands.
fn redirected(line: &str, copy: &str, original: &str) -> Option<String> {
    let (start, path) = line.find(copy).map_or((0, line), |start| (start, &line[start + copy.len()..]));
    let (file, after) = path.split_once(':')?;
    let is_place = after.starts_with(|c: char| c.is_ascii_digit())
        && !file.starts_with('/')
        && Path::new(original).join(file).is_file();
    is_place.then(|| format!("{}{original}{path}", &line[..start]))
}
