//! The platform part of a wheel's tag: the processor, and the oldest systems that can load its binaries.
//!
//! The limits are those of the manylinux policies for x86-64. No other processor's are stricter.

use super::wheel_binary::Binary;
use crate::model::Set;
use anyhow::{Result, bail};

/// What a manylinux wheel may expect of every system, beside the loader.
const SYSTEM_LIBRARIES: &[&str] = &[
    "libc.so.6",
    "libm.so.6",
    "libmvec.so.1",
    "libdl.so.2",
    "librt.so.1",
    "libpthread.so.0",
    "libutil.so.1",
    "libresolv.so.2",
    "libnsl.so.1",
    "libanl.so.1",
    "libgcc_s.so.1",
    "libatomic.so.1",
    "libstdc++.so.6",
    "libz.so.1",
    "libexpat.so.1",
    "libGL.so.1",
    "libICE.so.6",
    "libSM.so.6",
    "libX11.so.6",
    "libXext.so.6",
    "libXrender.so.1",
    "libglib-2.0.so.0",
    "libgobject-2.0.so.0",
    "libgthread-2.0.so.0",
];

/// The oldest glibc 2.x that kiln names of its own accord.
const OLDEST_GLIBC: u32 = 17;

/// A symbol version, and the oldest glibc 2.x whose distributions all have it.
type Step = (&'static [u32], u32);

/// The steps of each family of symbol versions, oldest first.
const FAMILIES: &[(&str, &[Step])] = &[
    (
        "GLIBCXX",
        &[
            (&[3, 4, 8], 5),
            (&[3, 4, 13], 12),
            (&[3, 4, 19], 17),
            (&[3, 4, 22], 24),
            (&[3, 4, 24], 27),
            (&[3, 4, 28], 31),
            (&[3, 4, 29], 34),
            (&[3, 4, 30], 35),
            (&[3, 4, 33], 39),
        ],
    ),
    (
        "CXXABI",
        &[
            (&[1, 3, 1], 5),
            (&[1, 3, 3], 12),
            (&[1, 3, 7], 17),
            (&[1, 3, 10], 24),
            (&[1, 3, 11], 27),
            (&[1, 3, 12], 31),
            (&[1, 3, 13], 34),
            (&[1, 3, 15], 39),
        ],
    ),
    (
        "GCC",
        &[(&[4, 2, 0], 5), (&[4, 3, 0], 12), (&[4, 8, 0], 17), (&[7, 0, 0], 27), (&[12, 0, 0], 35), (&[14, 0, 0], 39)],
    ),
    ("ZLIB", &[(&[1, 2, 2, 4], 12), (&[1, 2, 5, 2], 17), (&[1, 2, 9], 27), (&[1, 2, 12], 37)]),
    ("LIBATOMIC", &[(&[1, 2], 24)]),
];

/// Versions, libraries and symbols that came at a time which no number in them tells.
const LATECOMERS: &[(&str, u32)] = &[
    ("CXXABI_TM_1", 17),
    ("CXXABI_FLOAT128", 24),
    ("GLIBC_ABI_DT_RELR", 36),
    ("libexpat.so.1", 12),
    ("libmvec.so.1", 24),
    ("uncompress2", 34),
];

pub(super) fn is_system_library(name: &str) -> bool {
    SYSTEM_LIBRARIES.contains(&name) || name.starts_with("ld-linux") || name.starts_with("ld64.so.")
}

/// The glibc 2.x whose systems all have a symbol version, library or symbol; `None` if none is known to.
fn first_with(need: &str) -> Option<u32> {
    if let Some((_, glibc)) = LATECOMERS.iter().find(|(name, _)| *name == need) {
        return Some(*glibc);
    }
    let Some((family, version)) = need.split_once('_') else { return Some(0) };
    let version = ["LDBL_", "IEEE128_", "ARM_"].iter().find_map(|it| version.strip_prefix(it)).unwrap_or(version);
    let numbers: Option<Vec<u32>> = version.split('.').map(|number| number.parse().ok()).collect();
    match FAMILIES.iter().find(|(name, _)| *name == family) {
        Some((_, steps)) => {
            let numbers = numbers?;
            steps.iter().find(|(newest, _)| numbers[..] <= **newest).map(|(_, glibc)| *glibc)
        }
        None if family == "GLIBC" => numbers?.get(1).copied(),
        None => Some(0),
    }
}

/// The need that asks for the newest system, and that system's glibc.
fn greatest_need<'b>(binaries: &[&'b Binary]) -> Option<(&'b Binary, &'b str, Option<u32>)> {
    let of = |&binary: &&'b Binary| {
        let processor = binary.needs_later_x86().then_some((binary, "more than a plain x86-64 processor", None));
        binary.needs().map(move |need| (binary, need, first_with(need))).chain(processor)
    };
    binaries.iter().flat_map(of).max_by_key(|(.., glibc)| glibc.unwrap_or(u32::MAX))
}

/// The first manylinux for a processor.
fn first_for(architecture: &str) -> u32 {
    match architecture {
        "x86_64" | "i686" => 5,
        "riscv64" => 31,
        "loongarch64" => 36,
        _ => 17,
    }
}

pub(super) struct Platform<'b> {
    /// Without code for a device, such as a GPU kernel, which says nothing of the platform.
    binaries: Vec<&'b Binary>,
    /// A file for macOS or Windows.
    foreign: Option<&'b str>,
    /// A binary, and a library that it needs and that neither the wheel nor every system has.
    lacking: Option<(&'b Binary, &'b String)>,
}

impl<'b> Platform<'b> {
    /// `paths` are all the files in the wheel.
    pub(super) fn of(binaries: &[&'b Binary], paths: &[&'b str]) -> Result<Platform<'b>> {
        let binaries: Vec<&Binary> = binaries.iter().copied().filter(|binary| !binary.is_for_device()).collect();
        let mut known = binaries.iter().filter_map(|binary| Some((binary.path(), binary.architecture()?)));
        if let Some((first, architecture)) = known.next()
            && let Some((other, different)) = known.find(|(_, other)| *other != architecture)
        {
            bail!("{first} is for {architecture} and {other} for {different}; a wheel has one platform");
        }
        let names: Set<&str> = paths.iter().filter_map(|path| path.rsplit('/').next()).collect();
        let lacking = special_libraries(&binaries).find(|(_, library)| !names.contains(library.as_str()));
        let is_foreign = |path: &&str| [".pyd", ".dylib", "-darwin.so"].iter().any(|ending| path.ends_with(ending));
        Ok(Platform { binaries, foreign: paths.iter().copied().find(is_foreign), lacking })
    }

    pub(super) fn lacking(&self) -> Option<(&'b Binary, &'b String)> {
        self.lacking
    }

    pub(super) fn tag(&self) -> Result<String> {
        let unknown = self.binaries.iter().find(|binary| binary.architecture().is_none()).map(|binary| binary.path());
        if let Some(path) = unknown.or(self.foreign.filter(|_| self.binaries.is_empty())) {
            bail!("{path} is a binary for a platform that kiln does not know; name that in `tag`");
        }
        let Some(architecture) = self.binaries.first().and_then(|binary| binary.architecture()) else {
            return Ok("any".to_owned());
        };
        let glibc = greatest_need(&self.binaries).map_or(Some(0), |(.., glibc)| glibc);
        Ok(match glibc.filter(|_| self.lacking.is_none()) {
            Some(glibc) => {
                format!("manylinux_2_{}_{architecture}", glibc.max(OLDEST_GLIBC).max(first_for(architecture)))
            }
            None => format!("linux_{architecture}"),
        })
    }

    /// Why one platform of a tag is not true. A wheel that `has_requirements` may get libraries from them.
    pub(super) fn objection(&self, platform: &str, has_requirements: bool) -> Option<String> {
        let Some(first) = self.binaries.iter().max_by_key(|binary| binary.architecture()) else {
            let foreign = self.foreign.filter(|_| platform == "any" || platform.contains("linux"));
            return foreign.map(|path| format!("{path} is a binary for another platform"));
        };
        let Some(architecture) = first.architecture() else {
            let is_known = platform == "any"
                || (platform.contains("linux") && Binary::ARCHITECTURES.iter().any(|name| platform.ends_with(name)));
            return is_known.then(|| format!("{} is a binary for another platform", first.path()));
        };
        let system = platform.strip_suffix(architecture).and_then(|system| system.strip_suffix('_'));
        let promised = match system.unwrap_or_default() {
            "linux" => return None,
            "manylinux1" => Some(5),
            "manylinux2010" => Some(12),
            "manylinux2014" => Some(17),
            system if system.starts_with("musllinux_") => {
                let binary = self.binaries.iter().find(|binary| binary.uses_glibc())?;
                return Some(format!("{} needs glibc", binary.path()));
            }
            system => system.strip_prefix("manylinux_2_").and_then(|minor| minor.parse().ok()),
        };
        let Some(promised) = promised.filter(|&promised| promised >= first_for(architecture)) else {
            return Some(format!("{} is a binary for Linux on {architecture}", first.path()));
        };
        match (greatest_need(&self.binaries), self.binaries.iter().find(|binary| binary.uses_musl()), self.lacking) {
            (_, Some(binary), _) => Some(format!("{} needs musl", binary.path())),
            (Some((binary, need, None)), ..) => {
                Some(format!("{} needs {need}, which no manylinux is known to promise", binary.path()))
            }
            (Some((binary, need, Some(glibc))), ..) if glibc > promised => {
                Some(format!("{} needs a system with glibc 2.{glibc}, for {need}", binary.path()))
            }
            (.., Some((binary, library))) if !has_requirements => {
                Some(format!("{} needs {library}, which is not in the wheel, and `requires` is empty", binary.path()))
            }
            _ => None,
        }
    }
}

/// Each library that a binary needs and that not every system has.
pub(super) fn special_libraries<'b>(binaries: &[&'b Binary]) -> impl Iterator<Item = (&'b Binary, &'b String)> {
    let all = binaries.iter().flat_map(|&binary| binary.libraries().iter().map(move |library| (binary, library)));
    all.filter(|(_, library)| !is_system_library(library))
}
