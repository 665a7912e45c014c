//! The life of `out/NAME`: emptied for a run, captured, restored, moved aside or removed.
//!
//! The journal says "unfinished" from before the first write to a result until after the last. Whatever is found
//! in an unfinished result is kiln's own and is thrown away; in a finished one, differences are a person's.

use super::capture::Times;
use super::mirror::{Found, Mirror, Placed, Survey};
use super::sync::{Purpose, make_folder};
use super::{Captured, Inspect, Kind, Stamp, Stat, Workspace};
use crate::disk;
use crate::model::{Digest, Item, Tree};
use crate::store::Store;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Holding {
    Unfinished,
    Finished(Digest),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Untouched,
    /// It reads the same, but a file was written to since the last look.
    Rewritten,
    Different,
}

/// A result's folder while a run fills it.
pub struct Filling {
    handle: fs_err::File,
    started: i64,
}

impl Filling {
    pub fn path(&self) -> &std::path::Path {
        self.handle.path()
    }

    /// Whether what is at the path now is another folder, or nothing.
    pub fn was_removed(&self) -> bool {
        let both = Stat::of_open(self.handle.file()).and_then(|then| Ok((then, Stat::of(self.path())?)));
        !both.is_ok_and(|(then, now)| then.stamp.is_same_file(&now.stamp))
    }
}

/// What in a result matters to the environment of its dependants.
#[derive(Default)]
pub struct Layout {
    pub has_folders: bool,
    pub has_bin: bool,
    pub has_include: bool,
    pub pkg_config: Vec<String>,
    /// Its files in `lib/` and `lib64/` that a linker can take.
    pub libraries: Vec<String>,
    /// Its shared libraries in those folders and in multiarch ones, under each of their names.
    pub shared_libraries: Vec<String>,
}

impl Layout {
    /// `path` is one in a result.
    pub fn is_shared_library(path: &str) -> bool {
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        let is_multiarch =
            folder.strip_prefix("lib/").is_some_and(|rest| rest.contains("-linux-") && !rest.contains('/'));
        (matches!(folder, "lib" | "lib64") || is_multiarch) && (name.ends_with(".so") || name.contains(".so."))
    }
}

impl Workspace {
    pub fn preload_mirrors(&self) {
        self.mirrors.preload();
    }

    /// The result that kiln last put in `out/NAME`, without a look at the disk.
    pub fn last_placed(&self, node: &str) -> Option<Digest> {
        match self.journal.get(node)? {
            Holding::Finished(digest) => Some(digest),
            Holding::Unfinished => None,
        }
    }

    /// Whether `out/NAME` holds a result other than this one, or part of one.
    pub fn holds_other(&self, node: &str, result: Digest) -> bool {
        self.journal.get(node).is_some_and(|holding| holding != Holding::Finished(result))
    }

    /// How `out/NAME` compares with this result.
    pub fn condition(&self, node: &str, result: Digest) -> Result<Condition> {
        let mirror = (self.last_placed(node) == Some(result)).then(|| self.mirrors.get(node)).flatten();
        let Some(mut mirror) =
            mirror.filter(|mirror| mirror.tree == result && !mirror.has_moved(self.project.as_str()))
        else {
            return Ok(Condition::Different);
        };
        let survey = mirror.survey(&self.result_folder(node), self);
        if survey.renewed || survey.rewritten {
            self.mirrors.note(node, &mirror)?;
        }
        Ok(match (survey.is_intact(), survey.rewritten) {
            (false, _) => Condition::Different,
            (true, true) => Condition::Rewritten,
            (true, false) => Condition::Untouched,
        })
    }

    pub fn layout(&self, node: &str) -> Layout {
        let mirror = self.mirrors.get(node).unwrap_or_default();
        let has = |name: &[u8]| mirror.position(name).is_some();
        let mut layout = Layout { has_bin: has(b"bin"), has_include: has(b"include"), ..Layout::default() };
        for placed in mirror.entries.iter().skip(1) {
            let Ok(path) = str::from_utf8(&placed.path) else { continue };
            layout.shared_libraries.extend(Layout::is_shared_library(path).then(|| path.to_owned()));
            layout.has_folders |= placed.kind == Kind::Folder;
            match path.split_once('/') {
                Some(("lib" | "lib64" | "share", rest))
                    if rest.ends_with("pkgconfig") && rest.matches('/').count() <= 1 =>
                {
                    layout.pkg_config.push(path.to_owned())
                }
                Some(("lib" | "lib64", name))
                    if name.starts_with("lib")
                        && !name.contains('/')
                        && (name.ends_with(".so") || name.ends_with(".a")) =>
                {
                    layout.libraries.push(path.to_owned());
                }
                _ => {}
            }
        }
        layout
    }

    /// Rescues a person's changes and marks the result unfinished. `guess` is what an unknown folder may hold.
    fn open_for_writing(&self, node: &str, guess: &Tree) -> Result<(Mirror, Survey)> {
        let folder = self.result_folder(node);
        if self.journal.get(node) == Some(Holding::Unfinished) {
            self.trash.take(&folder)?;
        }
        let is_there = folder.symlink_metadata().is_ok();
        let mut mirror = self.mirrors.get(node).unwrap_or_else(|| {
            let entries =
                guess.entries().iter().filter(|_| is_there).map(|entry| Placed::expected(&entry.path, &entry.item));
            Mirror {
                entries: [Placed::expected(b"", &Item::Folder)].into_iter().chain(entries).collect(),
                ..Mirror::default()
            }
        });
        let survey = match is_there {
            true => mirror.survey(&folder, self),
            false => Survey { found: vec![Found::Missing; mirror.entries.len()], ..Survey::default() },
        };
        self.rescue(node, &folder, &mirror, &survey, &survey.strangers)?;
        self.journal.put(node, &Holding::Unfinished)?;
        Ok((mirror, survey))
    }

    fn finish(&self, node: &str, mirror: &Mirror) -> Result<()> {
        self.mirrors.put(node, mirror)?;
        self.journal.put(node, &Holding::Finished(mirror.tree))
    }

    pub fn restore(&self, node: &str, digest: Digest, tree: &Tree, store: &Store) -> Result<()> {
        let (old, survey) = self.open_for_writing(node, tree)?;
        let mirror =
            self.sync(&self.result_folder(node), (&old, &survey), (digest, tree), Purpose::Result, &store.reader())?;
        self.finish(node, &mirror)
    }

    /// Makes `out/NAME` a link to another result. `digest` names that state for [`Workspace::condition`].
    pub fn link(&self, node: &str, target: &str, digest: Digest) -> Result<()> {
        let folder = self.result_folder(node);
        self.open_for_writing(node, &Tree::default())?;
        self.trash.take(&folder)?;
        fs_err::os::unix::fs::symlink(target, &folder)?;
        let placed = Placed { stamp: Stat::of(&folder)?.stamp, ..Placed::expected(b"", &Item::Link(target.into())) };
        self.finish(node, &Mirror { tree: digest, project: self.project.to_string(), entries: vec![placed] })
    }

    /// Leaves `out/NAME` empty.
    pub fn begin(&self, node: &str) -> Result<Filling> {
        let folder = self.result_folder(node);
        let (old, survey) = self.open_for_writing(node, &Tree::default())?;
        // Removing a folder is slow, so a small flat one is emptied instead.
        if survey.found[0] == Found::Intact && old.entries[0].kind == Kind::Folder && old.entries.len() <= 8 {
            disk::children(&folder).try_for_each(|path| self.trash.take(&path))?;
        } else {
            self.trash.take(&folder)?;
            make_folder(&folder)?;
        }
        Ok(Filling { handle: fs_err::File::open(&folder)?, started: Stamp::now() })
    }

    /// Stores what is in `out/NAME` and marks it finished.
    pub fn capture(&self, node: &str, filling: &Filling, store: &Store, inspect: Inspect) -> Result<Captured> {
        let started = filling.started;
        let before = self.mirrors.get(node).unwrap_or_default();
        let similar = (before.entries.len() > 8).then(|| store.tree(before.tree).ok()).flatten();
        let writer = store.writer(similar.as_ref())?;
        let (tree, entries) =
            self.capture_folder(&self.result_folder(node), &writer, inspect, Some(Times { before: &before, started }))?;
        writer.finish()?;
        let digest = store.put_tree(&tree)?;
        let mut mirror = Mirror { tree: digest, project: self.project.to_string(), entries };
        mirror.trust_settled();
        self.finish(node, &mirror)?;
        Ok(Captured { digest, tree })
    }

    /// Stores a finished result once more, for a cache that has lost it. The folder is left as it is.
    pub fn store_again(&self, node: &str, store: &Store, inspect: Inspect) -> Result<Digest> {
        let writer = store.writer(None)?;
        let tree = self.read_folder(&self.result_folder(node), &writer, inspect)?;
        writer.finish()?;
        store.put_tree(&tree)
    }

    /// Moves what a failed run left out of the way. Returns where, unless there was nothing.
    pub fn set_aside(&self, node: &str) -> Result<Option<PathBuf>> {
        if self.journal.get(node) != Some(Holding::Unfinished) {
            return Ok(None);
        }
        let (folder, aside) = (self.result_folder(node), self.own("failed").join(node));
        let has_files = disk::children(&folder).next().is_some();
        if has_files {
            self.trash.take(&aside)?;
            disk::with_parents(&aside, || fs_err::rename(&folder, &aside))?;
        }
        self.remove(node)?;
        Ok(has_files.then_some(aside))
    }

    /// Removes `out/NAME`, but remembers its file times for the day that it comes back.
    pub fn remove(&self, node: &str) -> Result<()> {
        self.open_for_writing(node, &Tree::default())?;
        self.trash.take(&self.result_folder(node))?;
        self.journal.remove(node)
    }

    /// Removes a node's result, log, failed output and work folders.
    pub fn clean(&self, node: &str) -> Result<()> {
        if self.journal.get(node).is_some() {
            self.remove(node)?;
        }
        self.mirrors.remove(node)?;
        self.clean_work(node)?;
        self.trash.take(&self.own("failed").join(node))?;
        disk::remove(&Self::log_file(&self.project, node))
    }

    /// Every name that kiln keeps something for, whether or not the pipeline still has such a node.
    pub fn known_names(&self) -> Vec<String> {
        let folders = ["work", "parked", "failed"].into_iter().flat_map(|area| disk::children(&self.own(area)));
        let mut names: Vec<String> = folders.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect();
        names.extend(self.journal.keys().iter().chain(&self.mirrors.keys()).map(ToString::to_string));
        names.sort_unstable();
        names.dedup();
        names
    }
}
