//! Stores the files of one tree. Creating a file costs far more than writing one, so small files share a pack.

use super::{Store, random_id, touch};
use crate::disk;
use crate::model::{Digest, Map, Place, Tree};
use anyhow::{Context, Result};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

/// Larger files are stored on their own, where every tree can share them and a restore can reflink them.
pub const PACKED_LIMIT: u64 = 512 << 10;

/// How many bytes of content a tree holds itself, so that a tiny result is a single file.
const INLINE_BUDGET: u64 = 8 << 10;

pub struct Writer<'a> {
    store: &'a Store,
    pack_id: u64,
    pack: OnceLock<tempfile::NamedTempFile>,
    packed: AtomicU64,
    inlined: AtomicU64,
    known: Mutex<Map<Digest, Place>>,
}

impl Store {
    /// A writer that reuses what `similar`, usually the node's previous result, has stored already.
    pub fn writer(&self, similar: Option<&Tree>) -> Result<Writer<'_>> {
        self.scratch()?;
        let mut known = similar.map(Tree::places).unwrap_or_default();
        let mut present = Map::default();
        known.retain(|_, place| match place {
            Place::Packed { pack, .. } => *present.entry(*pack).or_insert_with(|| touch(&self.pack(*pack))),
            _ => false,
        });
        let (packed, inlined) = Default::default();
        Ok(Writer {
            store: self,
            pack_id: random_id(),
            pack: OnceLock::new(),
            packed,
            inlined,
            known: Mutex::new(known),
        })
    }
}

impl Writer<'_> {
    /// Where content is, if it need not be written again.
    pub fn find(&self, digest: Digest, size: u64) -> Option<Place> {
        if size <= PACKED_LIMIT {
            return self.known.lock().unwrap().get(&digest).cloned();
        }
        let path = self.store.object("blobs", digest);
        (touch(&path) && path.metadata().is_ok_and(|metadata| metadata.len() == size)).then_some(Place::Loose)
    }

    pub fn put_bytes(&self, digest: Digest, bytes: &[u8]) -> Result<Place> {
        let size = bytes.len() as u64;
        if let Some(place) = self.find(digest, size) {
            return Ok(place);
        }
        if size > PACKED_LIMIT {
            self.store.put(&self.store.object("blobs", digest), bytes)?;
            return Ok(Place::Loose);
        }
        let fits = |used| Some(used + size).filter(|total| *total <= INLINE_BUDGET);
        if self.inlined.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fits).is_ok() {
            return Ok(Place::Inline(bytes.into()));
        }
        if self.pack.get().is_none() {
            let file = disk::temporary_in(self.store.scratch()?).context("cannot write to the cache")?;
            self.pack.get_or_init(|| file);
        }
        let offset = self.packed.fetch_add(size, Ordering::Relaxed);
        self.pack
            .get()
            .expect("set above")
            .as_file()
            .write_all_at(bytes, offset)
            .context("cannot write to the cache")?;
        let place = Place::Packed { pack: self.pack_id, offset };
        self.known.lock().unwrap().insert(digest, place.clone());
        Ok(place)
    }

    /// Stores a file larger than [`PACKED_LIMIT`] that has been hashed.
    pub fn put_large(&self, digest: Digest, size: u64, path: &Path) -> Result<Place> {
        if self.find(digest, size).is_none() {
            let temporary = disk::temporary_in(self.store.scratch()?)?.into_temp_path();
            // On Linux this clones the file where the file system can, and copies in the kernel elsewhere.
            std::io::copy(&mut std::fs::File::open(path)?, &mut std::fs::File::options().write(true).open(&temporary)?)
                .with_context(|| format!("cannot copy {} to the cache", path.display()))?;
            self.adopt(digest, size, temporary)?;
        }
        Ok(Place::Loose)
    }

    /// Takes a large file from [`Store::scratch`] that has been hashed.
    pub fn adopt(&self, digest: Digest, size: u64, file: tempfile::TempPath) -> Result<()> {
        self.store.grew_by(size);
        disk::publish(file, &self.store.object("blobs", digest))
    }

    /// Makes the packed files readable. A writer that is dropped instead leaves nothing behind.
    pub fn finish(self) -> Result<()> {
        let Some(pack) = self.pack.into_inner() else { return Ok(()) };
        self.store.grew_by(self.packed.into_inner());
        disk::publish(pack.into_temp_path(), &self.store.pack(self.pack_id))
    }
}
