//! From what an attempt has found to the node's record.

use super::job::{Attempt, Job};
use super::pass::Pass;
use crate::exec::Log;
use crate::model::{Bytes, Description, Digest, Fact, NodeId, Record, Tie, Tree, secrets};
use crate::workspace::Condition;
use anyhow::Result;
use std::time::Duration;

/// What an attempt learned that goes into its record.
#[derive(Default)]
pub(super) struct Findings {
    pub facts: Vec<Fact>,
    pub uncacheable: Option<String>,
    pub untraced: bool,
    pub incremental: bool,
    /// A file that holds the project's path where a search of the result cannot see it.
    pub tie: Option<Bytes>,
    /// Likely causes, told only if it fails.
    pub hints: Vec<String>,
    /// A file that it left in a temporary folder of the machine's.
    pub litter: Option<Bytes>,
    /// Its commands were seen to replace the result's folder, or were not seen at all.
    pub may_have_replaced_result: bool,
    /// Source folders that had changed again by the time that they were read.
    pub reread: Vec<(String, Digest)>,
}

impl Attempt<'_> {
    pub(super) fn spoil(&self, why: String) {
        self.findings.lock().unwrap().uncacheable.get_or_insert(why);
    }

    /// Spoils the result if an input or a dependency was written to while the commands ran.
    pub(super) fn check_undisturbed(&self) -> Result<()> {
        let Job { pass, node, scans, visible, .. } = self.job;
        let workspace = pass.engine.workspace;
        if let Some(before) = &scans.inputs {
            let disturbed =
                workspace.scan_inputs(&node.inputs).map_or(Some("an input".into()), |now| now.disturbed_since(before));
            disturbed.inspect(|path| self.spoil(format!("{path} changed while it ran")));
        }
        for &dep in visible {
            if workspace.condition(&pass.graph[dep].name, pass.wanted(dep))? != Condition::Untouched {
                *pass.nodes[dep.index()].present.lock().unwrap() = None;
                self.spoil(format!("out/{} changed while it ran", pass.graph[dep].name));
            }
        }
        Ok(())
    }

    /// Makes the record from what was found, and settles the node.
    pub(super) fn record(&self, result: Digest, tree: &Tree, took: Duration) -> Result<()> {
        let Job { pass, id, node, plan, covered, .. } = self.job;
        let engine = pass.engine;
        if let Some(name) = self.runner.killed_idler() {
            self.spoil(format!("it left `{name}` running, which had to be killed; `wait` for it, or `kill` it"));
        }
        let mut findings = std::mem::take(&mut *self.findings.lock().unwrap());
        let mut description = self.job.describe().with_plan_of(node);
        for (path, digest) in &mut description.folders {
            *digest = findings.reread.iter().find(|(reread, _)| reread == path).map_or(*digest, |(_, digest)| *digest);
        }
        findings.facts.sort_unstable();
        findings.facts.dedup();
        if let Some([first, _]) = findings.facts.array_windows().find(|[first, second]| first.probe == second.probe) {
            findings.uncacheable.get_or_insert(format!("{} changed while it ran", first.probe));
        }
        let (host_facts, project_facts): (Vec<Fact>, Vec<Fact>) =
            findings.facts.into_iter().partition(|fact| fact.probe.is_about_host());

        let is_covered = |name: &String| self.job.find_covered(name).is_some();
        let mut carries: Vec<String> = match node.alias_of {
            Some(target) => vec![pass.graph[target].name.clone()],
            None => tree.results_pointed_into().into_iter().filter(is_covered).collect(),
        };
        carries.extend(plan.carries.iter().filter(|name| !carries.contains(name)).cloned().collect::<Vec<_>>());
        let tying_file = findings.tie.or_else(|| engine.workspace.tying_path(tree).cloned());
        let is_cached = findings.uncacheable.is_none() && !node.always_runs;
        if let Some(file) = tying_file.as_ref().filter(|_| is_cached) {
            let is_inherited = covered
                .iter()
                .any(|&dep| engine.last(&pass.graph[dep].name).is_some_and(|last| last.record.tie.is_some()));
            let cure = if is_inherited {
                ""
            } else {
                " (the usual causes: `-g` without `-ffile-prefix-map`, or a run path without `$ORIGIN`)"
            };
            self.job
                .log
                .note(&format!("{file} holds the project's path, so this result is a hit only at this path{cure}"));
        }
        if let Some(path) = findings.litter.filter(|_| tree.entries().is_empty()) {
            self.job.log.note(&format!("its result is empty, but it made {path}; only what is in $out is cached"));
        }
        let record = Record {
            result,
            host_facts: if is_cached { engine.put_facts(&host_facts)? } else { None },
            project_facts: if is_cached { project_facts } else { Vec::new() },
            untraced: findings.untraced,
            local_only: findings.incremental,
            carries,
            tie: tying_file.map(|file| Tie { project: engine.workspace.project().to_string(), file }),
            millis: took.as_millis() as u64,
            peak_memory: self.runner.peak_memory(),
        };
        pass.conclude(*id, &description, record, findings.uncacheable, self.job.log)?;
        *pass.nodes[id.index()].present.lock().unwrap() = Some(None);
        Ok(())
    }
}

impl Pass<'_> {
    /// Settles a node that has run, and stores its record unless there is a reason not to.
    pub(super) fn conclude(
        &self,
        id: NodeId,
        description: &Description,
        record: Record,
        uncacheable: Option<String>,
        log: &Log,
    ) -> Result<()> {
        let (engine, node, key) = (self.engine, self.node(id), description.key());
        let uncached = match uncacheable {
            _ if node.always_runs => Some("it had `cache: false`".to_owned()),
            why => why.map(|why| secrets::mask(&why)),
        };
        match &uncached {
            None => engine.store.add_record(key, description, &record)?,
            Some(why) if node.always_runs || why == super::steps::UNTRACEABLE => {}
            Some(why) => log.note(&format!("its result is not cached: {why}")),
        }
        engine.remember(&node.name, key, record.clone(), uncached)?;
        self.settle(id, key, &record);
        engine.ran.write().unwrap().insert(id, (key, record));
        Ok(())
    }
}
