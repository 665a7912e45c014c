//! Runs one step of a plan: in the node's environment, on its job slots, under the tracer.

use super::job::{Attempt, Job};
use crate::exec::container::{self, ContainerEngine};
use crate::exec::trace::{Bounds, Observer, SEARCH_MARKER, Trace};
use crate::exec::{Command, Environment, Mode, find_in, missing_tool};
use crate::model::plan::{JOBS, Parallelism, Role, Script, Step};
use crate::model::{Bytes, Digest, Map};
use crate::store::Area;
use crate::workspace::elf;
use crate::{disk, linux, parallel};
use anyhow::{Result, anyhow};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

pub(super) const UNTRACEABLE: &str = "commands could not be traced";

/// The kernel takes no longer argument or variable than twice this.
const LONGEST_ARGUMENT: usize = 64 << 10;

/// Where a node's commands run.
pub(super) struct Site {
    pub work: PathBuf,
    /// Where a step starts unless it says otherwise.
    pub start: PathBuf,
    pub environment: Environment,
    pub is_kept: bool,
    /// Its `caches`, held against collection.
    pub caches: Vec<(PathBuf, std::fs::File)>,
}

impl Attempt<'_> {
    pub(super) fn site(&self, work: &Path, source_copy: Option<&Path>, is_kept: bool) -> Result<Site> {
        let Job { pass, node, settings, .. } = self.job;
        let engine = pass.engine;
        let mut caches = Vec::new();
        for cache in settings.caches.iter().filter(|_| !node.always_runs) {
            let within = Bytes::normalized(&cache.as_bytes()[2..]).unwrap_or_default();
            let kept = engine.store.kept_folder(Area::Downloads, &Digest::of(&within).to_string()[..32])?;
            let link = within.under(&work.join("home"));
            disk::remove(&link)?;
            disk::with_parents(&link, || fs_err::os::unix::fs::symlink(&kept.0, &link))?;
            caches.push(kept);
        }
        let start = source_copy.unwrap_or(engine.workspace.project().as_std_path()).to_owned();
        Ok(Site { work: work.to_owned(), start, environment: self.environment(work), is_kept, caches })
    }

    pub(super) fn has_network(&self) -> bool {
        self.job.plan.network && !self.job.pass.engine.options.offline
    }

    fn environment(&self, work: &Path) -> Environment {
        let Job { pass, node, plan, settings, visible, .. } = self.job;
        let (engine, workspace) = (pass.engine, pass.engine.workspace);
        let joined = |folders: &mut dyn Iterator<Item = PathBuf>| {
            folders.map(PathBuf::into_os_string).collect::<Vec<OsString>>().join(":".as_ref())
        };
        let is_callers = node.always_runs && plan.container.is_none();
        let mut environment = if is_callers { Environment::inherited() } else { Environment::clean() };
        if !is_callers {
            environment.set("HOME", work.join("home"));
            environment.set("TMPDIR", work.join("tmp"));
            environment.set(
                "GIT_CEILING_DIRECTORIES",
                joined(
                    &mut [workspace.own("work"), workspace.own("scratch"), workspace.project().join("out").into()]
                        .into_iter(),
                ),
            );
            environment.0.extend(
                Environment::proxies().filter(|_| self.has_network()).map(|(name, value)| (name.into(), value.into())),
            );
            let taken = plan.pass_env.iter().chain(&settings.secrets).filter(|name| *name != "PATH");
            environment.0.extend(taken.filter_map(|name| Some((name.into(), std::env::var_os(name)?))));
        }
        if plan.container.is_some() {
            Environment::certificates().for_each(|(name, _)| drop(environment.0.remove(&name)));
        } else if !is_callers {
            environment.set(
                "PATH",
                joined(
                    &mut [workspace.own(SEARCH_MARKER)].into_iter().chain(engine.host.search_path().iter().cloned()),
                ),
            );
        }
        // Last to first, since each goes in front of the others.
        let has_room = visible.len() * (workspace.project().as_str().len() + 32) < LONGEST_ARGUMENT;
        for &dep in visible.iter().rev() {
            let (folder, layout) = (workspace.result_folder(&pass.graph[dep].name), pass.layout(dep));
            if let Some(engine) =
                (is_callers && pass.graph[dep].kind == "image").then(ContainerEngine::find).and_then(Result::ok)
            {
                environment.set(container::CHOICE, engine.program());
            }
            if layout.has_bin {
                environment.add("PATH", folder.join("bin"));
            }
            // A configure script looks nowhere else, and would take the system's copy without a word.
            if node.kind == "run" {
                layout.has_include.then(|| environment.add("CPATH", folder.join("include")));
                let holds_libraries =
                    |name: &&str| layout.libraries.iter().any(|path| path.split('/').next() == Some(name));
                ["lib64", "lib"]
                    .into_iter()
                    .filter(holds_libraries)
                    .for_each(|name| environment.add("LIBRARY_PATH", folder.join(name)));
            }
            layout.pkg_config.iter().rev().for_each(|within| environment.add("PKG_CONFIG_PATH", folder.join(within)));
            if pass.graph[dep].alias_of.is_none() && (has_room || layout.has_folders) {
                environment.add("CMAKE_PREFIX_PATH", folder);
            }
            if pass.node(dep).exports_digest.is_some() {
                pass.node(dep)
                    .settings()
                    .exports
                    .iter()
                    .for_each(|(name, value)| environment.add(name, workspace.locate(value)));
            }
        }
        plan.env.iter().for_each(|(name, value)| environment.add(name, workspace.locate(value)));
        environment.set("out", workspace.result_folder(&node.name));
        environment.set("KILN_WORK", work);
        environment.set("KILN_JOBS", self.job.grant.limit().to_string());
        environment
    }

    /// The step's slots, as variables. Returns the count for a tool that takes one.
    pub(super) fn share_slots(&self, step: &Step, environment: &mut Environment) -> Result<usize> {
        let (grant, settings) = (self.job.grant, &self.job.settings);
        let is_counted = match step.parallelism {
            Parallelism::Counted => true,
            Parallelism::Ninja => !self.ninja_joins(environment)?,
            Parallelism::JobServer | Parallelism::Alongside => false,
        };
        let count = if is_counted { grant.widen() } else { grant.reserved() };
        if is_counted || settings.jobs.is_some() {
            environment.set("KILN_JOBS", count.to_string());
            if step.parallelism == Parallelism::Ninja {
                environment.set("CMAKE_BUILD_PARALLEL_LEVEL", count.to_string());
            }
        }
        if step.parallelism != Parallelism::Alongside
            && environment.get("MAKEFLAGS").is_none()
            && self.job.plan.container.is_none()
        {
            // What is reserved is the command's to use, so make may take it as it would take tokens.
            environment.set(
                "MAKEFLAGS",
                if count > 1 {
                    format!("-j{count}")
                } else if is_counted {
                    return Ok(count);
                } else {
                    grant.open_job_server()?
                },
            );
        }
        Ok(count)
    }

    /// ninja has joined job servers since 1.13.
    fn ninja_joins(&self, environment: &Environment) -> Result<bool> {
        static ASKED: LazyLock<Mutex<Map<PathBuf, bool>>> = LazyLock::new(Mutex::default);
        let ninja = find_in(environment.search_path(), "ninja").ok_or_else(|| missing_tool("ninja"))?;
        if let Some(joins) = ASKED.lock().unwrap().get(&ninja) {
            return Ok(*joins);
        }
        let answer = linux::ask(std::process::Command::new(&ninja).arg("--version").env_clear().envs(&environment.0))?;
        let version = String::from_utf8_lossy(&answer.stdout);
        let joins = version.trim().split('.').map_while(|part| part.parse::<u32>().ok()).ge([1, 13]);
        ASKED.lock().unwrap().insert(ninja, joins);
        Ok(joins)
    }

    /// A script's text, with its values put in the environment.
    pub(super) fn script_text(&self, script: &Script, environment: &mut Environment) -> String {
        let workspace = self.job.pass.engine.workspace;
        script
            .values
            .iter()
            .enumerate()
            .for_each(|(index, value)| environment.set(Script::variable(index), workspace.locate(value)));
        workspace.locate(&script.text)
    }

    fn command(&self, site: &Site, step: &Step) -> Result<Command> {
        let workspace = self.job.pass.engine.workspace;
        let mut environment = site.environment.clone();
        step.env.iter().for_each(|(name, value)| environment.set(name, value));
        if let Some(tool) = step.tools.iter().find(|tool| find_in(environment.search_path(), tool).is_none()) {
            Command::new(&step.program, environment, &site.start)?;
            return Err(missing_tool(tool));
        }
        let count = self.share_slots(step, &mut environment)?.to_string();
        let folder = step.folder.as_ref().map_or(site.start.clone(), |folder| workspace.locate(folder).into());
        let command = match &step.script {
            None => Command::new(&workspace.locate(&step.program), environment, &folder)?,
            Some(script) => {
                let text = self.script_text(script, &mut environment);
                let bash = Command::new("bash", environment, &folder)?.args(["-euo", "pipefail"]);
                if text.len() < LONGEST_ARGUMENT {
                    bash.args(["-c", &text, &self.job.node.name])
                } else {
                    fs_err::write(site.work.join("script"), text)?;
                    bash.args([site.work.join("script")])
                }
            }
        };
        Ok(command
            .labelled(&step.label)
            .args(step.args.iter().map(|argument| workspace.locate(argument).replace(JOBS, &count))))
    }

    /// Whether commands run under the tracer. Notes what it means for the record if they do not.
    pub(super) fn traces(&self) -> bool {
        let Job { pass, id, node, plan, .. } = self.job;
        if node.always_runs || plan.container.is_some() {
            return false;
        } else if pass.is_untraced(*id) {
            self.findings.lock().unwrap().untraced = true;
            return false;
        }
        let Some(why) = linux::why_not_traceable() else { return true };
        let note = || {
            format!(
                "commands cannot be traced here ({why}), so their results are not cached; --no-trace caches them on what they declare"
            )
        };
        pass.engine.said_untraceable.call_once(|| pass.engine.listener.note(None, &note()));
        self.spoil(UNTRACEABLE.to_owned());
        false
    }

    /// The trace is good even if the step failed. Its facts are also added to the attempt's findings.
    pub(super) fn run_step(&self, site: &Site, step: &Step) -> (Result<()>, Trace) {
        let Job { pass, node, scans, visible, .. } = self.job;
        let workspace = pass.engine.workspace;
        let prepared = step
            .makes
            .iter()
            .try_for_each(|path| disk::remove(workspace.locate(path).as_ref()))
            .and_then(|()| self.command(site, step));
        let command = match prepared {
            Ok(command) if self.traces() => command,
            Ok(command) => {
                return (
                    self.runner.run(&command, if node.always_runs { Mode::Free } else { Mode::Untraced }),
                    Trace::default(),
                );
            }
            Err(error) => return (Err(error), Trace::default()),
        };
        let bounds = Bounds {
            node: &node.name,
            project: workspace.project().as_str().as_bytes(),
            cache: workspace.cache().join("v1").as_path().into(),
            work: site.work.as_path().into(),
            kept: site.caches.iter().map(|(path, _)| path.as_path().into()).collect(),
            visible: visible.iter().map(|&dep| pass.graph[dep].name.as_str()).collect(),
            is_node: &|name| pass.find(name).is_some(),
            inputs: scans.input_files(),
            sources: pass.source_folders(),
            network: self.has_network(),
            is_incremental: site.is_kept,
        };
        let mut observer = Observer::new(&bounds, &pass.engine.host);
        observer.found_on_path(if step.script.is_some() { "bash" } else { &step.program }, &command.program);
        let mut outcome = self.runner.run(&command, Mode::Traced(&mut observer));
        let mut trace = observer.conclude(step.role != Role::Remembered);
        if let Some((other, path)) = trace.missing_edge.take() {
            let fix = if pass.find(&other).is_some() {
                format!("add `{other}` to its `deps`")
            } else {
                "no node of this pipeline makes that".to_owned()
            };
            outcome = Err(anyhow!("it opened {path}, but does not depend on `{other}`; {fix}"));
        }
        let secrets = self.secrets();
        let names_secret = |fact: &crate::model::Fact| {
            secrets.iter().any(|secret| memchr::memmem::find(fact.probe.to_string().as_bytes(), secret).is_some())
        };
        if !secrets.is_empty() && trace.facts.iter().any(names_secret) {
            trace.uncacheable = Some("it used a secret in a file's name".to_owned());
        }
        let mut findings = self.findings.lock().unwrap();
        findings.facts.extend(trace.facts.iter().cloned());
        findings.hints.extend(trace.refusals.drain(..).map(|refusal| format!("kiln refused {refusal}")));
        findings.litter = findings.litter.take().or(trace.litter.take());
        findings.uncacheable = findings.uncacheable.take().or(trace.uncacheable.take());
        (outcome, trace)
    }

    pub(super) fn set_rpath(&self, site: &Site, file: &Path, rpath: &str) -> Result<()> {
        let args = vec!["--set-rpath".to_owned(), rpath.to_owned(), file.to_string_lossy().into_owned()];
        self.run_step(
            site,
            &Step {
                label: "patchelf".to_owned(),
                program: "patchelf".to_owned(),
                args,
                role: Role::Collect,
                ..Step::default()
            },
        )
        .0
    }

    /// Rewrites RPATH entries that lead into results, so that they start at `$ORIGIN`.
    pub(super) fn relativize_rpaths(&self, site: &Site, out: &Path) -> Result<()> {
        let results = out.parent().expect("a result is in out/");
        let files: Vec<_> =
            walkdir::WalkDir::new(out).into_iter().flatten().filter(|entry| entry.file_type().is_file()).collect();
        let linkages: Vec<_> = parallel::map(&files, parallel::MANY, |entry| elf::linkage_of(entry.path()));
        for (entry, linkage) in files.iter().zip(linkages) {
            let Some(linkage) = linkage else { continue };
            let relative = |path: &String| match Path::new(path).strip_prefix(results) {
                Ok(within) if !within.starts_with(".kiln") => {
                    format!("$ORIGIN/{}{}", "../".repeat(entry.depth()), within.display())
                }
                _ => path.clone(),
            };
            let paths: Vec<String> = linkage.search_paths.iter().map(relative).collect();
            if paths == linkage.search_paths {
                continue;
            } else if find_in(site.environment.search_path(), "patchelf").is_none() {
                self.job.log.note(&format!("its RPATHs stay absolute: {}", missing_tool("patchelf")));
                break;
            }
            fs_err::set_permissions(
                entry.path(),
                std::os::unix::fs::PermissionsExt::from_mode(crate::workspace::Stat::of(entry.path())?.kind.mode()),
            )?;
            self.set_rpath(site, entry.path(), &paths.join(":"))?;
        }
        Ok(())
    }
}
