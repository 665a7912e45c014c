//! Evaluates the expressions throughout a piece of YAML.

use super::evaluator::text_as_condition;
use super::split::{OPEN, split};
use super::{Evaluator, as_text, is_nothing};
use crate::model::{Set, secrets};
use crate::yaml::{Data, Mistake, Pair, Spot, Yaml, parse_bool};
use minijinja::Value;
use minijinja::value::ValueKind;

/// The longest text that one expression may yield.
const LONGEST_VALUE: usize = 16 << 20;

fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

fn items(value: &Value) -> impl Iterator<Item = Value> + use<> {
    value.try_iter().into_iter().flatten().filter(|item| !is_nothing(item))
}

/// The expression, if the text is just one.
fn sole_expression(yaml: &Yaml) -> Option<&str> {
    let Data::Text(text) = &yaml.data else { return None };
    match split(text.strip_suffix('\n').unwrap_or(text)).ok()?[..] {
        ["", expression, ""] => Some(expression),
        _ => None,
    }
}

fn to_yaml(value: &Value, at: Spot) -> Option<Yaml> {
    let data = match value.kind() {
        _ if is_nothing(value) => return None,
        _ if is_list(value) => Data::List(items(value).filter_map(|item| to_yaml(&item, at)).collect()),
        ValueKind::Map => Data::Map(
            items(value)
                .filter_map(|key| {
                    Some(Pair { key: as_text(&key), at, value: to_yaml(&value.get_item(&key).ok()?, at)? })
                })
                .collect(),
        ),
        _ => Data::Spliced(vec![Vec::new(), vec![as_text(value)], Vec::new()]),
    };
    Some(Yaml { at, data })
}

impl Evaluator {
    /// `None` for one expression that yields nothing. Such items and entries are dropped, lists inside lists are
    /// spliced, and so is dropped a list item whose `when` is false.
    pub fn fields(&self, yaml: &Yaml) -> Result<Option<Yaml>, Mistake> {
        let data = match &yaml.data {
            Data::Text(text) if text.contains(OPEN) => match sole_expression(yaml) {
                Some(expression) => return Ok(to_yaml(&self.expression(expression, yaml.at)?, yaml.at)),
                None => self.splice(text, yaml.at)?,
            },
            Data::List(written) => {
                let mut evaluated = Vec::with_capacity(written.len());
                for item in written {
                    match self.item(item)? {
                        Some(Yaml { data: Data::List(inner), .. }) => evaluated.extend(inner),
                        other => evaluated.extend(other),
                    }
                }
                Data::List(evaluated)
            }
            Data::Map(pairs) => self.entries(pairs.iter())?,
            plain => plain.clone(),
        };
        Ok(Some(Yaml { at: yaml.at, data }))
    }

    fn item(&self, item: &Yaml) -> Result<Option<Yaml>, Mistake> {
        match (&item.data, item.get("when")) {
            (_, Some(when)) if !self.condition(when)? => Ok(None),
            (Data::Map(pairs), Some(_)) => {
                Ok(Some(Yaml { at: item.at, data: self.entries(pairs.iter().filter(|pair| pair.key != "when"))? }))
            }
            _ => self.fields(item),
        }
    }

    pub fn entries<'a>(&self, pairs: impl Iterator<Item = &'a Pair>) -> Result<Data, Mistake> {
        let mut evaluated = Vec::new();
        for pair in pairs.filter(|pair| !pair.is_free()) {
            let key = if pair.key.contains(OPEN) { self.text(&pair.key, pair.at)? } else { pair.key.clone() };
            evaluated.extend(self.fields(&pair.value)?.map(|value| Pair { key, at: pair.at, value }));
        }
        Ok(Data::Map(evaluated))
    }

    fn splice(&self, text: &str, at: Spot) -> Result<Data, Mistake> {
        let mut parts = Vec::new();
        for (position, part) in split(text).map_err(|mistake| mistake.at(at))?.into_iter().enumerate() {
            if position % 2 == 0 {
                parts.push(vec![part.to_owned()]);
                continue;
            }
            let value = self.expression(part, at)?;
            let words: Vec<String> = match value.kind() {
                ValueKind::Map => return Err(Mistake::new(at, "a map cannot be part of a text").near(part)),
                _ if is_list(&value) => items(&value).map(|item| as_text(&item)).collect(),
                _ => (!is_nothing(&value)).then(|| as_text(&value)).into_iter().collect(),
            };
            if words.iter().map(String::len).sum::<usize>() > LONGEST_VALUE {
                return Err(Mistake::new(
                    at,
                    format!("this yields more than the limit of {} MiB of text", LONGEST_VALUE >> 20),
                )
                .near(part));
            }
            parts.push(words);
        }
        if parts.iter().flatten().any(|part| part.contains(['@', '?', '&'])) {
            let texts: Vec<String> = parts.iter().map(|words| words.join(" ")).collect();
            self.note_secrets(secrets::register_inserted(&texts));
        }
        Ok(Data::Spliced(parts))
    }

    fn text(&self, text: &str, at: Spot) -> Result<String, Mistake> {
        Ok(Yaml { at, data: self.splice(text, at)? }.text().unwrap_or_default().into_owned())
    }

    /// The value of a param or var: one expression keeps its type, and all that is written is text.
    pub fn value(&self, yaml: &Yaml) -> Result<Value, Mistake> {
        match (&yaml.data, sole_expression(yaml)) {
            (_, Some(expression)) => Ok(match self.expression(expression, yaml.at)? {
                value if is_nothing(&value) => Value::from(()),
                // A slice or a filter's result is lazy, and would not compare with a list by its items.
                value if is_list(&value) => items(&value).collect(),
                value => value,
            }),
            (Data::List(written), _) => {
                let values: Vec<Value> = written.iter().map(|item| self.value(item)).collect::<Result<_, _>>()?;
                Ok(values
                    .iter()
                    .flat_map(|value| if is_list(value) { items(value).collect() } else { vec![value.clone()] })
                    .filter(|value| !is_nothing(value))
                    .collect())
            }
            (Data::Map(pairs), _) => {
                let pairs: Vec<(String, Value)> = pairs
                    .iter()
                    .map(|pair| Ok((pair.key.clone(), self.value(&pair.value)?)))
                    .collect::<Result<_, Mistake>>()?;
                Ok(Value::from_pairs(pairs.into_iter().filter(|(_, value)| !is_nothing(value))))
            }
            _ => Ok(self.text(&yaml.text().unwrap_or_default(), yaml.at)?.into()),
        }
    }

    pub fn condition(&self, yaml: &Yaml) -> Result<bool, Mistake> {
        let Some(expression) = sole_expression(yaml) else {
            return yaml.decode().map_err(|mistake| mistake.help("write a condition as one expression: ${{ … }}"));
        };
        let value = self.expression(expression, yaml.at)?;
        match value.as_str().filter(|text| parse_bool(text) == Some(false) && !self.has_read()) {
            Some(text) => Err(text_as_condition(&format!("`{expression}`"), text).at(yaml.at).near(expression)),
            None => Ok(value.is_true()),
        }
    }

    /// Checks syntax and names in what is not evaluated in this build. `axes` are names to let pass.
    pub fn lint(&self, yaml: &Yaml, axes: &Set<String>) -> Result<(), Mistake> {
        match &yaml.data {
            Data::Text(text) if text.contains(OPEN) => {
                if text.contains(['@', '?', '&']) {
                    // A param is a credential even while the node that uses it so is off.
                    let _ = self.aside().splice(text, yaml.at);
                }
                let checked = split(text).and_then(|parts| {
                    parts.iter().skip(1).step_by(2).try_for_each(|source| self.compile(source, axes).map(drop))
                });
                checked.map_err(|mistake| mistake.at(yaml.at))
            }
            Data::List(items) => items.iter().try_for_each(|item| self.lint(item, axes)),
            Data::Map(pairs) => {
                pairs.iter().filter(|pair| !pair.is_free()).try_for_each(|pair| self.lint(&pair.value, axes))
            }
            _ => Ok(()),
        }
    }
}
