//! The words of a build file: quotes, escapes and `$` expansion, as a container engine reads them.

use anyhow::{Context, Result, bail};
use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

/// The arguments and variables that have a value.
pub(super) type Values = BTreeMap<String, String>;

const DEEPEST_EXPANSION: usize = 32;

pub(super) struct Words {
    escape: char,
}

impl Words {
    pub(super) fn new(escape: char) -> Words {
        Words { escape }
    }

    /// Reads what follows `ARG`. A `given` value wins, and a name without a default takes the `outer` one.
    pub(super) fn declare(&self, text: &str, (given, outer): (&Values, &Values), values: &mut Values) -> Result<()> {
        for word in self.split(text) {
            let (name, default) = word.split_once('=').map_or((word, None), |(name, default)| (name, Some(default)));
            let value = match (given.get(name), default) {
                (Some(value), _) => Some(value.clone()),
                (None, Some(default)) => Some(self.expand(default, values)?),
                (None, None) => outer.get(name).cloned(),
            };
            values.extend(value.map(|value| (name.to_owned(), value)));
        }
        Ok(())
    }

    /// Reads what follows `ENV`: `NAME=VALUE …`, or one name and its value.
    pub(super) fn assign(&self, text: &str, values: &mut Values) -> Result<()> {
        let pairs = match text.split_once(char::is_whitespace) {
            Some((name, value)) if !name.contains('=') => vec![(name, value.trim())],
            _ => self.split(text).into_iter().filter_map(|word| word.split_once('=')).collect(),
        };
        let expanded = pairs.into_iter().map(|(name, value)| Ok((name.to_owned(), self.expand(value, values)?)));
        values.extend(expanded.collect::<Result<Vec<_>>>()?);
        Ok(())
    }

    /// Splits at blanks outside quotes, and leaves the words as they are written.
    fn split<'t>(&self, text: &'t str) -> Vec<&'t str> {
        let (mut quote, mut is_escaped) = (None, false);
        let is_gap = |c: char| {
            match c {
                _ if std::mem::take(&mut is_escaped) => {}
                _ if c == self.escape && quote != Some('\'') => is_escaped = true,
                '"' | '\'' if quote.is_none() => quote = Some(c),
                _ if quote == Some(c) => quote = None,
                _ => return quote.is_none() && c.is_whitespace(),
            }
            false
        };
        text.split(is_gap).filter(|word| !word.is_empty()).collect()
    }

    pub(super) fn expand(&self, word: &str, values: &Values) -> Result<String> {
        let expanded = self.until(&mut word.chars().peekable(), &[], values, 0);
        expanded.with_context(|| format!("cannot expand `{word}`"))
    }

    /// Expands up to one of `ends` outside quotes, and leaves that to be read.
    fn until(&self, text: &mut Peekable<Chars>, ends: &[char], values: &Values, depth: usize) -> Result<String> {
        let (mut expanded, mut quote) = (String::new(), None);
        while let Some(c) = text.next_if(|c| quote.is_some() || !ends.contains(c)) {
            match c {
                _ if quote == Some(c) => quote = None,
                _ if quote == Some('\'') => expanded.push(c),
                '"' | '\'' if quote.is_none() => quote = Some(c),
                '$' => expanded += &self.variable(text, values, depth + 1)?,
                _ if c == self.escape => expanded.extend(text.next()),
                _ => expanded.push(c),
            }
        }
        Ok(expanded)
    }

    /// Expands what follows a `$`.
    fn variable(&self, text: &mut Peekable<Chars>, values: &Values, depth: usize) -> Result<String> {
        if depth > DEEPEST_EXPANSION {
            bail!("it nests too deep");
        }
        let is_braced = text.next_if_eq(&'{').is_some();
        let name: String = std::iter::from_fn(|| text.next_if(|c| c.is_alphanumeric() || *c == '_')).collect();
        let value = values.get(&name).cloned().unwrap_or_default();
        if !is_braced {
            return Ok(if name.is_empty() { "$".to_owned() } else { value });
        }
        let is_set = if text.next_if_eq(&':').is_some() { !value.is_empty() } else { values.contains_key(&name) };
        let operator = text.next_if(|c| *c != '}');
        let is_doubled = matches!(operator, Some('#' | '%' | '/')) && text.next_if(|c| Some(*c) == operator).is_some();
        let word = self.until(text, if operator == Some('/') { &['/', '}'] } else { &['}'] }, values, depth)?;
        let replacement = text.next_if_eq(&'/').map(|_| self.until(text, &['}'], values, depth)).transpose()?;
        text.next().context("a `}` is missing")?;
        let pattern = || globset::Glob::new(&word).map(|glob| glob.compile_matcher());
        let mut cuts: Vec<usize> = value.char_indices().map(|(at, _)| at).chain([value.len()]).collect();
        // A doubled sign takes the longest match.
        if (operator == Some('%')) != is_doubled {
            cuts.reverse();
        }
        Ok(match operator {
            None => value,
            Some('-' | '?') if is_set => value,
            Some('-') => word,
            Some('?') => bail!("{name} is not set; give it in `args`"),
            Some('+') => Some(word).filter(|_| is_set).unwrap_or_default(),
            Some('#') => {
                let pattern = pattern()?;
                value[cuts.into_iter().find(|&at| pattern.is_match(&value[..at])).unwrap_or(0)..].to_owned()
            }
            Some('%') => {
                let pattern = pattern()?;
                value[..cuts.into_iter().find(|&at| pattern.is_match(&value[at..])).unwrap_or(value.len())].to_owned()
            }
            Some('/') if !word.is_empty() && !word.contains(['*', '?']) => {
                value.replacen(&word, &replacement.unwrap_or_default(), if is_doubled { usize::MAX } else { 1 })
            }
            Some(other) => bail!("kiln does not know this use of `{other}`; give the whole name in `args`"),
        })
    }
}

/// The last line of each here-document that a command opens, and whether tabs may stand before it.
pub(super) fn here_document_ends(command: &str) -> Vec<(String, bool)> {
    let joined: String =
        command.lines().filter(|line| !line.trim_start().starts_with('#')).collect::<Vec<_>>().join("\n");
    let joined = joined.replace("\\\n", "");
    let (mut ends, mut words, mut sums) = (Vec::new(), Words::new('\\').split(&joined).into_iter(), 0);
    while let Some(word) = words.next() {
        // Inside `$(( ))`, `<<` is a shift.
        sums = (sums + word.matches("((").count()).saturating_sub(word.matches("))").count());
        let Some(rest) = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<") else { continue };
        let end = Some(rest.strip_prefix('-').unwrap_or(rest)).filter(|end| !end.is_empty()).or_else(|| words.next());
        let end = end.filter(|end| sums == 0 && !end.contains(['<', ')']));
        ends.extend(end.map(|end| (end.replace(['"', '\'', '\\'], ""), rest.starts_with('-'))));
    }
    ends
}
