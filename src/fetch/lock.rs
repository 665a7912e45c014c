//! `kiln.lock`: YAML, sorted, with a version. It is replaced in one step each time a pin is added.

use crate::disk;
use crate::model::plan::{Action, Git, PROJECT};
use crate::model::{Listener, Misuse, Set, secrets, without_bom};
use crate::workspace::Workspace;
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

const VERSION: u32 = 1;
const HEADER: &str = "# Written by kiln. Commit it, and change it with `kiln update`.\n";

/// Something that can move, and so gets pinned.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    /// `URL REF`
    Git(String),
    Download(String),
    /// A venv's interpreter and requirements.
    Venv(String),
    Image(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Pin {
    /// A tag's commit, a download's SHA-256, or an image's digest.
    Fixed(String),
    Branch {
        branch_at: String,
    },
    Versions(Vec<String>),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Pins {
    version: u32,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    git: BTreeMap<String, Pin>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    download: BTreeMap<String, Pin>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    venv: BTreeMap<String, Pin>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    image: BTreeMap<String, Pin>,
    /// Pinned in this process, so not to be renewed again.
    #[serde(skip)]
    fresh: Set<Subject>,
}

pub struct Lock<'a> {
    workspace: &'a Workspace,
    listener: &'a dyn Listener,
    /// `--locked`
    is_frozen: bool,
    pins: Mutex<Option<Pins>>,
}

impl Subject {
    /// What a git, download or venv node needs pinned, if its own fields do not fix it.
    pub fn of(action: &Action) -> Option<Subject> {
        let public = |text: &str| secrets::public_address(text).into_owned();
        match action {
            // What comes from another result is fixed by that result.
            Action::Git(git) if !is_commit(git) && !git.url.contains(PROJECT) => {
                Some(Subject::Git(format!("{} {}", public(&git.url), git.reference)))
            }
            Action::Download(download) if download.sha256.is_none() && !download.urls[0].contains(PROJECT) => {
                Some(Subject::Download(public(&download.urls[0])))
            }
            Action::Venv(venv)
                if venv.packages.iter().any(|package| !venv.no_deps || !super::pip::is_local(package)) =>
            {
                let words = [venv.python.as_str()]
                    .into_iter()
                    .chain(venv.no_deps.then_some("--no-deps"))
                    .chain(venv.packages.iter().map(String::as_str));
                Some(Subject::Venv(public(&words.collect::<Vec<_>>().join(" ").replace(PROJECT, "."))))
            }
            _ => None,
        }
    }

    fn name(&self) -> &str {
        let (Subject::Git(name) | Subject::Download(name) | Subject::Venv(name) | Subject::Image(name)) = self;
        name
    }
}

pub(super) fn is_commit(git: &Git) -> bool {
    git.reference.len() == 40 && hex::decode(&git.reference).is_ok()
}

impl std::fmt::Display for Pin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Pin::Fixed(text) | Pin::Branch { branch_at: text } => f.write_str(text),
            Pin::Versions(versions) => f.write_str(&versions.join(" ")),
        }
    }
}

impl Pins {
    /// A name may have been written with a token in it. Of two that differ only in that, the one in use wins.
    fn with_public_names(mut self) -> Pins {
        for section in [&mut self.git, &mut self.download, &mut self.venv] {
            let mut pins: Vec<_> = std::mem::take(section).into_iter().collect();
            pins.sort_by_key(|(name, _)| (secrets::public_address(name) == *name, secrets::holds_known(name)));
            section.extend(pins.into_iter().map(|(name, pin)| (secrets::public_address(&name).into_owned(), pin)));
        }
        self
    }

    fn section(&mut self, subject: &Subject) -> &mut BTreeMap<String, Pin> {
        match subject {
            Subject::Git(_) => &mut self.git,
            Subject::Download(_) => &mut self.download,
            Subject::Venv(_) => &mut self.venv,
            Subject::Image(_) => &mut self.image,
        }
    }
}

impl<'a> Lock<'a> {
    /// The file is read on first use.
    pub fn new(workspace: &'a Workspace, listener: &'a dyn Listener, is_frozen: bool) -> Lock<'a> {
        Lock { workspace, listener, is_frozen, pins: Mutex::new(None) }
    }

    fn path(&self) -> std::path::PathBuf {
        self.workspace.project().join("kiln.lock").into()
    }

    fn with_pins<T>(&self, action: impl FnOnce(&mut Pins) -> Result<T>) -> Result<T> {
        let mut guard: MutexGuard<_> = self.pins.lock().unwrap();
        match &mut *guard {
            Some(pins) => action(pins),
            unread => action(unread.insert(self.read()?.with_public_names())),
        }
    }

    fn read(&self) -> Result<Pins> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let bytes = match fs_err::read(self.path()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
            bytes => bytes?,
        };
        let (text, shown) = (without_bom(&bytes), Workspace::shown(&self.path()));
        if text.trim_ascii().is_empty() {
            return Ok(Pins { version: VERSION, ..Pins::default() });
        }
        if let Some(Versioned { version }) =
            serde_yaml::from_slice::<Versioned>(text).ok().filter(|file| file.version != VERSION)
        {
            bail!(Misuse(format!(
                "{shown} has version {version}, and this kiln reads version {VERSION}; install a newer kiln"
            )));
        }
        Ok(serde_yaml::from_slice(text).map_err(|error| {
            Misuse(format!("{shown} is damaged: {error}\nmend it, or delete it to pin everything anew"))
        })?)
    }

    /// With `renew`, a pin counts only if this process made it.
    pub fn get(&self, subject: &Subject, renew: bool) -> Result<Option<Pin>> {
        let pin = self.with_pins(|pins| {
            Ok(pins.section(subject).get(subject.name()).cloned().filter(|_| !renew || pins.fresh.contains(subject)))
        })?;
        if pin.is_none() && self.is_frozen {
            bail!(Misuse(format!(
                "kiln.lock has no pin for `{}`, and --locked forbids adding one; fetch or build once without it, and commit kiln.lock",
                subject.name()
            )));
        }
        Ok(pin)
    }

    /// Returns the pin that counts: of two nodes that pin one thing at once, the first wins.
    pub fn set(&self, subject: &Subject, pin: Pin) -> Result<Pin> {
        self.with_pins(|pins| {
            let old = pins.section(subject).get(subject.name()).cloned();
            let is_first = pins.fresh.insert(subject.clone());
            if let Some(old) = old.clone().filter(|old| *old == pin || (!is_first && !matches!(pin, Pin::Versions(_)))) {
                return Ok(old);
            }
            if self.is_frozen {
                bail!("the pin for `{}` would change, and --locked forbids that; build once without it and commit kiln.lock", subject.name());
            }
            if let Some(old) = old {
                self.listener.note(None, &format!("kiln.lock: {}: {}", subject.name(), change(&old, &pin)));
            }
            pins.section(subject).insert(subject.name().to_owned(), pin.clone());
            self.save(pins).map(|()| pin)
        })
    }

    /// Returns whether there was a pin.
    pub fn remove(&self, subject: &Subject) -> Result<bool> {
        self.with_pins(|pins| match pins.section(subject).remove(subject.name()) {
            Some(_) => self.save(pins).map(|()| true),
            None => Ok(false),
        })
    }

    fn save(&self, pins: &Pins) -> Result<()> {
        disk::replace(
            &self.path(),
            &self.workspace.own(""),
            format!("{HEADER}{}", serde_yaml::to_string(pins)?).as_bytes(),
        )
    }
}

fn change(old: &Pin, new: &Pin) -> String {
    let (Pin::Versions(old), Pin::Versions(new)) = (old, new) else { return format!("{old} -> {new}") };
    let only_in = |these: &[String], those: &[String]| {
        these.iter().filter(|version| !those.contains(version)).cloned().collect::<Vec<_>>().join(" ")
    };
    format!("[{}] -> [{}]", only_in(old, new), only_in(new, old))
}
