//! `patch`: the source with patches applied in order.

use super::{Draft, Glob, Inside};
use crate::model::plan::{Action, Patch};
use crate::yaml::{Mistake, Yaml};
use serde::Deserialize;

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Fields {
    /// Patch files of the project or of other results. A glob's matches, and a folder's `.patch` and `.diff` files, go in the order of their names.
    #[serde(default)]
    files: Vec<Glob>,
    /// How many leading folders to drop from the paths in them. By default 1.
    strip: Option<usize>,
    /// The folder of the source where those paths start.
    #[serde(default)]
    dir: Inside,
}

pub(super) fn plan(yaml: &Yaml, draft: &mut Draft) -> Result<Action, Mistake> {
    let Fields { files, strip, dir: Inside(dir) } = yaml.long_form("files").decode()?;
    Ok(Action::Patch(Patch { files: draft.add_inputs(files), strip: strip.unwrap_or(1), dir }))
}
