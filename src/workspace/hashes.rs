//! Remembered hashes: a file is read only if its stamp is new, or was too fresh to trust.

use super::{Stamp, Stat, Workspace};
use crate::disk;
use crate::model::Digest;
use rustix::fs::{Mode, OFlags};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

impl Workspace {
    fn project_handle(&self) -> BorrowedFd<'_> {
        let turn = rayon::current_thread_index().unwrap_or(0).checked_rem(self.project_handles.len());
        turn.map_or(rustix::fs::CWD, |turn| self.project_handles[turn].as_fd())
    }

    /// A relative path starts at the project.
    pub fn stat(&self, path: &Path, follow: bool) -> io::Result<Stat> {
        Stat::at(self.project_handle(), if path.as_os_str().is_empty() { Path::new(".") } else { path }, follow)
    }

    /// The digest that the file at `path` had with this stamp, if that is known.
    pub fn known_hash(&self, path: &Path, stamp: Stamp) -> Option<Digest> {
        self.hashes
            .get(path.as_os_str().as_encoded_bytes())
            .filter(|(known, _)| *known == stamp)
            .map(|(_, digest)| digest)
    }

    /// The digest of the regular file at `path`, whose stamp was just taken.
    pub fn hash(&self, path: &Path, stamp: Stamp) -> io::Result<Digest> {
        if let Some(digest) = self.known_hash(path, stamp) {
            return Ok(digest);
        }
        let is_settled = stamp.is_settled(Stamp::now());
        let file = rustix::fs::openat(
            self.project_handle(),
            path,
            OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK,
            Mode::empty(),
        )?;
        let digest = disk::hash(std::fs::File::from(file), stamp.size)?;
        if is_settled {
            self.hashes.note(path.as_os_str().as_encoded_bytes(), &(stamp, digest)).map_err(io::Error::other)?;
        }
        Ok(digest)
    }

    pub fn preload_hashes(&self) {
        self.hashes.preload();
    }
}
