//! Takes the project's path out of text files and links, and writes it back so that it works in a new place.

use crate::model::{Bytes, OUT_PLACEHOLDER, is_name_byte};
use memchr::memmem::Finder;
use std::borrow::Cow;

/// The longest `#!` line that every kernel reads whole.
const LONGEST_SHEBANG: usize = 127;

/// Two ways to start a script whose interpreter cannot stand on a `#!` line: the text before and after it.
/// The first is both a shell script and a Python string, and is the one that pip writes.
const PYTHON_LAUNCHER: (&str, &str) = ("#!/bin/sh\n'''exec' ", " \"$0\" \"$@\"\n' '''\n");
const ENV_LAUNCHER: (&str, &str) = ("#!/usr/bin/env -S ", "\n");

pub(super) struct Relocator {
    out: String,
    plain: Finder<'static>,
    /// The path with its spaces escaped, if it has any.
    escaped: Option<Finder<'static>>,
}

/// What a file's content says of the project's path.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Traces {
    /// The content with placeholders, if any path could be replaced.
    pub neutral: Option<Vec<u8>>,
    pub results: Vec<String>,
    pub ties: bool,
}

impl Relocator {
    pub(super) fn new(project: &str) -> Relocator {
        let finder = |text: &str| Finder::new(text).into_owned();
        Relocator {
            out: format!("{project}/out"),
            plain: finder(project),
            escaped: project.contains(' ').then(|| finder(&project.replace(' ', "\\ "))),
        }
    }

    pub(super) fn spellings(&self) -> impl Iterator<Item = &Finder<'static>> {
        [&self.plain].into_iter().chain(&self.escaped)
    }

    pub(super) fn examine(&self, path: &[u8], content: &[u8]) -> Traces {
        let mut found: Vec<(usize, usize)> = self
            .spellings()
            .flat_map(|finder| finder.find_iter(content).map(|start| (start, start + finder.needle().len())))
            .collect();
        let mut traces = Traces::default();
        if found.is_empty() {
            return traces;
        }
        found.sort_unstable();
        let is_text = memchr::memchr(0, content).is_none();
        let mut neutral = Vec::new();
        let mut done = 0;
        for (start, end) in found {
            let after = &content[end..];
            let result = after
                .strip_prefix(b"/out/")
                .map(|rest| &rest[..rest.iter().take_while(|&&byte| is_name_byte(byte)).count()]);
            let result = result
                .and_then(|name| str::from_utf8(name).ok())
                .filter(|name| !name.is_empty() && !name.starts_with('.'));
            // `-I/project` begins a path, and `/other/project` does not.
            let before = content[..start].iter().rev().take(256).position(|&byte| !is_name_byte(byte));
            let is_inside_a_path = before.is_some_and(|length| length > 0 && content[start - length - 1] == b'/');
            let is_another_name = matches!(after, [byte, ..] if is_name_byte(*byte) && *byte != b'.')
                || matches!(after, [b'.', byte, ..] if byte.is_ascii_alphanumeric());
            if start < done || is_another_name || (is_inside_a_path && !after.starts_with(b"/out/")) {
                continue;
            }
            traces.results.extend(result.map(|name| name.trim_end_matches('.').to_owned()));
            let can_be_written_back = end - start == self.plain.needle().len() || is_pkg_config(path);
            if is_text && result.is_some() && !is_inside_a_path && can_be_written_back {
                neutral.extend(&content[done..start]);
                neutral.push(OUT_PLACEHOLDER);
                done = end + "/out".len();
            } else {
                traces.ties = true;
            }
        }
        if done > 0 {
            neutral.extend(&content[done..]);
            traces.neutral = Some(without_launcher(neutral));
        }
        traces.results.sort_unstable();
        traces.results.dedup();
        traces
    }

    /// A stored text as it must be on disk here.
    pub(super) fn expand(&self, path: &[u8], stored: &[u8]) -> Vec<u8> {
        let (mut text, rest) = self.launcher(stored).unwrap_or((Vec::new(), stored));
        let mut is_quoted = false;
        for &byte in rest {
            match byte {
                OUT_PLACEHOLDER if is_pkg_config(path) && !is_quoted => {
                    text.extend(self.out.replace(' ', "\\ ").bytes())
                }
                OUT_PLACEHOLDER => text.extend(self.out.bytes()),
                _ => text.push(byte),
            }
            is_quoted = (is_quoted != (byte == b'"')) && byte != b'\n';
        }
        text
    }

    /// A launcher for a script whose `#!` line would not work here, and the rest of the script.
    fn launcher<'a>(&self, stored: &'a [u8]) -> Option<(Vec<u8>, &'a [u8])> {
        let end = memchr::memchr(b'\n', stored)?;
        let line =
            str::from_utf8(stored[..end].strip_prefix(b"#!")?.trim_ascii_start().strip_prefix(&[OUT_PLACEHOLDER])?)
                .ok()?;
        if !self.out.contains(char::is_whitespace) && self.out.len() + end <= LONGEST_SHEBANG {
            return None;
        }
        let (program, arguments) = line.split_at(line.find(' ').unwrap_or(line.len()));
        let is_python = Bytes::split(program.as_bytes()).1.starts_with(b"py");
        let (before, after) = if is_python { PYTHON_LAUNCHER } else { ENV_LAUNCHER };
        let special: &[char] = if is_python { &['\\', '"', '$', '`'] } else { &['\\', '"', '$'] };
        let out = special.iter().fold(self.out.clone(), |out, c| out.replace(*c, &format!("\\{c}")));
        Some((format!("{before}\"{out}{program}\"{arguments}{after}").into_bytes(), &stored[end + 1..]))
    }

    /// A link's target as it is stored.
    pub(super) fn neutral_link(&self, target: &[u8]) -> Bytes {
        match Bytes::inside(self.out.as_bytes(), target) {
            Some(rest) if !rest.is_empty() && !rest.starts_with(b".") => {
                Bytes([&[OUT_PLACEHOLDER, b'/'], rest].concat())
            }
            _ => target.into(),
        }
    }

    pub(super) fn expand_link<'a>(&self, stored: &'a [u8]) -> Cow<'a, [u8]> {
        match stored {
            [OUT_PLACEHOLDER, rest @ ..] => Cow::Owned([self.out.as_bytes(), rest].concat()),
            _ => Cow::Borrowed(stored),
        }
    }
}

fn is_pkg_config(path: &[u8]) -> bool {
    path.ends_with(b".pc")
}

/// Turns a launcher back into a `#!` line, so that a script hashes the same wherever it was made.
fn without_launcher(text: Vec<u8>) -> Vec<u8> {
    let plain = [PYTHON_LAUNCHER, ENV_LAUNCHER].into_iter().find_map(|(before, after)| {
        let rest = text.strip_prefix(before.as_bytes())?;
        let end = memchr::memmem::find(rest, after.as_bytes())?;
        let command: Vec<u8> = rest[..end].iter().copied().filter(|&byte| byte != b'"').collect();
        let is_simple = command.first() == Some(&OUT_PLACEHOLDER)
            && !command.contains(&b'\n')
            && command.split(|&byte| byte == b' ').count() <= 2;
        is_simple.then(|| [b"#!", &command[..], b"\n", &rest[end + after.len()..]].concat())
    });
    plain.unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_paths_into_results_are_replaced() {
        let examine = |text: &str| Relocator::new("/p").examine(b"file", text.as_bytes());
        let traces = examine("-I/p/out/a/include:/p/out/b. /p2/out/c /usr/p/x");
        assert_eq!(traces.neutral.unwrap(), b"-I\0/a/include:\0/b. /p2/out/c /usr/p/x");
        assert_eq!((traces.results, traces.ties), (vec!["a".to_owned(), "b".to_owned()], false));
        for tying in ["/p", "in /p.", "/p/src/x", "/p/out/.kiln/work/a", "/stage/p/out/a", "\0/p/out/a"] {
            assert!(examine(tying).ties && examine(tying).neutral.is_none(), "{tying}");
        }
    }

    #[test]
    fn text_comes_back_to_the_same_stored_form_from_any_project() {
        let long = format!("/{}", "long".repeat(40));
        for project in ["/p", "/my project", &long] {
            let relocator = Relocator::new(project);
            for (path, stored) in [
                ("a.pc", "prefix=\0/a\nx=\"\0/b\"\n"),
                ("s", "#!\0/v/bin/python -E\nx\n"),
                ("s", "#!\0/v/bin/perl\n\0/w\n"),
            ] {
                let on_disk = relocator.expand(path.as_bytes(), stored.as_bytes());
                assert_eq!(
                    relocator.examine(path.as_bytes(), &on_disk).neutral.unwrap(),
                    stored.as_bytes(),
                    "{project} {stored:?}"
                );
            }
        }
    }
}
