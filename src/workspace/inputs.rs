//! Finds and hashes the user's files: a node's `inputs`, and folders that serve as a source.

use super::{Kind, Stamp, Stat, Workspace};
use crate::model::{Bytes, Digest, Entry, File, Folder, Hasher, Item, MissingInput, Pattern, Place, Selection, Tree};
use crate::parallel;
use anyhow::{Context, Result, bail};
use std::path::{Path, PathBuf};

/// The user's files at one moment. Their content is not stored.
#[derive(Default)]
pub struct Scan {
    pub tree: std::sync::Arc<Tree>,
    pub digest: Digest,
    /// It has a file that only git's index keeps from being ignored.
    pub needs_index: bool,
    /// Of each file and link, in the tree's order.
    stamps: Box<[Stamp]>,
}

impl Scan {
    /// A path that differs from an earlier scan, or was written to since even if it reads the same.
    pub fn disturbed_since(&self, earlier: &Scan) -> Option<Bytes> {
        let changed = self.tree.changes_from(&earlier.tree).map(|(path, _)| path).next();
        let stamped = self.tree.entries().iter().filter(|entry| !matches!(entry.item, Item::Folder));
        let mut pairs = stamped.zip(self.stamps.iter().zip(&earlier.stamps));
        changed.or_else(|| pairs.find(|(_, (now, then))| now != then).map(|(entry, _)| &entry.path)).cloned()
    }

    /// `found` is sorted by path.
    fn new(found: Vec<Option<(Entry, Stamp)>>) -> Scan {
        let mut stamps = Vec::with_capacity(found.len());
        stamps.extend(
            found.iter().flatten().filter(|(entry, _)| !matches!(entry.item, Item::Folder)).map(|(_, stamp)| *stamp),
        );
        // In this form the entries stay where they are in memory.
        let tree = Tree::new(found.into_iter().filter_map(|found| Some(found?.0)).collect());
        Scan { digest: tree.digest(), tree: tree.into(), needs_index: false, stamps: stamps.into() }
    }
}

impl Workspace {
    /// Paths in the tree are as the patterns give them, so usually relative to the project.
    pub fn scan_inputs(&self, patterns: &[String]) -> Result<Scan> {
        let selection = Selection::new(patterns)?;
        let mut paths = Vec::new();
        for pattern in &selection.included {
            let before = paths.len();
            self.find(pattern, &selection, &mut paths)?;
            if paths.len() == before {
                bail!(missing(
                    &pattern.text,
                    format!("the input `{}` matches no file; paths start at {}", pattern.text, self.project)
                ));
            }
        }
        paths.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        paths.dedup_by(|a, b| a.0 == b.0);
        let found: Result<_> =
            parallel::map(&paths, parallel::MANY, |(path, stat)| self.describe(path, path.as_path(), *stat, true));
        Ok(Scan::new(found?))
    }

    /// Adds the paths that a pattern covers, each with its stat if that had to be taken.
    fn find(&self, pattern: &Pattern, selection: &Selection, paths: &mut Vec<(Bytes, Option<Stat>)>) -> Result<()> {
        let base = Bytes::from(pattern.base.as_str());
        let Ok(stat) = self.stat(base.as_path(), false) else { return Ok(()) };
        let leads_to_folder = || self.stat(base.as_path(), true).is_ok_and(|end| end.kind == Kind::Folder);
        if stat.kind != Kind::Folder && !(stat.kind == Kind::Link && leads_to_folder()) {
            paths.extend((!pattern.has_wildcard() && !selection.excludes(&base)).then_some((base, Some(stat))));
            return Ok(());
        }
        let root = fs_err::canonicalize(base.under(self.project.as_std_path()))?;
        let named = |path: &Path| Bytes::join(&base, &Bytes::from(path.strip_prefix(&root).unwrap_or(path)));
        let mut walk = walkdir::WalkDir::new(&root).into_iter();
        while let Some(entry) = walk.next() {
            let entry = entry?;
            let path = named(entry.path());
            let is_left_out = (entry.depth() > 0 && self.is_never_input(entry.path())) || selection.excludes(&path);
            if entry.file_type().is_dir() && (is_left_out || !pattern.reaches_into(&path)) {
                walk.skip_current_dir();
            }
            if !is_left_out && pattern.covers(&path) {
                paths.push((path, None));
            }
        }
        Ok(())
    }

    /// Paths in the tree are relative to the folder.
    pub fn scan_folder(&self, folder: &Folder) -> Result<Scan> {
        let root = self.folder_path(folder)?;
        let mut walk = ignore::WalkBuilder::new(&root);
        walk.standard_filters(false).git_ignore(folder.gitignore).require_git(false);
        let (out, cache) = (self.out.clone(), self.cache.clone());
        walk.filter_entry(move |entry| !is_never_input(entry.path(), &out, &cache));
        let (mut paths, mut has_rules) = (Vec::new(), false);
        for entry in walk.build() {
            let entry = entry?;
            // Asked of the folder, since such a file may well ignore itself.
            has_rules = has_rules
                || (folder.gitignore
                    && entry.file_type().is_some_and(|kind| kind.is_dir())
                    && entry.path().join(".gitignore").exists());
            paths.extend((entry.depth() > 0).then(|| entry.into_path()));
        }
        paths.sort_unstable_by(by_text);
        let tracked = if has_rules { self.tracked_but_ignored(folder, &root, &paths) } else { Vec::new() };
        let needs_index = !tracked.is_empty();
        if needs_index {
            paths.extend(tracked);
            paths.sort_by(by_text);
            paths.dedup();
        }
        let within = |path: &Path| {
            Bytes::from(
                Bytes::inside(root.as_os_str().as_encoded_bytes(), path.as_os_str().as_encoded_bytes())
                    .unwrap_or_default(),
            )
        };
        let found: Result<_> =
            parallel::map(&paths, parallel::MANY, |path| self.describe(&within(path), path, None, false));
        drop(paths);
        Ok(Scan { needs_index, ..Scan::new(found?) })
    }

    /// The files below `root` that git tracks and the walk left out. `walked` is sorted by text.
    fn tracked_but_ignored(&self, folder: &Folder, root: &Path, walked: &[PathBuf]) -> Vec<PathBuf> {
        if !root.ancestors().any(|above| above.join(".git").exists()) {
            return Vec::new();
        }
        let mut tracked = tracked_by_git(root).unwrap_or_else(|| {
            self.listener
                .note(None, &format!("git cannot list {}, so all that is ignored there is left out", folder.path));
            Vec::new()
        });
        tracked.retain(|path| {
            walked.binary_search_by(|other| by_text(other, path)).is_err()
                && !path.ancestors().take_while(|above| *above != root).any(|above| self.is_never_input(above))
                && path.parent().is_some_and(|above| above.canonicalize().is_ok_and(|real| real == above))
                && path.symlink_metadata().is_ok()
        });
        tracked
    }

    /// Whether an absolute path is one that no folder input includes.
    pub fn is_never_input(&self, path: &Path) -> bool {
        is_never_input(path, &self.out, &self.cache)
    }

    /// The real path of a source folder.
    pub fn folder_path(&self, folder: &Folder) -> Result<PathBuf> {
        let path = match (folder.path.strip_prefix("~/"), std::env::home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => self.project.as_std_path().join(&folder.path),
        };
        let real = path.canonicalize().ok().filter(|real| real.is_dir());
        let real = real.ok_or_else(|| {
            missing(&folder.path, format!("there is no folder `{}`; paths start at {}", folder.path, self.project))
        })?;
        if real.starts_with(&self.out) {
            bail!(missing(
                &folder.path,
                format!("{} is inside out/; name the node that makes it instead", real.display())
            ));
        }
        Ok(real)
    }

    /// With `through_links`, a link to a file counts by that file's content as well as by its target.
    fn describe(
        &self,
        name: &Bytes,
        path: &Path,
        stat: Option<Stat>,
        through_links: bool,
    ) -> Result<Option<(Entry, Stamp)>> {
        let context = || format!("cannot read {}", path.display());
        let file = |digest, size, kind| {
            Item::File(File {
                digest,
                size,
                executable: kind == Kind::Executable,
                relocatable: false,
                place: Place::Nowhere,
                pointers: None,
            })
        };
        let stat = match stat.map_or_else(|| self.stat(path, false), Ok) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            stat => stat.with_context(context)?,
        };
        let (item, stamp) = match stat.kind {
            Kind::Special => return Ok(None),
            Kind::Folder => (Item::Folder, stat.stamp),
            Kind::File | Kind::Executable => {
                (file(self.hash(path, stat.stamp).with_context(context)?, stat.stamp.size, stat.kind), stat.stamp)
            }
            Kind::Link => {
                let target = Bytes::from(fs_err::read_link(self.project.as_std_path().join(path))?.as_path());
                match self.stat(path, true) {
                    Ok(end) if through_links && end.kind.is_file() => {
                        let content = self.hash(path, end.stamp).with_context(context)?;
                        (
                            file(Hasher::default().field(&*target).digest(&content).finish(), end.stamp.size, end.kind),
                            end.stamp,
                        )
                    }
                    _ => (Item::Link(target), stat.stamp),
                }
            }
        };
        Ok(Some((Entry { path: name.clone(), item }, stamp)))
    }
}

/// git ignores no file that it tracks, and many projects track some that their `.gitignore` matches.
fn tracked_by_git(folder: &Path) -> Option<Vec<PathBuf>> {
    let mut git = std::process::Command::new("git");
    git.current_dir(folder).env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    // In CI the checkout is often another user's. Without a monitor, listing runs nothing that its settings name.
    git.args(["-c", "safe.directory=*", "-c", "core.fsmonitor=false", "ls-files", "-z", "--recurse-submodules"]);
    let listing = crate::linux::ask(&mut git).ok().filter(|answer| answer.status.success())?.stdout;
    let paths = listing.split(|&byte| byte == 0).filter(|path| !path.is_empty());
    Some(paths.map(|path| Bytes::from(path).under(folder)).collect())
}

fn by_text<P: AsRef<Path>>(a: &P, b: &P) -> std::cmp::Ordering {
    a.as_ref().as_os_str().cmp(b.as_ref().as_os_str())
}

fn is_never_input(path: &Path, out: &Path, cache: &Path) -> bool {
    let [(folder, name), (project, _)] = [path, out].map(|path| Bytes::split(path.as_os_str().as_encoded_bytes()));
    matches!(name, b".git" | b"__pycache__")
        || (folder == project && matches!(name, b"out" | b"kiln.lock"))
        || path.as_os_str() == cache.as_os_str()
}

/// The caller knows the node, and fills it in.
fn missing(written: &str, message: String) -> MissingInput {
    MissingInput { node: String::new(), written: written.to_owned(), message }
}
