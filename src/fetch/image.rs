//! The base images that a build file names, and their pins.

use super::{Fetcher, Pin};
use crate::exec::container::ContainerEngine;
use crate::model::Map;
use crate::model::plan::Env;
use anyhow::{Context, Result};

/// A `FROM` line that names an image from outside the file.
pub struct Base {
    line: usize,
    written: String,
    pub name: String,
}

/// Whether a name always means the same image.
pub fn is_exact(name: &str) -> bool {
    name.contains("sha256:")
}

pub fn bases(build_file: &str, arguments: &Env) -> Vec<Base> {
    let mut values: Map<&str, String> = Map::default();
    let mut stages = vec!["scratch".to_owned()];
    let mut bases = Vec::new();
    let mut is_continued = false;
    for (line, text) in build_file.lines().enumerate() {
        let mut words = text.split_whitespace().filter(|word| !word.starts_with("--"));
        let instruction = words.next().filter(|_| !is_continued).map(str::to_ascii_uppercase);
        is_continued = text.trim_end().ends_with('\\');
        match (instruction.as_deref(), words.next()) {
            (Some("ARG"), Some(word)) if bases.is_empty() => {
                let (name, default) = word.split_once('=').unwrap_or((word, ""));
                let value = arguments
                    .get(name)
                    .cloned()
                    .unwrap_or_else(|| substitute(default.trim_matches(['"', '\'']), &values));
                values.insert(name, value);
            }
            (Some("FROM"), Some(written)) => {
                let name = substitute(written, &values);
                if !stages.contains(&name.to_lowercase()) {
                    bases.push(Base { line, written: written.to_owned(), name });
                }
                stages.extend(words.nth(1).map(str::to_lowercase));
            }
            _ => {}
        }
    }
    bases
}

/// Expands `$NAME`, `${NAME}` and `${NAME:-default}`.
fn substitute(text: &str, values: &Map<&str, String>) -> String {
    let mut parts = text.split('$');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (variable, rest) = match part.strip_prefix('{') {
            Some(braced) => braced.split_once('}').unwrap_or((braced, "")),
            None => part.split_at(part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len())),
        };
        let (name, default) = variable.split_once(":-").unwrap_or((variable, ""));
        expanded
            .extend([values.get(name).map(String::as_str).filter(|value| !value.is_empty()).unwrap_or(default), rest]);
    }
    expanded
}

/// The build file with each base replaced by its exact name.
pub fn with_exact_bases(build_file: &str, exact: &[(Base, String)]) -> String {
    let pinned = |(line, text): (usize, &str)| match exact.iter().find(|(base, _)| base.line == line) {
        Some((base, name)) => text.replacen(&format!(" {}", base.written), &format!(" {name}"), 1),
        None => text.to_owned(),
    };
    build_file.split_inclusive('\n').enumerate().map(pinned).collect()
}

impl Fetcher<'_> {
    /// Makes sure that the engine has an image, and returns its exact name. With `renew`, asks the registry first.
    pub fn obtain_image(&self, name: &str, pinned: Option<&Pin>, renew: bool) -> Result<Pin> {
        let engine = ContainerEngine::find()?;
        let wanted = pinned.map_or_else(|| name.to_owned(), Pin::to_string);
        let is_here = engine.has(self.runner, &wanted)?;
        if !is_here || (renew && !name.starts_with("localhost/")) {
            self.may_reach(&format!("docker://{wanted}"))?;
            let pulled = engine.pull(self.runner, &wanted);
            pulled.with_context(|| {
                format!(
                    "cannot get the image {wanted}{}",
                    if pinned.is_some() { "; `kiln update` pins it anew" } else { "" }
                )
            })?;
        }
        pinned.cloned().map_or_else(|| engine.exact_name(self.runner, name).map(Pin::Fixed), Ok)
    }
}

#[test]
fn bases_are_found_through_arguments_and_past_stages() {
    let file = "ARG ROOT=debian\nARG TAG\nFROM --platform=x ${ROOT}:${TAG:-12} AS Build\nRUN a \\\n from b\nFROM build\nfrom scratch\nFROM $ROOT\n";
    let names: Vec<String> =
        bases(file, &[("ROOT".to_owned(), "alpine".to_owned())].into()).into_iter().map(|base| base.name).collect();
    assert_eq!(names, ["alpine:12", "alpine"]);
}
