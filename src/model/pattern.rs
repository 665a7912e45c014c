//! File patterns, with one meaning wherever a pipeline lists files.
//!
//! `*` stays within a folder, `**` crosses folders, a pattern that names a folder covers all that is in it,
//! and a leading `!` excludes.

use super::{Bytes, Entry, Tree};
use anyhow::{Result, bail};
use globset::{GlobBuilder, GlobMatcher};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

const WILDCARDS: &[u8] = b"*?[{";

pub struct Pattern {
    pub text: String,
    /// The leading part that has no wildcard: the whole path, if there is none at all.
    pub base: String,
    /// Matches what follows `base`.
    glob: Option<GlobMatcher>,
}

impl Pattern {
    pub fn is_literal(text: &str) -> bool {
        !text.starts_with('!') && !text.bytes().any(|byte| WILDCARDS.contains(&byte))
    }

    pub fn new(text: &str) -> Result<Pattern> {
        let mut parts = text.split('/').filter(|part| !matches!(*part, "" | ".")).peekable();
        let mut base = String::with_capacity(text.len());
        while let Some(part) = parts.next_if(|part| !part.bytes().any(|byte| WILDCARDS.contains(&byte))) {
            base.extend([if base.is_empty() && !text.starts_with('/') { "" } else { "/" }, part]);
        }
        base.extend((base.is_empty() && text.starts_with('/')).then_some('/'));
        let glob = match parts.collect::<Vec<_>>().join("/") {
            wild if wild.is_empty() => None,
            wild => Some(GlobBuilder::new(&wild).literal_separator(true).build()?.compile_matcher()),
        };
        Ok(Pattern { text: text.to_owned(), base, glob })
    }

    pub fn has_wildcard(&self) -> bool {
        self.glob.is_some()
    }

    /// Whether the pattern matches `path` or a folder above it.
    pub fn covers(&self, path: &[u8]) -> bool {
        let base = self.base.strip_suffix('/').unwrap_or(&self.base);
        let Some(rest) = Bytes::inside(base.as_bytes(), path) else { return false };
        let Some(glob) = &self.glob else { return true };
        !rest.is_empty() && Bytes::folders_above(rest).chain([rest]).any(|part| glob.is_match(OsStr::from_bytes(part)))
    }

    /// Whether a search must look inside `folder`, which lies within `base`.
    pub fn reaches_into(&self, folder: &[u8]) -> bool {
        let depth = |path: &[u8]| path.split(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b".")).count();
        self.text.contains("**") || depth(folder) < depth(self.text.as_bytes()) || self.covers(folder)
    }

    /// A covered path without the pattern's fixed leading folders.
    pub fn tail<'a>(&self, path: &'a [u8]) -> &'a [u8] {
        let base = self.base.as_bytes();
        let dropped = if self.has_wildcard() { base } else { Bytes::split(base).0 };
        Bytes::inside(dropped, path).unwrap_or(path)
    }
}

/// A list of patterns, some of which exclude.
pub struct Selection {
    pub included: Vec<Pattern>,
    excluded: Vec<Pattern>,
}

impl Selection {
    pub fn new(patterns: &[String]) -> Result<Selection> {
        let mut selection = Selection { included: Vec::new(), excluded: Vec::new() };
        for text in patterns {
            match text.strip_prefix('!') {
                Some(text) => selection.excluded.push(Pattern::new(text)?),
                None => selection.included.push(Pattern::new(text)?),
            }
        }
        Ok(selection)
    }

    pub fn excludes(&self, path: &[u8]) -> bool {
        self.excluded.iter().any(|pattern| pattern.covers(path))
    }

    pub fn covers(&self, path: &[u8]) -> bool {
        self.included.iter().any(|pattern| pattern.covers(path)) && !self.excludes(path)
    }

    /// The entries that each pattern covers, in the order of the patterns. `whose` names the tree in the error.
    pub fn pick<'t>(&self, tree: &'t Tree, whose: &str) -> Result<Vec<(&Pattern, &'t Entry)>> {
        let mut picked = Vec::new();
        for pattern in &self.included {
            let before = picked.len();
            let covered =
                tree.entries().iter().filter(|entry| pattern.covers(&entry.path) && !self.excludes(&entry.path));
            picked.extend(covered.map(|entry| (pattern, entry)));
            if picked.len() == before
                && !(pattern.base.is_empty() && tree.entries().is_empty() && !pattern.has_wildcard())
            {
                bail!("`{}` matches nothing in {whose}; {}", pattern.text, nearest_listing(tree, &pattern.base));
            }
        }
        Ok(picked)
    }
}

/// What the deepest existing folder on the way to `path` holds.
fn nearest_listing(tree: &Tree, path: &str) -> String {
    let candidates = Bytes::folders_above(path.as_bytes()).chain([path.as_bytes()]);
    let folder = candidates.take_while(|folder| !tree.below(folder).is_empty()).last().unwrap_or(b"");
    let children =
        tree.below(folder).iter().map(|entry| Bytes::split(&entry.path)).filter(|(parent, _)| *parent == folder);
    let names: Vec<_> = children.take(12).map(|(_, name)| String::from_utf8_lossy(name)).collect();
    match (folder, names.is_empty()) {
        (_, true) => "it is empty".to_owned(),
        (b"", _) => format!("it holds {}", names.join(", ")),
        _ => format!("{} holds {}", Bytes::from(folder), names.join(", ")),
    }
}
