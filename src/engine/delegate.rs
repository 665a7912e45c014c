//! Has a remote worker run one node. The worker is kiln itself, so the plan means there what it means here.

use super::NodeSummary;
use super::describe::Scans;
use super::job::Reason;
use super::pass::Pass;
use super::worker::{Given, Made, Order, WORKER};
use crate::disk;
use crate::exec::{Log, cancel};
use crate::model::plan::{Action, Plan, Settings};
use crate::model::{
    Bytes, Digest, Edge, Entry, Event, Fact, Folder, Map, Node, NodeId, Probe, Record, Role, Seen, Set, Tree, secrets,
};
use crate::remote::{self, BlobId, Manifest, Remote, Unavailable};
use crate::store::Store;
use anyhow::{Result, anyhow, bail};
use std::sync::Arc;
use std::time::Duration;

/// What an action gets on top of its node's timeout, to unpack its inputs and pack its result.
const MARGIN: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Workers {
    pub server: Arc<Remote>,
    /// Sorted by name.
    pub properties: Vec<(String, String)>,
    pub jobs: usize,
    /// The kiln that runs on them.
    pub program: std::path::PathBuf,
}

/// The node is to be queued again, for this machine.
#[derive(Debug, thiserror::Error)]
#[error("it must run on this machine")]
pub(super) struct StaysLocal;

impl Workers {
    /// What stands in for the host in the records of their results.
    pub(super) fn pool(&self) -> String {
        self.properties
            .iter()
            .fold(self.server.name().to_owned(), |pool, (name, value)| format!("{pool} {name}={value}"))
    }

    fn note_name(&self, tree: Digest) -> Digest {
        Digest::of(format!("{tree} on {}", self.server.name()).as_bytes())
    }

    /// Where their server was last known to have a tree.
    pub(super) fn noted(&self, tree: Digest, store: &Store) -> Option<Manifest> {
        store.note(self.note_name(tree))
    }
}

fn is_in_project(path: &str) -> bool {
    !path.starts_with(['/', '~']) && !path.split('/').any(|part| part == "..")
}

impl Pass<'_> {
    /// The workers, if they can be given all that the node needs and nothing that must not leave this machine.
    pub(super) fn workers_for(&self, id: NodeId) -> Option<&Workers> {
        let workers = self.engine.options.remotes.workers.as_ref().filter(|workers| !workers.server.is_down())?;
        let (node, plan, settings) = (self.node(id), self.node(id).plan(), self.node(id).settings());
        let is_portable = match plan.action {
            Action::Commands(_) | Action::Patch(_) | Action::Copy(_) | Action::Wheel(_) => true,
            // Without a source, only a trace tells which headers it needs.
            Action::Compile(_) => plan.source.is_some(),
            _ => false,
        };
        let is_private = !settings.secrets.is_empty() || node.texts().into_iter().any(secrets::has_credentials);
        let is_bound_here = settings.local
            || node.always_runs
            || plan.container.is_some()
            || self.engine.staying.lock().unwrap().contains(&id);
        let mut paths = node
            .inputs
            .iter()
            .map(|input| input.trim_start_matches('!'))
            .chain(node.folders.iter().map(|folder| &*folder.path));
        (is_portable && !is_private && !is_bound_here && paths.all(is_in_project)).then_some(workers)
    }

    pub(super) fn delegate(&self, id: NodeId, log: &Log, reason: &Reason, summary: &mut NodeSummary) -> Result<()> {
        let Some(workers) = self.workers_for(id) else { bail!(StaysLocal) };
        let (engine, node, covered) = (self.engine, self.node(id), self.covered_by(id));
        reason.announce(self, id, Some("on a remote worker"));
        let scans = Scans::take(engine.workspace, node)?;
        let made = self.healing(&covered, || self.run_on(workers, id, &scans, &covered, log));
        let Made { record, manifest, uncached } =
            made.map_err(|error| if error.is::<Unavailable>() { StaysLocal.into() } else { error })?;
        if let Some(tie) = &record.tie {
            log.note(&format!(
                "{} holds the worker's path, so it runs again here; `local: true` spares the first run",
                tie.file
            ));
            bail!(StaysLocal);
        }
        engine.store.put_note(workers.note_name(record.result), &manifest)?;
        engine.lost.lock().unwrap().remove(&record.result);
        let pool = vec![Fact { probe: Probe::Pool(workers.pool()), seen: Seen::Other }];
        let record = Record {
            host_facts: engine.put_facts(&pool)?,
            project_facts: Vec::new(),
            untraced: false,
            local_only: false,
            ..record
        };
        summary.peak_memory = record.peak_memory;
        self.conclude(id, &self.describe(id, &scans, &Vec::new()).with_plan_of(node), record, uncached, log)
    }

    fn run_on(&self, workers: &Workers, id: NodeId, scans: &Scans, covered: &[NodeId], log: &Log) -> Result<Made> {
        let (engine, node, settings) = (self.engine, self.node(id), self.node(id).settings());
        let (order, blobs) = self.order(workers, id, scans, covered)?;
        let action = remote::Action {
            program: workers.program.clone(),
            argument: WORKER,
            job: disk::seal(&order),
            blobs,
            environment: node
                .pass_env
                .iter()
                .filter_map(|name| Some((name.clone(), std::env::var(name).ok()?)))
                .collect(),
            properties: workers.properties.clone(),
            timeout: settings
                .timeout
                .map(|limit| limit.saturating_mul(settings.retries.saturating_add(1)).saturating_add(MARGIN)),
        };
        let tick = |text: &str| {
            engine.listener.hear(Event::Progress { node: &node.name, text });
            Ok(cancel::check()?)
        };
        let executed = log.relay(|write| workers.server.execute(action, tick, write))?;
        match executed.outcome.as_deref().and_then(disk::unseal::<Result<Made, String>>) {
            Some(outcome) => outcome.map_err(|message| anyhow!("{message}")),
            None if executed.timed_out => {
                bail!("the server's time limit ended it; give the node a `timeout`, which asks for more")
            }
            None => bail!(
                "kiln did not run to its end on the worker; if this build of it cannot start there, name another in KILN_REMOTE_WORKER"
            ),
        }
    }

    /// A graph of the node and the results that it uses, with all their bytes on the workers' server.
    fn order(&self, workers: &Workers, id: NodeId, scans: &Scans, covered: &[NodeId]) -> Result<(Order, Vec<BlobId>)> {
        let (store, mut blobs) = (self.engine.store, Set::default());
        let is_covered: Set<NodeId> = covered.iter().copied().collect();
        let covered: Vec<NodeId> =
            self.graph.order.iter().copied().filter(|other| is_covered.contains(other)).collect();
        let renumbered: Map<NodeId, NodeId> = covered.iter().copied().zip((0..).map(NodeId)).collect();
        let mut given = Vec::new();
        for &dep in &covered {
            let (real, outcome) = (self.node(dep), self.outcome(dep));
            let settings = Settings { exports: real.settings().exports, ..Settings::default() };
            let mut stand_in = Node::new(&real.name, &real.kind, &Plan::default(), &settings);
            anyhow::ensure!(!stand_in.texts().into_iter().any(secrets::has_credentials), StaysLocal);
            stand_in.edges =
                outcome.carries.iter().map(|carried| Edge { to: renumbered[carried], role: Role::Dep }).collect();
            stand_in.alias_of = real.alias_of.map(|target| renumbered[&target]);
            let (manifest, needed) = self.place_on(&workers.server, self.unaliased(dep))?;
            store.put_note(workers.note_name(outcome.result), &manifest)?;
            blobs.extend(needed);
            given.push(Given { stand_in, result: outcome.result, manifest });
        }
        let mut node = self.node(id).clone();
        node.edges.retain(|edge| edge.role != Role::Read);
        node.edges.iter_mut().for_each(|edge| edge.to = renumbered[&edge.to]);
        (node.late, node.accept_more) = (false, Vec::new());

        let files = self.project_files(&node, scans)?;
        let (manifest, needed) = workers.server.send(&files, &[&format!("the files of {}", node.name)], store)?;
        blobs.extend(needed);
        Ok((Order { node, given, files: (files.digest(), manifest) }, blobs.into_iter().collect()))
    }

    /// The node's inputs and source folders, stored, at their places in the project.
    fn project_files(&self, node: &Node, scans: &Scans) -> Result<Tree> {
        let project = Folder { path: ".".to_owned(), gitignore: false };
        let of_folders = node.folders.iter().map(|folder| (folder, scans.folder(node, folder)));
        let mut entries = Vec::new();
        for (folder, scan) in of_folders.chain(scans.inputs.as_ref().map(|scan| (&project, scan))) {
            anyhow::ensure!(!scan.needs_index, StaysLocal);
            let imported = self.engine.workspace.import(folder, scan, self.engine.store)?;
            // The key is made from the scan. A local run can cope with files that have changed since.
            anyhow::ensure!(imported.digest == scan.digest, StaysLocal);
            let place = |path: &[u8]| Bytes::normalized(&Bytes::join(folder.path.as_bytes(), path)).ok_or(StaysLocal);
            entries.push(Entry { path: place(b"")?, item: crate::model::Item::Folder });
            for Entry { path, item } in imported.tree.into_entries() {
                entries.push(Entry { path: place(&path)?, item });
            }
        }
        Ok(Tree::new(entries))
    }
}
