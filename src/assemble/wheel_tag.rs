//! The tag that is true of a wheel's binaries.

use crate::model::{Bytes, Set};
use crate::workspace::elf;
use anyhow::{Result, bail};
use goblin::elf::header::{EM_386, EM_AARCH64, EM_X86_64};

/// What a manylinux wheel may expect of every system.
const SYSTEM_LIBRARIES: &[&str] = &[
    "libc.so.6",
    "libm.so.6",
    "libdl.so.2",
    "librt.so.1",
    "libpthread.so.0",
    "libutil.so.1",
    "libresolv.so.2",
    "libnsl.so.1",
    "libgcc_s.so.1",
    "libstdc++.so.6",
    "libz.so.1",
    "ld-linux-x86-64.so.2",
    "ld-linux-aarch64.so.1",
    "ld-linux.so.2",
];

/// The oldest glibc 2.x that pip's tags name for every architecture.
const OLDEST_GLIBC: u32 = 17;

/// For the last number of a symbol version, the oldest glibc 2.x whose distributions all have it.
const GLIBCXX_3_4: &[(u32, u32)] = &[(19, 17), (22, 24), (24, 27), (28, 31), (29, 34), (30, 35), (33, 39)];
const CXXABI_1_3: &[(u32, u32)] = &[(7, 17), (10, 24), (11, 27), (12, 31), (13, 34), (15, 39)];

pub(super) struct Binary {
    path: String,
    linkage: elf::Linkage,
    versions: Vec<String>,
}

impl Binary {
    pub(super) fn read(path: &str, bytes: &[u8]) -> Option<Binary> {
        Some(Binary { path: path.to_owned(), linkage: elf::linkage(bytes)?, versions: elf::needed_versions(bytes) })
    }

    fn architecture(&self) -> Option<&'static str> {
        [(EM_X86_64, "x86_64"), (EM_AARCH64, "aarch64"), (EM_386, "i686")]
            .into_iter()
            .find(|(machine, _)| *machine == self.linkage.machine)
            .map(|(_, name)| name)
    }

    /// The glibc 2.x that it needs at least; `None` if it is newer than any manylinux that kiln knows.
    fn glibc(&self) -> Option<u32> {
        let needed_for = |version: &String| {
            let number = |prefix: &str| version.strip_prefix(prefix)?.split('.').next()?.parse::<u32>().ok();
            let by_table = |table: &[(u32, u32)], number| {
                table.iter().find(|(newest, _)| number <= *newest).map(|(_, glibc)| *glibc)
            };
            match (number("GLIBC_2."), number("GLIBCXX_3.4."), number("CXXABI_1.3.")) {
                (Some(minor), ..) => Some(minor),
                (_, Some(number), _) => by_table(GLIBCXX_3_4, number),
                (.., Some(number)) => by_table(CXXABI_1_3, number),
                _ if version == "GLIBC_ABI_DT_RELR" => Some(36),
                _ => Some(OLDEST_GLIBC),
            }
        };
        self.versions.iter().map(needed_for).try_fold(0, |most, needed| Some(most.max(needed?)))
    }
}

/// Each library that a binary needs and that not every system has.
fn needs<'b>(binaries: &[&'b Binary]) -> impl Iterator<Item = (&'b Binary, &'b String)> {
    let all = binaries.iter().flat_map(|&binary| binary.linkage.needed.iter().map(move |library| (binary, library)));
    all.filter(|(_, library)| !SYSTEM_LIBRARIES.contains(&library.as_str()))
}

/// Checks a tag that was asked for, or works one out. Also says why a binary will not find a library by itself.
/// `paths` are all the files in the wheel.
pub(super) fn judge(asked: Option<&str>, binaries: &[&Binary], paths: &[&str]) -> Result<(String, Option<String>)> {
    let names: Set<&str> = paths.iter().filter_map(|path| path.rsplit('/').next()).collect();
    let lacking =
        needs(binaries).find(|(_, library)| !names.contains(library.as_str())).map(|(Binary { path, .. }, library)| {
            format!("{path} needs {library}, which is not in the wheel, so the system or another package must have it")
        });
    Ok((choose(asked, binaries, lacking.is_none())?, lacking.or_else(|| off_run_path(binaries, paths))))
}

fn off_run_path(binaries: &[&Binary], paths: &[&str]) -> Option<String> {
    let paths: Set<&[u8]> = paths.iter().map(|path| path.as_bytes()).collect();
    let finds = |&(binary, library): &(&Binary, &String)| {
        let folder = Bytes::split(binary.path.as_bytes()).0;
        let within = binary.linkage.search_paths.iter().filter_map(|entry| elf::after_origin(entry));
        within
            .filter_map(|rest| Bytes::normalized(&[folder, rest.as_bytes(), b"/", library.as_bytes()].concat()))
            .any(|path| paths.contains(&path[..]))
    };
    // Once one binary has loaded a library, the others have it too.
    let found: Set<&String> = needs(binaries).filter(finds).map(|(_, library)| library).collect();
    let (Binary { path, .. }, library) = needs(binaries).find(|(_, library)| !found.contains(library))?;
    Some(format!(
        "{path} needs {library}, but its run path does not lead to the one in the wheel; set `rpath` in the `copy` rule"
    ))
}

/// A wheel `is_portable` if it holds every library that not every system has.
fn choose(asked: Option<&str>, binaries: &[&Binary], is_portable: bool) -> Result<String> {
    for Binary { path, linkage, .. } in binaries {
        if let Some(outside) = linkage.needed.iter().chain(&linkage.search_paths).find(|entry| entry.starts_with('/')) {
            bail!(
                "{path} looks for a library outside the wheel, at {outside}; copy the library in, and set `rpath: $ORIGIN` in the `copy` rule"
            );
        }
    }
    // Code for a device, such as a GPU kernel, says nothing of the platform.
    let mut hosted = binaries.iter().filter_map(|binary| Some((binary, binary.architecture()?)));
    let Some((first, architecture)) = hosted.next() else { return Ok(asked.unwrap_or("py3-none-any").to_owned()) };
    if let Some((other, different)) = hosted.find(|(_, other)| *other != architecture) {
        bail!("{} is for {architecture} and {} for {different}; a wheel has one platform", first.path, other.path);
    }
    let newest = binaries.iter().max_by_key(|binary| binary.glibc().unwrap_or(u32::MAX)).expect("there is a binary");
    let Some(asked) = asked else {
        let platform = newest
            .glibc()
            .filter(|_| is_portable)
            .map_or("linux".to_owned(), |glibc| format!("manylinux_2_{}", glibc.max(OLDEST_GLIBC)));
        return Ok(format!("{}-{platform}_{architecture}", python_tag(binaries)));
    };
    for platform in asked.rsplit('-').next().unwrap_or_default().split('.') {
        let promised = match platform.strip_suffix(architecture).map(|system| system.trim_end_matches('_')) {
            None => {
                bail!("the tag {asked} is not true: {} is a binary for {architecture}; leave `tag` out", first.path)
            }
            Some("manylinux1") => Some(5),
            Some("manylinux2010") => Some(12),
            Some("manylinux2014") => Some(17),
            Some(system) => system.strip_prefix("manylinux_2_").and_then(|minor| minor.parse().ok()),
        };
        if promised.zip(newest.glibc()).is_some_and(|(promised, needed)| promised < needed) {
            bail!(
                "the tag {asked} is not true: {} needs a system with glibc 2.{}; leave `tag` out",
                newest.path,
                newest.glibc().unwrap_or_default()
            );
        }
    }
    Ok(asked.to_owned())
}

/// An extension module's name says which Python it is for.
fn python_tag(binaries: &[&Binary]) -> String {
    let version = binaries.iter().find_map(|binary| binary.path.rsplit_once(".cpython-")?.1.split('-').next());
    match version {
        Some(version) => format!("cp{}-cp{version}", version.trim_end_matches(char::is_alphabetic)),
        None if binaries.iter().any(|binary| binary.path.ends_with(".abi3.so")) => "cp32-abi3".to_owned(),
        None => "py3-none".to_owned(),
    }
}
