//! Tests of the real binary, with real tools, each in a temporary folder of its own. `scripts/test` gets the tools.

mod harness;
mod relay;
mod servers;
mod services;

mod archives;
mod bazel;
mod cache;
mod cc;
mod cmake;
mod commands;
mod containers;
mod copy;
mod docs;
mod expressions;
mod git;
mod histories;
mod keys;
mod mistakes;
mod nginx;
mod ovtf;
mod packed;
mod patches;
mod processes;
mod python;
mod recipes;
mod relocation;
mod report;
mod restores;
mod scheduling;
mod secrets;
mod shared_cache;
mod tracing;
mod wheel;
mod workers;
mod working;
