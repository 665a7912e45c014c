//! Turns what an observer saw into facts, once the command has ended.

use super::observer::{Observer, Sight};
use super::zones::Zone;
use super::{left_out, resolve};
use crate::exec::{Environment, Host};
use crate::model::{Bytes, Fact, Probe, Seen, Set};
use crate::parallel;
use crate::workspace::Kind;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// What one command was seen to do.
#[derive(Default)]
pub struct Trace {
    pub facts: Vec<Fact>,
    /// What it used of its source and dependencies.
    pub uses: Vec<Use>,
    /// Why its result must not be cached.
    pub uncacheable: Option<String>,
    /// A node that it does not depend on, and the file that it opened there.
    pub missing_edge: Option<(String, Bytes)>,
    /// What kiln did not let it do.
    pub refusals: Vec<String>,
    /// Something that it left on the machine, outside its own folders.
    pub litter: Option<Bytes>,
}

/// A fact about the source copy or a dependency, which decides whether a work folder is still good.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Use {
    pub fact: Fact,
    /// Otherwise only its being there mattered: a configure step checks for every source file and reads none.
    is_opened: bool,
}

impl Use {
    fn look(probe: &Probe, is_opened: bool, host: &Host) -> Seen {
        match probe {
            Probe::Path(path) if !is_opened => match host.workspace().stat(path.as_path(), true) {
                Ok(stat) if stat.kind == Kind::Folder => Seen::Folder,
                Ok(_) => Seen::Other,
                Err(_) => Seen::Absent,
            },
            _ => host.observe(probe),
        }
    }

    /// The first of `uses` that no longer holds, with what is seen now.
    pub fn first_broken<'u>(uses: &'u [Use], host: &Host) -> Option<(&'u Fact, Seen)> {
        let now: Vec<Seen> =
            parallel::map(uses, 4 * parallel::MANY, |used| Use::look(&used.fact.probe, used.is_opened, host));
        uses.iter().map(|used| &used.fact).zip(now).find(|(fact, now)| fact.seen != *now)
    }
}

impl Observer<'_> {
    /// With `only_misses`, [`Trace::uses`] has just the paths that were looked for in vain.
    pub fn conclude(mut self, only_misses: bool) -> Trace {
        let host = self.host;
        let mut sights = std::mem::take(&mut self.sights);
        let surroundings = Surroundings::new(host);
        // What it then made itself is no input, unless it had read what was there before.
        sights.retain(|probe, sight| {
            let is_own = self.is_created(&sight.real) && !(sight.is_opened && sight.stamp.is_some());
            !is_own && !surroundings.cover(probe, sight) && !host.ignores(probe)
        });
        let sights: Vec<(Probe, Sight)> = sights.into_iter().collect();
        // Hashed first and compared second, so that a change in between is caught too.
        let seen: Vec<(Seen, bool)> = parallel::map(&sights, 2 * parallel::MANY, |(probe, sight)| {
            let seen = as_met(probe, sight, host).unwrap_or_else(|| host.observe(probe));
            (seen, is_unchanged(probe, sight, seen, host))
        });
        if let Some(((probe, _), _)) = sights.iter().zip(&seen).find(|(_, (_, is_unchanged))| !is_unchanged) {
            self.spoil(|| format!("{probe} changed while it ran"));
        }
        let mut found: Vec<Found> = sights
            .into_iter()
            .zip(seen)
            .map(|((probe, sight), (seen, _))| Found { fact: Fact { probe, seen }, real: sight.real })
            .collect();
        let searches = self.searches(&mut found, &surroundings);
        let others = self.upward_searches(&mut found).into_iter().chain(self.uses_cpu.then_some(Probe::Cpu));
        drop_implied_folders(&mut found);
        let general = searches.into_iter().chain(others.map(|probe| Fact { seen: host.observe(&probe), probe }));
        let general = general.filter(|fact| !host.ignores(&fact.probe));
        let facts = general.chain(found.into_iter().map(|found| found.fact)).collect();

        let covered = self
            .covered
            .iter()
            .filter(|(_, sight)| (sight.kind.is_none() || !only_misses) && !self.is_created(&sight.real));
        let covered: Vec<(&Probe, bool)> = covered.map(|(probe, sight)| (probe, sight.is_opened)).collect();
        let uses = parallel::map(&covered, 4 * parallel::MANY, |&(probe, is_opened)| Use {
            fact: Fact { probe: probe.clone(), seen: Use::look(probe, is_opened, host) },
            is_opened,
        });
        let is_litter = |path: &&Vec<u8>| {
            self.bounds.zone(path) == Zone::Host && !left_out::is_left_out(path) && resolve::as_path(path).is_file()
        };
        let litter = self.created.iter().filter(is_litter).min().cloned().map(Bytes);
        let Observer { uncacheable, missing_edge, refusals, .. } = self;
        Trace { facts, uses, uncacheable, missing_edge, refusals, litter }
    }

    /// Replaces the steps of each search along `PATH` by the search, so that another `PATH` can still hit.
    fn searches(&self, found: &mut Vec<Found>, surroundings: &Surroundings) -> Vec<Fact> {
        let real_hit = |name: &Bytes| Some(Bytes::from(self.host.first_hit(name)?.canonicalize().ok()?.as_path()));
        let hits: crate::model::Map<&[u8], Option<Bytes>> =
            self.searched.iter().map(|name| (&name[..], real_hit(name))).collect();
        found.retain(|Found { fact, real }| {
            let Probe::Path(path) = &fact.probe else { return true };
            let (folder, name) = Bytes::split(path);
            let is_step = |hit: &Option<Bytes>| fact.seen == Seen::Absent || hit.as_deref() == Some(real);
            !(surroundings.path_folders.contains(folder) && hits.get(name).is_some_and(is_step))
        });
        let mut facts = Vec::new();
        for (name, hit) in hits {
            let seen = hit.clone().map_or(Seen::Absent, |hit| self.host.observe(&Probe::Path(hit)));
            facts.push(Fact { probe: Probe::Search(name.into()), seen });
            // The same launcher in another installation would use that one's files.
            let prefix = hit
                .as_ref()
                .map(|hit| Bytes::split(Bytes::split(hit).0).0)
                .filter(|prefix| !matches!(*prefix, b"" | b"/usr"));
            let is_used = |prefix| {
                found.iter().any(|other| {
                    other.fact.probe.is_about_host()
                        && matches!(other.fact.seen, Seen::File { .. })
                        && Bytes::inside(prefix, &other.real).is_some()
                })
            };
            let location = prefix.is_some_and(is_used).then(|| Probe::Location(name.into()));
            facts.extend(location.map(|probe| Fact { seen: self.host.observe(&probe), probe }));
        }
        facts
    }

    /// A name that was tried in the project and in the folders above it is searched again from any checkout.
    fn upward_searches(&self, found: &mut Vec<Found>) -> Vec<Probe> {
        let paths = found.iter().filter_map(|found| {
            if let Probe::Path(path) = &found.fact.probe { Some((&path[..], found.fact.seen)) } else { None }
        });
        let seen: crate::model::Map<&[u8], Seen> = paths.collect();
        let (mut steps, mut probes) = (Set::default(), Vec::new());
        for name in seen.keys().filter(|path| !path.is_empty() && !path.starts_with(b"/") && !path.starts_with(b"..")) {
            let above = Bytes::folders_above(self.bounds.project)
                .collect::<Vec<_>>()
                .into_iter()
                .rev()
                .map(|folder| [folder, b"/", name].concat());
            let tried: Vec<(Seen, Vec<u8>)> = above.map_while(|path| Some((*seen.get(&path[..])?, path))).collect();
            let first_hit = tried.iter().position(|(seen, _)| *seen != Seen::Absent);
            probes.extend((!tried.is_empty()).then(|| Probe::Upward(Bytes::from(*name))));
            steps.extend(
                tried
                    .into_iter()
                    .enumerate()
                    .filter(|(at, (seen, _))| *seen == Seen::Absent || Some(*at) == first_hit)
                    .map(|(_, (_, path))| path),
            );
        }
        found.retain(|found| !matches!(&found.fact.probe, Probe::Path(path) if steps.contains(&path[..])));
        probes
    }
}

struct Found {
    fact: Fact,
    real: Vec<u8>,
}

/// That a folder is there goes without saying if something in it is, or if it is the project.
fn drop_implied_folders(found: &mut Vec<Found>) {
    let present =
        found.iter().filter(|found| found.fact.seen != Seen::Absent).filter_map(|found| found.fact.probe.path());
    let implied: Set<&[u8]> = present.flat_map(|path| Bytes::folders_above(path)).chain([&b""[..]]).collect();
    let implied: Set<Bytes> = implied.into_iter().map(Bytes::from).collect();
    found.retain(|Found { fact, .. }| !matches!(fact, Fact { probe: Probe::Path(path), seen: Seen::Folder } if implied.contains(path)));
}

/// What the command met, where that takes no look at the disk.
fn as_met(probe: &Probe, sight: &Sight, host: &Host) -> Option<Seen> {
    match (probe, sight.kind) {
        (_, None) => Some(Seen::Absent),
        (Probe::Path(_), Some(Kind::Folder)) => Some(Seen::Folder),
        (Probe::Path(path), Some(kind)) => {
            let digest = host.workspace().known_hash(path.as_path(), sight.stamp?)?;
            Some(Seen::File { digest, executable: kind == Kind::Executable })
        }
        _ => None,
    }
}

fn is_unchanged(probe: &Probe, sight: &Sight, seen: Seen, host: &Host) -> bool {
    let Probe::Path(path) = probe else { return sight.text == Some(seen) };
    let stat = host.workspace().stat(path.as_path(), true).ok();
    (stat.map(|stat| stat.kind), stat.filter(|stat| stat.kind.is_file()).map(|stat| stat.stamp))
        == (sight.kind, sight.stamp)
}

/// What belongs to the caller's set-up and not to the build.
struct Surroundings {
    /// As a record would spell them.
    path_folders: Set<Bytes>,
    certificates: Vec<Bytes>,
}

impl Surroundings {
    fn new(host: &Host) -> Surroundings {
        let project = host.workspace().project().as_std_path();
        let recorded = |folder: &Path| Bytes::from(folder.strip_prefix(project).unwrap_or(folder));
        let certificates = Environment::certificates()
            .map(|(_, path)| Bytes::from(Path::new(&path)))
            .filter(|path| path.starts_with(b"/"))
            .collect();
        Surroundings { path_folders: host.search_path().iter().map(|folder| recorded(folder)).collect(), certificates }
    }

    fn cover(&self, probe: &Probe, sight: &Sight) -> bool {
        let Some(path) = probe.path().filter(|path| path.starts_with(b"/")) else { return false };
        let is_one_of =
            |candidates: [&[u8]; 2]| candidates.contains(&&path[..]) || candidates.contains(&&sight.real[..]);
        let is_covered = match probe {
            // CMake takes the folder above each one on PATH for an install prefix, and lists it.
            Probe::Listing(_) => {
                left_out::is_crowded(resolve::as_path(&sight.real).as_os_str().as_encoded_bytes())
                    || self.path_folders.iter().any(|folder| is_one_of([folder, Bytes::split(folder).0]))
            }
            _ => sight.stamp.is_none() && self.path_folders.iter().any(|folder| Bytes::inside(path, folder).is_some()),
        };
        is_covered || self.certificates.iter().any(|certificates| Bytes::inside(certificates, path).is_some())
    }
}
