//! `accept_more`: a result that was built with more switches on may serve a request with fewer.
//!
//! The pipeline is loaded again with those switches on and looked up as usual, so all else is sure to match.

use super::pass::Pass;
use crate::model::{Digest, NodeId, Record};
use crate::pipeline::Pipeline;
use anyhow::Result;

/// Each combination costs one load of the pipeline.
const MOST_SWITCHES: usize = 8;

impl Pass<'_> {
    pub(super) fn take_superset(&self, id: NodeId) -> Result<bool> {
        let (engine, node) = (self.engine, self.node(id));
        if node.accept_more.is_empty() || self.is_forced(id) {
            return Ok(false);
        }
        let is_off =
            |name: &&String| self.pipeline.params().iter().any(|param| param.name == **name && param.value == "false");
        let off: Vec<&String> = node.accept_more.iter().filter(is_off).take(MOST_SWITCHES).collect();
        let mut combinations: Vec<u32> = (1..1 << off.len()).collect();
        combinations.sort_by_key(|bits| bits.count_ones());
        for bits in combinations {
            let on: Vec<&str> =
                off.iter().enumerate().filter(|(at, _)| bits >> at & 1 == 1).map(|(_, name)| name.as_str()).collect();
            let mut request = self.pipeline.request.clone();
            request.defines.extend(on.iter().map(|name| (name.to_string(), "true".to_owned())));
            // The pipeline's checks may forbid this combination.
            let Some((key, record)) = Pipeline::read(request).ok().and_then(|other| self.cached_in(&other, &node.name))
            else {
                continue;
            };
            engine
                .listener
                .note(Some(&node.name), &format!("took the cached result that was built with {} on", on.join(", ")));
            return self.adopt(id, key, record).map(|()| true);
        }
        Ok(false)
    }

    /// The record that `name` would hit in another pipeline, if it carries nothing that differs there.
    fn cached_in(&self, other: &Pipeline, name: &str) -> Option<(Digest, Record)> {
        let there = Pass::new(self.engine, other);
        let mut found = None;
        for id in other.graph.needed_for(&[other.graph.find(name)?]) {
            there.replan(id).ok()?;
            let key = there.describe(id, there.scans(id).ok()?, &there.pins(id).ok()?).key();
            let record = self
                .engine
                .store
                .entry(key)
                .records
                .into_iter()
                .find(|record| self.engine.holds(record, there.is_untraced(id)))?;
            there.settle(id, key, &record);
            found = Some((key, record));
        }
        let view = |pass: &Pass, name: &str| {
            pass.find(name).filter(|&id| pass.has_outcome(id)).map(|id| pass.outcome(id).view)
        };
        found.filter(|(_, record)| record.carries.iter().all(|carried| view(self, carried) == view(&there, carried)))
    }
}
