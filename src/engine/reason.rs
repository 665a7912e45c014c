//! Says why a node is no hit.

use super::Engine;
use super::pass::Pass;
use crate::model::{Description, Difference, Digest, NodeId, Record};

/// How many differences a one-line reason names.
const MOST_NAMED: usize = 2;

pub(super) fn in_one_line(differences: &[String]) -> String {
    let more = differences.len().saturating_sub(MOST_NAMED);
    let named = differences[..differences.len() - more].join("; ").replace('\n', " ");
    if more > 0 { format!("{named}; and {more} more") } else { named }
}

/// Everything between a node and the nearest cached run of it.
#[derive(Default)]
pub(super) struct Miss {
    pub differences: Vec<String>,
    /// The key is cached, and only the machine differs.
    pub is_host_only: bool,
}

impl Engine<'_> {
    /// Why a record for the right key does not hold.
    pub(super) fn objections(&self, record: &Record, is_untraced: bool) -> Miss {
        let said = |text: String| Miss { differences: vec![text], is_host_only: false };
        if let Some(tie) = record.tie.as_ref().filter(|tie| tie.project != self.workspace.project().as_str()) {
            return said(format!(
                "its cached result works only in {}, because {} holds that path",
                tie.project, tie.file
            ));
        } else if record.untraced && !is_untraced {
            return said("its cached result was made without tracing".to_owned());
        }
        let Some(mut facts) = self.host_facts_of(record) else {
            return said("the cache has lost its record".to_owned());
        };
        facts.extend_from_slice(&record.project_facts);
        let broken = self.host.broken(&facts);
        Miss {
            is_host_only: broken.iter().all(|(fact, _)| fact.probe.is_about_host()),
            differences: broken.iter().map(|(fact, now)| self.host.describe(fact, *now)).collect(),
        }
    }

    /// The files that differ between two stored trees, if the store has both.
    fn tree_changes(&self, old: Digest, new: Option<&crate::model::Tree>) -> Option<String> {
        let (old, new) = (self.store.tree(old).ok()?, new?);
        let mut changes =
            new.changes_from(&old).filter(|(path, _)| new.below(path).is_empty() && old.below(path).is_empty());
        let (path, how) = changes.next()?;
        Some(match changes.count() {
            0 => format!("{path} {how}"),
            more => format!("{path} {how}, and {more} more"),
        })
    }
}

impl Pass<'_> {
    pub(super) fn reason(&self, id: NodeId, description: Description) -> String {
        if self.node(id).always_runs {
            return "it has `cache: false`".to_owned();
        } else if self.engine.options.force.contains(&id) {
            return "--force".to_owned();
        }
        let miss = self.miss(id, description);
        let ways_out = if miss.is_host_only {
            " (if that does not matter, use --accept-host, or list it in `host.ignore`)"
        } else {
            ""
        };
        in_one_line(&miss.differences) + ways_out
    }

    pub(super) fn miss(&self, id: NodeId, description: Description) -> Miss {
        let (engine, node, key) = (self.engine, self.node(id), description.key());
        let said = |text: &str| Miss { differences: vec![text.to_owned()], is_host_only: false };
        let last = engine.last(&node.name);
        if let Some(why) = last.as_ref().filter(|last| last.key == key).and_then(|last| last.uncached.as_ref()) {
            return said(&format!("its last result was not cached: {why}"));
        }
        let own = last.iter().filter(|last| last.key == key).map(|last| last.record.clone());
        if engine.store.entry(key).records.iter().any(|record| !self.is_sound(id, key, record, None)) {
            return said("its cached result comes from a kiln that misread its source");
        }
        let offered = self.offered(id, key);
        let candidates = own
            .chain(engine.store.entry(key).records)
            .chain(offered.offers.iter().map(|offer| offer.record.clone()))
            .map(|record| engine.objections(&record, self.is_untraced(id)));
        if let Some(nearest) =
            candidates.filter(|miss| !miss.differences.is_empty()).min_by_key(|miss| miss.differences.len())
        {
            return nearest;
        }
        let Some(last) = last else { return said("it is not in the cache") };
        let Some(old) = engine.store.entry(last.key).description() else {
            let is_uncached = last.uncached.is_some();
            return said(if is_uncached {
                "it is not in the cache"
            } else {
                "it has changed, and the cache no longer has its last run"
            });
        };
        let differences =
            description.with_plan_of(node).differences_from(&old).into_iter().map(|difference| match difference {
                Difference::Said(text) => text,
                Difference::Tree { what, old, new } => {
                    let scanned = self
                        .scans(id)
                        .ok()
                        .and_then(|scans| scans.folders.iter().find(|scan| scan.digest == new))
                        .map(|scan| scan.tree.clone());
                    let tree = scanned.or_else(|| engine.store.tree(new).ok().map(Into::into));
                    engine
                        .tree_changes(old, tree.as_deref())
                        .map_or_else(|| format!("{what} changed"), |files| format!("{what} changed ({files})"))
                }
            });
        let differences: Vec<String> = differences.collect();
        if differences.is_empty() {
            said("it is no longer in the cache")
        } else {
            Miss { differences, is_host_only: false }
        }
    }
}
