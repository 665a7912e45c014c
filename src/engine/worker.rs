//! The other end of [`super::delegate`]: builds one node in a fresh project, on a remote worker.

use super::{Engine, Options};
use crate::disk;
use crate::exec::cancel;
use crate::model::{Digest, Event, Graph, Listener, Node, NodeId, Record};
use crate::pipeline::Pipeline;
use crate::remote::{Manifest, Remote, Settings};
use crate::store::Store;
use crate::workspace::Workspace;
use anyhow::{Context, Result, bail};
use camino::{Utf8Path, Utf8PathBuf};
use serde::{Deserialize, Serialize};
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

/// The first argument that makes kiln a worker.
pub const WORKER: &str = "--worker";

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    /// Its edges count in `given`.
    pub node: Node,
    /// Dependencies first.
    pub given: Vec<Given>,
    pub files: (Digest, Manifest),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Given {
    /// Has the name and the exports of the real node, and an edge to each result that it carries.
    pub stand_in: Node,
    pub result: Digest,
    pub manifest: Manifest,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Made {
    pub record: Record,
    pub manifest: Manifest,
    pub uncached: Option<String>,
}

/// The action's standard output is the node's log.
struct Printer;

impl Listener for Printer {
    fn hear(&self, event: Event) {
        if let Event::Output { bytes, .. } = event {
            let _ = std::io::stdout().write_all(bytes);
        }
    }
}

/// Reads `job` and `given/` in the current folder, and leaves `outcome` and `made/` there.
pub fn work() -> Result<()> {
    let here = Utf8PathBuf::try_from(std::env::current_dir()?)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    cancel::install()?;
    let outcome = carry_out(&here).map_err(|error| format!("{error:#}"));
    std::io::stdout().flush()?;
    Ok(fs_err::write(here.join("outcome"), disk::seal(&outcome))?)
}

fn carry_out(here: &Utf8Path) -> Result<Made> {
    let Order { node, given, files } =
        disk::read_sealed(here.join("job").as_std_path()).context("KILN_REMOTE_WORKER is another version of kiln")?;
    let (project, cache, listener) = (here.join("project"), here.join("cache").into_std_path_buf(), Arc::new(Printer));
    let folder = |name: &str| {
        let url = url::Url::from_file_path(here.join(name)).expect("the current folder is absolute");
        Remote::connect(
            url.as_str(),
            &Settings { timeout: Duration::from_secs(600), ..Settings::default() },
            listener.clone(),
        )
    };
    let (store, source) = (Store::open(&cache)?, folder("given")?);
    for (result, manifest) in given.iter().map(|given| (given.result, &given.manifest)).chain([(files.0, &files.1)]) {
        source.pull(result, manifest, &store, None)?;
    }
    Workspace::inspect(here, &cache, listener.clone())?.unpack(
        &store.tree(files.0)?,
        project.as_std_path(),
        &store.reader(),
    )?;
    let workspace = Workspace::claim(&project, &cache, listener.clone())?;

    let (id, name) = (NodeId(given.len() as u32), node.name.clone());
    let nodes = given.iter().map(|given| given.stand_in.clone()).chain([node]).collect();
    let pipeline = Pipeline::of(project, Graph { nodes, order: (0..=id.0).map(NodeId).collect(), ..Graph::default() });
    let options = Options { only: [id].into_iter().collect(), no_trace: true, ..Options::default() };
    let engine = Engine::new(&pipeline, &workspace, &store, &*listener, options)?;
    for Given { stand_in, result, .. } in &given {
        let carries = stand_in.edges.iter().map(|edge| pipeline.graph[edge.to].name.clone()).collect();
        engine.remember(&stand_in.name, *result, Record { result: *result, carries, ..Record::default() }, None)?;
    }
    if let Some(failure) = engine.build(&pipeline, &[id])?.nodes.into_iter().find_map(|node| node.failure) {
        bail!("{}", failure.message);
    }
    let last = engine.last(&name).context("it was interrupted on the worker")?;
    let (manifest, _) = folder("made")?.send(&store.tree(last.record.result)?, &[], &store)?;
    Ok(Made { record: last.record, manifest, uncached: last.uncached })
}
