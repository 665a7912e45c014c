//! Programs that list a crowded folder only to search it, and what they may have been searching for.
//!
//! The kernel never hears the name that CMake's `find_library` wants, so it is taken to be any word of the scripts
//! that CMake read. `find_package` gives its name away by asking for `NAMEConfig.cmake`. The gold linker wants
//! what its `-l` options name, and what it goes on to open.

use super::left_out;
use super::program::Program;
use super::resolve::as_path;
use crate::model::{Bytes, Probe, Set, Sought};
use memchr::memmem;
use std::collections::BTreeSet;

/// A larger file is data.
const LARGEST_SCRIPT: u64 = 4 << 20;

#[derive(Default)]
pub(super) struct Listings {
    by_scripts: BTreeSet<Bytes>,
    by_python: BTreeSet<Bytes>,
    by_linker: BTreeSet<Bytes>,
    /// How the names start that the linker wanted, in lower case.
    linked: BTreeSet<Bytes>,
    /// The names of the files that hold more of the linker's options, until it reads them.
    option_files: Set<Vec<u8>>,
    scripts: Set<Vec<u8>>,
    /// The arguments of CMake and make.
    arguments: Vec<u8>,
    packages: BTreeSet<Bytes>,
}

impl Listings {
    /// Returns whether the listing is a search. `search_path` has the real paths of the folders on `PATH`.
    pub(super) fn is_search(&mut self, program: Program, folder: &[u8], search_path: &[Bytes]) -> bool {
        let is_on_path = search_path.iter().any(|other| other[..] == *folder);
        // CMake takes the folder above each one on PATH for an install prefix.
        let is_prefix = || search_path.iter().any(|other| Bytes::split(other).0 == folder);
        let searched = match program {
            Program::CMake if is_on_path || is_prefix() || left_out::is_crowded(folder) => &mut self.by_scripts,
            Program::Make if is_on_path || left_out::is_crowded(folder) => &mut self.by_scripts,
            // The folder of the script that it runs.
            _ if program.is_python() && is_on_path => &mut self.by_python,
            // pip, and whoever else uses `distro`, looks for the file that names the distribution.
            _ if program.is_python() && folder == b"/etc" => return true,
            // It takes any one library, to learn whether the folder is for 32 or 64 bits.
            Program::Meson if left_out::is_crowded(folder) => return true,
            Program::Gold => &mut self.by_linker,
            _ => return false,
        };
        searched.insert(as_path(folder).into());
        true
    }

    pub(super) fn started(&mut self, program: Program, arguments: &[u8]) {
        if matches!(program, Program::CMake | Program::Make) && !arguments.windows(4).any(|part| part == b"\0-E\0") {
            self.arguments.extend(arguments);
        } else if program == Program::Gold {
            self.link(arguments);
        }
    }

    fn link(&mut self, options: &[u8]) {
        let mut words = options.split(|byte| b"\0 \t\r\n\"'".contains(byte)).filter(|word| !word.is_empty());
        while let Some(word) = words.next() {
            let name = match word {
                b"-l" | b"--library" => words.next(),
                [b'@', file @ ..] => {
                    self.option_files.insert(Bytes::split(file).1.to_vec());
                    None
                }
                _ => word.strip_prefix(b"--library=").or(word.strip_prefix(b"-l")),
            };
            let wanted = match name {
                None | Some([] | [b':']) => continue,
                Some([b':', file @ ..]) => file.to_vec(),
                Some(name) => [b"lib", name, b"."].concat(),
            };
            self.linked.insert(Bytes(wanted.to_ascii_lowercase()));
        }
    }

    pub(super) fn accessed(&mut self, program: Program, path: &[u8], is_read: bool) {
        if program == Program::Gold && is_read {
            return self.read_by_linker(path);
        }
        let is_script = match program {
            Program::Make => !super::program::is_bookkeeping(path),
            Program::CMake => path.ends_with(b".cmake") || path.ends_with(b"/CMakeLists.txt"),
            _ => path.ends_with(b".pc"),
        };
        if is_script && is_read && !self.scripts.contains(path) {
            self.scripts.insert(path.to_vec());
        } else if is_script && let Some(package) = Bytes::split(path).1.strip_suffix(b"Config.cmake") {
            self.packages.extend((!package.is_empty()).then(|| Bytes(package.to_ascii_lowercase())));
        }
    }

    fn read_by_linker(&mut self, path: &[u8]) {
        let name = Bytes::split(path).1;
        if self.option_files.remove(name) {
            self.link(&std::fs::read(as_path(path)).unwrap_or_default());
        } else if name.starts_with(b"lib") {
            // `libz.so` would have been taken before `libz.a`.
            let stem = name.split_inclusive(|&byte| byte == b'.').next().unwrap_or(name);
            self.linked.insert(Bytes(stem.to_ascii_lowercase()));
        }
    }

    pub(super) fn conclude(self) -> impl Iterator<Item = Probe> {
        let of_scripts = (!self.by_scripts.is_empty()).then(|| self.sought_by_scripts()).into_iter().flatten();
        let of_python = Sought { folders: self.by_python.into_iter().collect(), modules: true, ..Sought::default() };
        let (folders, prefixes) = (self.by_linker.into_iter().collect(), self.linked.into_iter().collect());
        let all = of_scripts.chain([of_python, Sought { folders, prefixes, ..Sought::default() }]);
        all.filter(|sought| !sought.folders.is_empty()).map(|sought| Probe::Matches(sought.into()))
    }

    /// The second search is of the folders from which a script takes any name.
    fn sought_by_scripts(&self) -> [Sought; 2] {
        let mut globbed = BTreeSet::new();
        let (mut words, mut prefixes) = (BTreeSet::new(), self.packages.clone());
        prefixes.extend((!prefixes.is_empty()).then(|| "cmake".into()));
        let mut finds_libraries = false;
        let mut take = |text: &[u8], is_own_module: bool| {
            let text = code(text);
            let asks = ["find_library", " -l"].iter().any(|sign| memmem::find(&text, sign.as_bytes()).is_some());
            if is_own_module && memmem::find(&text, b"find_library").is_none() {
                return;
            }
            finds_libraries |= asks;
            prefixes.extend(glob_prefixes(&text));
            globbed.extend(self.by_scripts.iter().filter(|folder| globs_all_of(&text, folder)).cloned());
            // The name of a library may be written as `z`, `libz.so` or `-lz`.
            for word in Sought::words(&text) {
                let stems = [Some(word), word.strip_prefix(b"lib")].into_iter().flatten();
                words.extend(stems.filter(|stem| !stem.is_empty()).map(<[u8]>::to_vec));
            }
            let linked = memmem::find_iter(&text, "-l").filter_map(|flag| Sought::words(&text[flag + 2..]).next());
            words.extend(linked.map(<[u8]>::to_vec));
        };
        take(&self.arguments, false);
        for path in self.scripts.iter().map(|path| as_path(path)) {
            if path.metadata().is_ok_and(|file| file.is_file() && file.len() <= LARGEST_SCRIPT) {
                let is_own_module =
                    path.ancestors().any(|above| above.ends_with("Modules") && above.join("CMake.cmake").exists());
                take(&std::fs::read(path).unwrap_or_default(), is_own_module);
            }
        }
        let libraries = words.into_iter().filter(|_| finds_libraries).collect::<Vec<_>>().join(&b' ');
        let (folders, prefixes) = (self.by_scripts.iter().cloned().collect(), prefixes.into_iter().collect());
        let any =
            Sought { folders: globbed.into_iter().collect(), prefixes: vec![Bytes::default()], ..Sought::default() };
        [Sought { folders, libraries: Bytes(libraries), prefixes, modules: false }, any]
    }
}

/// A script in lower case, without its lines of comment. CMake's long comments run from `#[==[` to `]==]`.
fn code(script: &[u8]) -> Vec<u8> {
    let (mut code, mut is_in_comment) = (Vec::with_capacity(script.len()), false);
    for line in script.split_inclusive(|&byte| byte == b'\n') {
        let text = line.trim_ascii();
        is_in_comment |= text.starts_with(b"#[=") || text.starts_with(b"#[[");
        if !is_in_comment && !text.starts_with(b"#") {
            code.extend(line.iter().map(u8::to_ascii_lowercase));
        }
        is_in_comment &= ["=]", "]]"].iter().all(|end| memmem::find(text, end.as_bytes()).is_none());
    }
    code
}

/// How the names start that the patterns in a text match: `cuda-` for `/usr/local/cuda-*`.
fn glob_prefixes(text: &[u8]) -> impl Iterator<Item = Bytes> {
    memchr::memchr2_iter(b'*', b'?', text).filter_map(|wildcard| {
        let length = text[..wildcard].iter().rev().take_while(|&&byte| crate::model::is_name_byte(byte)).count();
        let (before, prefix) = text[..wildcard].split_at(wildcard - length);
        (before.ends_with(b"/") && prefix.first().is_some_and(u8::is_ascii_alphabetic) && prefix != b"lib")
            .then(|| prefix.into())
    })
}

/// Whether a text has a pattern such as `/opt/*/bin` for the folder `/opt`.
fn globs_all_of(text: &[u8], folder: &[u8]) -> bool {
    let pattern = [&folder.to_ascii_lowercase()[..], b"/*"].concat();
    memmem::find_iter(text, &pattern).any(|at| text[..at].last().is_none_or(|byte| b" \t\n\"'(;=\0".contains(byte)))
}
