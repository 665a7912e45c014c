//! Takes hits and bytes from a shared cache, and sends results to it.

use super::describe::PLATFORM;
use super::pass::Pass;
use crate::exec::cancel;
use crate::model::{Digest, Hasher, NodeId, Record, Role};
use crate::remote::{Entry, Manifest, Remote, Unavailable};
use crate::store::Damaged;
use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

/// How many results are on their way up at once. Each mostly waits for the server.
const SENDERS: usize = 16;

#[derive(Clone, Default)]
pub struct Remotes {
    pub cache: Option<Arc<Remote>>,
    pub push: bool,
    pub workers: Option<super::Workers>,
}

/// To whoever wants the bytes, a server that is gone is a cache that has lost them.
pub(super) fn as_loss(error: anyhow::Error) -> anyhow::Error {
    if error.is::<Unavailable>() { Damaged.into() } else { error }
}

impl Pass<'_> {
    /// The shared cache, if this node may come from it.
    pub(super) fn shared_cache(&self, id: NodeId) -> Option<&Remote> {
        self.engine.options.remotes.cache.as_deref().filter(|_| !self.is_forced(id))
    }

    /// Sends `id` to `answer` once the shared cache has been asked about its key.
    pub(super) fn ask(&self, id: NodeId, key: Digest, answer: Sender<NodeId>) {
        self.shared_cache(id).expect("only then is there something to ask").ask(key, move || _ = answer.send(id));
    }

    /// Settles the node if the entry that `look_up` gives has a record that holds. No bytes are fetched.
    pub(super) fn take_shared(
        &self,
        id: NodeId,
        key: Digest,
        look_up: fn(&Remote, Digest) -> Arc<Entry>,
    ) -> Result<bool> {
        let Some(remote) = self.shared_cache(id).filter(|remote| !remote.is_down()) else { return Ok(false) };
        let engine = self.engine;
        let is_usable = |record: &&Record| {
            !engine.lost.lock().unwrap().contains(&record.result) && engine.holds(record, self.is_untraced(id))
        };
        let entry = look_up(remote, key);
        let sound =
            entry.offers.iter().filter(|offer| self.is_sound(id, key, &offer.record, Some((remote, &offer.manifest))));
        let Some(record) = sound.map(|offer| &offer.record).find(is_usable) else { return Ok(false) };
        self.nodes[id.index()].is_from_server.store(true, Ordering::Relaxed);
        self.adopt(id, key, record.clone()).map(|()| true)
    }

    /// What the shared cache has for a key, for explaining a miss.
    pub(super) fn offered(&self, id: NodeId, key: Digest) -> Arc<Entry> {
        self.shared_cache(id).map(|remote| remote.entry(key)).unwrap_or_default()
    }

    /// A server that is said to have a settled node's bytes.
    pub(super) fn holder(&self, id: NodeId) -> Option<(&Remote, Manifest)> {
        let (engine, outcome) = (self.engine, self.outcome(self.unaliased(id)));
        let Remotes { cache, workers, .. } = &engine.options.remotes;
        if engine.lost.lock().unwrap().contains(&outcome.result) {
            return None;
        }
        let of_workers =
            workers.as_ref().and_then(|workers| Some((&*workers.server, workers.noted(outcome.result, engine.store)?)));
        of_workers.filter(|(server, _)| !server.is_down()).or_else(|| {
            let cache = cache.as_deref()?;
            Some((cache, cache.offer(outcome.key, outcome.result)?.manifest))
        })
    }

    /// Brings a result into the local cache, if only a server has it.
    pub(super) fn fetch(&self, id: NodeId) -> Result<()> {
        let Remotes { cache, workers, .. } = &self.engine.options.remotes;
        if cache.is_none() && workers.is_none() {
            return Ok(());
        }
        let _turn = self.nodes[self.unaliased(id).index()].fetching.lock().unwrap();
        if self.engine.store.has_tree(self.outcome(id).result) { Ok(()) } else { self.pull(id).map(drop) }
    }

    /// Returns whether a server had the result whole.
    pub(super) fn pull(&self, id: NodeId) -> Result<bool> {
        let Some((remote, manifest)) = self.holder(id) else { return Ok(false) };
        let (engine, result) = (self.engine, self.outcome(id).result);
        let similar =
            engine.workspace.last_placed(&self.graph[id].name).and_then(|earlier| engine.store.tree(earlier).ok());
        match remote.pull(result, &manifest, engine.store, similar.as_ref()).map_err(as_loss) {
            Err(error) if error.is::<Damaged>() => {
                engine.lost.lock().unwrap().insert(result);
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    /// Does what the shared cache needs done for each settled node that `build` hands over, while the build goes on.
    pub(super) fn beside<T>(&self, build: impl FnOnce(Option<Sender<NodeId>>) -> T) -> T {
        let Remotes { cache: Some(remote), push, .. } = &self.engine.options.remotes else { return build(None) };
        let (sender, settled) = channel();
        let settled = Mutex::new(settled);
        let next = || settled.lock().unwrap().recv().ok();
        let tend = |id: NodeId| {
            let outcome = match self.nodes[id.index()].is_from_server.load(Ordering::Relaxed) {
                true => self.keep_record(id).context("its record was not kept"),
                false if *push => self.push(id, remote).context("it was not pushed"),
                false => Ok(()),
            };
            if let Some(error) = outcome.err().filter(|_| !remote.is_down() && !cancel::is_requested()) {
                self.engine.listener.note(Some(&self.graph[id].name), &format!("{error:#}"));
            }
        };
        std::thread::scope(|threads| {
            for _ in 0..if *push { SENDERS } else { 1 } {
                threads.spawn(|| std::iter::from_fn(next).for_each(tend));
            }
            build(Some(sender))
        })
    }

    /// The name of the trail that builds of these targets, with these `-D` values, leave in the shared cache.
    fn trail(&self, targets: &[NodeId]) -> Digest {
        let mut hasher = Hasher::default();
        hasher.field("the trail to").field(&*PLATFORM);
        let defines = self.pipeline.request.defines.iter().map(|(name, value)| format!("{name}={value}"));
        let words: BTreeSet<String> = targets.iter().map(|&id| self.graph[id].name.clone()).chain(defines).collect();
        words.iter().for_each(|word| _ = hasher.field(word));
        hasher.finish()
    }

    /// Only a new checkout, which will ask about every node, has a use for all their entries.
    pub(super) fn pick_up_trail(&self, targets: &[NodeId]) {
        let remote = self.engine.options.remotes.cache.as_ref().filter(|_| self.engine.last.is_empty());
        remote.inspect(|remote| remote.follow(self.trail(targets)));
    }

    /// Call it once every result is pushed. Leaves a trail, and names what could not go up.
    pub(super) fn end_pushing(&self, targets: &[NodeId], order: &[NodeId]) {
        let Remotes { cache: Some(remote), push: true, .. } = &self.engine.options.remotes else { return };
        let settled =
            order.iter().filter(|&&id| self.has_outcome(id)).map(|&id| (&self.graph[id].name, self.outcome(id)));
        remote.leave_trail(self.trail(targets), settled.clone().map(|(_, outcome)| (outcome.key, outcome.result)));
        let is_held = |name: &&String| {
            self.engine.last(name).is_some_and(|last| last.record.local_only && last.uncached.is_none())
        };
        let held: Vec<&str> = settled.map(|(name, _)| name).filter(is_held).map(String::as_str).collect();
        if !held.is_empty() {
            let text = format!("only clean runs are pushed; to send the rest, add `--force {}`", held.join(" "));
            self.engine.listener.note(None, &text);
        }
    }

    /// Puts a hit from the server in the local cache, which keeps its bytes by it and explains later misses with it.
    fn keep_record(&self, id: NodeId) -> Result<()> {
        let (engine, description) = (self.engine, self.describe(id, self.scans(id)?, &self.pins(id)?));
        let last =
            engine.last(&self.graph[id].name).filter(|last| last.key == description.key() && last.uncached.is_none());
        let Some(super::Last { key, record, .. }) = last else { return Ok(()) };
        engine.put_facts(&engine.host_facts_of(&record).unwrap_or_default())?;
        engine.store.add_record(key, &description.with_plan_of(self.node(id)), &record)
    }

    fn push(&self, id: NodeId, remote: &Remote) -> Result<()> {
        let (engine, key) = (self.engine, self.outcome(id).key);
        let is_shareable = |last: &super::Last| last.key == key && last.uncached.is_none() && !last.record.local_only;
        let Some(super::Last { record, .. }) = engine.last(&self.graph[id].name).filter(is_shareable) else {
            return Ok(());
        };
        if remote.offers(key, &record) || remote.is_down() {
            return Ok(());
        }
        // An alias has its target's bytes, and the target's record says where they are.
        let sent = if self.graph[id].alias_of.is_some() {
            (Manifest::Listings(Vec::new()), Vec::new())
        } else {
            self.place_on(remote, id)?
        };
        let facts = engine.host_facts_of(&record).ok_or(Damaged)?;
        remote.publish(key, &record, &facts, sent)
    }

    /// Sees to it that a server has a settled node's bytes, and moves none that it has already.
    pub(super) fn place_on(&self, server: &Remote, id: NodeId) -> Result<(Manifest, Vec<crate::remote::BlobId>)> {
        let store = self.engine.store;
        if let Some((_, manifest)) =
            self.holder(id).filter(|(holder, _)| std::ptr::eq(*holder, server) && !server.has_failed())
            && let Some(blobs) = server.whole_blobs(&manifest, store)?
        {
            return Ok((manifest, blobs));
        }
        self.fetch(id)?;
        // A patched or copied tree is mostly that of the node that it was made from.
        let sources = self.node(id).edges.iter().filter(|edge| edge.role == Role::Tree).map(|edge| edge.to);
        let like: Vec<&str> = [id].into_iter().chain(sources.take(3)).map(|id| self.graph[id].name.as_str()).collect();
        server.send(&store.hold_tree(self.outcome(id).result)?, &like, store)
    }
}
