//! Judges each access as it happens: notes what the key does not cover, and refuses what a node may not do.

use super::resolve::{Resolved, Resolver};
use super::zones::{Bounds, Zone};
use super::{SEARCH_MARKER, interpreter, left_out};
use crate::exec::Host;
use crate::linux::{Intent, Refusal, Watcher};
use crate::model::{Bytes, Item, Map, Probe, Seen, Set};
use crate::workspace::{Kind, Stamp};
use std::net::SocketAddr;

/// The kernel follows no longer chain of interpreters.
const MOST_INTERPRETERS: usize = 5;

pub struct Observer<'a> {
    pub(super) bounds: &'a Bounds<'a>,
    pub(super) host: &'a Host<'a>,
    resolver: Resolver,
    marker: Bytes,
    /// What it saw outside its key.
    pub(super) sights: Map<Probe, Sight>,
    /// What it saw of its source, inputs and dependencies, if its work folder is kept.
    pub(super) covered: Map<Probe, Sight>,
    pub(super) searched: Set<Bytes>,
    /// Real paths whose content is the node's own doing.
    pub(super) created: Set<Vec<u8>>,
    /// Real paths of files and folders. Programs ask about the same ones again and again.
    judged: Map<Vec<u8>, Judged>,
    /// Where the node has put something that may be a link. These are judged anew each time.
    fickle: Set<Vec<u8>>,
    pub(super) uses_cpu: bool,
    pub(super) uncacheable: Option<String>,
    pub(super) missing_edge: Option<(String, Bytes)>,
    pub(super) refusals: Vec<String>,
}

/// For which accesses a path needs no further look. A change from outside shows in its stamp when the command has ended.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Judged {
    Looking,
    Reading,
    /// It is the node's own, and neither a link nor a folder. It holds for as long as the folder above it does.
    Changing,
}

/// How something was when the command first met it.
pub(super) struct Sight {
    pub real: Vec<u8>,
    pub kind: Option<Kind>,
    pub stamp: Option<Stamp>,
    /// A folder's names or a link's target.
    pub text: Option<Seen>,
    pub is_opened: bool,
}

impl<'a> Observer<'a> {
    pub fn new(bounds: &'a Bounds<'a>, host: &'a Host<'a>) -> Observer<'a> {
        Observer {
            bounds,
            host,
            resolver: Resolver::default(),
            marker: host.workspace().own(SEARCH_MARKER).as_path().into(),
            sights: Map::default(),
            covered: Map::default(),
            searched: Set::default(),
            created: Set::default(),
            judged: Map::default(),
            fickle: Set::default(),
            uses_cpu: false,
            uncacheable: None,
            missing_edge: None,
            refusals: Vec::new(),
        }
    }

    /// Notes that kiln itself found `program` by a search for `name`.
    pub fn found_on_path(&mut self, name: &str, program: &std::path::Path) {
        if self.host.search_path().iter().any(|folder| folder.join(name) == program) {
            self.searched.insert(name.into());
        }
    }

    pub(super) fn spoil(&mut self, why: impl FnOnce() -> String) {
        self.uncacheable.get_or_insert_with(why);
    }

    fn refuse(&mut self, errno: i32, what: String) -> Refusal {
        if self.refusals.len() < 3 && !self.refusals.contains(&what) {
            self.refusals.push(what);
        }
        Some(errno)
    }

    pub(super) fn is_created(&self, real: &[u8]) -> bool {
        !self.created.is_empty() && Bytes::folders_above(real).chain([real]).any(|path| self.created.contains(path))
    }

    /// For all that touches one path, and cannot make it a link.
    fn judge_once(&mut self, path: &[u8], intent: Intent, follow: bool, needed: Judged) -> Refusal {
        let judged = self.judged.get(path).copied();
        let is_in_folder = |resolver: &Resolver| resolver.is_folder(Bytes::split(path).0);
        if judged >= Some(needed) && (judged != Some(Judged::Changing) || is_in_folder(&self.resolver)) {
            return None;
        }
        let found = self.resolver.resolve(path, follow, self.bounds);
        let refusal = if needed == Judged::Changing { self.write(&found, intent) } else { self.read(&found, intent) };
        if refusal.is_none() && found.real == path && found.kind != Some(Kind::Link) && !self.fickle.contains(path) {
            if found.kind != Some(Kind::Folder) && self.bounds.zone(path) == Zone::Own && is_in_folder(&self.resolver) {
                self.judged.insert(found.real, Judged::Changing);
            } else if found.kind.is_some() && needed != Judged::Changing {
                self.judged.insert(found.real, needed);
            }
        }
        refusal
    }

    /// Forgets what may not hold once a name is made, moved or removed.
    fn forget(&mut self, found: &Resolved, intent: Intent) {
        if intent != Intent::Create {
            self.resolver.forget(&found.real, intent != Intent::Remove);
        }
        if found.kind == Some(Kind::Folder) && matches!(intent, Intent::Move | Intent::Replace) {
            self.judged = Map::default();
        }
        self.judged.remove(&found.real);
        if intent != Intent::Remove {
            self.fickle.insert(found.real.clone());
        }
    }

    fn read(&mut self, found: &Resolved, intent: Intent) -> Refusal {
        let shown = || self.bounds.recorded(&found.real, false);
        let zone = self.bounds.zone(&found.real);
        match zone {
            Zone::Own | Zone::Volatile | Zone::Ancestor => {}
            Zone::SourceCopy | Zone::Dependency if !self.bounds.is_incremental => {}
            Zone::SourceCopy | Zone::Dependency => self.note(&found.real, found, intent, true),
            Zone::Project | Zone::Host => {
                self.note(found.asked.as_ref().unwrap_or(&found.real), found, intent, false);
                return None;
            }
            Zone::Kiln => {
                let (folder, name) = Bytes::split(&found.real);
                if folder == &self.marker[..] {
                    self.searched.insert(name.into());
                } else if intent == Intent::List
                    || (intent != Intent::Look && found.stat.is_some() && name != b".gitignore")
                {
                    let path = shown();
                    self.spoil(|| format!("it read {path}, which is kiln's own"));
                }
            }
            Zone::Stranger(name) => {
                let (name, path) = (String::from_utf8_lossy(name).into_owned(), shown());
                // Searches upward from a result pass through `out/`, and find nothing.
                if found.kind.is_none() && !(self.bounds.is_node)(&name) {
                    return None;
                }
                if matches!(intent, Intent::Look | Intent::List) || found.kind == Some(Kind::Folder) {
                    self.spoil(|| format!("it looked at {path} without depending on `{name}`"));
                } else {
                    self.missing_edge.get_or_insert((name, path));
                    return Some(libc::EACCES);
                }
            }
        }
        // The key covers where it ended up, but not the links that led there.
        for link in &found.project_links {
            self.note(
                link,
                &Resolved { real: link.clone(), kind: Some(Kind::Link), ..Resolved::default() },
                Intent::Look,
                false,
            );
        }
        None
    }

    fn note(&mut self, asked: &[u8], found: &Resolved, intent: Intent, is_covered: bool) {
        let is_left_out = left_out::is_left_out(asked) || (asked != found.real && left_out::is_left_out(&found.real));
        if is_left_out || self.is_created(&found.real) {
            return;
        }
        let path = self.bounds.recorded(asked, found.is_from_project);
        let probe = match (intent, found.kind) {
            (Intent::List, _) => Probe::Listing(path),
            (_, Some(Kind::Link)) => Probe::Link(path),
            _ => Probe::Path(path),
        };
        let is_declared =
            matches!(&probe, Probe::Path(path) if matches!(self.bounds.inputs.get(path), Some(Item::File(_))));
        let is_covered = is_covered || is_declared;
        if is_covered && !self.bounds.is_incremental {
            return;
        }
        let stamp = found.stat.filter(|stat| stat.kind.is_file()).map(|stat| stat.stamp);
        let is_opened = intent != Intent::Look;
        let sights = if is_covered { &mut self.covered } else { &mut self.sights };
        match sights.get_mut(&probe) {
            Some(first) => {
                first.is_opened |= is_opened;
                if (first.kind, first.stamp) != (found.kind, stamp) && !is_covered && !self.host.ignores(&probe) {
                    self.spoil(|| format!("{probe} changed while it ran"));
                }
            }
            None => {
                let text = (!matches!(probe, Probe::Path(_))).then(|| self.host.observe(&probe));
                sights.insert(probe, Sight { real: found.real.clone(), kind: found.kind, stamp, text, is_opened });
            }
        }
    }

    fn write(&mut self, found: &Resolved, intent: Intent) -> Refusal {
        let exists = found.kind.is_some();
        // These fail or do nothing of their own accord, and tell the program only whether the path is there.
        let is_idle = match intent {
            Intent::Create => exists,
            Intent::Remove | Intent::Move | Intent::Share | Intent::Alter => !exists,
            Intent::Write { .. } => found.kind == Some(Kind::Special),
            _ => false,
        };
        if is_idle {
            return None;
        }
        let zone = self.bounds.zone(&found.real);
        let is_users = |path: &[u8]| self.bounds.sources.iter().any(|source| Bytes::inside(source, path).is_some());
        let is_protected = match zone {
            Zone::Own | Zone::SourceCopy | Zone::Volatile => false,
            Zone::Host => is_users(&found.real),
            Zone::Ancestor => matches!(intent, Intent::Move | Intent::Replace),
            Zone::Dependency | Zone::Stranger(_) | Zone::Kiln | Zone::Project => true,
        };
        if is_protected {
            let path = self.bounds.recorded(&found.real, false);
            return match intent {
                // Programs take this for another file system, and copy instead.
                Intent::Share => self.refuse(libc::EXDEV, format!("a hard link to {path}; copy it instead")),
                _ if left_out::is_left_out(&found.real) => Some(libc::EROFS),
                _ => self.refuse(
                    libc::EROFS,
                    format!(
                        "a write to {path}; a node writes only to $out, its source copy, $KILN_WORK, $HOME and $TMPDIR"
                    ),
                ),
            };
        }
        if matches!(intent, Intent::Create | Intent::Remove | Intent::Move | Intent::Replace) {
            self.forget(found, intent);
        }
        if zone == Zone::Host || (zone == Zone::SourceCopy && self.bounds.is_incremental) {
            match intent {
                Intent::Alter => {}
                Intent::Write { replaces: false, reads: false } if exists => {}
                Intent::Write { replaces: false, .. } | Intent::Move | Intent::Share if exists => {
                    return self.read(found, Intent::Read);
                }
                _ => _ = self.created.insert(found.real.clone()),
            }
        }
        None
    }

    /// Reads a program, and each interpreter after it.
    fn run(&mut self, path: &[u8], follow: bool) -> Refusal {
        let mut found = self.resolver.resolve(path, follow, self.bounds);
        for _ in 0..MOST_INTERPRETERS {
            if let refusal @ Some(_) = self.read(&found, Intent::Run) {
                return refusal;
            }
            let stamp = found.stat.filter(|stat| stat.kind == Kind::Executable)?.stamp;
            let interpreter = interpreter::of(&found.real, stamp)?;
            if !interpreter.starts_with(b"/") {
                self.blinded("a script whose #! line is a relative path");
                break;
            }
            found = self.resolver.resolve(&interpreter, true, self.bounds);
        }
        None
    }
}

impl Watcher for Observer<'_> {
    fn access(&mut self, path: &[u8], intent: Intent, follow: bool) -> Refusal {
        match intent {
            Intent::Look => self.judge_once(path, intent, follow, Judged::Looking),
            Intent::Read => self.judge_once(path, intent, follow, Judged::Reading),
            Intent::Write { .. } | Intent::Alter | Intent::Remove => {
                self.judge_once(path, intent, follow, Judged::Changing)
            }
            Intent::Run => self.run(path, follow),
            Intent::List | Intent::Create | Intent::Replace | Intent::Move | Intent::Share => {
                let found = self.resolver.resolve(path, follow, self.bounds);
                if intent == Intent::List { self.read(&found, intent) } else { self.write(&found, intent) }
            }
        }
    }

    fn connect(&mut self, address: SocketAddr) -> Refusal {
        let ip = address.ip().to_canonical();
        if self.bounds.network || ip.is_loopback() || ip.is_unspecified() {
            return None;
        }
        self.refuse(
            libc::ENETUNREACH,
            format!("a connection to {address}; set `network: true` on the node to allow it"),
        )
    }

    fn started(&mut self, arguments: &[u8]) {
        let follows_flag = |at: usize| {
            ["-march", "-mtune", "-mcpu", "target-cpu"].iter().any(|flag| arguments[..at].ends_with(flag.as_bytes()))
        };
        self.uses_cpu |= memchr::memmem::find_iter(arguments, "=native").any(follows_flag);
    }

    fn mounted(&mut self, source: &[u8]) {
        let found = self.resolver.resolve(source, true, self.bounds);
        if !matches!(self.bounds.zone(&found.real), Zone::Own | Zone::SourceCopy | Zone::Volatile)
            && !self.is_created(&found.real)
        {
            self.blinded("a bind mount");
        }
    }

    fn blinded(&mut self, by: &str) {
        self.spoil(|| {
            format!("its trace is incomplete, because of {by}; `trace: false` caches it on what it declares")
        });
    }
}
