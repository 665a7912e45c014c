//! Starts each node the moment that it is ready and a slot is free, the longest remaining path first.
//!
//! A node is *waiting* until its dependencies are settled, then *ready*. Each ready node is decided: a hit is
//! *settled* at once, and a miss is *queued*, then *running* on the node pool, then settled or *failed*. What waits
//! on a failed node is never reached. A node that the shared cache is *asked* about is ready again with the answer.
//! The node pool is not started until something has to run.

use super::NodeSummary;
use super::decide::Decision;
use super::delegate::StaysLocal;
use super::job::{self, Finish};
use super::pass::Pass;
use super::present::Lost;
use crate::exec::Request;
use crate::exec::cancel::{self, Interrupted};
use crate::model::{Event, Failure, Map, MissingInput, Misuse, NodeId, Status, secrets};
use crate::parallel;
use anyhow::Result;
use std::collections::BinaryHeap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

/// What a node without a history is taken to cost, in milliseconds.
const GUESS: u64 = 1_000;
const HEAVY_GUESS: u64 = 60_000;

/// By remaining milliseconds, then by place in the file, with the reason to run.
type Queue = BinaryHeap<(u64, std::cmp::Reverse<NodeId>, String)>;

enum News<'p> {
    SlotsFreed,
    Answered(NodeId),
    Finished(Box<Finish<'p>>),
}

struct Scheduler<'p> {
    pass: &'p Pass<'p>,
    order: &'p [NodeId],
    history: &'p mut Map<NodeId, NodeSummary>,
    /// How many of each node's dependencies are not settled.
    waiting_for: Vec<u32>,
    /// The dependants of node `n` are `dependants[first_dependant[n]..first_dependant[n + 1]]`.
    dependants: Vec<NodeId>,
    first_dependant: Vec<u32>,
    ready: Vec<NodeId>,
    queued: Queue,
    for_workers: Queue,
    on_workers: usize,
    asked: usize,
    answer: Option<Sender<NodeId>>,
    to_tend: Option<Sender<NodeId>>,
    heavy_queued: usize,
    remaining: Vec<u64>,
    done: usize,
    is_stopping: bool,
    /// Ends the pass once the running nodes have ended.
    error: Option<anyhow::Error>,
}

/// Notes in `history` what happened to each node that was not a plain hit. `to_tend` is sent each settled node.
pub(super) fn run(
    pass: &Pass,
    order: &[NodeId],
    history: &mut Map<NodeId, NodeSummary>,
    to_tend: Option<Sender<NodeId>>,
) -> Result<()> {
    let (answer, answers) = channel();
    pass.engine.listener.hear(Event::Planned { nodes: order.len() });
    let start = || {
        let mut scheduler = Scheduler::new(pass, order, history, answer, to_tend);
        scheduler.decide_ready();
        scheduler
    };
    let mut scheduler = parallel::with_head_start(order.len(), || pass.engine.last.preload(), start);
    let has_work = |scheduler: &Scheduler| !scheduler.queued.is_empty() || !scheduler.for_workers.is_empty();
    while scheduler.asked > 0 && !has_work(&scheduler) {
        scheduler.answered(answers.recv()?);
        scheduler.decide_ready();
    }
    if has_work(&scheduler) && !scheduler.is_stopping {
        scheduler.run_queued(answers)?;
    }
    scheduler.error.map_or(Ok(()), Err)
}

fn is_heavy(kind: &str) -> bool {
    matches!(kind, "cmake" | "bazel")
}

impl<'p> Scheduler<'p> {
    fn new(
        pass: &'p Pass<'p>,
        order: &'p [NodeId],
        history: &'p mut Map<NodeId, NodeSummary>,
        answer: Sender<NodeId>,
        to_tend: Option<Sender<NodeId>>,
    ) -> Self {
        let graph = pass.graph;
        let edges = || order.iter().flat_map(|&id| graph[id].edges.iter().map(move |edge| (edge.to.index(), id)));
        let mut first_dependant = vec![0u32; graph.nodes.len() + 1];
        edges().for_each(|(to, _)| first_dependant[to] += 1);
        (1..first_dependant.len()).for_each(|at| first_dependant[at] += first_dependant[at - 1]);
        let mut dependants = vec![NodeId(0); first_dependant[graph.nodes.len()] as usize];
        for (to, from) in edges() {
            first_dependant[to] -= 1;
            dependants[first_dependant[to] as usize] = from;
        }
        Scheduler {
            waiting_for: graph.nodes.iter().map(|node| node.edges.len() as u32).collect(),
            ready: order.iter().copied().filter(|&id| graph[id].edges.is_empty()).collect(),
            queued: Queue::new(),
            for_workers: Queue::new(),
            on_workers: 0,
            asked: 0,
            answer: Some(answer),
            to_tend,
            heavy_queued: 0,
            remaining: Vec::new(),
            done: 0,
            is_stopping: false,
            error: None,
            pass,
            order,
            history,
            dependants,
            first_dependant,
        }
    }

    fn dependants_of(&self, id: NodeId) -> std::ops::Range<usize> {
        self.first_dependant[id.index()] as usize..self.first_dependant[id.index() + 1] as usize
    }

    fn decide_ready(&mut self) {
        while !self.ready.is_empty() && self.error.is_none() && !cancel::is_requested() {
            self.ready.sort_unstable();
            let (pass, ready) = (self.pass, std::mem::take(&mut self.ready));
            let decisions: Vec<_> = parallel::map(&ready, parallel::MANY, |&id| pass.decide(id));
            for (id, decision) in ready.into_iter().zip(decisions) {
                match decision {
                    Ok(Decision::Hit) => self.settled(id),
                    Ok(Decision::Run(reason)) => self.queue(id, reason),
                    Ok(Decision::Ask(key)) => {
                        pass.ask(id, key, self.answer.clone().expect("it is there while nodes are decided"));
                        self.asked += 1;
                    }
                    Err(error) => self.failed(NodeSummary::new(id, Status::Failed), error, Failure::default()),
                }
            }
        }
    }

    fn answered(&mut self, id: NodeId) {
        self.asked -= 1;
        self.ready.push(id);
    }

    fn queue(&mut self, id: NodeId, reason: String) {
        let place = (self.remaining(id), std::cmp::Reverse(id), reason);
        if self.pass.workers_for(id).is_some() {
            return self.for_workers.push(place);
        }
        self.heavy_queued += usize::from(is_heavy(&self.pass.graph[id].kind));
        self.queued.push(place);
    }

    fn settled(&mut self, id: NodeId) {
        self.to_tend.iter().for_each(|to_tend| _ = to_tend.send(id));
        self.done += 1;
        for at in self.dependants_of(id) {
            let dependant = self.dependants[at];
            self.waiting_for[dependant.index()] -= 1;
            if self.waiting_for[dependant.index()] == 0 {
                self.ready.push(dependant);
            }
        }
    }

    fn failed(&mut self, mut summary: NodeSummary, error: anyhow::Error, mut failure: Failure) {
        let name = &self.pass.graph[summary.id].name;
        if error.is::<Lost>() || error.is::<Misuse>() || error.is::<MissingInput>() {
            self.is_stopping = true;
            self.error.get_or_insert(error);
            return self.pass.engine.listener.hear(Event::Withdrawn { node: name });
        }
        if error.is::<Interrupted>() {
            (summary.status, summary.reason) = (Status::Skipped, "it was interrupted".to_owned());
            self.pass.engine.listener.hear(Event::Withdrawn { node: name });
        } else {
            failure.message = secrets::mask(&format!("{error:#}"));
            self.pass.engine.listener.hear(Event::Failed { node: name, failure: &failure });
            (summary.status, summary.failure) = (Status::Failed, Some(Box::new(failure)));
            self.is_stopping |= !self.pass.engine.options.keep_going;
        }
        self.history.insert(summary.id, summary);
    }

    /// The longest path from a node to the end of the build, by how long each node last took.
    fn remaining(&mut self, id: NodeId) -> u64 {
        if self.remaining.is_empty() {
            let graph = self.pass.graph;
            self.remaining = vec![0; graph.nodes.len()];
            for &id in self.order.iter().rev() {
                let guess = if is_heavy(&graph[id].kind) { HEAVY_GUESS } else { GUESS };
                let own = self.pass.engine.last.get(&graph[id].name).map_or(guess, |last| last.record.millis.max(1));
                let after = self.dependants[self.dependants_of(id)]
                    .iter()
                    .map(|dependant| self.remaining[dependant.index()])
                    .max();
                self.remaining[id.index()] = own + after.unwrap_or(0);
            }
        }
        self.remaining[id.index()]
    }

    fn request(&self, id: NodeId) -> Request {
        let (node, settings) = (self.pass.node(id), self.pass.node(id).settings());
        let is_heavy = is_heavy(&node.kind);
        // A heavy node's peak came from many jobs, and those are held back one by one.
        let learned =
            (!is_heavy).then(|| self.pass.engine.last.get(&node.name)).flatten().map(|last| last.record.peak_memory);
        Request {
            slots: settings.jobs.unwrap_or(1),
            limit: settings.jobs.unwrap_or(usize::MAX),
            memory: settings.memory.or(learned).unwrap_or(0),
            is_heavy,
        }
    }

    fn run_queued(&mut self, answers: Receiver<NodeId>) -> Result<()> {
        let pass = self.pass;
        let (slots, listener) = (pass.engine.slots(), pass.engine.listener);
        pass.engine.secrets(pass.pipeline);
        let workers = pass.engine.options.remotes.workers.as_ref().map_or(0, |workers| workers.jobs);
        let pool = parallel::node_pool((slots.total() + workers).min(self.order.len()))?;
        let (sender, receiver) = channel();
        slots.open();
        std::thread::scope(|threads| {
            threads.spawn(|| slots.broker(|| drop(sender.send(News::SlotsFreed))));
            threads.spawn(|| answers.into_iter().for_each(|id| drop(sender.send(News::Answered(id)))));
            pool.in_place_scope(|nodes| {
                let mut running = 0;
                let start = |(remaining, std::cmp::Reverse(id), reason), grant| {
                    let (sender, reason) = (sender.clone(), (reason, Duration::from_millis(remaining)));
                    nodes.spawn(move |_| drop(sender.send(News::Finished(job::run(pass, id, reason, grant).into()))));
                };
                loop {
                    self.is_stopping |= cancel::is_requested();
                    while let Some(&(_, std::cmp::Reverse(id), _)) = self.queued.peek().filter(|_| !self.is_stopping) {
                        let request = self.request(id);
                        let Some(grant) = slots.try_reserve(request) else { break };
                        start(self.queued.pop().expect("it was peeked at"), Some(grant));
                        self.heavy_queued -= usize::from(request.is_heavy);
                        running += 1;
                    }
                    while self.on_workers < workers
                        && !self.is_stopping
                        && let Some(next) = self.for_workers.pop()
                    {
                        start(next, None);
                        (running, self.on_workers) = (running + 1, self.on_workers + 1);
                    }
                    slots.set_waiting(!self.queued.is_empty() && !self.is_stopping, self.heavy_queued);
                    listener.hear(Event::Advanced { done: self.done });
                    if running == 0 && self.asked == 0 {
                        break;
                    }
                    // Everything that has ended is taken in first, so that the freed slots go to the best nodes.
                    for news in [receiver.recv().expect("we hold a sender")].into_iter().chain(receiver.try_iter()) {
                        match news {
                            News::SlotsFreed => {}
                            News::Answered(id) => self.answered(id),
                            News::Finished(finish) => {
                                running -= 1;
                                self.finished(*finish);
                            }
                        }
                    }
                    self.decide_ready();
                }
            });
            slots.close();
            self.answer = None;
        });
        Ok(())
    }

    fn finished(&mut self, Finish { summary, trouble, grant }: Finish) {
        self.on_workers -= usize::from(grant.is_none());
        drop(grant);
        match trouble {
            Some((error, _)) if error.is::<StaysLocal>() => {
                self.pass.engine.listener.hear(Event::Withdrawn { node: &self.pass.graph[summary.id].name });
                self.pass.engine.staying.lock().unwrap().insert(summary.id);
                self.queue(summary.id, summary.reason);
            }
            Some((error, failure)) => self.failed(summary, error, failure),
            None => {
                let id = summary.id;
                self.history.insert(id, summary);
                self.settled(id);
            }
        }
    }
}
