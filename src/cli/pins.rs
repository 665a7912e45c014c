//! `fetch` and `update`. Neither starts a build, so a node that needs one is left for later.

use super::answer;
use super::arguments::Common;
use super::build::{run, status};
use super::session::Session;
use crate::engine::{Options, Prospect};
use crate::model::plan::Action;
use crate::model::{Graph, Listener, Misuse, NodeId, Set};
use crate::pipeline::Pipeline;
use anyhow::{Result, bail};

fn is_fetch(action: &Action) -> bool {
    matches!(action, Action::Git(_) | Action::Download(_) | Action::Venv(_))
}

/// Splits pinned nodes into those that need only other fetches, and those that need something built first.
fn split(graph: &Graph, pinned: &[NodeId]) -> (Vec<NodeId>, Vec<NodeId>) {
    let mut needs_building = vec![false; graph.nodes.len()];
    for &id in &graph.order {
        let action = graph[id].plan().action;
        let is_cheap = is_fetch(&action) || matches!(action, Action::Import | Action::Alias(_) | Action::Write(_));
        needs_building[id.index()] = !is_cheap || graph[id].edges.iter().any(|edge| needs_building[edge.to.index()]);
    }
    pinned.iter().partition(|id| !needs_building[id.index()])
}

/// Fetches what can be fetched, and returns the exit status and the nodes that are left.
fn fetch_now(
    session: &Session,
    pinned: &[NodeId],
    options: impl Fn(&[NodeId]) -> Options,
) -> Result<(u8, Vec<NodeId>)> {
    let graph = &session.pipeline.graph;
    let fetch = |nodes: &[NodeId]| match nodes {
        [] => Ok(0),
        _ => run(session, Options { keep_going: true, ..options(nodes) }, nodes).map(|summary| status(&summary)),
    };
    let (first, rest) = split(graph, pinned);
    let first_status = fetch(&first)?;
    // With the new pins, what the others need may be cached.
    let forecasts = session.conclude(session.engine(Options::default())?.forecast(&session.pipeline, &rest))?;
    let waiting: Set<NodeId> = forecasts
        .iter()
        .filter(|forecast| matches!(forecast.prospect, Prospect::Unknown(_)))
        .map(|forecast| forecast.id)
        .collect();
    let (second, left): (Vec<_>, _) =
        rest.iter().partition(|&&id| is_fetch(&graph[id].plan().action) && !waiting.contains(&id));
    Ok((first_status.max(fetch(&second)?), left))
}

fn pinned_among(graph: &Graph, nodes: &[NodeId]) -> Vec<NodeId> {
    nodes.iter().copied().filter(|&id| graph[id].pinned).collect()
}

pub(super) fn fetch(common: &Common, names: &[String], locked: bool) -> Result<u8> {
    let pipeline = Pipeline::load(common.request()?)?;
    let graph = &pipeline.graph;
    let pinned = pinned_among(
        graph,
        &if names.is_empty() { graph.order.clone() } else { graph.needed_for(&pipeline.select(names)?) },
    );
    if pinned.is_empty() {
        return answer("there is nothing to fetch\n").map(|()| 0);
    }
    let session = Session::claim(common, pipeline)?;
    let (status, left) = fetch_now(&session, &pinned, |_| Options { locked, ..Options::default() })?;
    for id in left {
        session.console.note(Some(&session.pipeline.graph[id].name), "what it needs is fetched when it is built");
    }
    Ok(status)
}

pub(super) fn update(common: &Common, names: &[String]) -> Result<u8> {
    let pipeline = Pipeline::load(common.request()?)?;
    let graph = &pipeline.graph;
    let wanted = if names.is_empty() { pinned_among(graph, &graph.order) } else { pipeline.select(names)? };
    if let Some(&id) = wanted.iter().find(|&&id| !graph[id].pinned) {
        let nearest = pinned_among(graph, &graph.needed_for(&[id])).pop();
        let example = nearest.map_or(String::new(), |other| format!(", such as `{}`", graph[other].name));
        bail!(Misuse(format!(
            "`{}` has nothing in kiln.lock; name a git, download, venv or image node{example}",
            graph[id].name
        )));
    }
    let session = Session::claim(common, pipeline)?;
    let renewing = |nodes: &[NodeId]| Options { renew: nodes.iter().copied().collect(), ..Options::default() };
    let (status, left) = fetch_now(&session, &wanted, renewing)?;
    session.conclude(session.engine(renewing(&left))?.renew_without_building(&session.pipeline, &left))?;
    Ok(status)
}
