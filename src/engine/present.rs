//! Puts results in `out/` when they are needed there, and copes with those that the cache has lost.

use super::pass::Pass;
use crate::exec::container::ContainerEngine;
use crate::exec::{Log, Runner, cancel};
use crate::model::{Digest, NodeId, Set};
use crate::parallel;
use crate::store::Damaged;
use crate::workspace::{Condition, Inspect, Layout, Workspace};
use anyhow::{Context, Result};
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// A result that this pass counted on is gone, and so is its record. The build must be planned again.
#[derive(Debug, thiserror::Error)]
#[error("the cache has lost a result that is needed")]
pub(super) struct Lost;

impl Pass<'_> {
    /// What the workspace calls the state of `out/NAME` that this pass wants.
    pub(super) fn wanted(&self, id: NodeId) -> Digest {
        self.graph[id].alias_of.map_or(self.outcome(id).result, |target| link_digest(&self.graph[target].name))
    }

    /// Checks `out/NAME` once a pass, and restores it if it differs.
    pub(super) fn ensure(&self, id: NodeId) -> Result<()> {
        let mut present = self.nodes[id.index()].present.lock().unwrap();
        if present.is_some() {
            return Ok(());
        }
        let (workspace, name) = (self.engine.workspace, &self.graph[id].name);
        if workspace.condition(name, self.wanted(id))? == Condition::Different {
            self.healing(&[id], || self.fetch(id).and_then(|()| self.restore(id)))?;
        }
        if self.graph[id].kind == "image" {
            let log = Log::unused(name, Workspace::log_file(workspace.project(), name), self.engine.listener);
            let runner = Runner::new(&log, None, None);
            // Without an engine, `image.tar` is still a result.
            if let Ok(engine) = ContainerEngine::find() {
                engine.load(&runner, &workspace.result_folder(name)).with_context(|| format!("in the node {name}"))?;
            }
        }
        *present = Some(None);
        Ok(())
    }

    fn restore(&self, id: NodeId) -> Result<()> {
        cancel::check()?;
        let (engine, name) = (self.engine, &self.graph[id].name);
        match self.graph[id].alias_of {
            Some(target) => engine.workspace.link(name, &self.graph[target].name, self.wanted(id))?,
            None => {
                engine.store.mark_used(self.outcome(id).key);
                engine.workspace.restore(name, self.wanted(id), &engine.store.tree(self.wanted(id))?, engine.store)?;
            }
        }
        self.restored.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    /// Of what is in `out/NAME` now. It is kept once [`Pass::ensure`] has seen to that.
    pub(super) fn layout(&self, id: NodeId) -> Arc<Layout> {
        let read = || self.engine.workspace.layout(&self.graph[id].name).into();
        match &mut *self.nodes[id.index()].present.lock().unwrap() {
            Some(layout) => layout.get_or_insert_with(read).clone(),
            None => read(),
        }
    }

    /// Runs `action`, which reads the stored trees of `nodes`. If one is damaged it is stored again from `out/`
    /// or a server, and if it is not there either, its record goes and the error is [`Lost`].
    pub(super) fn healing<T>(&self, nodes: &[NodeId], action: impl Fn() -> Result<T>) -> Result<T> {
        let engine = self.engine;
        // Each round finds one damaged file at least, and one tree can have many.
        for _ in 0..3 {
            match action() {
                Err(error) if error.is::<Damaged>() && engine.workspace.is_claimed() => {}
                outcome => return outcome,
            }
            let damaged = nodes
                .iter()
                .map(|&id| self.unaliased(id))
                .filter(|&id| !engine.store.verify_tree(self.outcome(id).result));
            let mut is_lost = false;
            for id in damaged.collect::<Set<_>>() {
                is_lost |= !self.store_again(id)?;
            }
            if is_lost {
                break;
            }
        }
        Err(Lost.into())
    }

    /// Returns whether `out/` or a server still had the result.
    fn store_again(&self, id: NodeId) -> Result<bool> {
        let (engine, name, outcome) = (self.engine, &self.graph[id].name, self.outcome(id));
        if engine.workspace.condition(name, outcome.result)? != Condition::Different
            && engine.workspace.store_again(name, engine.store, Inspect { made_here: true, secrets: &[] })?
                == outcome.result
            || self.pull(id)?
        {
            return Ok(true);
        }
        // A server that has failed has had its one warning.
        if !engine.lost.lock().unwrap().contains(&outcome.result) {
            engine.listener.note(Some(name), "its result is missing or damaged in the cache, so it is built again");
        }
        engine.lost.lock().unwrap().insert(outcome.result);
        engine.staying.lock().unwrap().insert(id);
        engine.store.forget_result(outcome.key, outcome.result)?;
        engine.ran.write().unwrap().remove(&id);
        if let Some(last) = engine.last(name) {
            engine.remember(name, last.key, last.record, Some("it could not be restored".to_owned()))?;
        }
        Ok(false)
    }

    /// Puts the targets in `out/`, and leaves no other result there that is known to be out of date.
    pub(super) fn settle_out(&self, targets: &[NodeId], order: &[NodeId]) -> Result<()> {
        if cancel::is_requested() {
            return Ok(());
        }
        let workspace = self.engine.workspace;
        let is_other =
            |&id: &NodeId| self.has_outcome(id) && workspace.holds_other(&self.graph[id].name, self.wanted(id));
        let others = || self.graph.ids().filter(is_other).collect::<Vec<_>>();
        let others = parallel::with_head_start(self.graph.nodes.len(), || workspace.preload_mirrors(), others);
        let asked = if self.engine.options.all { order } else { targets };
        let needed = self.with_carried(asked.iter().copied().filter(|&id| self.has_outcome(id)));
        parallel::map::<_, _, Result<()>>(&needed, parallel::MANY, |&id| self.ensure(id))?;

        // Some of them have just been restored.
        parallel::map(&others.into_iter().filter(is_other).collect::<Vec<_>>(), parallel::MANY, |&id| {
            let name = &self.graph[id].name;
            // Updating costs only the difference, and keeps the file times that work folders go by.
            match workspace.last_placed(name).is_some()
                && self
                    .outcome(id)
                    .carries
                    .iter()
                    .all(|&carried| workspace.last_placed(&self.graph[carried].name).is_some())
            {
                true => self
                    .restore(id)
                    .or_else(|error| if error.is::<Damaged>() { workspace.remove(name) } else { Err(error) }),
                false => workspace.remove(name),
            }
        })
    }
}

pub(super) fn link_digest(target: &str) -> Digest {
    Digest::of(format!("a link to {target}").as_bytes())
}
