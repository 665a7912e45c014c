//! One pass over the graph: what is known so far of each node.

use super::Engine;
use super::describe::Scans;
use super::shared::as_loss;
use crate::exec::Runner;
use crate::expr::Reads;
use crate::fetch::Fetcher;
use crate::model::plan::{Action, Source};
use crate::model::{
    Bytes, Digest, Folder, Graph, Hasher, Item, Map, Node, NodeId, Record, Role, Set, Tree, without_bom,
};
use crate::parallel;
use crate::pipeline::{Pipeline, Replanned};
use crate::store::Damaged;
use crate::workspace::Layout;
use anyhow::{Context, Result, bail};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

const LARGEST_READ: u64 = 64 << 10;

pub(super) struct Pass<'a> {
    pub engine: &'a Engine<'a>,
    pub pipeline: &'a Pipeline,
    pub graph: &'a Graph,
    pub(super) nodes: Vec<Known>,
    pub(super) restored: AtomicUsize,
    by_name: OnceLock<Vec<NodeId>>,
    source_folders: OnceLock<Vec<Bytes>>,
    /// Lists of facts as text. Most nodes share theirs.
    pub(super) fact_lines: Mutex<Map<Digest, Arc<std::collections::BTreeMap<String, String>>>>,
}

#[derive(Default)]
pub(super) struct Known {
    /// The node with what it reads filled in.
    replanned: OnceLock<Box<Node>>,
    /// Its inputs as the pass began.
    pub scans: OnceLock<Scans>,
    pub was_seen: AtomicBool,
    pub is_from_server: AtomicBool,
    outcome: OnceLock<Outcome>,
    /// Held while its bytes come from a server.
    pub fetching: Mutex<()>,
    /// Set once the result is known to be in `out/`. The layout is filled in when a dependant asks.
    pub present: Mutex<Option<Option<Arc<Layout>>>>,
}

pub(super) struct Outcome {
    pub key: Digest,
    pub result: Digest,
    /// What dependants' keys hold: the result, its exports, and the same of all that it carries.
    pub view: Digest,
    pub carries: Vec<NodeId>,
    pub cost: Duration,
}

impl<'a> Pass<'a> {
    pub(super) fn new(engine: &'a Engine<'a>, pipeline: &'a Pipeline) -> Pass<'a> {
        let unknown = || parallel::map(&pipeline.graph.nodes, parallel::MANY, |_| Known::default());
        let nodes =
            parallel::with_head_start(pipeline.graph.nodes.len(), || engine.workspace.preload_hashes(), unknown);
        Pass {
            engine,
            pipeline,
            graph: &pipeline.graph,
            nodes,
            restored: AtomicUsize::new(0),
            by_name: OnceLock::new(),
            source_folders: OnceLock::new(),
            fact_lines: Mutex::default(),
        }
    }

    pub(super) fn node(&self, id: NodeId) -> &Node {
        self.nodes[id.index()].replanned.get().map_or(&self.graph[id], |node| node)
    }

    pub(super) fn find(&self, name: &str) -> Option<NodeId> {
        let by_name = self.by_name.get_or_init(|| {
            let mut ids: Vec<NodeId> = self.graph.ids().collect();
            ids.sort_unstable_by_key(|&id| &self.graph[id].name);
            ids
        });
        Some(by_name[by_name.binary_search_by_key(&name, |&id| &self.graph[id].name).ok()?])
    }

    /// The real paths of the user's source folders, which no node may write to.
    pub(super) fn source_folders(&self) -> &[Bytes] {
        self.source_folders.get_or_init(|| {
            let folders: Set<_> = self.graph.nodes.iter().flat_map(|node| &node.folders).collect();
            let paths = folders.into_iter().filter_map(|folder| self.engine.workspace.folder_path(folder).ok());
            paths
                .filter(|path| !path.starts_with(self.engine.workspace.project()))
                .map(|path| path.as_path().into())
                .collect()
        })
    }

    /// The folder of the user's whose files a tree holds unchanged, if there is one.
    pub(super) fn original_of(&self, source: &Source) -> Option<std::path::PathBuf> {
        let Source::Node(name) = source else { return self.engine.workspace.folder_path(&Folder::of(source)?).ok() };
        let plan = self.node(self.unaliased(self.find(name)?)).plan();
        match &plan.action {
            Action::Import => self.original_of(plan.source.as_ref()?),
            Action::Copy(rules)
                if let [rule] = &rules[..]
                    && rule.to.is_empty() =>
            {
                Some(
                    self.original_of(rule.from.as_ref()?)?
                        .join(rule.files.first()?.strip_suffix("**").unwrap_or_default()),
                )
            }
            _ => None,
        }
    }

    pub(super) fn fetcher<'f>(&'f self, runner: &'f Runner, scratch: &'f std::path::Path) -> Fetcher<'f> {
        let engine = self.engine;
        Fetcher {
            runner,
            workspace: engine.workspace,
            store: engine.store,
            mirrors: &self.graph.mirrors,
            offline: engine.options.offline,
            scratch,
        }
    }

    pub(super) fn has_outcome(&self, id: NodeId) -> bool {
        self.nodes[id.index()].outcome.get().is_some()
    }

    pub(super) fn outcome(&self, id: NodeId) -> &Outcome {
        self.nodes[id.index()].outcome.get().expect("a node is asked about only once it is settled")
    }

    pub(super) fn restored(&self) -> usize {
        self.restored.load(Ordering::Relaxed)
    }

    pub(super) fn settle(&self, id: NodeId, key: Digest, record: &Record) {
        let carries: Vec<NodeId> = record
            .carries
            .iter()
            .filter_map(|name| self.find(name))
            .filter(|&carried| self.has_outcome(carried))
            .collect();
        let exports = self.node(id).exports_digest;
        let mut view = record.result;
        if exports.is_some() || !carries.is_empty() {
            let mut hasher = Hasher::default();
            hasher.digest(&record.result).digest(&exports.unwrap_or_default());
            carries
                .iter()
                .for_each(|&carried| _ = hasher.field(&self.graph[carried].name).digest(&self.outcome(carried).view));
            view = hasher.finish();
        }
        let _ = self.nodes[id.index()].outcome.set(Outcome {
            key,
            result: record.result,
            view,
            carries,
            cost: Duration::from_millis(record.millis),
        });
    }

    /// `starts` and all that they carry, each once, in the order listed.
    pub(super) fn with_carried(&self, starts: impl IntoIterator<Item = NodeId>) -> Vec<NodeId> {
        let mut seen = Set::default();
        let mut all: Vec<NodeId> = starts.into_iter().filter(|id| seen.insert(*id)).collect();
        let mut next = 0;
        while let Some(&id) = all.get(next) {
            all.extend(self.outcome(id).carries.iter().filter(|carried| seen.insert(**carried)));
            next += 1;
        }
        all
    }

    /// The node that an alias ends at.
    pub(super) fn unaliased(&self, id: NodeId) -> NodeId {
        std::iter::successors(Some(id), |&id| self.graph[id].alias_of).last().unwrap_or(id)
    }

    /// The results that are in `out/` for a node's commands: its deps, and what they and its source carry.
    pub(super) fn visible_to(&self, id: NodeId) -> Vec<NodeId> {
        let edges = |role| self.node(id).edges.iter().filter(move |edge| edge.role == role).map(|edge| edge.to);
        let of_trees = edges(Role::Tree).flat_map(|tree| self.outcome(self.unaliased(tree)).carries.iter().copied());
        self.with_carried(edges(Role::Dep).chain(of_trees))
    }

    /// Every result that a node's key covers.
    pub(super) fn covered_by(&self, id: NodeId) -> Vec<NodeId> {
        self.with_carried(self.node(id).edges.iter().filter(|edge| edge.role != Role::Read).map(|edge| edge.to))
    }

    /// Gives a node that calls `read()` its real plan. Its dependencies must be settled.
    pub(super) fn replan(&self, id: NodeId) -> Result<()> {
        let mut reads = Reads::default();
        while self.graph[id].late && self.nodes[id.index()].replanned.get().is_none() {
            match self.pipeline.replan(id, &reads)? {
                Replanned::Done(node) => drop(self.nodes[id.index()].replanned.set(node)),
                Replanned::Needs(from, file) => {
                    let name = &self.graph[from].name;
                    let bytes = self
                        .read_file(from, &file, LARGEST_READ)
                        .with_context(|| format!("read('{name}', '{file}')"))?;
                    let text = str::from_utf8(without_bom(&bytes))
                        .with_context(|| format!("read('{name}', '{file}'): it is not UTF-8 text"))?;
                    reads.insert((name.clone(), file), text.trim().replace('\0', crate::model::plan::PROJECT_OUT));
                }
            }
        }
        Ok(())
    }

    /// A small file of a result, as it is stored.
    pub(super) fn read_file(&self, id: NodeId, path: &str, limit: u64) -> Result<Vec<u8>> {
        let (store, result) = (self.engine.store, self.outcome(id).result);
        let choose = |tree: &Tree| match file_at(tree, path) {
            Some(file) if file.size <= limit => Ok(file.clone()),
            Some(_) => bail!("the file is larger than the limit of {}", bytesize::ByteSize(limit)),
            None => bail!(
                "there is no such file in the result; {}",
                crate::model::suggest(path, tree.files().filter_map(|(path, _)| str::from_utf8(path).ok()))
            ),
        };
        self.healing(&[id], || {
            if store.has_tree(result) {
                return store.reader().bytes(&choose(&store.tree(result)?)?);
            }
            // Only a server has the result. One file of it is noted, so that the next build need not ask.
            let name = Digest::of(format!("{path} in {result}").as_bytes());
            if let Some(Bytes(bytes)) = store.note(name) {
                return Ok(bytes);
            }
            let (remote, manifest) = self.holder(id).ok_or(Damaged)?;
            let bytes = remote.read(result, &manifest, store, choose).map_err(as_loss)?;
            store.put_note(name, &Bytes(bytes.clone())).map(|()| bytes)
        })
    }
}

/// The file at a path, through links that stay in the tree.
fn file_at<'t>(tree: &'t Tree, path: &str) -> Option<&'t crate::model::File> {
    let mut path = Bytes::normalized(path.as_bytes())?;
    for _ in 0..40 {
        let Some((link, target)) = tree.first_link_on(&path) else { break };
        path = Bytes::normalized(&[Bytes::split(link).0, target, Bytes::inside(link, &path)?].join(&b'/'))
            .filter(|_| !target.starts_with(b"/"))?;
    }
    if let Item::File(file) = tree.get(&path)? { Some(file) } else { None }
}
