//! What became of each node of a build.

use super::Explanation;
use super::pass::Pass;
use crate::model::{Digest, Failure, Map, NodeId, Status, secrets};
use std::time::Duration;

/// What became of one node.
#[derive(Clone)]
pub struct NodeSummary {
    pub id: NodeId,
    pub status: Status,
    pub reason: String,
    pub key: Option<Digest>,
    pub result: Option<Digest>,
    /// From the start of the build.
    pub began: Duration,
    pub took: Duration,
    pub peak_memory: u64,
    pub failure: Option<Box<Failure>>,
    pub explanation: Option<Box<Explanation>>,
}

pub struct Summary {
    /// Dependencies first. Hits are here only if they are to be described.
    pub nodes: Vec<NodeSummary>,
    hits: usize,
    /// How long the runs behind the hits took.
    pub saved: Duration,
    pub targets: Vec<NodeId>,
    /// Of the first target, if it was built.
    pub result: Option<Digest>,
    pub restored: usize,
    pub took: Duration,
}

impl Summary {
    pub fn count(&self, status: Status) -> usize {
        if status == Status::Cached {
            self.hits
        } else {
            self.nodes.iter().filter(|node| node.status == status).count()
        }
    }
}

impl NodeSummary {
    pub(super) fn new(id: NodeId, status: Status) -> NodeSummary {
        let (began, took) = Default::default();
        NodeSummary {
            id,
            status,
            reason: String::new(),
            key: None,
            result: None,
            began,
            took,
            peak_memory: 0,
            failure: None,
            explanation: None,
        }
    }
}

impl Pass<'_> {
    /// `history` is what the scheduler noted.
    pub(super) fn summarize(
        &self,
        targets: &[NodeId],
        order: &[NodeId],
        mut history: Map<NodeId, NodeSummary>,
        restored: usize,
    ) -> Summary {
        let (mut nodes, mut hits, mut saved) = (Vec::new(), 0, Duration::ZERO);
        for &id in order {
            let happened = history.remove(&id);
            let is_hit = self.has_outcome(id) && happened.as_ref().is_none_or(|node| node.status == Status::Cached);
            if is_hit {
                (hits, saved) = (hits + 1, saved + self.outcome(id).cost);
            }
            if !is_hit || self.engine.options.describe {
                nodes.push(self.summarize_node(id, happened));
            }
        }
        let result = targets.first().filter(|&&id| self.has_outcome(id)).map(|&id| self.outcome(id).result);
        Summary { nodes, hits, saved, result, targets: targets.to_vec(), restored, took: self.engine.started.elapsed() }
    }

    /// `happened` is what the scheduler noted, if the node was anything but a plain hit.
    fn summarize_node(&self, id: NodeId, happened: Option<NodeSummary>) -> NodeSummary {
        let mut summary = happened.unwrap_or_else(|| {
            NodeSummary::new(id, if self.has_outcome(id) { Status::Cached } else { Status::Skipped })
        });
        if self.has_outcome(id) {
            (summary.key, summary.result) = (Some(self.outcome(id).key), Some(self.outcome(id).result));
        } else if summary.status == Status::Skipped && summary.reason.is_empty() {
            let lacking = self.graph[id].edges.iter().find(|edge| !self.has_outcome(edge.to));
            summary.reason = lacking.map_or("the build stopped first".to_owned(), |edge| {
                format!("`{}` was not built", self.graph[edge.to].name)
            });
        }
        if !summary.reason.is_empty() {
            summary.reason = secrets::mask(&summary.reason);
        }
        if self.engine.options.describe && self.graph[id].edges.iter().all(|edge| self.has_outcome(edge.to)) {
            summary.explanation = self.explain(id).ok().map(Box::new);
            summary.key = summary.key.or(summary.explanation.as_ref().and_then(|explanation| explanation.key));
        }
        summary
    }
}
