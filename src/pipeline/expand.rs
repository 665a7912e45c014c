//! Turns declared nodes into instances: one for each point of a matrix whose `when` holds.

use super::files::Files;
use super::node::{self, Planned};
use super::params::{self, ParamInfo};
use super::snapshot::Basis;
use super::{Request, link, private};
use crate::expr::{Binding, Evaluator, Instance, Names, Reads, as_text};
use crate::kinds::{Kind, Surroundings};
use crate::model::{Graph, Map, Misuse, NodeId, Set, is_name_byte, secrets};
use crate::parallel;
use crate::yaml::{Data, Mistake, Pair, Sources, Spot, Yaml};
use camino::{Utf8Path, Utf8PathBuf};
use std::sync::{Arc, Mutex};

const MOST_NODES: usize = 1_000_000;
const MOST_INSTANCES: usize = 10_000;
const LONGEST_NAME: usize = 200;

/// A pipeline with its names resolved: all that planning a node needs.
pub(super) struct Expanded {
    pub sources: Sources,
    pub params: Vec<ParamInfo>,
    pub basis: Mutex<Basis>,
    pub(super) project: Utf8PathBuf,
    pub(super) overrides: Map<String, String>,
    pub(super) roots: Vec<Yaml>,
    pub(super) parents: Vec<Option<usize>>,
    pub(super) names: Arc<Names>,
    pub(super) declared: Vec<Declared>,
    /// Each node of the graph: its declaration, and its place in that one's matrix.
    pub(super) instances: Vec<(usize, Instance)>,
    pub(super) ids: Map<String, NodeId>,
}

pub(super) struct Declared {
    pub name: String,
    pub at: Spot,
    pub yaml: Yaml,
    pub scope: usize,
    pub kind: &'static Kind,
}

impl Expanded {
    pub(super) fn load(request: &Request) -> Result<(Expanded, Graph), Misuse> {
        let Files { sources, roots, parents, names, params, basis, .. } = Files::read(request)?;
        let mut expanded = Expanded {
            sources,
            params: Vec::new(),
            basis: Mutex::new(basis),
            project: request.project.clone(),
            overrides: Map::default(),
            roots,
            parents,
            names: Arc::new(names),
            declared: Vec::new(),
            instances: Vec::new(),
            ids: Map::default(),
        };
        match expanded.expand(request, params) {
            Ok(graph) => Ok((expanded, graph)),
            Err(mistake) => Err(expanded.sources.explain(&mistake)),
        }
    }

    fn expand(&mut self, request: &Request, params: Vec<(usize, ParamInfo)>) -> Result<Graph, Mistake> {
        if let Some((name, _)) =
            request.defines.iter().find(|(name, _)| !params.iter().any(|(_, param)| param.name == *name))
        {
            return Err(Mistake::unknown("param", name, params.iter().map(|(_, param)| param.name.as_str())));
        }
        self.declare_nodes()?;
        for (scope, mut param) in params {
            let value = self.shaping(scope, &Instance::default(), self.roots[scope].at, |evaluator| {
                evaluator.lookup(&param.name).expect("it was bound")
            })?;
            let items = (param.kind == crate::expr::ParamType::List)
                .then(|| value.try_iter().into_iter().flatten().map(|item| as_text(&item)).collect::<Vec<_>>());
            param.value = items.map_or_else(|| as_text(&value), |items| items.join(","));
            if !self.params.iter().any(|known| known.name == param.name) {
                self.params.push(param);
            }
        }
        // A check's message may show a param.
        private::register_params(self);
        (0..self.roots.len()).filter(|_| !request.is_unchecked).try_for_each(|scope| self.run_checks(scope))?;
        self.instantiate()?;
        private::register_params(self);
        for (name, folder) in
            request.edits.iter().filter(|(name, _)| self.ids.contains_key(name)).chain(&request.overrides)
        {
            let instances = self.names.resolve(name, 0, &Instance::default())?;
            let folder = self.relative(folder.as_str());
            self.overrides.extend(instances.into_iter().map(|instance| (instance, folder.clone())));
        }
        let ids: Vec<NodeId> = (0..self.instances.len() as u32).map(NodeId).collect();
        let link = || {
            let planned: Vec<Result<Planned, Mistake>> =
                parallel::map(&ids, 4 * parallel::MANY, |&id| node::plan(self, id, Reads::default()));
            link::graph(self, planned.into_iter().collect::<Result<_, _>>()?)
        };
        let graph = link()?;
        // What one node or mirror shows to be a credential is a secret in those that were planned before it too.
        if secrets::are_any() { link() } else { Ok(graph) }
    }

    fn declare_nodes(&mut self) -> Result<(), Mistake> {
        let mut names = (*self.names).clone();
        for (scope, root) in self.roots.iter_mut().enumerate() {
            let at = root.at;
            let Data::Map(top) = &mut root.data else {
                return Err(
                    Mistake::new(at, "the file is empty").help("a pipeline needs `nodes`; `kiln init` writes one")
                );
            };
            let has_includes = top.iter().any(|pair| pair.key == "include");
            let Some(nodes) = top.iter_mut().find(|pair| pair.key == "nodes") else {
                if scope == 0 && !has_includes {
                    return Err(Mistake::new(at, "`nodes` is missing here"));
                }
                continue;
            };
            nodes.value.pairs("`nodes`")?;
            let Data::Map(pairs) = std::mem::replace(&mut nodes.value.data, Data::Map(Vec::new())) else { continue };
            for Pair { key, at, value } in pairs.into_iter().filter(|pair| !pair.is_free()) {
                let name = format!("{}{key}", names.scopes[scope].prefix);
                check_node_name(&name, at)?;
                if names.nodes.insert(name.clone(), Vec::new()).is_some() {
                    return Err(Mistake::new(at, format!("another file has a node `{name}` too"))
                        .help("rename one, or give the include a `prefix`"));
                }
                self.declared.push(Declared { kind: node::kind_of(&name, at, &value)?, name, at, yaml: value, scope });
            }
        }
        self.names = Arc::new(names);
        Ok(())
    }

    /// Evaluates something that decides the graph's shape, and so cannot wait for a result.
    pub(super) fn shaping<T>(
        &self,
        scope: usize,
        instance: &Instance,
        at: Spot,
        evaluate: impl FnOnce(&Evaluator) -> Result<T, Mistake>,
    ) -> Result<T, Mistake> {
        let evaluator = Evaluator::new(&self.names, scope, instance.clone(), Reads::default());
        let outcome = evaluate(&evaluator);
        let effects = evaluator.take_effects();
        self.basis.lock().unwrap().programs.extend(effects.programs);
        if effects.reads.is_empty() { outcome } else { Err(cannot_read(at)) }
    }

    fn run_checks(&self, scope: usize) -> Result<(), Mistake> {
        for check in self.roots[scope].get("checks").into_iter().flat_map(Yaml::items) {
            check.only_keys("a check", &["require", "message"])?;
            let field =
                |name| check.get(name).ok_or_else(|| Mistake::new(check.at, format!("`{name}` is missing here")));
            let (require, message) = (field("require")?, field("message")?);
            self.shaping(scope, &Instance::default(), check.at, |evaluator| match evaluator.condition(require)? {
                true => evaluator.lint(message, &Set::default()),
                false => Err(Mistake::new(require.at, as_text(&evaluator.value(message)?).trim_end())),
            })?;
        }
        Ok(())
    }

    fn instantiate(&mut self) -> Result<(), Mistake> {
        // Until every instance is known, `out()` and `read()` in a condition find each node under its own name.
        let mut names = (*self.names).clone();
        if self.declared.iter().any(|node| node.yaml.get("when").is_some() || node.yaml.get("matrix").is_some()) {
            let provisional = self
                .declared
                .iter()
                .map(|node| (node.name.clone(), vec![Instance { name: node.name.clone(), axes: Vec::new() }]));
            Arc::make_mut(&mut self.names).nodes.extend(provisional);
        }
        let mut all_axes = Set::default();
        for (index, node) in self.declared.iter().enumerate() {
            let axes: Set<String> = node
                .yaml
                .get("matrix")
                .map_or(Ok(&[][..]), |matrix| matrix.pairs("`matrix`"))?
                .iter()
                .map(|axis| axis.key.clone())
                .collect();
            let before = self.instances.len();
            for instance in self.matrix(node)? {
                if !instance.axes.is_empty()
                    && (names.nodes.contains_key(&instance.name)
                        || names.instances.insert(instance.name.clone(), node.name.clone()).is_some())
                {
                    return Err(Mistake::new(node.at, format!("two nodes would be named `{}`", instance.name))
                        .help("rename one, or remove the repeated value from the matrix"));
                }
                if node.yaml.get("when").map_or(Ok(true), |when| {
                    self.shaping(node.scope, &instance, when.at, |evaluator| evaluator.condition(when))
                })? {
                    names.nodes.get_mut(&node.name).expect("it was declared").push(instance.clone());
                    self.ids.insert(instance.name.clone(), NodeId(self.instances.len() as u32));
                    self.instances.push((index, instance));
                }
            }
            if self.instances.len() == before {
                self.shaping(node.scope, &Instance::default(), node.at, |evaluator| evaluator.lint(&node.yaml, &axes))?;
            } else if self.instances.len() > MOST_NODES {
                return Err(Mistake::new(
                    node.at,
                    format!("the pipeline has more than the limit of {MOST_NODES} nodes"),
                ));
            }
            all_axes.extend(axes);
        }
        self.names = Arc::new(names);
        for binding in self.names.scopes.iter().flat_map(|scope| scope.bindings.values()) {
            if let Binding::Written { yaml, scope, .. } = binding {
                self.shaping(*scope, &Instance::default(), yaml.at, |evaluator| evaluator.lint(yaml, &all_axes))?;
            }
        }
        Ok(())
    }

    /// Every combination of the axes' values. A later axis may depend on earlier ones.
    fn matrix(&self, node: &Declared) -> Result<Vec<Instance>, Mistake> {
        let mut instances = vec![Instance { name: node.name.clone(), axes: Vec::new() }];
        for axis in node.yaml.get("matrix").map_or(Ok(&[][..]), |matrix| matrix.pairs("`matrix`"))? {
            params::check_name(axis)?;
            let list = Yaml { at: axis.value.at, data: Data::List(axis.value.items().to_vec()) };
            let mut wider = Vec::new();
            for instance in &instances {
                for value in self
                    .shaping(node.scope, instance, list.at, |evaluator| evaluator.value(&list))?
                    .try_iter()
                    .into_iter()
                    .flatten()
                {
                    if value.kind() == minijinja::value::ValueKind::Map {
                        return Err(Mistake::new(list.at, "a matrix value must be plain text")
                            .help("list names here, and look up the rest in a var"));
                    }
                    let part: String = as_text(&value)
                        .chars()
                        .map(|c| if !c.is_ascii() || is_name_byte(c as u8) { c } else { '_' })
                        .collect();
                    let axes = instance.axes.iter().cloned().chain([(axis.key.clone(), value)]).collect();
                    wider.push(Instance { name: format!("{}-{part}", instance.name), axes });
                    if wider.len() > MOST_INSTANCES {
                        return Err(Mistake::new(
                            axis.at,
                            format!("this matrix has more than the limit of {MOST_INSTANCES} instances"),
                        ));
                    }
                }
            }
            wider.iter().try_for_each(|instance| check_node_name(&instance.name, axis.at))?;
            instances = wider;
        }
        Ok(instances)
    }

    pub(super) fn declaration(&self, id: NodeId) -> &Declared {
        &self.declared[self.instances[id.index()].0]
    }

    pub(super) fn spot_of(&self, id: NodeId) -> Spot {
        self.declaration(id).at
    }
}

impl Surroundings for Expanded {
    fn kind_of(&self, node: &str) -> Option<&'static str> {
        Some(self.declaration(*self.ids.get(node)?).kind.name)
    }

    fn wheel_nodes(&self) -> Vec<(&str, Option<String>)> {
        let distribution = |node: &Declared| {
            node.yaml.get("wheel")?.get("name").filter(|name| !name.has_expression())?.text().map(String::from)
        };
        let wheels = self.declared.iter().filter(|node| node.kind.name == "wheel");
        wheels.map(|node| (node.name.as_str(), distribution(node))).collect()
    }

    fn project_file(&self, path: &str) -> Result<(String, bool), Mistake> {
        self.basis.lock().unwrap().read_file(&self.project, path)
    }

    fn relative(&self, path: &str) -> String {
        match Utf8Path::new(path).strip_prefix(&self.project) {
            Ok(within) => format!("./{within}"),
            Err(_) => path.to_owned(),
        }
    }
}

pub(super) fn cannot_read(at: Spot) -> Mistake {
    Mistake::new(at, "read() cannot shape the graph, which is fixed before anything runs")
        .help("use a param here, or move the choice into the node's script")
}

fn check_node_name(name: &str, at: Spot) -> Result<(), Mistake> {
    if name.len() > LONGEST_NAME
        || name.is_empty()
        || name.starts_with(['.', '-'])
        || name.ends_with('.')
        || !name.bytes().all(is_name_byte)
    {
        let help = format!(
            "a name becomes a folder: use up to {LONGEST_NAME} letters and digits, with `_`, `-`, `+` or `.` between them"
        );
        return Err(Mistake::new(at, format!("`{name}` cannot be a node's name")).near(name).help(help));
    }
    Ok(())
}
