//! Looks at what a build would do, and at a node's key and record, without running anything.

use super::Engine;
use super::decide::Decision;
use super::memo::is_kept;
use super::pass::Pass;
use crate::model::plan::Source;
use crate::model::{Digest, Fact, Folder, Item, MissingInput, Misuse, NodeId, Seen, secrets};
use crate::pipeline::Pipeline;
use anyhow::Result;
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

pub struct Forecast {
    pub id: NodeId,
    pub prospect: Prospect,
    /// How long it last took.
    pub expected: Option<Duration>,
    pub key: Option<Digest>,
    pub result: Option<Digest>,
}

pub enum Prospect {
    Cached,
    Runs(String),
    /// It depends, perhaps through others, on this node, which must run first.
    Unknown(NodeId),
}

/// What a checkout remembers of a node's last result.
pub struct Kept {
    pub result: Digest,
    pub cost: Duration,
    pub peak_memory: u64,
    /// `None` if the cache no longer has it.
    pub size: Option<u64>,
}

/// A node's key and record, as lines that two machines can compare.
#[derive(Clone, Default)]
pub struct Explanation {
    /// `None` while a pin is missing.
    pub key: Option<Digest>,
    pub parts: BTreeMap<String, String>,
    /// The stored list of facts about the host, by its digest.
    pub host_facts: Option<(Digest, std::sync::Arc<BTreeMap<String, String>>)>,
    pub project_facts: BTreeMap<String, String>,
    /// All that differs from the nearest cached run. Empty for a hit.
    pub differences: Vec<String>,
}

fn fact_lines(facts: &[Fact]) -> BTreeMap<String, String> {
    let seen = |seen: Seen| match seen {
        Seen::Absent => "absent".to_owned(),
        Seen::Folder => "a folder".to_owned(),
        Seen::Ignored => "ignored".to_owned(),
        Seen::Other => "present".to_owned(),
        Seen::File { digest, executable } => file_line(digest, executable),
        Seen::Text(digest) => digest.short(),
    };
    facts.iter().map(|fact| (fact.probe.to_string(), seen(fact.seen))).collect()
}

fn file_line(digest: Digest, executable: bool) -> String {
    digest.short() + if executable { " executable" } else { "" }
}

impl Engine<'_> {
    pub fn forecast(&self, pipeline: &Pipeline, targets: &[NodeId]) -> Result<Vec<Forecast>> {
        let pass = Pass::new(self, pipeline);
        pass.pick_up_trail(targets);
        pass.forecast(&pipeline.graph.needed_for(targets))
    }

    /// The forecast for one node, and its explanation if its dependencies are known.
    pub fn explain(&self, pipeline: &Pipeline, id: NodeId) -> Result<(Forecast, Option<Explanation>)> {
        let pass = Pass::new(self, pipeline);
        let forecast =
            pass.forecast(&pipeline.graph.needed_for(&[id]))?.pop().expect("a node comes after all that it needs");
        let explanation = (!matches!(forecast.prospect, Prospect::Unknown(_))).then(|| pass.explain(id)).transpose()?;
        Ok((forecast, explanation))
    }

    pub fn kept(&self, node: &str) -> Option<Kept> {
        let record = self.last(node)?.record;
        let size = self.store.tree(record.result).ok().map(|tree| tree.size());
        Some(Kept {
            result: record.result,
            cost: Duration::from_millis(record.millis),
            peak_memory: record.peak_memory,
            size,
        })
    }

    /// Fails on an input or a folder that is not there.
    pub fn check_inputs(&self, pipeline: &Pipeline) -> Result<()> {
        Pass::new(self, pipeline).scan_ahead(&pipeline.graph.order)
    }

    /// The files and folders outside `out/` that the targets were last seen to use, relative to the project.
    pub fn used_paths(&self, pipeline: &Pipeline, targets: &[NodeId]) -> Vec<crate::model::Bytes> {
        let records =
            pipeline.graph.needed_for(targets).into_iter().filter_map(|id| self.last(&pipeline.graph[id].name));
        records.flat_map(|last| last.record.project_facts).filter_map(|fact| fact.probe.path().cloned()).collect()
    }
}

impl Pass<'_> {
    pub(super) fn forecast(&self, order: &[NodeId]) -> Result<Vec<Forecast>> {
        self.scan_ahead(order)?;
        let mut prospects: Vec<Option<Prospect>> = self.graph.nodes.iter().map(|_| None).collect();
        let mut open = order.to_vec();
        // Each round asks the shared cache about all that can be asked about by then.
        while !open.is_empty() {
            let (answer, answers) = std::sync::mpsc::channel();
            for &id in &open {
                let edges = &self.graph[id].edges;
                if edges.iter().any(|edge| prospects[edge.to.index()].is_none()) {
                    continue;
                }
                prospects[id.index()] = Some(match edges.iter().find(|edge| !self.has_outcome(edge.to)) {
                    Some(edge) => match prospects[edge.to.index()] {
                        Some(Prospect::Unknown(cause)) => Prospect::Unknown(cause),
                        _ => Prospect::Unknown(edge.to),
                    },
                    None => match self.decide(id) {
                        Ok(Decision::Hit) => Prospect::Cached,
                        Ok(Decision::Run(reason)) => {
                            Prospect::Runs(secrets::mask(&self.with_folder_verdict(id, reason)))
                        }
                        Ok(Decision::Ask(key)) => {
                            self.ask(id, key, answer.clone());
                            continue;
                        }
                        Err(error) if error.is::<Misuse>() || error.is::<MissingInput>() => return Err(error),
                        Err(error) => Prospect::Runs(secrets::mask(&format!("{error:#}"))),
                    },
                });
            }
            drop(answer);
            answers.into_iter().for_each(drop);
            open.retain(|id| prospects[id.index()].is_none());
        }
        let mut forecasts = Vec::with_capacity(order.len());
        for &id in order {
            let prospect = prospects[id.index()].take().expect("none is open");
            let outcome = self.has_outcome(id).then(|| self.outcome(id));
            let last_cost =
                || self.engine.last.get(&self.graph[id].name).map(|last| Duration::from_millis(last.record.millis));
            let expected = outcome.map(|outcome| outcome.cost).or_else(last_cost);
            forecasts.push(Forecast {
                id,
                prospect,
                expected,
                key: outcome.map(|outcome| outcome.key),
                result: outcome.map(|outcome| outcome.result),
            });
        }
        Ok(forecasts)
    }

    fn with_folder_verdict(&self, id: NodeId, reason: String) -> String {
        let (node, plan) = (self.node(id), self.node(id).plan());
        let Some(scans) = self.scans(id).ok().filter(|_| is_kept(&plan, &node.settings())) else { return reason };
        let source = plan.source.as_ref().and_then(|source| match source {
            Source::Node(name) => self.engine.store.tree(self.outcome(self.find(name)?).result).ok().map(Into::into),
            _ => Some(scans.folder(node, &Folder::of(source)?).tree.clone()),
        });
        format!("{reason}; {}", self.judge_folder(id, &plan, scans, source.as_deref()).words)
    }

    /// The node's dependencies must be settled.
    pub(super) fn explain(&self, id: NodeId) -> Result<Explanation> {
        let (engine, node, pins) = (self.engine, self.node(id), self.pins(id)?);
        let description = self.describe(id, self.scans(id)?, &pins).with_plan_of(node);
        let mut parts = description.plan_lines();
        parts.insert("platform".to_owned(), description.platform.to_string());
        parts.extend(description.pin.iter().map(|pin| ("pin".to_owned(), pin.clone())));
        parts.extend(
            description.passed.iter().map(|(name, hash)| {
                (format!("variable {name}"), hash.map_or("not set".to_owned(), |hash| hash.short()))
            }),
        );
        parts.extend(description.folders.iter().map(|(path, digest)| (format!("source {path}"), digest.short())));
        parts.extend(description.deps.iter().map(|dep| (format!("dependency {}", dep.name), dep.view.short())));
        parts.extend(description.input_files.entries().iter().filter_map(|entry| match &entry.item {
            Item::File(file) => Some((format!("input {}", entry.path), file_line(file.digest, file.executable))),
            Item::Link(target) => Some((format!("input {}", entry.path), format!("a link to {target}"))),
            Item::Folder => None,
        }));

        let key = pins.iter().all(|(_, pin)| pin.is_some()).then(|| description.key());
        let record = engine.last(&node.name).map(|last| last.record).unwrap_or_default();
        let host_facts = record.host_facts.and_then(|digest| {
            let lines = match self.fact_lines.lock().unwrap().entry(digest) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(unknown) => unknown.insert(fact_lines(&engine.facts(digest)?).into()).clone(),
            };
            Some((digest, lines))
        });
        let differences =
            if self.has_outcome(id) || key.is_none() { Vec::new() } else { self.miss(id, description).differences };
        Ok(Explanation { key, parts, host_facts, project_facts: fact_lines(&record.project_facts), differences })
    }
}
