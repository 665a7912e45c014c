//! The project's files and its `out/` folder. It knows trees and folders, and nothing of graphs or commands.
//!
//! kiln's own files are in `out/.kiln/`:
//!
//! | path | holds |
//! |---|---|
//! | `state/` | ledgers and the graph's snapshot; losing them costs time, never correctness |
//! | `work/`, `parked/`, `scratch/` | work folders: current, previous, and shared by simple nodes |
//! | `logs/`, `failed/` | each node's last log, and the output of one that failed |
//! | `rescued/` | files that a person changed in a result or a source copy |
//! | `trash/` | folders that are being deleted |

mod capture;
pub mod elf;
mod hashes;
mod inputs;
mod ledger;
mod mirror;
mod packed;
mod relocate;
mod results;
mod scrub;
mod stamp;
mod sync;
mod trash;
mod work;

pub use capture::{Captured, HoldsSecret, Inspect};
pub use inputs::Scan;
pub use ledger::Ledger;
pub use results::{Condition, Filling, Layout};
pub use scrub::scrub;
pub use stamp::{Kind, Stamp, Stat};
pub use work::{Scratch, SourceCopy, WorkFolder};

use crate::disk;
use crate::model::plan::PROJECT;
use crate::model::{Digest, Listener, Misuse};
use anyhow::{Context, Result, bail};
use camino::{Utf8Path, Utf8PathBuf};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// Changes whenever a file under `state/` would be misread by the code of another version.
const STATE_FORMAT: &str = "state/1";

pub struct Workspace {
    project: Utf8PathBuf,
    /// Relative paths are looked up from here, which spares the kernel the way down to it. Threads that shared one
    /// handle would fight over its count of users. There is none if the project is the current folder.
    project_handles: Vec<std::fs::File>,
    out: PathBuf,
    /// The cache's real path, which is never part of an input.
    cache: PathBuf,
    lock: Option<std::fs::File>,
    listener: Arc<dyn Listener>,
    relocator: relocate::Relocator,
    hashes: Ledger<(Stamp, Digest)>,
    journal: Ledger<results::Holding>,
    mirrors: Ledger<mirror::Mirror>,
    imports: Ledger<Digest>,
    idle_scratch: Mutex<work::ScratchPool>,
    trash: trash::Trash,
}

impl Workspace {
    /// For looking only: nothing is created, locked or written.
    pub fn inspect(project: &Utf8Path, cache: &Path, listener: Arc<dyn Listener>) -> Result<Workspace> {
        Self::new(project, cache, listener, None)
    }

    /// Creates `out/` if need be, and waits for any other build in this checkout.
    pub fn claim(project: &Utf8Path, cache: &Path, listener: Arc<dyn Listener>) -> Result<Workspace> {
        let out = project.as_std_path().join("out");
        if !out.join(".kiln").is_dir() || out.is_symlink() {
            let is_foreign = |path: PathBuf| !path.ends_with(".kiln") && !path.ends_with("lost+found");
            // `.kiln` is looked for again last, since a build that started just now may have made it meanwhile.
            if out.is_symlink()
                || out.is_file()
                || (disk::children(&out).any(is_foreign) && !out.join(".kiln").is_dir())
            {
                bail!(Misuse(format!(
                    "{} was not made by kiln, which puts its results there; move it away",
                    out.display()
                )));
            }
            fs_err::create_dir_all(out.join(".kiln"))?;
        }
        // It holds logs, and copies of the user's files without their modes.
        crate::store::restrict(&out.join(".kiln"));
        let lock = disk::lock_file(&out.join(".kiln/lock"))?;
        if lock.try_lock().is_err() {
            listener.note(None, "waiting for another kiln command in this checkout to finish");
            lock.lock()?;
        }
        if !out.join(".gitignore").metadata().is_ok_and(|metadata| metadata.len() > 0) {
            fs_err::write(out.join(".gitignore"), "*\n")?;
        }
        Self::new(project, cache, listener, Some(lock))
    }

    fn new(
        project: &Utf8Path,
        cache: &Path,
        listener: Arc<dyn Listener>,
        lock: Option<std::fs::File>,
    ) -> Result<Workspace> {
        let out = project.as_std_path().join("out");
        let state = |name| Self::state_file(project, name);
        let writable = lock.is_some();
        let is_here = std::env::current_dir().is_ok_and(|here| here == project.as_std_path());
        let handles = (0..if is_here { 0 } else { 4 }).map(|_| std::fs::File::open(project));
        Ok(Workspace {
            project: project.to_owned(),
            project_handles: handles.collect::<Result<_, _>>().with_context(|| format!("cannot open {project}"))?,
            cache: cache.canonicalize().unwrap_or_else(|_| cache.to_owned()),
            relocator: relocate::Relocator::new(project.as_str()),
            hashes: Ledger::new(state("hashes"), writable),
            journal: Ledger::new(state("journal"), writable),
            mirrors: Ledger::new(state("mirrors"), writable),
            imports: Ledger::new(state("imports"), writable),
            idle_scratch: Mutex::default(),
            trash: trash::Trash::new(out.join(".kiln/trash")),
            out,
            lock,
            listener,
        })
    }

    pub fn state_file(project: &Utf8Path, name: &str) -> PathBuf {
        project.join(format!("out/.kiln/{STATE_FORMAT}/{name}")).into()
    }

    pub fn log_file(project: &Utf8Path, node: &str) -> PathBuf {
        project.join(format!("out/.kiln/logs/{node}.log")).into()
    }

    /// A ledger for another module's use.
    pub fn ledger<V>(&self, name: &str) -> Ledger<V> {
        Ledger::new(Self::state_file(&self.project, name), self.lock.is_some())
    }

    pub fn project(&self) -> &Utf8Path {
        &self.project
    }

    /// Whether it may be written to.
    pub fn is_claimed(&self) -> bool {
        self.lock.is_some()
    }

    /// Whether `out/` is still the folder that was claimed. `git clean` can remove it under a build.
    pub fn is_still_held(&self) -> bool {
        let held = self.lock.as_ref().and_then(|lock| Stat::of_open(lock).ok());
        held.zip(Stat::of(&self.own("lock")).ok()).is_some_and(|(held, now)| held.stamp.is_same_file(&now.stamp))
    }

    pub fn cache(&self) -> &Path {
        &self.cache
    }

    pub fn result_folder(&self, node: &str) -> PathBuf {
        self.out.join(node)
    }

    /// A path under `out/.kiln/`.
    pub fn own(&self, path: impl AsRef<Path>) -> PathBuf {
        self.out.join(".kiln").join(path)
    }

    /// A plan's text, with the project's real path in it.
    pub fn locate(&self, text: &str) -> String {
        text.replace(PROJECT, self.project.as_str())
    }

    /// A path as messages give it: relative to the current folder if it lies below that.
    pub fn shown(path: &Path) -> String {
        let here = std::env::current_dir().unwrap_or_default();
        path.strip_prefix(here).unwrap_or(path).display().to_string()
    }

    /// Saves what is still in memory, and waits for folders that are being deleted.
    pub fn settle(&self) -> Result<()> {
        self.trash.wait();
        self.hashes.save()?;
        self.journal.save()?;
        self.mirrors.save()?;
        self.imports.save()
    }
}
