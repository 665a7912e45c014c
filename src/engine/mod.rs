//! Hit or run, and in what order. It emits events and prints nothing.
//!
//! A build is one or more *passes* over the graph. A pass ends early only when a result that it counted on cannot
//! be restored: that result loses its record and the next pass plans again, so two builds of a node are never mixed.

mod compile;
mod contained;
mod decide;
mod delegate;
mod describe;
mod explain;
mod findings;
mod job;
mod kept;
mod memo;
mod pass;
mod present;
mod produce;
mod reason;
mod rpaths;
mod schedule;
mod shared;
mod shell;
mod site;
mod sources;
mod steps;
mod summary;
mod supersets;
mod worker;

pub use delegate::Workers;
pub use explain::{Explanation, Forecast, Kept, Prospect};
pub use shared::Remotes;
pub use shell::Shell;
pub use summary::{NodeSummary, Summary};
pub use worker::{WORKER, work};

use crate::exec::{Environment, Host, Log, Runner, Slots};
use crate::fetch::{Lock, Subject};
use crate::model::{Digest, Fact, Listener, Map, NodeId, Record, Set, secrets};
use crate::pipeline::Pipeline;
use crate::store::Store;
use crate::workspace::{Ledger, Workspace};
use anyhow::{Result, bail};
use crossbeam_utils::sync::ShardedLock;
use pass::Pass;
use serde::{Deserialize, Serialize};
use std::sync::{Mutex, Once, OnceLock};
use std::time::Instant;

#[derive(Clone, Default)]
pub struct Options {
    pub jobs: Option<usize>,
    pub keep_going: bool,
    /// Nodes that run from clean, whatever the cache holds.
    pub force: Set<NodeId>,
    /// Nodes whose pins are looked up anew.
    pub renew: Set<NodeId>,
    /// If not empty, every other node counts as it was last built.
    pub only: Set<NodeId>,
    /// Put every result in `out/`, not just the targets.
    pub all: bool,
    pub offline: bool,
    pub locked: bool,
    pub no_trace: bool,
    pub accept_host: bool,
    /// List every node in the summary, and describe its key.
    pub describe: bool,
    pub remotes: Remotes,
}

pub struct Engine<'a> {
    workspace: &'a Workspace,
    store: &'a Store,
    listener: &'a dyn Listener,
    options: Options,
    host: Host<'a>,
    lock: Lock<'a>,
    slots: OnceLock<Slots>,
    last: Ledger<Last>,
    /// The lists of facts behind `last`, so that a result in `out/` outlives the cache's copy.
    fact_lists: Ledger<Vec<Fact>>,
    /// Whether each list of facts about the host holds.
    verdicts: ShardedLock<Map<Digest, bool>>,
    /// What ran in this build. A later pass takes it even if it could not be cached.
    ran: ShardedLock<Map<NodeId, (Digest, Record)>>,
    /// Results that a server lists and could not give.
    lost: Mutex<Set<Digest>>,
    /// Nodes that remote workers have failed to serve.
    staying: Mutex<Set<NodeId>>,
    /// Values that no result may hold.
    secrets: OnceLock<Secrets>,
    said_untraceable: Once,
    started: Instant,
}

struct Secrets {
    /// Credentials in the URLs of the pipeline and of proxies.
    of_urls: Vec<Vec<u8>>,
    /// The values of the variables that any node lists in `secrets`.
    declared: Vec<Vec<u8>>,
}

/// A node as this checkout last built or found it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Last {
    store: u64,
    key: Digest,
    record: Record,
    /// Why the record is not in the cache, if it is not.
    uncached: Option<String>,
    /// When the cache last heard that the record is in use, in days since 1970.
    day: u32,
}

impl<'a> Engine<'a> {
    pub fn new(
        pipeline: &Pipeline,
        workspace: &'a Workspace,
        store: &'a Store,
        listener: &'a dyn Listener,
        options: Options,
    ) -> Result<Engine<'a>> {
        Ok(Engine {
            host: Host::new(
                workspace,
                &pipeline.graph.host_ignore,
                options.remotes.workers.as_ref().map(Workers::pool),
            )?,
            lock: Lock::new(workspace, listener, options.locked),
            slots: OnceLock::new(),
            last: workspace.ledger("last"),
            fact_lists: workspace.ledger("facts"),
            verdicts: ShardedLock::default(),
            ran: ShardedLock::default(),
            lost: Mutex::default(),
            staying: Mutex::default(),
            secrets: OnceLock::new(),
            said_untraceable: Once::new(),
            started: Instant::now(),
            workspace,
            store,
            listener,
            options,
        })
    }

    /// A node that fails is in the summary. An error is a wrong pipeline, or trouble with `out/` or the cache.
    pub fn build(&self, pipeline: &Pipeline, targets: &[NodeId]) -> Result<Summary> {
        let outcome = self.passes(pipeline, targets, |_| Ok(()));
        let saved = self.save();
        let (summary, _) = outcome?;
        saved.map(|()| summary)
    }

    /// Also does `finally` with the pass that got through, if every node did.
    fn passes<T>(
        &self,
        pipeline: &Pipeline,
        targets: &[NodeId],
        finally: impl Fn(&Pass) -> Result<T>,
    ) -> Result<(Summary, Option<T>)> {
        let order = pipeline.graph.needed_for(targets);
        let mut history = Map::default();
        let mut restored = 0;
        // Each further pass follows the loss of a record, so only a cache that keeps losing things gets to the end.
        for _ in 0..order.len() + 3 {
            let pass = Pass::new(self, pipeline);
            pass.pick_up_trail(targets);
            pass.scan_ahead(&order)?;
            let is_whole = pass.beside(|to_tend| {
                schedule::run(&pass, &order, &mut history, to_tend).and_then(|()| pass.settle_out(targets, &order))
            });
            pass.end_pushing(targets, &order);
            let is_complete = order.iter().all(|&id| pass.has_outcome(id));
            let finished = is_whole.and_then(|()| is_complete.then(|| finally(&pass)).transpose());
            restored += pass.restored();
            match finished {
                Err(error) if error.is::<present::Lost>() => {}
                Err(error) => return Err(error),
                Ok(extra) => {
                    let summary = pass.summarize(targets, &order, history, restored);
                    // The process is about to end, and freeing this piece by piece takes a good part of a no-op.
                    std::mem::forget(pass);
                    return Ok((summary, extra));
                }
            }
        }
        bail!("the cache keeps losing results as they are stored; check its disk, or choose another with --cache-dir")
    }

    fn save(&self) -> Result<()> {
        self.last.save()?;
        self.fact_lists.save()?;
        self.workspace.settle()
    }

    /// For nodes that would need a build to be pinned: asks for their images anew, and drops any other pin.
    pub fn renew_without_building(&self, pipeline: &Pipeline, nodes: &[NodeId]) -> Result<()> {
        let pass = Pass::new(self, pipeline);
        // A build file may be in a result, which is at hand if it is cached.
        pass.forecast(&pipeline.graph.needed_for(nodes))?;
        for &id in nodes {
            let name = &pipeline.graph[id].name;
            let log = Log::unused(name, Workspace::log_file(self.workspace.project(), name), self.listener);
            let (runner, scratch) = (Runner::new(&log, None, None), self.workspace.scratch()?);
            let fetcher = pass.fetcher(&runner, &scratch.path);
            let is_known = pipeline.graph[id].kind != "image"
                || pipeline.graph[id].edges.iter().all(|edge| pass.has_outcome(edge.to));
            if !is_known {
                self.listener.note(Some(name), "its base images are not known until what it needs is built");
                continue;
            }
            for (subject, _) in pass.pins(id)? {
                match &subject {
                    Subject::Image(image) => drop(self.lock.set(&subject, fetcher.obtain_image(image, None, true)?)?),
                    _ if self.lock.remove(&subject)? => {
                        self.listener.note(Some(name), "its pin is dropped; its next build makes a new one")
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn slots(&self) -> &Slots {
        self.slots.get_or_init(|| Slots::new(self.options.jobs))
    }

    /// Registers every secret of the pipeline for masking, once.
    fn secrets(&self, pipeline: &Pipeline) -> &Secrets {
        self.secrets.get_or_init(|| {
            let (mut of_urls, mut declared) = (Environment::register_proxy_credentials(), Vec::new());
            for node in &pipeline.graph.nodes {
                of_urls.extend(node.register_credentials());
                declared.extend(secret_values(&node.settings().secrets).inspect(|value| secrets::register(value)));
            }
            for list in [&mut of_urls, &mut declared] {
                list.sort_unstable();
                list.dedup();
            }
            Secrets { of_urls, declared }
        })
    }

    /// Something ran that may have changed the machine or the project.
    fn forget_answers(&self) {
        self.host.forget_answers();
        self.verdicts.write().unwrap().clear();
    }
}

fn secret_values(names: &[String]) -> impl Iterator<Item = Vec<u8>> {
    names
        .iter()
        .filter_map(std::env::var_os)
        .map(|value| value.as_encoded_bytes().trim_ascii().to_vec())
        .filter(|value| !value.is_empty())
}
