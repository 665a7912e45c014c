//! `${{ … }}` expressions: the names that they see, their values, and how those enter text and scripts.

mod evaluator;
mod fields;
mod names;
mod script;
mod split;

pub use evaluator::{Effects, Evaluator, Reads};
pub use names::{Binding, Instance, Names, Param, ParamType, Scope};
pub use script::ScriptField;

/// A value as text. Booleans are `true` and `false`.
pub fn as_text(value: &minijinja::Value) -> String {
    match value.kind() {
        minijinja::value::ValueKind::Bool => value.is_true().to_string(),
        _ if is_nothing(value) => String::new(),
        _ => value.to_string(),
    }
}

fn is_nothing(value: &minijinja::Value) -> bool {
    value.is_none() || value.is_undefined()
}
