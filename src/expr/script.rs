//! Puts values into a shell script so that each stays one piece of text.
//!
//! A value with any special character is passed in a variable, and the script only names that variable. Were the
//! scanner below ever wrong about the quoting, a value could be split into words, but never run.

use crate::model::plan::Script;
use serde::de::{Deserialize, Deserializer, Error};

/// A field that holds a script.
#[derive(schemars::JsonSchema)]
pub struct ScriptField(#[schemars(with = "String")] pub Script);

impl<'de> Deserialize<'de> for ScriptField {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (parts,) = <(Vec<Vec<String>>,)>::deserialize(deserializer)?;
        assemble(&parts).map(ScriptField).map_err(D::Error::custom)
    }
}

#[derive(Clone, PartialEq)]
enum Context {
    /// Commands, at the top or inside `( )` or `$( )`.
    Code,
    Single,
    Double,
    Comment,
    /// Inside `$(( ))` or `(( ))`, with this many parentheses open.
    Arithmetic(usize),
    HereDocument {
        end: String,
        expands: bool,
    },
    /// Somewhere with quoting rules of its own, up to this character.
    Unsure(char, &'static str),
}

struct Scanner {
    stack: Vec<Context>,
    /// Here-documents that start with the next line.
    announced: Vec<Context>,
    script: Script,
    scanned: usize,
}

/// `parts` is as in [`crate::yaml::Data::Spliced`].
fn assemble(parts: &[Vec<String>]) -> Result<Script, String> {
    let mut scanner = Scanner { stack: Vec::new(), announced: Vec::new(), script: Script::default(), scanned: 0 };
    for (position, words) in parts.iter().enumerate() {
        if position % 2 == 0 {
            scanner.script.text.extend(words.iter().map(String::as_str));
        } else {
            scanner.insert(words).map_err(|place| {
                format!(
                    "kiln cannot keep a value as plain text {place}; put it in the node's `env` and use that variable"
                )
            })?;
        }
    }
    Ok(scanner.script)
}

fn is_plain(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-+=.,:/@%".contains(&byte))
}

impl Scanner {
    fn context(&self) -> &Context {
        self.stack.last().unwrap_or(&Context::Code)
    }

    /// Fails with the kind of place that this is.
    fn insert(&mut self, words: &[String]) -> Result<(), &'static str> {
        self.scan();
        let context = self.context().clone();
        let is_literal =
            matches!(context, Context::Single | Context::Comment | Context::HereDocument { expands: false, .. });
        if self.scanned < self.script.text.len() && !is_literal {
            return Err("right after `$`, `\\` or `<<`");
        }
        for (index, word) in words.iter().enumerate() {
            let mut variable = || {
                self.script.values.push(word.clone());
                format!("${{{}}}", Script::variable(self.script.values.len() - 1))
            };
            let is_number = word.parse::<i64>().is_ok();
            let text = match &context {
                Context::Comment => continue,
                Context::Arithmetic(_) if is_number => word.clone(),
                Context::Arithmetic(_) => return Err("in arithmetic, unless it is a number"),
                Context::Unsure(..) if is_number => word.clone(),
                Context::Unsure(_, place) => return Err(place),
                Context::Code if is_plain(word) => format!("'{word}'"),
                Context::Code => format!("\"{}\"", variable()),
                Context::Single if is_plain(word) => word.clone(),
                Context::Single => format!("'\"{}\"'", variable()),
                Context::HereDocument { end, expands: false } if word.contains('\n') || word.contains(end.as_str()) => {
                    return Err("in this here-document");
                }
                Context::HereDocument { expands: false, .. } => word.clone(),
                // Even a plain word could lengthen the name in a `$name` before it.
                Context::Double | Context::HereDocument { .. } => variable(),
            };
            self.script.text.extend([if index > 0 { " " } else { "" }, &text]);
        }
        self.scanned = self.script.text.len();
        Ok(())
    }

    /// Follows the quoting up to the end, or up to a character whose meaning depends on what comes next.
    fn scan(&mut self) {
        let text = self.script.text.clone();
        while let Some(length) = self.step(&text[..self.scanned], &text[self.scanned..]) {
            self.scanned += length;
        }
    }

    fn enter(&mut self, context: Context, length: usize) -> Option<usize> {
        self.stack.push(context);
        Some(length)
    }

    fn leave(&mut self, length: usize) -> Option<usize> {
        self.stack.pop();
        Some(length)
    }

    /// Takes one token from `rest`, and returns its length.
    fn step(&mut self, before: &str, rest: &str) -> Option<usize> {
        let c = rest.chars().next()?;
        let one = Some(c.len_utf8());
        let escape = || rest[1..].chars().next().map(|next| 1 + next.len_utf8());
        match self.context().clone() {
            Context::Single => {
                if c == '\'' {
                    self.leave(1)
                } else {
                    one
                }
            }
            Context::Comment => {
                if c == '\n' {
                    self.leave(0)
                } else {
                    one
                }
            }
            Context::Unsure(end, _) if c == end => self.leave(1),
            Context::Unsure('}', _) if c == '\'' => self.enter(Context::Unsure('\'', "inside `${ }`"), 1),
            Context::Unsure('}', place) if rest.starts_with("${") => self.enter(Context::Unsure('}', place), 2),
            Context::Unsure(..) => {
                if c == '\\' {
                    escape()
                } else {
                    one
                }
            }
            Context::Arithmetic(open) if c == '(' || c == ')' => {
                self.stack.pop();
                let open = if c == '(' { open + 1 } else { open - 1 };
                if open == 0 { one } else { self.enter(Context::Arithmetic(open), 1) }
            }
            Context::Arithmetic(_) => one,
            Context::HereDocument { end, .. }
                if before.ends_with('\n')
                    && rest.split_once('\n').is_some_and(|(line, _)| line.trim_start_matches('\t') == end) =>
            {
                self.leave(rest.find('\n')? + 1)
            }
            Context::HereDocument { expands: false, .. } => one,
            _ if c == '\\' => escape(),
            _ if c == '`' => self.enter(Context::Unsure('`', "inside backticks"), 1),
            _ if rest == "$" => None,
            _ if rest.starts_with("$$") => Some(2),
            _ if rest.starts_with("$((") => self.enter(Context::Arithmetic(2), 3),
            _ if rest.starts_with("$(") => self.enter(Context::Code, 2),
            _ if rest.starts_with("${") => self.enter(Context::Unsure('}', "inside `${ }`"), 2),
            _ if rest.starts_with("$[") => self.enter(Context::Unsure(']', "inside `$[ ]`"), 2),
            Context::Double if c == '"' => self.leave(1),
            Context::Double | Context::HereDocument { .. } => one,
            Context::Code => self.step_in_code(before, rest, c),
        }
    }

    fn step_in_code(&mut self, before: &str, rest: &str, c: char) -> Option<usize> {
        let ends_word = |c: char| c.is_whitespace() || ";&|()<>".contains(c);
        match c {
            '\'' => self.enter(Context::Single, 1),
            '"' => self.enter(Context::Double, 1),
            '#' if before.is_empty() || before.ends_with(|c| ends_word(c) && c != ')') => {
                self.enter(Context::Comment, 1)
            }
            '$' if rest.starts_with("$'") => self.enter(Context::Unsure('\'', "inside `$' '`"), 2),
            '(' if rest.starts_with("((") => self.enter(Context::Arithmetic(2), 2),
            '(' => self.enter(Context::Code, 1),
            // The `)` of a `case` pattern closes nothing. At the top there is nothing to close, so that is harmless.
            ')' => self.leave(1),
            '<' if rest.starts_with("<<<") => Some(3),
            '<' if rest.starts_with("<<") => {
                let word = rest[2..].strip_prefix('-').unwrap_or(&rest[2..]).trim_start_matches([' ', '\t']);
                let length = word.find(ends_word)?;
                let end: String = word[..length].chars().filter(|c| !"'\"\\".contains(*c)).collect();
                self.announced.push(Context::HereDocument { expands: end.len() == length, end });
                Some(rest.len() - word.len() + length)
            }
            '\n' => {
                self.stack.extend(self.announced.drain(..).rev());
                Some(1)
            }
            _ => Some(c.len_utf8()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(template: &str, value: &str) -> Result<Script, String> {
        let parts = template.split('§').flat_map(|written| [vec![written.to_owned()], vec![value.to_owned()]]);
        assemble(&parts.take(2 * template.matches('§').count() + 1).collect::<Vec<_>>())
    }

    #[test]
    fn any_value_reaches_bash_unchanged_in_every_kind_of_quoting() {
        let templates = [
            "printf '%s|' §",
            "printf '%s|' \"§\"",
            "printf '%s|' '§'",
            "# it's § here\nprintf '%s|' \"$(printf '%s' § x)\" | sed -z 's/x|$/|/'",
            "a=(1 2); : ${#a[@]} $((1 << 2)) \"it's\" \\'; case x in x) printf '%s|' §;; esac",
            "cat <<'A' >/dev/null; cat <<B | head -c -1\nit's\nA\n§|\nB\n",
        ];
        let pieces =
            ["'", "\"", " ", "$x", "$(echo no)", "`echo no`", "\\", "\n", "*", ";", "#", "é", "B", "a", "~", "{a,b}"];
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..180 {
            let value: String = (0..random.usize(0..5)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let script = script(templates[round % templates.len()], &value).unwrap();
            let values = script.values.iter().enumerate().map(|(index, value)| (Script::variable(index), value));
            let output = std::process::Command::new("bash").args(["-euc", &script.text]).envs(values).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{value}|"), "{}", script.text);
        }
    }

    #[test]
    fn places_with_rules_of_their_own_are_refused() {
        for template in ["echo `echo §`", "echo $((§))", "echo ${x:-§}", "echo $'§'", "echo \\§", "echo $§", "cat <<§"]
        {
            assert!(script(template, "a b").unwrap_err().contains("`env`"), "{template}");
        }
        assert_eq!(script("echo $((§ + 1))", "4").unwrap().text, "echo $((4 + 1))");
    }
}
