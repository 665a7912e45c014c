//! The tag that is true of a wheel's binaries.

use super::wheel_binary::Binary;
use super::wheel_platform::{Platform, special_libraries};
use super::wheel_python::Modules;
use crate::model::plan::Wheel;
use crate::model::{Bytes, Set};
use crate::workspace::elf;
use anyhow::{Result, bail};

/// Checks a tag that was asked for, or works one out. Also says why a binary will not find a library by itself.
/// `paths` are all the files in the wheel.
pub(super) fn judge(wheel: &Wheel, binaries: &[&Binary], paths: &[&str]) -> Result<(String, Option<String>)> {
    for binary in binaries {
        if let Some(outside) =
            binary.libraries().iter().chain(binary.search_paths()).find(|entry| entry.starts_with('/'))
        {
            bail!(
                "{} looks for a library outside the wheel, at {outside}; copy the library in, and set `rpath: $ORIGIN` in the `copy` rule",
                binary.path()
            );
        }
    }
    let (platform, modules) = (Platform::of(binaries, paths)?, Modules::among(binaries));
    let tag = match &wheel.tag {
        Some(asked) => {
            let [pythons, abis, platforms] = asked.split('-').collect::<Vec<_>>()[..] else {
                bail!("the tag {asked} does not have three parts");
            };
            let objection = platforms.split('.').find_map(|name| platform.objection(name, !wheel.requires.is_empty()));
            if let Some(why) = objection.or_else(|| modules.objection_to_lists(pythons, abis)) {
                bail!("the tag {asked} is not true: {why}; correct `tag`, or leave it out");
            }
            asked.clone()
        }
        None => format!("{}-{}", modules.tag(wheel.requires_python.as_deref())?, platform.tag()?),
    };
    let lacking = platform.lacking().map(|(binary, library)| {
        let path = binary.path();
        format!("{path} needs {library}, which is not in the wheel, so the system or another package must have it")
    });
    Ok((tag, lacking.or_else(|| off_run_path(binaries, paths))))
}

fn off_run_path(binaries: &[&Binary], paths: &[&str]) -> Option<String> {
    let paths: Set<&[u8]> = paths.iter().map(|path| path.as_bytes()).collect();
    let finds = |&(binary, library): &(&Binary, &String)| {
        let folder = Bytes::split(binary.path().as_bytes()).0;
        let within = binary.search_paths().iter().filter_map(|entry| elf::after_origin(entry));
        within
            .filter_map(|rest| Bytes::normalized(&[folder, rest.as_bytes(), b"/", library.as_bytes()].concat()))
            .any(|path| paths.contains(&path[..]))
    };
    // Once one binary has loaded a library, the others have it too.
    let found: Set<&String> = special_libraries(binaries).filter(finds).map(|(_, library)| library).collect();
    let (binary, library) = special_libraries(binaries).find(|(_, library)| !found.contains(library))?;
    Some(format!(
        "{} needs {library}, but its run path does not lead to the one in the wheel; set `rpath` in the `copy` rule",
        binary.path()
    ))
}
