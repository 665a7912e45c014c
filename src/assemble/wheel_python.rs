//! The Python and ABI parts of a wheel's tag: which interpreters can load its extension modules.
//!
//! A module's file name may say that. Its content can only rule some out, so kiln asks where it would have to guess.

use super::wheel_binary::Binary;
use anyhow::{Result, bail};
use pep440_rs::{Operator, VersionSpecifiers};
use std::collections::{BTreeMap, BTreeSet};

const STABLE_ABI: &str = include_str!("stable_abi.txt");

/// What a binary's name says of its interpreter.
#[derive(PartialEq)]
enum Suffix {
    /// The Python and ABI tags of exactly one.
    Exact(String, String),
    Stable,
    Silent,
}

/// The binaries that use the interpreter. A module may be there once for each of several interpreters.
pub(super) struct Modules<'b> {
    by_name: BTreeMap<&'b str, Vec<(&'b Binary, Suffix)>>,
}

/// The path without its suffix, and the suffix.
fn split(path: &str) -> (&str, Suffix) {
    let Some(bare) = path.strip_suffix(".so") else { return (path, Suffix::Silent) };
    let (stem, tag) = bare.rsplit_once('.').unwrap_or((bare, ""));
    match tag.split('-').collect::<Vec<_>>()[..] {
        ["abi3", ..] => (stem, Suffix::Stable),
        ["cpython", version, ..] => (
            stem,
            Suffix::Exact(format!("cp{}", version.trim_end_matches(char::is_alphabetic)), format!("cp{version}")),
        ),
        [pypy, abi, ..] if let Some(version) = pypy.strip_prefix("pypy") => {
            (stem, Suffix::Exact(format!("pp{version}"), format!("{pypy}_{abi}")))
        }
        _ => (bare, Suffix::Silent),
    }
}

/// The N of `cp3N`.
fn minor(python: &str) -> Option<u64> {
    python.strip_prefix("cp3")?.parse().ok()
}

/// The lines of the table, each as its Python 3.N and its symbols.
fn stable_abi() -> impl Iterator<Item = (u64, &'static str)> {
    STABLE_ABI
        .lines()
        .filter_map(|line| line.split_once(' ').and_then(|(minor, rest)| Some((minor.parse().ok()?, rest))))
}

/// Why a binary does not keep to the stable ABI of Python 3.`minor`.
fn beyond_stable_abi(binary: &Binary, minor: u64) -> Option<String> {
    let added = |symbol| stable_abi().find(|(_, line)| line.split(' ').any(|other| other == symbol)).map(|line| line.0);
    let uses = binary.python_imports().map(|symbol| (symbol, added(symbol)));
    match uses.max_by_key(|(_, added)| added.unwrap_or(u64::MAX))? {
        (symbol, Some(added)) => {
            (added > minor).then(|| format!("{} uses {symbol}, which needs Python 3.{added}", binary.path()))
        }
        // A later Python than the table knows may have added it.
        _ if stable_abi().all(|(known, _)| known < minor) => None,
        (symbol, None) => Some(format!("{} uses {symbol}, which is not in the stable ABI", binary.path())),
    }
}

/// The oldest Python 3.N that `requires_python` names.
fn oldest(requires_python: &str) -> Option<u64> {
    use Operator::{Equal, EqualStar, GreaterThan, GreaterThanEqual, TildeEqual};
    let specifiers: VersionSpecifiers = requires_python.parse().ok()?;
    let bounds = specifiers
        .iter()
        .filter(|it| matches!(it.operator(), Equal | EqualStar | GreaterThan | GreaterThanEqual | TildeEqual));
    bounds.filter_map(|bound| bound.version().release().strip_prefix(&[3])?.first().copied()).max()
}

impl<'b> Modules<'b> {
    pub(super) fn among(binaries: &[&'b Binary]) -> Modules<'b> {
        let mut by_name: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for &binary in binaries {
            let (stem, suffix) = split(binary.path());
            let is_module = binary.is_module(stem.rsplit('/').next().unwrap_or(stem));
            if suffix != Suffix::Silent || is_module || binary.python_imports().next().is_some() {
                by_name.entry(stem).or_default().push((binary, suffix));
            }
        }
        Modules { by_name }
    }

    /// `PYTHON-ABI`
    pub(super) fn tag(&self, requires_python: Option<&str>) -> Result<String> {
        let all = || self.by_name.values().flatten();
        let Some((first, _)) = all().next() else { return Ok("py3-none".to_owned()) };
        let exact = all().filter_map(|(_, suffix)| match suffix {
            Suffix::Exact(python, abi) => Some((python.clone(), abi.clone())),
            Suffix::Stable | Suffix::Silent => None,
        });
        let mut candidates: BTreeSet<(String, String)> = exact.collect();
        if candidates.is_empty() {
            let Some((stable, _)) = all().find(|(_, suffix)| *suffix == Suffix::Stable) else {
                bail!(
                    "{} is built for one Python, and its name does not say which; give it that Python's \
                     EXT_SUFFIX, such as .cpython-312-x86_64-linux-gnu.so, or set `tag`",
                    first.path()
                );
            };
            let Some(minor) = requires_python.and_then(oldest) else {
                bail!(
                    "{} does not say which Python's stable ABI it was built for; set `requires_python` to its \
                     Py_LIMITED_API, such as \">=3.11\", or set `tag`",
                    stable.path()
                );
            };
            candidates.insert((format!("cp3{}", minor.max(2)), "abi3".to_owned()));
        }
        let objection =
            candidates.iter().find_map(|(python, abi)| self.objection(python, abi).map(|why| (python, abi, why)));
        let fitting: Vec<_> = candidates.iter().filter(|(python, abi)| self.objection(python, abi).is_none()).collect();
        if let Some((python, abi, why)) = objection.filter(|_| fitting.is_empty()) {
            bail!(
                "the wheel cannot be for {python}-{abi}: {why}; build all its modules for one Python, and name that in `requires_python`"
            );
        }
        let joined = |parts: BTreeSet<&str>| Vec::from_iter(parts).join(".");
        let (pythons, abis) = fitting.iter().map(|(python, abi)| (python.as_str(), abi.as_str())).unzip();
        Ok(format!("{}-{}", joined(pythons), joined(abis)))
    }

    /// Why the first two parts of a tag are not true. Each may list several, with dots between them.
    pub(super) fn objection_to_lists(&self, pythons: &str, abis: &str) -> Option<String> {
        let pairs: Vec<_> =
            pythons.split('.').flat_map(|python| abis.split('.').map(move |abi| (python, abi))).collect();
        // Joining `cp311-cp311` and `cp312-cp312` also gives `cp311-cp312`, which no interpreter takes.
        let is_matched = |python: &str, abi: &str| abi.trim_end_matches(char::is_alphabetic) == python;
        let is_by_product = |(python, abi): &&(&str, &str)| {
            !is_matched(python, abi)
                && pythons.split('.').any(|other| is_matched(other, abi))
                && abis.split('.').any(|other| is_matched(python, other))
        };
        pairs.iter().filter(|pair| !is_by_product(pair)).find_map(|(python, abi)| self.objection(python, abi))
    }

    /// Why an interpreter that takes this tag may fail to load some module.
    fn objection(&self, python: &str, abi: &str) -> Option<String> {
        let is_one_python = !python.starts_with("py") && python.bytes().filter(u8::is_ascii_digit).count() > 1;
        let against = |(binary, suffix): &(&Binary, Suffix)| match (suffix, minor(python)) {
            (Suffix::Exact(own, own_abi), _) => (own != python || (own_abi != abi && abi != "none"))
                .then(|| format!("{} is only for {own}-{own_abi}", binary.path())),
            (Suffix::Stable | Suffix::Silent, Some(minor)) if abi == "abi3" => beyond_stable_abi(binary, minor),
            // Symbols rule out no single Python, which may have had them before they became stable.
            (Suffix::Stable, Some(_)) if !abi.ends_with('t') => None,
            (Suffix::Stable, _) => Some(format!("{} is only for CPython's stable ABI", binary.path())),
            (Suffix::Silent, _) => (!is_one_python).then(|| format!("{} is built for one Python", binary.path())),
        };
        self.by_name.values().find_map(|variants| variants.iter().map(against).collect::<Option<Vec<_>>>()?.pop())
    }
}
