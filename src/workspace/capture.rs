//! Reads a folder into the store: each file is hashed, searched and stored in one pass.

use super::mirror::{Mirror, Placed};
use super::relocate::Traces;
use super::{Kind, Scan, Stamp, Stat, Workspace, elf, stamp};
use crate::model::{Bytes, Digest, Entry, File, Folder, Item, Pointers, Tree};
use crate::store::{PACKED_LIMIT, Store, Writer};
use crate::{disk, parallel};
use anyhow::{Context, Result, bail};
use memchr::memmem::{self, Finder};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// A larger file that holds the project's path is not rewritten, and so ties its result.
const LARGEST_RELOCATED: u64 = 64 << 20;

/// What to look for in the files.
#[derive(Clone, Copy, Default)]
pub struct Inspect<'a> {
    /// They were made here, so they may hold the project's path.
    pub made_here: bool,
    pub secrets: &'a [Vec<u8>],
}

/// A stored tree.
pub struct Captured {
    pub digest: Digest,
    pub tree: Tree,
}

/// A result that holds a secret. It is deleted, not kept for a look.
#[derive(Debug, thiserror::Error)]
#[error("its output `{0}` holds a secret, so the result was refused and deleted")]
pub struct HoldsSecret(pub Bytes);

/// How file times are set right after a command wrote them.
#[derive(Clone, Copy)]
pub(super) struct Times<'a> {
    pub before: &'a Mirror,
    pub started: i64,
}

impl Workspace {
    /// Stores the files of a scratch folder, and returns them as a tree that is not itself stored.
    pub fn read_folder(&self, folder: &Path, writer: &Writer, inspect: Inspect) -> Result<Tree> {
        Ok(self.capture_folder(folder, writer, inspect, None)?.0)
    }

    /// Also leaves the folder as a restore would: the same modes, times and relocated text.
    pub(super) fn capture_folder(
        &self,
        folder: &Path,
        writer: &Writer,
        inspect: Inspect,
        times: Option<Times>,
    ) -> Result<(Tree, Vec<Placed>)> {
        let mut paths = vec![Bytes::default()];
        let mut folders = vec![Bytes::default()];
        if !Stat::of(folder).is_ok_and(|stat| stat.kind == Kind::Folder) {
            bail!("{} is no longer a folder; a node must put its files in $out, not replace it", Self::shown(folder));
        }
        while let Some(parent) = folders.pop() {
            let path = parent.under(folder);
            set_mode(&path, &Stat::of(&path)?)?;
            for entry in fs_err::read_dir(path)? {
                let entry = entry?;
                let child = Bytes::join(&parent, entry.file_name().as_encoded_bytes());
                if entry.file_name() == "__pycache__" && !inspect.made_here {
                    // A fetched source is without bytecode, as a folder of the user's is.
                    disk::remove(&entry.path())?;
                } else {
                    folders.extend(entry.file_type()?.is_dir().then(|| child.clone()));
                    paths.push(child);
                }
            }
        }
        paths.sort_unstable();
        let captured: Result<Vec<_>> =
            parallel::map(&paths, 16, |name| self.capture_entry(name, &name.under(folder), writer, inspect, times));
        let (entries, placed) = captured?.into_iter().unzip();
        Ok((Tree::new(entries), placed))
    }

    fn capture_entry(
        &self,
        name: &Bytes,
        path: &Path,
        writer: &Writer,
        inspect: Inspect,
        times: Option<Times>,
    ) -> Result<(Entry, Placed)> {
        let mut stat = Stat::of(path).with_context(|| format!("cannot read {}", path.display()))?;
        refuse_secrets(name, name, inspect)?;
        let mut relocated = None;
        let item = match stat.kind {
            Kind::Folder => Item::Folder,
            Kind::Special => {
                bail!("{} is a device, pipe or socket; a result holds only files, folders and links", Self::shown(path))
            }
            Kind::Link => {
                let target = Bytes::from(fs_err::read_link(path)?.as_path());
                refuse_secrets(name, &target, inspect)?;
                let stored = if inspect.made_here { self.relocator.neutral_link(&target) } else { target.clone() };
                relocated = (stored != target).then(|| Digest::of(&target));
                Item::Link(stored)
            }
            Kind::File | Kind::Executable => {
                let mut is_touched = stat.has_other_names;
                if stat.has_other_names {
                    self.unshare(path)?;
                }
                is_touched |= set_mode(path, &stat)?;
                let (file, text) = self.store_file(name, path, &stat, writer, inspect)?;
                if let Some(text) = text {
                    relocated = Some(Digest::of(&text));
                    if fs_err::read(path)? != text {
                        fs_err::write(path, text)?;
                        is_touched = true;
                    }
                }
                if let Some(Times { before, started }) = times {
                    let earlier = before.position(name).map(|at| &before.entries[at]);
                    let same = earlier.filter(|placed| {
                        (placed.kind, placed.content, placed.relocated) == (stat.kind, Some(file.digest), relocated)
                            && placed.stamp != Stamp::default()
                    });
                    let is_present = (started..=Stamp::now() + 1_000_000_000).contains(&stat.stamp.modified);
                    if same.is_some() || !is_present {
                        stamp::set_modified(path, same.map(|placed| placed.stamp.modified))?;
                        is_touched = true;
                    }
                }
                if is_touched {
                    stat = Stat::of(path)?;
                }
                Item::File(file)
            }
        };
        let placed = Placed { relocated, stamp: stat.stamp, ..Placed::expected(name, &item) };
        Ok((Entry { path: name.clone(), item }, placed))
    }

    /// Replaces a hard link by a copy. Otherwise a write under either name would change the other's file too.
    pub fn unshare(&self, path: &Path) -> Result<()> {
        let copy = disk::temporary_in(&self.own("trash"))?.into_temp_path();
        fs_err::copy(path, &copy)?;
        disk::publish(copy, path)
    }

    /// Also returns a relocatable file's text as a restore would write it.
    fn store_file(
        &self,
        name: &Bytes,
        path: &Path,
        stat: &Stat,
        writer: &Writer,
        inspect: Inspect,
    ) -> Result<(File, Option<Vec<u8>>)> {
        let mut source = fs_err::File::open(path)?;
        let mut pointers = Pointers::default();
        let describe = |digest, size, place, relocatable, pointers: Pointers| {
            let pointers = (pointers != Pointers::default()).then(|| Box::new(pointers));
            File { digest, size, executable: stat.kind == Kind::Executable, relocatable, place, pointers }
        };
        if stat.stamp.size > PACKED_LIMIT {
            let (digest, holds_project) = self.search_large(name, &mut source, inspect)?;
            if !holds_project || stat.stamp.size > LARGEST_RELOCATED {
                if inspect.made_here {
                    let content = disk::map(source.file())?;
                    pointers.origin_paths = origin_paths(&content);
                    if holds_project {
                        let traces = self.relocator.examine(name, &content);
                        (pointers.ties, pointers.results) = (traces.ties || traces.neutral.is_some(), traces.results);
                    }
                    self.search_packed(name, &content, inspect, &mut pointers)?;
                }
                let place = writer.put_large(digest, stat.stamp.size, path)?;
                return Ok((describe(digest, stat.stamp.size, place, false, pointers), None));
            }
            std::io::Seek::rewind(&mut source)?;
        }
        let mut content = Vec::with_capacity(stat.stamp.size as usize + 1);
        // `take` keeps the standard library from asking for the size again.
        source.take(u64::MAX).read_to_end(&mut content)?;
        refuse_secrets(name, &content, inspect)?;
        let mut neutral = None;
        if inspect.made_here {
            let Traces { neutral: text, results, ties } = self.relocator.examine(name, &content);
            (neutral, pointers) = (text, Pointers { results, ties, origin_paths: origin_paths(&content) });
            self.search_packed(name, &content, inspect, &mut pointers)?;
        }
        let stored = neutral.as_deref().unwrap_or(&content);
        let digest = Digest::of(stored);
        let file =
            describe(digest, stored.len() as u64, writer.put_bytes(digest, stored)?, neutral.is_some(), pointers);
        Ok((file, neutral.map(|stored| self.relocator.expand(name, &stored))))
    }

    /// Hashes a file in constant memory, and says whether the project's path occurs in it.
    fn search_large(&self, name: &Bytes, source: impl Read, inspect: Inspect) -> Result<(Digest, bool)> {
        let spellings: Vec<&Finder> = self.relocator.spellings().filter(|_| inspect.made_here).collect();
        let overlap = spellings
            .iter()
            .map(|finder| finder.needle().len())
            .chain(inspect.secrets.iter().map(Vec::len))
            .max()
            .unwrap_or(0);
        let mut hasher = blake3::Hasher::new();
        let mut holds_project = false;
        let mut seam = Vec::new();
        disk::stream::<anyhow::Error>(source, u64::MAX, |chunk| {
            hasher.update(chunk);
            seam.extend(&chunk[..overlap.min(chunk.len())]);
            for part in [&seam[..], chunk] {
                holds_project = holds_project || spellings.iter().any(|finder| finder.find(part).is_some());
                refuse_secrets(name, part, inspect)?;
            }
            seam = chunk[chunk.len().saturating_sub(overlap)..].to_vec();
            Ok(())
        })?;
        Ok((hasher.finalize().into(), holds_project))
    }

    /// Stores a scanned folder of the user's. The digest differs from the scan's if files changed meanwhile.
    pub fn import(&self, folder: &Folder, scan: &Scan, store: &Store) -> Result<Captured> {
        if let Ok(tree) = store.hold_tree(scan.digest) {
            return Ok(Captured { digest: scan.digest, tree });
        }
        let root = self.folder_path(folder)?;
        let earlier = self.imports.get(&folder.path).and_then(|digest| store.tree(digest).ok());
        let writer = store.writer(earlier.as_ref())?;
        let entries: Result<Vec<_>> = parallel::map(scan.tree.entries(), 16, |entry| {
            let Item::File(file) = &entry.item else { return Ok(entry.clone()) };
            let path = entry.path.under(&root);
            let file = match writer.find(file.digest, file.size) {
                Some(place) => File { place, ..file.clone() },
                None => self.store_file(&entry.path, &path, &Stat::of(&path)?, &writer, Inspect::default())?.0,
            };
            Ok(Entry { path: entry.path.clone(), item: Item::File(file) })
        });
        let tree = Tree::new(entries?);
        writer.finish()?;
        let digest = store.put_tree(&tree)?;
        self.imports.put(&folder.path, &digest)?;
        Ok(Captured { digest, tree })
    }

    /// A file or link that holds the project's path in a form that cannot be rewritten.
    pub fn tying_path<'a>(&self, tree: &'a Tree) -> Option<&'a Bytes> {
        let leads_here =
            |entry: &&Entry| matches!(&entry.item, Item::Link(target) if target.as_path().starts_with(&self.project));
        tree.tying_file().or_else(|| tree.entries().iter().find(leads_here).map(|entry| &entry.path))
    }
}

fn refuse_secrets(name: &Bytes, content: &[u8], inspect: Inspect) -> Result<(), HoldsSecret> {
    if inspect.secrets.iter().any(|secret| memmem::find(content, secret).is_some()) {
        Err(HoldsSecret(name.clone()))
    } else {
        Ok(())
    }
}

fn origin_paths(content: &[u8]) -> Vec<String> {
    let search_paths =
        content.starts_with(elf::MAGIC).then(|| elf::linkage(content)).flatten().unwrap_or_default().search_paths;
    search_paths
        .iter()
        .filter_map(|path| elf::after_origin(path))
        .filter(|rest| rest.contains(".."))
        .map(str::to_owned)
        .collect()
}

/// Returns whether the mode had to change.
fn set_mode(path: &Path, stat: &Stat) -> Result<bool> {
    let differs = stat.mode != stat.kind.mode();
    if differs {
        fs_err::set_permissions(path, std::fs::Permissions::from_mode(stat.kind.mode()))?;
    }
    Ok(differs)
}
