//! `alias: NAME`: a link to another result.

use super::Draft;
use crate::model::plan::Action;
use crate::yaml::{Mistake, Yaml};

pub(super) fn plan(yaml: &Yaml, draft: &mut Draft) -> Result<Action, Mistake> {
    draft.evaluator.resolve_one(&yaml.decode::<String>()?).map(Action::Alias)
}
