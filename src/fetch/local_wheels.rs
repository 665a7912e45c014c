//! The wheels that a venv has at hand: those that it lists by path, and those in the results that it depends on.

use super::requirement::{Requirement, normal_name};
use crate::disk;
use crate::model::Pattern;
use anyhow::{Context, Result, bail};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

/// The wheels in a venv's dependencies. Each is taken in place of the index's package of its name.
pub struct Offers {
    /// By node, in the order of `deps`.
    wheels: Vec<(String, Vec<PathBuf>)>,
}

/// Whether a file at this path of a result is a wheel on offer. Those inside a Python installation are its own.
pub(super) fn is_offered(path: &[u8]) -> bool {
    path.ends_with(b".whl") && memchr::memmem::find(path, b"lib/python").is_none()
}

/// The distribution that a wheel or a `.dist-info` folder belongs to.
pub(super) fn name_of(path: &Path) -> String {
    normal_name(path.file_name().unwrap_or_default().to_string_lossy().split('-').next().unwrap_or_default())
}

impl Offers {
    /// `results` are the nodes' names and folders.
    pub fn find(results: impl Iterator<Item = (String, PathBuf)>) -> Result<Offers> {
        let mut wheels = Vec::new();
        for (node, folder) in results {
            let mut found = Vec::new();
            let walk = walkdir::WalkDir::new(&folder).sort_by_file_name().into_iter();
            for entry in walk.filter_entry(|entry| entry.file_name() != "site-packages") {
                let path = entry?.into_path();
                let is_wheel = is_offered(path.strip_prefix(&folder)?.as_os_str().as_encoded_bytes()) && path.is_file();
                found.extend(is_wheel.then_some(path));
            }
            wheels.push((node, found));
        }
        Ok(Offers { wheels })
    }

    /// For each distribution, the wheels of the first node that has any.
    pub(super) fn by_name(&self) -> BTreeMap<String, Vec<&Path>> {
        let mut all = BTreeMap::new();
        for (_, wheels) in self.wheels.iter().rev() {
            let mut own: BTreeMap<String, Vec<&Path>> = BTreeMap::new();
            for wheel in wheels {
                // One wheel may lie both in the result and in a `dist` folder of it.
                let same = own.entry(name_of(wheel)).or_default();
                same.extend(same.iter().all(|other| other.file_name() != wheel.file_name()).then_some(wheel.as_path()));
            }
            all.extend(own);
        }
        all
    }

    /// The wheel that a requirement means: by its distribution's name, else as the wheel of the `node` that it names.
    pub(super) fn choose(&self, requirement: &Requirement, node: Option<&String>) -> Result<Option<&Path>> {
        let name = requirement.name();
        let of_node = self.wheels.iter().filter(|(other, _)| Some(other) == node).flat_map(|(_, wheels)| wheels);
        let found = self.by_name().remove(&name).unwrap_or_else(|| of_node.map(PathBuf::as_path).collect());
        if let [first, second, ..] = found[..] {
            bail!("`{name}` could be {} or {}; list the path of the one to install", first.display(), second.display());
        }
        Ok(found.first().copied())
    }
}

/// A wheel, the wheels in a folder, or those that a glob matches.
pub(super) fn listed(path: &str) -> Result<Vec<PathBuf>> {
    if Path::new(path).is_file() {
        return Ok(vec![path.into()]);
    }
    let (folder, pattern) =
        if Path::new(path).is_dir() { (path, "*.whl") } else { path.rsplit_once('/').unwrap_or_default() };
    let pattern = Pattern::new(pattern)?;
    let mut found: Vec<PathBuf> = disk::children(Path::new(folder))
        .filter(|path| pattern.covers(path.file_name().unwrap_or_default().as_encoded_bytes()))
        .collect();
    if found.is_empty() {
        bail!("there is no {} in {folder}", pattern.text);
    }
    found.sort();
    Ok(found)
}

/// The lines of a wheel's metadata that say what it needs installed.
pub(super) fn requirements_of(wheel: &Path) -> Result<Vec<String>> {
    let read = || {
        let mut zip = zip::ZipArchive::new(BufReader::new(fs_err::File::open(wheel)?))?;
        for index in 0..zip.len() {
            let member = zip.by_index(index)?;
            let name = member.name_raw();
            if name.ends_with(b".dist-info/METADATA") && name.iter().filter(|&&byte| byte == b'/').count() == 1 {
                let lines = BufReader::new(member).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                return Ok(lines.filter(|line| line.to_lowercase().starts_with("requires-dist:")).collect());
            }
        }
        bail!("it has no METADATA")
    };
    read().with_context(|| format!("{} is not a wheel", wheel.display()))
}
