//! `venv`: a Python environment.

use super::{Draft, Glob, require};
use crate::model::plan::{Action, PROJECT, Venv, result_path};
use crate::yaml::{Mistake, Yaml};
use serde::Deserialize;

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Fields {
    /// Requirements as pip takes them, names of `wheel` nodes, and paths of wheels or of folders that hold some.
    #[serde(default)]
    packages: Vec<String>,
    /// The interpreter: a program, or a version such as `3.11`. By default `python3`.
    python: Option<String>,
    /// Install only what is listed.
    #[serde(default)]
    no_deps: bool,
    /// Another `venv` node, whose packages this one sees without copying them.
    base: Option<String>,
}

pub(super) fn plan(yaml: &Yaml, draft: &mut Draft) -> Result<Action, Mistake> {
    let Fields { mut packages, python, no_deps, base } = yaml.long_form("packages").decode()?;
    require(
        base.is_none() || python.is_none(),
        "python",
        "a venv with a `base` uses that one's interpreter; remove `python`",
    )?;
    let base = base.map(|base| draft.evaluator.resolve_one(&base)).transpose()?;
    draft.plan.deps.extend(base.clone());
    draft.plan.carries.extend(base.clone());
    for package in &mut packages {
        require(
            !package.is_empty() && !package.starts_with('-'),
            package,
            format!("`{package}` is not a package; pip's options come from its own settings"),
        )?;
        let wheel_node =
            draft.evaluator.resolve_one(package).ok().filter(|node| draft.surroundings.kind_of(node) == Some("wheel"));
        if let Some(node) = wheel_node {
            *package = result_path(&node);
            draft.plan.deps.push(node);
        } else if !package.contains(PROJECT)
            && !package.contains("://")
            && (package.contains('/') || package.ends_with(".whl"))
        {
            let path = draft.add_inputs(vec![Glob(package.clone())]).concat();
            *package = if path.starts_with('/') { path } else { format!("{PROJECT}/{path}") };
        }
    }
    let python = match (&base, python) {
        (Some(base), _) => format!("{}/bin/python", result_path(base)),
        (None, Some(version)) if version.starts_with(|c: char| c.is_ascii_digit()) => format!("python{version}"),
        (None, python) => python.unwrap_or_else(|| "python3".to_owned()),
    };
    Ok(Action::Venv(Venv { python, packages, no_deps, base }))
}
