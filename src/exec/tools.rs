//! Finding programs, and saying how to get one that is missing.

use std::path::{Path, PathBuf};

/// A program, and the packages that hold it on Debian and on conda-forge.
const PACKAGES: &[(&str, &str, &str)] = &[
    ("ar", "binutils", "binutils"),
    ("bash", "bash", "bash"),
    ("bazel", "bazel-bootstrap", "bazel"),
    ("c++", "g++", "cxx-compiler"),
    ("cc", "gcc", "c-compiler"),
    ("cmake", "cmake", "cmake"),
    ("git", "git", "git"),
    ("git-lfs", "git-lfs", "git-lfs"),
    ("ninja", "ninja-build", "ninja"),
    ("patchelf", "patchelf", "patchelf"),
    ("pip", "python3-pip", "pip"),
    ("podman", "podman", "podman"),
    ("python3", "python3 python3-pip", "python"),
];

/// The first executable file of this name in `folders`.
pub fn find_in<P: AsRef<Path>>(folders: impl IntoIterator<Item = P>, name: impl AsRef<Path>) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok() && path.is_file();
    folders.into_iter().map(|folder| folder.as_ref().join(&name)).find(is_program)
}

pub fn missing_tool(name: &str) -> anyhow::Error {
    let how = match PACKAGES.iter().find(|(program, ..)| *program == name) {
        Some((_, debian, conda)) => {
            format!("install it with `apt install {debian}` or `micromamba install -c conda-forge {conda}`")
        }
        None => "install it, or add the node that builds it to `deps`".to_owned(),
    };
    anyhow::anyhow!("`{name}` is not on PATH; {how}")
}
