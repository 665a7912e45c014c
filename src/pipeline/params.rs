//! Params: declared in a file, and set by its includer, the command line, the environment or their default.

use super::Request;
use super::files::Files;
use crate::expr::{Binding, Param, ParamType, Scope};
use crate::yaml::{Data, Mistake, Pair, Yaml};
use serde::{Deserialize, Serialize};

const RESERVED: &[&str] = &[
    "out",
    "read",
    "which",
    "container_engine",
    "host",
    "self",
    "true",
    "false",
    "none",
    "if",
    "else",
    "and",
    "or",
    "not",
    "in",
    "is",
];

/// A param as `kiln list` shows it.
#[derive(Clone, Serialize)]
pub struct ParamInfo {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ParamType,
    pub value: String,
    pub help: String,
    pub choices: Vec<String>,
    pub env: Option<String>,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Declaration {
    /// By default text, or a list if the default is one. With -D, commas separate a list's items.
    #[serde(rename = "type")]
    kind: Option<ParamType>,
    /// Without one, the param must be set.
    #[schemars(with = "Option<serde_json::Value>")]
    default: Option<serde::de::IgnoredAny>,
    #[serde(default)]
    help: String,
    /// The values that it may have.
    #[serde(default)]
    choices: Vec<String>,
    /// A variable that sets it, unless `-D` does.
    env: Option<String>,
}

pub(super) fn check_name(pair: &Pair) -> Result<(), Mistake> {
    let name = &pair.key;
    if RESERVED.contains(&name.as_str()) {
        return Err(Mistake::new(pair.at, format!("`{name}` has a meaning of its own in expressions"))
            .help("choose another name"));
    }
    if name.is_empty()
        || name.starts_with(|c: char| c.is_ascii_digit())
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    {
        return Err(Mistake::new(pair.at, format!("`{name}` cannot be used in an expression"))
            .help("use ASCII letters, digits and `_`, and start with a letter"));
    }
    Ok(())
}

pub(super) fn bind(scope: &mut Scope, pair: &Pair, binding: Binding) -> Result<(), Mistake> {
    check_name(pair)?;
    match scope.bindings.insert(pair.key.clone(), binding) {
        Some(_) => {
            Err(Mistake::new(pair.at, format!("`{}` is both a param and a var", pair.key)).help("rename one of them"))
        }
        None => Ok(()),
    }
}

/// `includer` is the including file's scope, and the `params` that it passes.
pub(super) fn declare(
    files: &mut Files,
    request: &Request,
    scope: usize,
    root: &Yaml,
    includer: Option<(usize, Option<&Yaml>)>,
) -> Result<(), Mistake> {
    let declared: Vec<&Pair> = root
        .get("params")
        .map_or(Ok(&[][..]), |params| params.pairs("`params`"))?
        .iter()
        .filter(|pair| !pair.is_free())
        .collect();
    if let Some((_, Some(passed))) = includer {
        passed.only_keys("`params`", &declared.iter().map(|pair| pair.key.as_str()).collect::<Vec<_>>())?;
    }
    for pair in declared {
        let name = &pair.key;
        let long = if matches!(pair.value.data, Data::Map(_)) {
            pair.value.clone()
        } else {
            Yaml { at: pair.at, data: Data::Map(vec![Pair { key: "default".to_owned(), ..pair.clone() }]) }
        };
        let Declaration { kind, default, help, choices, env } = long.decode()?;
        let default = default.and(long.get("default"));
        let kind = kind.unwrap_or(if matches!(default, Some(Yaml { data: Data::List(_), .. })) {
            ParamType::List
        } else {
            ParamType::String
        });
        let param = Param { kind, choices: choices.clone() };
        let written = |yaml: Yaml, scope| Binding::Written { yaml, scope, param: Some(param.clone()) };

        let from_includer = includer.and_then(|(parent, passed)| match passed.and_then(|passed| passed.get(name)) {
            Some(value) => Some(written(value.clone(), parent)),
            None if files.names.scopes[parent].bindings.contains_key(name) => {
                Some(written(Yaml { at: pair.at, data: Data::Text(format!("${{{{ {name} }}}}")) }, parent))
            }
            None => None,
        });
        let binding = match from_includer {
            Some(binding) => binding,
            None => {
                let defined = request
                    .defines
                    .iter()
                    .rev()
                    .find(|(defined, _)| defined == name)
                    .map(|(_, value)| (value.clone(), "-D".to_owned()));
                let given = defined.or_else(|| {
                    env.as_ref()
                        .and_then(|env| Some((files.basis.variable(env)?, format!("${env}"))))
                        .filter(|(value, _)| !value.is_empty())
                });
                files
                    .params
                    .push((scope, ParamInfo { name: name.clone(), kind, value: String::new(), help, choices, env }));
                match (given, default) {
                    (Some((text, origin)), _) => Binding::Given(
                        param
                            .admit(name, text.into())
                            .map_err(|mistake| Mistake::new(pair.at, format!("{origin}: {mistake}")))?,
                    ),
                    (None, Some(default)) => written(default.clone(), scope),
                    (None, None) => {
                        return Err(Mistake::new(pair.at, format!("the param `{name}` has no value"))
                            .help(format!("set it with -D {name}=…, or give it a `default`")));
                    }
                }
            }
        };
        bind(&mut files.names.scopes[scope], pair, binding)?;
    }
    Ok(())
}
