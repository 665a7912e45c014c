//! `copy`: picks files out of trees. Only those whose RPATH changes are read.

use super::{Assembler, called};
use crate::model::plan::{CopyRule, Source};
use crate::model::{Bytes, Entry, Item, Map, Selection, Tree};
use crate::workspace::elf;
use anyhow::{Result, bail};

/// Where an entry was picked.
#[derive(Clone, Copy, PartialEq)]
struct Origin<'a>(&'a Source, &'a Bytes);

impl std::fmt::Display for Origin<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} in {}", self.1, called(self.0))
    }
}

impl Assembler<'_> {
    pub fn copy(&self, rules: &[CopyRule]) -> Result<Tree> {
        let sources = rules.iter().map(|rule| rule.from.as_ref().expect("the kind fills in `from`"));
        let trees: Vec<_> = sources.map(|source| Ok((source, self.tree(source)?))).collect::<Result<_>>()?;
        let mut origins: Map<Bytes, (Origin, bool)> = Map::default();
        let mut entries = Vec::new();
        for (rule, (source, tree)) in rules.iter().zip(&trees) {
            let first = entries.len();
            self.pick(rule, source, tree, |entry, origin| {
                let is_folder = matches!(entry.item, Item::Folder);
                if let Some((earlier, was_folder)) = origins.insert(entry.path.clone(), (origin, is_folder))
                    && earlier != origin
                    && !(is_folder && was_folder)
                {
                    let path = entry.path;
                    bail!("{path} would come from both {earlier} and {origin}; exclude one with `!`, or `rename` it");
                }
                entries.push(entry);
                Ok(())
            })?;
            if let Some(rpath) = &rule.rpath {
                let picked = entries.split_off(first);
                entries.extend(self.with_rpath(picked, rpath)?);
            }
        }
        // Of two rules that pick the same file, the later one counts.
        entries.reverse();
        let tree = Tree::new(entries);
        if let Some(path) = tree.unsound_path() {
            bail!("{path} would lie inside a file or a link that is copied too");
        }
        loose_ends(&tree, rules).for_each(|text| self.runner.log.note(&text));
        Ok(tree)
    }

    /// Hands each entry, at its new path, to `take`.
    fn pick<'a>(
        &self,
        rule: &CopyRule,
        source: &'a Source,
        tree: &'a Tree,
        mut take: impl FnMut(Entry, Origin<'a>) -> Result<()>,
    ) -> Result<()> {
        let (selection, whose) = (Selection::new(&rule.files)?, called(source));
        let picked = selection.pick(tree, &whose)?;
        for (pattern, entry) in &picked {
            let within = match (&rule.rename, Bytes::inside(&picked[0].1.path, &entry.path)) {
                (None, _) => pattern.tail(&entry.path).into(),
                (Some(name), Some(rest)) => Bytes::join(name.as_bytes(), rest),
                (Some(_), None) => {
                    bail!("`rename` needs one match, but both {} and {} match in {whose}", picked[0].1.path, entry.path)
                }
            };
            let (path, origin) = (Bytes::join(rule.to.as_bytes(), &within), Origin(source, &entry.path));
            match entry.item {
                Item::Link(_) if rule.follow => self
                    .followed(source, &entry.path, &path, 0)?
                    .into_iter()
                    .try_for_each(|entry| take(entry, origin))?,
                _ => take(Entry { path, item: entry.item.clone() }, origin)?,
            }
        }
        Ok(())
    }

    fn with_rpath(&self, entries: Vec<Entry>, rpath: &str) -> Result<Vec<Entry>> {
        let reader = self.store.reader();
        let (mut binaries, mut others) = (Vec::new(), Vec::new());
        for entry in entries {
            let is_binary = matches!(&entry.item, Item::File(file) if reader.starts_with(file, elf::MAGIC)?);
            (if is_binary { &mut binaries } else { &mut others }).push(entry);
        }
        let paths: Vec<Bytes> = binaries.iter().map(|entry| entry.path.clone()).collect();
        let reworked = self.rework(binaries, |folder| {
            for path in paths.iter().map(|path| path.under(folder)) {
                let linkage = elf::linkage_of(&path).unwrap_or_default();
                if !linkage.needed.is_empty() && linkage.search_paths.join(":") != rpath {
                    (self.set_rpath)(&path, rpath)?;
                }
            }
            Ok(())
        })?;
        Ok(others.into_iter().chain(reworked.into_entries()).collect())
    }
}

/// The two ways in which a bundle comes to load the system's libraries without a word.
fn loose_ends(tree: &Tree, rules: &[CopyRule]) -> impl Iterator<Item = String> {
    let dangling = tree.entries().iter().find_map(|Entry { path, item }| {
        let Item::Link(target) = item else { return None };
        let is_library = memchr::memmem::find(target, b".so").is_some() && !target.contains(&b'/');
        (is_library && tree.get(&Bytes::join(Bytes::split(path).0, target)).is_none()).then(|| {
            format!("{path} is a link to {target}, which is not copied; a pattern such as `*.so*` takes every version")
        })
    });
    let is_copied_from =
        |name: &String| rules.iter().any(|rule| matches!(&rule.from, Some(Source::Node(from)) if from == name));
    let escaping = tree.files().find_map(|(path, file)| {
        let other = file.results_on_run_path(path).find(is_copied_from)?;
        Some(format!(
            "{path} still looks for libraries in out/{other}; to have it use the copies, set `rpath` in its rule"
        ))
    });
    dangling.into_iter().chain(escaping)
}
