//! Gathers what goes into a node's key.

use super::pass::Pass;
use crate::fetch::{Pin, Subject, image};
use crate::model::plan::{Action, Container, Image, Plan, Source};
use crate::model::{Dependency, Description, Digest, Folder, Map, MissingInput, Node, NodeId, Role, Tree, without_bom};
use crate::parallel;
use crate::workspace::{Scan, Workspace};
use anyhow::{Context, Result};
use std::sync::{Arc, LazyLock};

pub(super) static PLATFORM: LazyLock<String> =
    LazyLock::new(|| format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH));
static NO_FILES: LazyLock<Arc<Tree>> = LazyLock::new(Arc::default);

/// A node's files of the user's, at one moment.
#[derive(Default)]
pub(super) struct Scans {
    pub inputs: Option<Scan>,
    /// One for each of [`Node::folders`].
    pub folders: Vec<Arc<Scan>>,
}

/// What a node needs pinned, and the pins that there are.
pub(super) type Pins = Vec<(Subject, Option<Pin>)>;

impl Scans {
    pub(super) fn take(workspace: &Workspace, node: &Node) -> Result<Scans> {
        Self::with(workspace, node, |folder| workspace.scan_folder(folder).map(Arc::new))
    }

    fn with(workspace: &Workspace, node: &Node, scan_folder: impl Fn(&Folder) -> Result<Arc<Scan>>) -> Result<Scans> {
        let scans = || {
            let inputs = (!node.inputs.is_empty()).then(|| workspace.scan_inputs(&node.inputs)).transpose()?;
            Ok(Scans { inputs, folders: node.folders.iter().map(scan_folder).collect::<Result<_>>()? })
        };
        scans().map_err(|mut error: anyhow::Error| match error.downcast_mut::<MissingInput>() {
            Some(missing) => {
                missing.node.clone_from(&node.name);
                error
            }
            None => error.context(format!("in the node {}", node.name)),
        })
    }

    pub(super) fn input_files(&self) -> &Arc<Tree> {
        self.inputs.as_ref().map_or(&NO_FILES, |scan| &scan.tree)
    }

    pub(super) fn folder(&self, node: &Node, folder: &Folder) -> &Scan {
        &self.folders
            [node.folders.iter().position(|own| own == folder).expect("a node lists every folder that it uses")]
    }
}

impl Pass<'_> {
    /// Hashes all inputs in parallel, and so finds a missing one or a missing pin before anything runs.
    pub(super) fn scan_ahead(&self, order: &[NodeId]) -> Result<()> {
        let (engine, graph) = (self.engine, self.graph);
        // What follows a node that always runs may read files that this one is yet to write.
        let mut must_wait = vec![false; graph.nodes.len()];
        for &id in order.iter().skip_while(|&&id| !graph[id].always_runs) {
            must_wait[id.index()] =
                graph[id].edges.iter().any(|edge| must_wait[edge.to.index()] || graph[edge.to].always_runs);
        }
        let is_checked = |id: &NodeId| engine.options.only.is_empty() || engine.options.only.contains(id);
        let mut ahead: Vec<NodeId> =
            order.iter().copied().filter(|&id| !must_wait[id.index()] && !graph[id].late).filter(is_checked).collect();
        // In the order of the file, memory is read from front to back, and the first mistake is the one shown.
        ahead.sort_unstable();
        let mut folders: Map<&Folder, Arc<Scan>> = Map::default();
        for folder in ahead.iter().flat_map(|&id| &graph[id].folders) {
            if !folders.contains_key(folder) {
                // An error comes again below, with the node's name.
                folders.extend(engine.workspace.scan_folder(folder).ok().map(|scan| (folder, Arc::new(scan))));
            }
        }
        let scan_folder = |folder: &Folder| {
            folders.get(folder).cloned().map_or_else(|| engine.workspace.scan_folder(folder).map(Arc::new), Ok)
        };
        let scanned: Vec<Result<()>> = parallel::map(&ahead, parallel::MANY, |&id| {
            let _ = self.nodes[id.index()].scans.set(Scans::with(engine.workspace, &graph[id], scan_folder)?);
            let subject =
                (engine.options.locked && graph[id].pinned).then(|| Subject::of(&graph[id].plan().action)).flatten();
            subject.iter().try_for_each(|subject| engine.lock.get(subject, false).map(drop))
        });
        scanned.into_iter().collect()
    }

    pub(super) fn scans(&self, id: NodeId) -> Result<&Scans> {
        let slot = &self.nodes[id.index()].scans;
        if slot.get().is_none() {
            let _ = slot.set(Scans::take(self.engine.workspace, self.node(id))?);
        }
        Ok(slot.get().expect("set above"))
    }

    pub(super) fn pins(&self, id: NodeId) -> Result<Pins> {
        let node = self.node(id);
        if !node.pinned {
            return Ok(Vec::new());
        }
        let plan = node.plan();
        let images = match (&plan.action, &plan.container) {
            (Action::Image(image), _) => self.build_file(&plan, image)?.images().map(String::from).collect(),
            (_, Some(Container::Image(name))) => vec![name.clone()],
            _ => Vec::new(),
        };
        let subjects = Subject::of(&plan.action)
            .into_iter()
            .chain(images.into_iter().filter(|name| !image::is_exact(name)).map(Subject::Image));
        subjects
            .map(|subject| {
                Ok((subject.clone(), self.engine.lock.get(&subject, self.engine.options.renew.contains(&id))?))
            })
            .collect()
    }

    /// An `image` node's build file.
    pub(super) fn build_file(&self, plan: &Plan, Image { file, args }: &Image) -> Result<image::BuildFile> {
        let source = plan.source.as_ref().expect("an image node has a source");
        let bytes = match (source, Folder::of(source)) {
            (Source::Node(name), _) => self.read_file(self.find(name).expect("a source is a node"), file, 1 << 20),
            (_, folder) => {
                Ok(fs_err::read(self.engine.workspace.folder_path(&folder.expect("it is no node"))?.join(file))?)
            }
        };
        let parse =
            |bytes: Vec<u8>| image::BuildFile::parse(String::from_utf8_lossy(without_bom(&bytes)).into_owned(), args);
        bytes.and_then(parse).with_context(|| format!("cannot read the build file {file}"))
    }

    /// The node's dependencies must be settled. Pins that are missing are left out.
    pub(super) fn describe<'d>(&'d self, id: NodeId, scans: &Scans, pins: &Pins) -> Description<'d> {
        let node = self.node(id);
        let dependency = |dep: NodeId| Dependency {
            name: self.graph[dep].name.as_str().into(),
            view: self.outcome(dep).view,
            result: self.outcome(dep).result,
        };
        let mut deps = Vec::with_capacity(node.edges.len());
        deps.extend(node.edges.iter().filter(|edge| edge.role != Role::Read).map(|edge| dependency(edge.to)));
        let pins: Vec<String> = pins.iter().filter_map(|(_, pin)| pin.as_ref().map(Pin::to_string)).collect();
        Description {
            name: node.name.as_str().into(),
            platform: PLATFORM.as_str().into(),
            plan_digest: node.plan_digest,
            plan: String::new(),
            passed: node
                .pass_env
                .iter()
                .map(|name| (name.clone(), std::env::var_os(name).map(|value| Digest::of(value.as_encoded_bytes()))))
                .collect(),
            pin: (!pins.is_empty()).then(|| pins.join(" ")),
            inputs: scans.inputs.as_ref().map(|scan| scan.digest).unwrap_or_default(),
            input_files: scans.input_files().clone(),
            folders: node
                .folders
                .iter()
                .zip(&scans.folders)
                .map(|(folder, scan)| (folder.path.as_str().into(), scan.digest))
                .collect(),
            deps,
        }
    }
}
