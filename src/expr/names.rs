//! What names mean in a pipeline: params and vars by file, and nodes with their matrix instances.

use super::as_text;
use crate::model::{Map, suggest};
use crate::yaml::{Mistake, Yaml, parse_bool};
use indexmap::IndexMap;
use minijinja::Value;
use minijinja::value::ValueKind;
use serde::Deserialize;

#[derive(Clone, Default)]
pub struct Names {
    /// One for each file, the pipeline's own first.
    pub scopes: Vec<Scope>,
    /// Every declared node, with those of its instances that are on.
    pub nodes: Map<String, Vec<Instance>>,
    /// From an instance's name to its node's.
    pub instances: Map<String, String>,
}

#[derive(Clone, Default)]
pub struct Scope {
    pub bindings: IndexMap<String, Binding>,
    /// Put before the names of the file's nodes.
    pub prefix: String,
}

/// Evaluated where it is used, so it can hold `out()`, `read()` and matrix values.
#[derive(Clone)]
pub enum Binding {
    Given(Value),
    Written { yaml: Yaml, scope: usize, param: Option<Param> },
}

#[derive(Clone, Debug, Default)]
pub struct Instance {
    pub name: String,
    /// Each axis of the matrix, and this instance's value on it.
    pub axes: Vec<(String, Value)>,
}

#[derive(Clone, Default)]
pub struct Param {
    pub kind: ParamType,
    pub choices: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ParamType {
    #[default]
    String,
    Bool,
    Int,
    List,
}

impl Param {
    /// A value as this param's type, if it is one of its choices.
    pub fn admit(&self, name: &str, value: Value) -> Result<Value, Mistake> {
        let text = as_text(&value);
        let wrong = |expected: &str| Mistake::unplaced(format!("the param `{name}` must be {expected}, not `{text}`"));
        let is_list = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
        let items: Vec<String> = match self.kind {
            ParamType::List if is_list => value.try_iter().into_iter().flatten().map(|item| as_text(&item)).collect(),
            ParamType::List => {
                text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
            }
            _ if is_list || value.kind() == ValueKind::Map => return Err(wrong("a single value")),
            _ => vec![text.clone()],
        };
        if let Some(item) = items.iter().find(|item| !self.choices.is_empty() && !self.choices.contains(item)) {
            let message = format!("the param `{name}` cannot be `{item}`; its choices are {}", self.choices.join(", "));
            let suggestion =
                Some(suggest(item, self.choices.iter().map(String::as_str))).filter(|text| text.starts_with("did"));
            return Err(suggestion.into_iter().fold(Mistake::unplaced(message), Mistake::help));
        }
        match self.kind {
            ParamType::String => Ok(text.into()),
            ParamType::List => Ok(items.into()),
            ParamType::Bool => parse_bool(&text).map(Value::from).ok_or_else(|| wrong("true or false")),
            ParamType::Int => text.parse::<i64>().map(Value::from).map_err(|_| wrong("a whole number")),
        }
    }
}

impl Names {
    /// The instances that `name` means for `asking`: those that agree with it on every axis that they share.
    pub fn resolve(&self, name: &str, scope: usize, asking: &Instance) -> Result<Vec<String>, Mistake> {
        let prefix = &self.scopes[scope].prefix;
        let own = (!prefix.is_empty()).then(|| format!("{prefix}{name}"));
        for name in own.as_deref().into_iter().chain([name]) {
            if let Some(instances) = self.nodes.get(name) {
                let agrees = |other: &&Instance| {
                    other
                        .axes
                        .iter()
                        .all(|(axis, value)| asking.axes.iter().all(|(own, ours)| own != axis || ours == value))
                };
                return Ok(instances.iter().filter(agrees).map(|instance| instance.name.clone()).collect());
            }
            if let Some(node) = self.instances.get(name) {
                return Ok(self.nodes[node]
                    .iter()
                    .filter(|instance| instance.name == name)
                    .map(|instance| instance.name.clone())
                    .collect());
            }
        }
        Err(Mistake::unknown("node", name, self.nodes.keys().chain(self.instances.keys()).map(String::as_str)))
    }

    pub fn resolve_one(&self, name: &str, scope: usize, asking: &Instance) -> Result<String, Mistake> {
        let mistake = match <[String; 1]>::try_from(self.resolve(name, scope, asking)?) {
            Ok([one]) => return Ok(one),
            Err(none) if none.is_empty() => Mistake::unplaced(format!("the node `{name}` is off here"))
                .help("give this use the same condition as its `when`"),
            Err(many) => Mistake::unplaced(format!("`{name}` is {} nodes here", many.len()))
                .help(format!("name one of them, such as `{}`", many[0])),
        };
        Err(mistake.near(name))
    }
}
