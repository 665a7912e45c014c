//! The kinds of node. Each is a function from its fields to an [`Action`], and runs nothing.
//!
//! A new kind is one file and one line in [`KINDS`].

mod alias;
mod bazel;
mod cc;
mod cmake;
mod copy;
mod dir;
mod download;
mod git;
mod image;
mod patch;
mod run;
mod template;
mod venv;
mod wheel;

use crate::expr::Evaluator;
use crate::model::plan::{Action, PROJECT, Plan, Source, split_result_path};
use crate::model::{Bytes, Pattern};
use crate::yaml::{Mistake, Yaml};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{Deserialize, Deserializer, Error};

pub struct Kind {
    pub name: &'static str,
    pub about: &'static str,
    pub source: Takes,
    /// It runs the user's commands, so the pipeline's `env` applies to it.
    pub runs_commands: bool,
    pub plan: fn(&Yaml, &mut Draft) -> Result<Action, Mistake>,
    pub schema: fn(&mut SchemaGenerator) -> Schema,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    Always,
    Maybe,
    Never,
}

macro_rules! kinds {
    ($($name:ident: $fields:ty, source $source:ident, $($commands:ident,)? $about:literal;)*) => {
        pub const KINDS: &[Kind] = &[$(Kind {
            name: stringify!($name),
            about: $about,
            source: Takes::$source,
            runs_commands: !stringify!($($commands)?).is_empty(),
            plan: $name::plan,
            schema: SchemaGenerator::subschema_for::<$fields>,
        }),*];
    };
}

kinds! {
    run: String, source Maybe, runs_commands, "A bash script that fills $out";
    git: git::Fields, source Never, "A checked-out commit";
    download: download::Fields, source Never, "An unpacked archive, or a file";
    dir: String, source Never, "A folder of yours";
    patch: patch::Fields, source Always, "The source with patches applied";
    cmake: cmake::Fields, source Always, runs_commands, "A CMake project's install tree";
    bazel: bazel::Fields, source Always, runs_commands, "Outputs of a Bazel build";
    cc: cc::Fields, source Maybe, runs_commands, "A program or library from C or C++ files";
    venv: venv::Fields, source Never, "A Python environment";
    copy: Vec<copy::Rule>, source Maybe, "A tree put together from others";
    template: Vec<template::Item>, source Never, "Files rendered with expressions";
    wheel: wheel::Fields, source Always, "A wheel of the source";
    image: image::Fields, source Always, "A container image built from the source";
    alias: String, source Never, "A link to another result";
}

/// The node so far. A kind may add to its `deps` and `inputs`.
pub struct Draft<'a> {
    pub name: &'a str,
    pub plan: Plan,
    pub evaluator: &'a Evaluator,
    pub surroundings: &'a dyn Surroundings,
}

/// What a kind may ask of the pipeline around it.
pub trait Surroundings {
    fn kind_of(&self, node: &str) -> Option<&'static str>;
    /// Each `wheel` node as it is declared, with its distribution's name unless an expression gives that.
    fn wheel_nodes(&self) -> Vec<(&str, Option<String>)>;
    /// A text file of the project, and whether it is executable.
    fn project_file(&self, path: &str) -> Result<(String, bool), Mistake>;
    /// A path as a plan holds it: relative to the project if it lies in it.
    fn relative(&self, path: &str) -> String;
}

impl Draft<'_> {
    /// A node's name, or a folder: anything with a `/` in it or a `.` in front.
    pub fn tree(&self, written: &str) -> Result<Source, Mistake> {
        match split_result_path(written) {
            Some((node, "")) => Ok(Source::Node(node.to_owned())),
            Some((node, _)) => Err(Mistake::unplaced("a tree is a whole result, not a folder in one")
                .help(format!("write `{node}`, and pick the folder with `dir` or `files`"))),
            None if written.contains('/') || written.starts_with('.') => {
                Ok(Source::Folder(self.surroundings.relative(written)))
            }
            None => self.evaluator.resolve_one(written).map(Source::Node),
        }
    }

    /// Makes files of the project part of the key, and returns their patterns as the plan holds them.
    fn add_inputs(&mut self, patterns: Vec<Glob>) -> Vec<String> {
        let patterns: Vec<String> = patterns.into_iter().map(|Glob(text)| self.surroundings.relative(&text)).collect();
        self.plan
            .inputs
            .extend(patterns.iter().filter(|text| !text.trim_start_matches('!').starts_with(PROJECT)).cloned());
        patterns
    }
}

/// A file pattern that is known to be well formed.
#[derive(JsonSchema)]
pub struct Glob(pub String);

impl<'de> Deserialize<'de> for Glob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        if text.is_empty() {
            return Err(D::Error::custom("a file pattern cannot be empty; `.` is the whole folder"));
        }
        if !Pattern::is_literal(&text) {
            Pattern::new(text.trim_start_matches('!')).map_err(D::Error::custom)?;
        }
        Ok(Glob(text))
    }
}

fn texts(patterns: Vec<Glob>) -> Vec<String> {
    patterns.into_iter().map(|Glob(text)| text).collect()
}

/// A path that stays inside the folder where it starts. The folder itself is the empty path.
#[derive(Default, JsonSchema)]
struct Inside(String);

impl<'de> Deserialize<'de> for Inside {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let inside = Bytes::normalized(text.as_bytes()).filter(|_| !text.starts_with('/') && !text.contains(PROJECT));
        inside
            .map(|path| Inside(path.to_string()))
            .ok_or_else(|| D::Error::custom("this must be a relative path that does not lead out by `..`"))
    }
}

/// Fails with `message` at `written` unless the condition holds.
fn require(condition: bool, written: &str, message: impl Into<String>) -> Result<(), Mistake> {
    if condition { Ok(()) } else { Err(Mistake::unplaced(message).near(written)) }
}
