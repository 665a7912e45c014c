//! Puts a record's questions to this machine again.

use super::find_in;
use crate::model::{Bytes, Digest, Fact, Hasher, Map, Probe, Seen, Selection};
use crate::workspace::{Kind, Workspace};
use crate::{linux, parallel};
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::sync::RwLock;

pub struct Host<'a> {
    workspace: &'a Workspace,
    /// The caller's `PATH`, without relative entries and those in `out/`.
    search_path: Vec<PathBuf>,
    ignored: Selection,
    /// The remote workers that this build names.
    pool: Option<String>,
    /// Each question is answered once a build.
    answers: RwLock<Map<Probe, Seen>>,
}

impl<'a> Host<'a> {
    /// `ignored` is the pipeline's `host.ignore`.
    pub fn new(workspace: &'a Workspace, ignored: &[String], pool: Option<String>) -> Result<Host<'a>> {
        let out = workspace.project().join("out");
        let mut search_path: Vec<PathBuf> = Vec::new();
        for folder in
            std::env::split_paths(&std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into()))
        {
            let folder: PathBuf = folder.components().collect();
            if folder.is_absolute() && !folder.starts_with(&out) && !search_path.contains(&folder) {
                search_path.push(folder);
            }
        }
        Ok(Host { workspace, search_path, ignored: Selection::new(ignored)?, pool, answers: RwLock::default() })
    }

    pub fn workspace(&self) -> &'a Workspace {
        self.workspace
    }

    pub fn search_path(&self) -> &[PathBuf] {
        &self.search_path
    }

    pub fn first_hit(&self, name: &Bytes) -> Option<PathBuf> {
        find_in(&self.search_path, name.as_path())
    }

    /// Whether `host.ignore` covers what the probe looks at.
    pub fn ignores(&self, probe: &Probe) -> bool {
        if self.ignored.included.is_empty() {
            return false;
        }
        let path = match probe {
            Probe::Search(name) | Probe::Location(name) => self.first_hit(name).map(|hit| Bytes::from(hit.as_path())),
            _ => probe.path().cloned(),
        };
        let Some(path) = path else { return false };
        let real = path.as_path().is_absolute().then(|| path.as_path().canonicalize().ok()).flatten();
        self.ignored.covers(&path) || real.is_some_and(|real| self.ignored.covers(&Bytes::from(real.as_path())))
    }

    /// The facts that no longer hold, each with what is seen now.
    pub fn broken<'f>(&self, facts: &'f [Fact]) -> Vec<(&'f Fact, Seen)> {
        let now: Vec<Seen> = parallel::map(facts, 2 * parallel::MANY, |fact| self.answer(&fact.probe));
        facts.iter().zip(now).filter(|(fact, now)| fact.seen != *now && !self.ignores(&fact.probe)).collect()
    }

    /// A broken fact in words, with the file that a search along `PATH` finds.
    pub fn describe(&self, fact: &Fact, now: Seen) -> String {
        let hit = match &fact.probe {
            Probe::Pool(name) => return format!("its cached result is for the remote workers `{name}`"),
            Probe::Search(name) | Probe::Location(name) => {
                self.first_hit(name).map(|hit| format!(" ({})", hit.display()))
            }
            _ => None,
        };
        format!("{}{} {}", fact.probe, hit.unwrap_or_default(), fact.seen.became(now))
    }

    /// Call it when something may have changed the machine.
    pub fn forget_answers(&self) {
        self.answers.write().unwrap().clear();
    }

    fn answer(&self, probe: &Probe) -> Seen {
        if let Some(seen) = self.answers.read().unwrap().get(probe) {
            return *seen;
        }
        let seen = self.observe(probe);
        self.answers.write().unwrap().insert(probe.clone(), seen);
        seen
    }

    /// Looks now, whatever was seen earlier in this build.
    pub fn observe(&self, probe: &Probe) -> Seen {
        let project = self.workspace.project().as_std_path();
        let text = |path: &Path| Seen::Text(Digest::of(&Bytes::from(path)));
        match probe {
            Probe::Path(path) => self.at(path.as_path()),
            Probe::Search(name) => self.first_hit(name).map_or(Seen::Absent, |hit| self.at(&hit)),
            Probe::Location(name) => {
                self.first_hit(name).and_then(|hit| hit.canonicalize().ok()).map_or(Seen::Absent, |real| text(&real))
            }
            Probe::Upward(name) => project
                .ancestors()
                .skip(1)
                .map(|above| self.at(&name.under(above)))
                .find(|seen| *seen != Seen::Absent)
                .unwrap_or(Seen::Absent),
            Probe::Link(path) => {
                path.under(project).read_link().map_or(Seen::Absent, |target| match target.strip_prefix(project) {
                    Ok(within) => text(&Path::new(crate::model::plan::PROJECT).join(within)),
                    Err(_) => text(&target),
                })
            }
            Probe::Listing(path) => self.listing(&path.under(project)),
            Probe::Pool(name) if self.pool.as_ref() == Some(name) => Seen::Other,
            Probe::Pool(_) => Seen::Absent,
            Probe::Cpu => Seen::Text(Digest::of(linux::cpu_features().as_bytes())),
        }
    }

    fn at(&self, path: &Path) -> Seen {
        let Ok(stat) = self.workspace.stat(path, true) else { return Seen::Absent };
        match stat.kind {
            Kind::Folder => Seen::Folder,
            Kind::File | Kind::Executable => self
                .workspace
                .hash(path, stat.stamp)
                .map_or(Seen::Other, |digest| Seen::File { digest, executable: stat.kind == Kind::Executable }),
            Kind::Link | Kind::Special => Seen::Other,
        }
    }

    fn listing(&self, folder: &Path) -> Seen {
        let Ok(entries) = std::fs::read_dir(folder) else { return Seen::Absent };
        let shown = entries.flatten().filter(|entry| !self.workspace.is_never_input(&entry.path()));
        // A listing gives each entry's type too, and programs go by it.
        let mut names: Vec<_> =
            shown.map(|entry| (entry.file_name(), entry.file_type().is_ok_and(|kind| kind.is_dir()))).collect();
        names.sort_unstable();
        let mut hasher = Hasher::default();
        for (name, is_folder) in names {
            hasher.field(name.as_encoded_bytes()).field([u8::from(is_folder)]);
        }
        Seen::Text(hasher.finish())
    }
}
