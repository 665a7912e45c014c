//! Runs one step of a plan: in the node's environment, on its job slots, under the tracer.

use super::job::{Attempt, Job};
use super::site::{LONGEST_ARGUMENT, Site};
use crate::exec::trace::{Bounds, Detail, Observer, Trace};
use crate::exec::{Command, Environment, Mode, find_in, missing_tool};
use crate::model::Map;
use crate::model::plan::{JOBS, Parallelism, Script, Step};
use crate::{disk, linux};
use anyhow::{Result, anyhow};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};

pub(super) const UNTRACEABLE: &str = "commands could not be traced";

impl Attempt<'_> {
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
    pub(super) fn run_step(&self, site: &Site, step: &Step, detail: Detail) -> (Result<()>, Trace) {
        let Job { pass, node, scans, visible, .. } = self.job;
        let workspace = pass.engine.workspace;
        let prepared = step
            .makes
            .iter()
            .try_for_each(|path| disk::remove(workspace.locate(path).as_ref()))
            .and_then(|()| self.command(site, step));
        let command = match prepared {
            // A compiler cache hides what its hits were made from, and knows less of that than kiln does.
            Ok(command) if self.traces() => command.env("CCACHE_DISABLE", "1").env("SCCACHE_RECACHE", "1"),
            Ok(command) => {
                self.findings.lock().unwrap().may_have_replaced_result = true;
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
            libraries: &site.libraries,
            detail,
        };
        let mut observer = Observer::new(&bounds, &pass.engine.host);
        observer.found_on_path(if step.script.is_some() { "bash" } else { &step.program }, &command.program);
        let mut outcome = self.runner.run(&command, Mode::Traced(&mut observer));
        let mut trace = observer.conclude();
        if let Some(what) = trace.obstruction.take().filter(|_| self.runner.check().is_ok()) {
            outcome = Err(anyhow!("{what}, which a traced program cannot do here; give the node `trace: false`"));
        }
        if let Some(path) = trace.vanished.take().filter(|_| outcome.is_ok()) {
            outcome = Err(anyhow!("{path} was removed while it ran, so what is there is not its whole result"));
        }
        if let Some((other, path)) = trace.missing_edge.take() {
            let fix = if pass.find(&other).is_some() {
                format!("add `{other}` to its `deps`")
            } else {
                "no node of this pipeline makes that".to_owned()
            };
            outcome = Err(anyhow!("it opened {path}, but does not depend on `{other}`; {fix}"));
        }
        let secrets = self.secrets();
        let holds_secret = |text: &[u8]| secrets.iter().any(|secret| memchr::memmem::find(text, secret).is_some());
        let names_secret = || {
            trace.facts.iter().any(|fact| holds_secret(&disk::seal(&fact.probe)))
                || trace.commands.paths.iter().any(|path| holds_secret(path))
        };
        if !secrets.is_empty() && names_secret() {
            trace.uncacheable = Some("it used a secret in a file's name".to_owned());
        }
        let mut findings = self.findings.lock().unwrap();
        findings.facts.extend(trace.facts.iter().cloned());
        findings.hints.extend(trace.refusals.drain(..).map(|refusal| format!("kiln refused {refusal}")));
        findings.may_have_replaced_result |= trace.replaced_result;
        findings.litter = findings.litter.take().or(trace.litter.take());
        findings.uncacheable = findings.uncacheable.take().or(trace.uncacheable.take());
        (outcome, trace)
    }
}
