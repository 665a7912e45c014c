//! A node's log: masked, written as it comes, and created only if there is something to say.

use crate::disk;
use crate::model::secrets::Masker;
use crate::model::{Event, Listener};
use anyhow::{Context, Result};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

pub struct Log<'a> {
    node: &'a str,
    path: PathBuf,
    listener: &'a dyn Listener,
    file: Mutex<Option<std::fs::File>>,
}

impl<'a> Log<'a> {
    /// Removes the log of the node's previous run.
    pub fn begin(node: &'a str, path: PathBuf, listener: &'a dyn Listener) -> Log<'a> {
        let _ = std::fs::remove_file(&path);
        Log::unused(node, path, listener)
    }

    /// For commands that are not expected to say anything. The previous log stays unless one does.
    pub fn unused(node: &'a str, path: PathBuf, listener: &'a dyn Listener) -> Log<'a> {
        Log { node, path, listener, file: Mutex::new(None) }
    }

    /// `None` while it is empty.
    pub fn path(&self) -> Option<&Path> {
        self.file.lock().unwrap().is_some().then_some(&self.path)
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

    /// Adds the next piece of a command's output; `None` at its end.
    pub(super) fn pass(&self, masker: &mut Masker, bytes: Option<&[u8]>) -> Result<()> {
        self.append(&match bytes {
            Some(bytes) => masker.feed(bytes),
            None => masker.finish(),
        })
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
