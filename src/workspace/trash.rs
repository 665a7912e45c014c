//! Deletes folders off the critical path: a rename now, the removal on another thread.

use crate::disk;
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

pub(super) struct Trash {
    folder: PathBuf,
    count: AtomicU64,
    remover: Mutex<Option<(Sender<PathBuf>, JoinHandle<()>)>>,
}

impl Trash {
    pub(super) fn new(folder: PathBuf) -> Trash {
        Trash { folder, count: AtomicU64::new(0), remover: Mutex::new(None) }
    }

    /// When this returns, nothing is at `path`.
    pub(super) fn take(&self, path: &Path) -> Result<()> {
        if !path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            return disk::remove(path);
        }
        let mut remover = self.remover.lock().unwrap();
        let (sender, _) = remover.get_or_insert_with(|| {
            // A killed build leaves its trash to the next one, so errors here are only delays.
            let leftovers: Vec<PathBuf> = disk::children(&self.folder).filter(|path| path.is_dir()).collect();
            let (sender, receiver) = channel::<PathBuf>();
            (
                sender,
                std::thread::spawn(|| leftovers.into_iter().chain(receiver).for_each(|path| drop(disk::remove(&path)))),
            )
        });
        let name = format!("{}-{}", super::Stamp::now(), self.count.fetch_add(1, Ordering::Relaxed));
        let aside = self.folder.join(name);
        match disk::with_parents(&aside, || std::fs::rename(path, &aside)) {
            Ok(()) => Ok(sender.send(aside)?),
            // A read-only folder cannot be moved, and on a full disk nothing can.
            Err(_) => disk::remove(path),
        }
    }

    pub(super) fn wait(&self) {
        if let Some((sender, thread)) = self.remover.lock().unwrap().take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
