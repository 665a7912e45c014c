//! Follows links in stored trees, from one result into another too.

use super::Assembler;
use crate::model::plan::Source;
use crate::model::{Bytes, Entry, Item, Tree};
use anyhow::{Result, bail};
use std::sync::Arc;

const MOST_LINKS: usize = 40;

impl Assembler<'_> {
    /// What is at `path` in `source`, and all beneath it, named from `name` on and with every link followed.
    pub(super) fn followed(&self, source: &Source, path: &[u8], name: &Bytes, depth: usize) -> Result<Vec<Entry>> {
        if depth > MOST_LINKS {
            bail!("the link {} leads to a folder that holds it", Bytes::from(path));
        }
        let (source, tree, real) = self.resolve(source, path)?;
        let item = if real.is_empty() { Item::Folder } else { tree.get(&real).expect("it was resolved").clone() };
        let mut entries = vec![Entry { path: name.clone(), item }];
        entries.reserve_exact(tree.below(&real).len());
        for entry in tree.below(&real) {
            let name = Bytes::join(name, Bytes::inside(&real, &entry.path).expect("it is below"));
            match entry.item {
                Item::Link(_) => entries.extend(self.followed(&source, &entry.path, &name, depth + 1)?),
                _ => entries.push(Entry { path: name, item: entry.item.clone() }),
            }
        }
        Ok(entries)
    }

    /// The tree and the path where `start` ends up.
    fn resolve(&self, source: &Source, start: &[u8]) -> Result<(Source, Arc<Tree>, Bytes)> {
        const OWN: &str = ".own";
        let (mut source, mut tree, mut path) = (source.clone(), self.tree(source)?, Bytes::from(start));
        for _ in 0..MOST_LINKS {
            let Some((link, target)) = tree.first_link_on(&path) else {
                if !path.is_empty() && tree.get(&path).is_none() {
                    let (link, whose) = (Bytes::from(start), super::called(&source));
                    bail!(
                        "{link} leads to {path}, which is not in {whose}; copy that too, or the link with `follow: true`"
                    );
                }
                return Ok((source, tree, path));
            };
            let destination = Tree::link_destination(OWN, Bytes::split(link).0, target).unwrap_or_default();
            let node = String::from_utf8_lossy(destination.split(|&byte| byte == b'/').next().unwrap_or_default())
                .into_owned();
            let next = Bytes::join(
                Bytes::inside(node.as_bytes(), &destination).unwrap_or_default(),
                Bytes::inside(link, &path).unwrap_or_default(),
            );
            if node != OWN {
                let other = Source::Node(node);
                let Some(other_tree) = (self.tree_of)(&other)? else {
                    bail!("the link {} points outside the results that this node uses, to {target}", Bytes::from(link))
                };
                (source, tree) = (other, other_tree);
            }
            path = next;
        }
        bail!("the link {} goes round in a circle", Bytes::from(start))
    }
}
