//! Byte strings, for file names that need not be UTF-8 and for small contents.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub Vec<u8>);

impl Bytes {
    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// This relative path under `folder`. The empty path is the folder itself, with no trailing slash.
    pub fn under(&self, folder: &Path) -> PathBuf {
        if self.is_empty() { folder.to_owned() } else { folder.join(self.as_path()) }
    }

    /// Joins two relative paths, either of which may be empty.
    pub fn join(folder: &[u8], rest: &[u8]) -> Bytes {
        let separator: &[u8] = if folder.is_empty() || rest.is_empty() { b"" } else { b"/" };
        Bytes([folder, separator, rest].concat())
    }

    /// Splits at the last slash into folder and name.
    pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
        match memchr::memrchr(b'/', path) {
            Some(slash) => (&path[..slash], &path[slash + 1..]),
            None => (b"", path),
        }
    }

    /// What is left of `path` inside `folder`: empty for the folder itself, `None` outside it.
    pub fn inside<'a>(folder: &[u8], path: &'a [u8]) -> Option<&'a [u8]> {
        match path.strip_prefix(folder)? {
            [] => Some(b""),
            [b'/', rest @ ..] => Some(rest),
            rest => folder.is_empty().then_some(rest),
        }
    }

    /// The folders above a relative path, outermost first.
    pub fn folders_above(path: &[u8]) -> impl Iterator<Item = &[u8]> {
        memchr::memchr_iter(b'/', path).map(|slash| &path[..slash])
    }

    /// Resolves `.` and `..` by text alone. `None` if the path climbs out of its start.
    pub fn normalized(path: &[u8]) -> Option<Bytes> {
        let mut parts = Vec::new();
        for part in path.split(|&byte| byte == b'/') {
            match part {
                b"" | b"." => {}
                b".." => drop(parts.pop()?),
                name => parts.push(name),
            }
        }
        Some(Bytes(parts.join(&b'/')))
    }
}

impl std::ops::Deref for Bytes {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl std::borrow::Borrow<[u8]> for Bytes {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for Bytes {
    fn from(bytes: &[u8]) -> Self {
        Bytes(bytes.to_vec())
    }
}

impl From<&str> for Bytes {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

impl From<&Path> for Bytes {
    fn from(path: &Path) -> Self {
        path.as_os_str().as_bytes().into()
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(&self.0).fmt(f)
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Bytes::from)
    }
}
