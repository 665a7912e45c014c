//! From YAML to a checked, expanded graph. Every mistake is found before anything runs, and points at its line.

mod expand;
mod files;
mod link;
mod node;
mod params;
mod private;
mod schema;
mod snapshot;

pub use node::parse_size;
pub use params::ParamInfo;
pub use schema::schema;

use crate::expr::Reads;
use crate::model::{Graph, MissingInput, Misuse, Node, NodeId};
use crate::yaml::Mistake;
use anyhow::{Result, bail};
use camino::{Utf8Path, Utf8PathBuf};
use expand::Expanded;
use serde::Serialize;

pub const FILE_NAME: &str = "kiln.yaml";

/// All that the caller has a say in.
#[derive(Clone, Default, Serialize)]
pub struct Request {
    /// The real path of the pipeline's folder.
    pub project: Utf8PathBuf,
    pub file_name: String,
    /// `-D name=value`
    pub defines: Vec<(String, String)>,
    /// Nodes, and the folders that stand in for them.
    pub overrides: Vec<(String, Utf8PathBuf)>,
    /// The same from `kiln edit`. One whose node is gone is ignored.
    pub edits: Vec<(String, Utf8PathBuf)>,
    /// Leave out the pipeline's `checks`.
    pub is_unchecked: bool,
}

pub struct Pipeline {
    pub request: Request,
    pub graph: Graph,
    /// Absent when the graph came from its snapshot.
    expanded: Option<Expanded>,
}

/// How far a node that calls `read()` can be planned with the texts at hand.
pub enum Replanned {
    Done(Box<Node>),
    /// It needs this file of this node's result.
    Needs(NodeId, String),
}

impl Request {
    /// Without `file`, looks for `kiln.yaml` in the current folder and upward.
    pub fn find(file: Option<&Utf8Path>) -> Result<Request> {
        let here = std::env::current_dir()?;
        let path = match file {
            Some(file) if file.is_dir() => here.join(file).join(FILE_NAME),
            Some(file) => here.join(file),
            None => match here.ancestors().map(|folder| folder.join(FILE_NAME)).find(|path| path.exists()) {
                Some(path) => path,
                None => bail!(Misuse(format!(
                    "there is no {FILE_NAME} in {} or above it; name one with -f, or write one with `kiln init`",
                    here.display()
                ))),
            },
        };
        let real_folder = path.parent().and_then(|folder| folder.canonicalize().ok()).filter(|_| path.exists());
        let Some(project) = real_folder else { bail!(Misuse(format!("there is no file {}", path.display()))) };
        // These would cut a PATH, an RPATH or a CMake list in two.
        let project = Utf8PathBuf::try_from(project)
            .ok()
            .filter(|project| !project.as_str().contains([':', ';', '\n']) && project != "/");
        let Some(project) = project else {
            bail!(Misuse(format!(
                "{}: a project's folder must be UTF-8 without `:` or `;`, and not `/`; move it",
                path.display()
            )))
        };
        Ok(Request {
            project,
            file_name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            ..Request::default()
        })
    }
}

impl Pipeline {
    /// Reads and checks the files.
    pub fn read(request: Request) -> Result<Pipeline> {
        let (expanded, graph) = Expanded::load(&request)?;
        Ok(Pipeline { request, graph, expanded: Some(expanded) })
    }

    /// Takes the last build's graph if nothing that shaped it has changed.
    pub fn load(request: Request) -> Result<Pipeline> {
        match snapshot::load(&request) {
            Some(graph) => Ok(Pipeline { request, graph, expanded: None }),
            None => Self::read(request),
        }
    }

    /// A graph that came from no file. None of its nodes may call `read()`.
    pub fn of(project: Utf8PathBuf, graph: Graph) -> Pipeline {
        Pipeline { request: Request { project, ..Request::default() }, graph, expanded: None }
    }

    /// Saves the graph for [`Pipeline::load`]. `out/` must be claimed.
    pub fn save_snapshot(&self) -> Result<()> {
        self.expanded
            .as_ref()
            .map_or(Ok(()), |expanded| snapshot::save(&self.request, &expanded.basis.lock().unwrap(), &self.graph))
    }

    pub fn project(&self) -> &Utf8Path {
        &self.request.project
    }

    /// Empty unless the pipeline came from [`Pipeline::read`].
    pub fn params(&self) -> &[ParamInfo] {
        self.expanded.as_ref().map_or(&[], |expanded| &expanded.params)
    }

    /// The files that shaped the graph, relative to the project. Empty unless it came from [`Pipeline::read`].
    pub fn files(&self) -> Vec<String> {
        self.expanded
            .iter()
            .flat_map(|expanded| expanded.basis.lock().unwrap().files.clone())
            .map(|(path, ..)| path)
            .collect()
    }

    /// The nodes that `names` stand for; the default targets if there are none.
    pub fn select(&self, names: &[String]) -> Result<Vec<NodeId>> {
        let graph = &self.graph;
        let mut selected = if names.is_empty() { graph.default.clone() } else { Vec::new() };
        for name in names {
            let group = graph.groups.iter().find(|(group, _)| group == name).map(|(_, members)| members.clone());
            match graph.find(name).map(|id| vec![id]).or(group) {
                Some(members) if members.is_empty() => {
                    bail!(Misuse(format!("the node `{name}` is off with these params")))
                }
                Some(members) => selected.extend(members),
                None if name.contains('=') => {
                    bail!(Misuse(format!("there is no node `{name}`; set a param with -D {name}")))
                }
                None => {
                    let known = graph
                        .nodes
                        .iter()
                        .map(|node| node.name.as_str())
                        .chain(graph.groups.iter().map(|(group, _)| group.as_str()));
                    bail!(Misuse(Mistake::unknown("node", name, known).to_string()))
                }
            }
        }
        Ok(selected)
    }

    pub fn select_one(&self, name: &str) -> Result<NodeId> {
        match self.select(&[name.to_owned()])?[..] {
            [id] => Ok(id),
            ref many => bail!(Misuse(format!(
                "`{name}` is {} nodes; name one, such as `{}`",
                many.len(),
                self.graph[many[0]].name
            ))),
        }
    }

    pub fn replan(&self, id: NodeId, reads: &Reads) -> Result<Replanned> {
        let expanded = self.expanded.as_ref().expect("a graph that calls read() has no snapshot");
        Ok(expanded.replan(&self.graph, id, reads).map_err(|mistake| expanded.sources.explain(&mistake))?)
    }

    /// Shows a missing input at the line that names it.
    pub fn point_at(&self, missing: &MissingInput) -> Misuse {
        let mistake =
            Mistake::unplaced(format!("{}: {missing}", missing.node)).near(missing.written.trim_start_matches("./"));
        match Expanded::load(&self.request).ok().zip(self.graph.find(&missing.node)) {
            Some(((expanded, _), id)) => expanded.sources.explain(&mistake.at(expanded.spot_of(id))),
            None => Misuse(mistake.to_string()),
        }
    }
}
