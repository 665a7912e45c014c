//! Whether a node is a hit.

use super::describe::Pins;
use super::pass::Pass;
use super::{Engine, Last};
use crate::fetch::{Pin, Subject};
use crate::model::{Description, Digest, Fact, Misuse, NodeId, Record};
use crate::remote::Remote;
use anyhow::{Result, bail};

pub(super) enum Decision {
    /// The node is settled.
    Hit,
    /// It must run, for this reason.
    Run(String),
    /// The shared cache must be asked about this key first.
    Ask(Digest),
}

fn today() -> u32 {
    (crate::workspace::Stamp::now() / (86_400 * 1_000_000_000)) as u32
}

impl Engine<'_> {
    pub(super) fn facts(&self, digest: Digest) -> Option<Vec<Fact>> {
        self.fact_lists
            .get(digest.0)
            .or_else(|| self.store.facts(digest))
            .or_else(|| Some(self.options.remotes.cache.as_ref()?.facts(digest)?.to_vec()))
    }

    /// `None` if they are lost.
    pub(super) fn host_facts_of(&self, record: &Record) -> Option<Vec<Fact>> {
        record.host_facts.map_or(Some(Vec::new()), |digest| self.facts(digest))
    }

    /// Stores a list of facts about the host.
    pub(super) fn put_facts(&self, facts: &Vec<Fact>) -> Result<Option<Digest>> {
        if facts.is_empty() {
            return Ok(None);
        }
        let digest = self.store.put_facts(facts)?;
        self.keep_facts(digest, facts).map(|()| Some(digest))
    }

    fn keep_facts(&self, digest: Digest, facts: &Vec<Fact>) -> Result<()> {
        if self.fact_lists.contains(digest.0) { Ok(()) } else { self.fact_lists.note(digest.0, facts) }
    }

    fn host_holds(&self, digest: Digest) -> bool {
        if let Some(verdict) = self.verdicts.read().unwrap().get(&digest) {
            return *verdict;
        }
        // A list that is missing now may be stored by the next node that runs, so that is no verdict.
        let Some(facts) = self.facts(digest) else { return false };
        let verdict = self.host.broken(&facts).is_empty();
        if verdict {
            let _ = self.keep_facts(digest, &facts);
        }
        self.verdicts.write().unwrap().insert(digest, verdict);
        verdict
    }

    /// Whether all holds of a record but, perhaps, its facts about the host.
    fn fits_checkout(&self, record: &Record, is_untraced: bool) -> bool {
        (is_untraced || !record.untraced)
            && record.tie.as_ref().is_none_or(|tie| tie.project == self.workspace.project().as_str())
            && (record.project_facts.is_empty() || self.host.broken(&record.project_facts).is_empty())
    }

    pub(super) fn holds(&self, record: &Record, is_untraced: bool) -> bool {
        self.fits_checkout(record, is_untraced) && record.host_facts.is_none_or(|digest| self.host_holds(digest))
    }

    /// What this checkout last had for a node, if that was with this cache.
    pub(super) fn last(&self, name: &str) -> Option<Last> {
        self.last.get(name).filter(|last| last.store == self.store.id())
    }

    pub(super) fn remember(&self, name: &str, key: Digest, record: Record, uncached: Option<String>) -> Result<()> {
        self.last.note(name, &Last { store: self.store.id(), key, record, uncached, day: today() })
    }
}

impl Pass<'_> {
    pub(super) fn is_untraced(&self, id: NodeId) -> bool {
        self.graph[id].untraced || self.engine.options.no_trace
    }

    /// Whether it runs whatever any cache holds.
    pub(super) fn is_forced(&self, id: NodeId) -> bool {
        self.graph[id].always_runs || self.engine.options.force.contains(&id)
    }

    /// Settles the node if it is a hit. Its dependencies must be settled.
    pub(super) fn decide(&self, id: NodeId) -> Result<Decision> {
        let engine = self.engine;
        self.replan(id)?;
        let node = self.node(id);
        if !engine.options.only.is_empty() && !engine.options.only.contains(&id) {
            let Some(last) = engine.last(&node.name) else {
                bail!(Misuse(format!(
                    "--only needs `{}` as it was last built, and it has not been built here",
                    node.name
                )))
            };
            self.settle(id, last.key, &last.record);
            return Ok(Decision::Hit);
        }
        let pins = self.pins(id)?;
        if pins.iter().any(|(_, pin)| pin.is_none()) {
            let is_renewed = engine.options.renew.contains(&id);
            return Ok(Decision::Run(
                if is_renewed { "its pin is being updated" } else { "it is not pinned in kiln.lock yet" }.to_owned(),
            ));
        }
        if let Some(why) = self.replaced_file(id, &pins) {
            return Ok(Decision::Run(why));
        }
        if node.pinned && !self.nodes[id.index()].was_seen.swap(true, std::sync::atomic::Ordering::Relaxed) {
            self.mention_branch(id, &pins);
        }
        let description = self.describe(id, self.scans(id)?, &pins);
        let key = description.key();
        if self.take_hit(id, key, &description)? || self.take_shared(id, key, Remote::on_trail)? {
            return Ok(Decision::Hit);
        } else if self.shared_cache(id).is_some_and(|remote| !remote.knows(key)) {
            return Ok(Decision::Ask(key));
        } else if self.take_shared(id, key, Remote::entry)? || self.take_superset(id)? {
            return Ok(Decision::Hit);
        }
        Ok(Decision::Run(self.reason(id, description)))
    }

    fn mention_branch(&self, id: NodeId, pins: &Pins) {
        if let [(Subject::Git(name), Some(Pin::Branch { branch_at }))] = &pins[..] {
            let (branch, commit) =
                (name.rsplit(' ').next().unwrap_or_default(), branch_at.get(..12).unwrap_or(branch_at));
            self.engine.listener.note(
                Some(&self.graph[id].name),
                &format!("the branch {branch} is pinned at {commit}; `kiln update` moves it"),
            );
        }
    }

    /// Settles the node if a record for this description holds.
    pub(super) fn take_hit(&self, id: NodeId, key: Digest, description: &Description) -> Result<bool> {
        let (engine, node) = (self.engine, self.node(id));
        if let Some((_, record)) = engine.ran.read().unwrap().get(&id).filter(|(ran_key, _)| *ran_key == key) {
            self.settle(id, key, record);
            return Ok(true);
        } else if self.is_forced(id) {
            return Ok(false);
        }
        let is_untraced = self.is_untraced(id);
        let last = engine.last(&node.name).filter(|last| last.key == key && last.uncached.is_none());
        let last = last.filter(|last| self.is_sound(id, key, &last.record, None));
        if let Some(last) = last.as_ref().filter(|last| engine.holds(&last.record, is_untraced)) {
            self.settle(id, key, &last.record);
            // Once a day is enough to keep it from being the least recently used.
            if last.day != today() && engine.workspace.is_claimed() {
                engine.store.mark_used(key);
                engine.remember(&node.name, key, last.record.clone(), None)?;
            }
            return Ok(true);
        }
        let mut records = engine.store.entry(key).records;
        records.retain(|record| self.is_sound(id, key, record, None));
        if records.len() > 1 {
            let placed = engine.workspace.last_placed(&node.name);
            records.sort_by_key(|record| Some(record.result) != placed);
        }
        let record = match (records.into_iter().find(|record| engine.holds(record, is_untraced)), last) {
            (Some(record), _) => record,
            (None, Some(last)) if engine.options.accept_host && engine.fits_checkout(&last.record, is_untraced) => {
                self.accept_host(id, description, last.record)?
            }
            (None, _) => return Ok(false),
        };
        self.adopt(id, key, record).map(|()| true)
    }

    /// Settles a node with a record from the cache.
    pub(super) fn adopt(&self, id: NodeId, key: Digest, record: Record) -> Result<()> {
        self.settle(id, key, &record);
        if self.engine.workspace.is_claimed() {
            self.engine.store.mark_used(key);
        }
        self.engine.remember(&self.graph[id].name, key, record, None)
    }

    /// The same result, with what the host says today.
    fn accept_host(&self, id: NodeId, description: &Description, record: Record) -> Result<Record> {
        let engine = self.engine;
        if !engine.workspace.is_claimed() {
            return Ok(record);
        }
        let earlier = engine.host_facts_of(&record).unwrap_or_default();
        let today: Vec<Fact> =
            earlier.into_iter().map(|Fact { probe, .. }| Fact { seen: engine.host.observe(&probe), probe }).collect();
        let record = Record { host_facts: engine.put_facts(&today)?, local_only: true, ..record };
        engine.store.add_record(description.key(), &description.clone().with_plan_of(self.node(id)), &record)?;
        engine.listener.note(Some(&self.graph[id].name), "accepted today's host for the result that it has");
        Ok(record)
    }
}
