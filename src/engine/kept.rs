//! Runs a node's steps in its work folder, and decides whether what the last run left there can be trusted.
//!
//! | what changed | the folder |
//! |---|---|
//! | files of the source or a dependency | is kept; only those files are written |
//! | something that a remembered step read | is kept, and that step runs again |
//! | the host, an undeclared file, or a path that was looked for in vain | is wiped: the inner build would not notice |

use super::describe::Scans;
use super::job::{Attempt, Job};
use super::pass::Pass;
use super::steps::Site;
use crate::disk;
use crate::exec::trace::{Trace, Use};
use crate::model::plan::{Action, Commands, Keep, Parallelism, Plan, Role, Settings, Step};
use crate::model::{Bytes, Digest, Fact, Item, NodeId, Probe, Tree};
use crate::workspace::{Captured, Stamp, WorkFolder};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The memo's name among the folder's books. It is absent while a run is under way, so a kill voids the folder.
pub(super) const MEMO: &str = "memo";

/// What the runs in a work folder have used, all together.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Memo {
    configuration: Digest,
    /// Why the folder cannot be trusted.
    pub void: Option<String>,
    is_untraced: bool,
    /// Of the steps that run every time. An incremental run reads only part of what a clean one does.
    facts: Vec<Fact>,
    misses: Vec<Use>,
    steps: BTreeMap<String, Remembered>,
    inputs: Tree,
    ended: i64,
}

#[derive(Serialize, Deserialize)]
struct Remembered {
    step: Digest,
    facts: Vec<Fact>,
    uses: Vec<Use>,
}

/// What to do with a node's work folders.
pub(super) struct Verdict {
    /// The parked folder is the one to use, or the one to give up.
    swaps: bool,
    /// `None` for a clean run.
    memo: Option<Memo>,
    pub words: String,
}

pub(super) fn is_kept(plan: &Plan, settings: &Settings) -> bool {
    let by_default = match &plan.action {
        Action::Commands(commands) => commands.keep != Keep::OnRequest,
        Action::Compile(_) => true,
        _ => return false,
    };
    settings.incremental.unwrap_or(by_default)
}

impl Pass<'_> {
    /// All that a folder's contents follow from, but for the files that go in.
    fn configuration(&self, id: NodeId, plan: &Plan) -> Digest {
        let action = match &plan.action {
            Action::Commands(commands) => Action::Commands(Commands {
                steps: commands.steps.iter().filter(|step| step.role != Role::Collect).cloned().collect(),
                ..commands.clone()
            }),
            // Each of its steps is remembered with its own arguments.
            _ => Action::Import,
        };
        let visible: Vec<_> =
            self.visible_to(id).into_iter().map(|dep| (&self.graph[dep].name, self.node(dep).exports_digest)).collect();
        let passed: Vec<_> = plan.pass_env.iter().map(std::env::var_os).collect();
        let settings = (
            action,
            &plan.env,
            &plan.container,
            plan.source.is_some(),
            visible,
            passed,
            self.engine.workspace.project(),
        );
        Digest::of(
            crate::model::secrets::strip_credentials(
                &serde_json::to_string(&settings).expect("plans have only text keys"),
            )
            .as_bytes(),
        )
    }

    /// Changes nothing. The node's dependencies should be in `out/`.
    pub(super) fn judge_folder(&self, id: NodeId, plan: &Plan, scans: &Scans, source: Option<&Tree>) -> Verdict {
        let (workspace, name) = (self.engine.workspace, &self.graph[id].name);
        let configuration = self.configuration(id, plan);
        let clean = |swaps, why: &str| Verdict { swaps, memo: None, words: format!("clean ({why})") };
        let (swaps, memo) = match workspace.work_folder(name).read::<Memo>(MEMO) {
            Some(current) if current.configuration == configuration => (false, current),
            current => match workspace.parked_folder(name).read::<Memo>(MEMO) {
                Some(parked) if parked.configuration == configuration => (true, parked),
                _ if current.is_some() => return clean(true, "its configuration is new"),
                _ => return clean(false, "no work folder yet"),
            },
        };
        match self.objection(id, &memo, scans, source) {
            Some(why) => clean(swaps, &why),
            None => Verdict { swaps, memo: Some(memo), words: "incremental".to_owned() },
        }
    }

    fn objection(&self, id: NodeId, memo: &Memo, scans: &Scans, source: Option<&Tree>) -> Option<String> {
        let engine = self.engine;
        if engine.options.force.contains(&id) {
            return Some("it is forced".to_owned());
        } else if memo.void.is_some() {
            return memo.void.clone();
        }
        // Without a trace, only a node that asks for it takes the risk, and never for a traced record.
        let node = self.node(id);
        let takes_the_risk = || {
            node.settings().incremental == Some(true)
                && (self.is_untraced(id) || node.always_runs || node.plan().container.is_some())
        };
        if memo.is_untraced && !takes_the_risk() {
            return Some("its last run was not traced".to_owned());
        }
        let about_host = memo.steps.values().flat_map(|step| &step.facts).filter(|fact| fact.probe.is_about_host());
        let mut facts: Vec<Fact> = memo.facts.iter().chain(about_host).cloned().collect();
        facts.sort_unstable();
        facts.dedup();
        if let Some((fact, now)) = engine.host.broken(&facts).first() {
            return Some(engine.host.describe(fact, *now));
        }
        let source_copy = format!("out/.kiln/work/{}/src", self.graph[id].name);
        let in_source = |used: &Use| {
            used.fact.probe.path().and_then(|path| Bytes::inside(source_copy.as_bytes(), path)).map(Bytes::from)
        };
        // The copy is not up to date yet, so the tree that is to go there is asked instead.
        let is_there =
            |path: &Bytes| source.is_some_and(|tree| tree.get(path).is_some() || tree.first_link_on(path).is_some());
        let elsewhere: Vec<Use> = memo.misses.iter().filter(|used| in_source(used).is_none()).cloned().collect();
        let appeared = memo.misses.iter().filter_map(in_source).find(is_there).map(Probe::Path);
        if let Some(probe) =
            appeared.or_else(|| Use::first_broken(&elsewhere, &engine.host).map(|(fact, _)| fact.probe.clone()))
        {
            return Some(format!("{probe} appeared where the build had looked for it in vain"));
        }
        // Unlike the source copy, the project's own files keep whatever times they were given.
        let inputs = scans.input_files();
        let looks_old = |path: &&Bytes| {
            matches!(inputs.get(path), Some(Item::File(_)))
                && engine.workspace.stat(path.as_path(), true).is_ok_and(|stat| stat.stamp.modified <= memo.ended)
        };
        let goes_by_times = !matches!(node.kind.as_str(), "cc" | "bazel");
        let old = inputs.changes_from(&memo.inputs).map(|(path, _)| path).filter(|_| goes_by_times).find(looks_old);
        old.map(|path| format!("{path} changed without getting a newer time"))
    }
}

impl Attempt<'_> {
    pub(super) fn run_commands(&self) -> Result<Captured> {
        let Job { pass, node, plan, settings, .. } = self.job;
        let workspace = pass.engine.workspace;
        let source = self.source()?;
        if source.is_none() && !is_kept(plan, settings) && node.kind == "run" {
            self.job.announce(None);
            let scratch = workspace.scratch()?;
            let outcome = self
                .fill(true, |out| self.run_all(&self.site(&scratch.path, None, false)?, None, &Mutex::default(), out));
            if outcome.is_err() {
                let _ = scratch.keep_for(&node.name);
            }
            return outcome;
        }

        let work = workspace.work_folder(&node.name);
        let earlier = self.prepare_folder(&work, source.as_ref().map(|source| &source.tree))?;
        let is_incremental = earlier.is_some();
        let memo = Mutex::new(earlier.unwrap_or_default());
        let copy = source
            .as_ref()
            .map(|source| work.place_source(source.digest, &source.tree, is_incremental, pass.engine.store))
            .transpose()?;
        if let Some(original) = plan.source.as_ref().and_then(|source| pass.original_of(source)) {
            self.job.log.point_at(&original, &work.source_path());
        }
        let is_watched = is_kept(plan, settings)
            && !matches!(&plan.action, Action::Commands(commands) if commands.keep == Keep::ByContent);
        let site = self.site(&work.path, copy.as_ref().map(|copy| &*copy.path), is_watched)?;
        let outcome =
            self.fill(true, |out| self.run_all(&site, source.as_ref().map(|source| &source.tree), &memo, out));

        let altered_source = copy.map(|copy| work.release_source(copy)).transpose()?.unwrap_or(false);
        if is_kept(plan, settings) && !outcome.as_ref().is_err_and(|error| error.is::<crate::workspace::HoldsSecret>())
        {
            if outcome.is_err() {
                self.check_undisturbed()?;
            }
            self.leave_memo(&work, memo.into_inner().unwrap(), altered_source)?;
        }
        self.findings.lock().unwrap().incremental = is_incremental;
        outcome
    }

    /// Leaves the work folder ready for a run, and returns its memo if that run is incremental.
    pub(super) fn prepare_folder(&self, work: &WorkFolder, source: Option<&Tree>) -> Result<Option<Memo>> {
        let Job { pass, id, plan, settings, scans, .. } = self.job;
        let verdict = is_kept(plan, settings).then(|| pass.judge_folder(*id, plan, scans, source));
        self.job.announce(verdict.as_ref().map(|verdict| verdict.words.as_str()));
        if verdict.as_ref().is_some_and(|verdict| verdict.swaps) {
            work.swap()?;
        }
        work.forget(MEMO)?;
        let memo = verdict.and_then(|verdict| verdict.memo);
        if memo.is_some() {
            work.reuse()?
        } else {
            work.wipe(source.is_some())?
        }
        Ok(memo)
    }

    /// Also joins this run's facts with the folder's earlier ones.
    fn leave_memo(&self, work: &WorkFolder, mut memo: Memo, altered_source: bool) -> Result<()> {
        let Job { pass, id, plan, scans, .. } = self.job;
        let is_traced = self.traces();
        let mut findings = self.findings.lock().unwrap();
        memo.facts.sort_unstable();
        memo.facts.dedup();
        memo.misses.sort_unstable();
        memo.misses.dedup();
        findings.facts.extend(memo.facts.iter().chain(memo.steps.values().flat_map(|step| &step.facts)).cloned());
        if altered_source {
            // The next run starts from the original files, so whatever altered them must run again.
            memo.facts.extend(std::mem::take(&mut memo.steps).into_values().flat_map(|step| step.facts));
        }
        memo.void = findings
            .uncacheable
            .as_ref()
            .map(|why| format!("its last run could not be trusted: {}", crate::model::secrets::mask(why)));
        if memo.void.is_some() {
            (memo.facts, memo.steps) = Default::default();
        }
        (memo.configuration, memo.is_untraced, memo.ended) = (pass.configuration(*id, plan), !is_traced, Stamp::now());
        memo.inputs = Tree::clone(scans.input_files());
        work.write(MEMO, &memo)
    }

    fn run_all(&self, site: &Site, source: Option<&Tree>, memo: &Mutex<Memo>, out: &Path) -> Result<()> {
        let compiled;
        let commands = match &self.job.plan.action {
            Action::Commands(commands) if self.job.plan.container.is_some() => {
                return self.run_in_container(site, &commands.steps[0]);
            }
            Action::Commands(commands) => commands,
            Action::Compile(compile) => {
                compiled = self.compile_steps(compile, site, source, out)?;
                &compiled
            }
            _ => unreachable!("only these have steps"),
        };
        for (name, text) in &commands.files {
            // An unchanged file keeps its time, or the inner build would configure again.
            if std::fs::read_to_string(site.work.join(name)).ok().as_ref() != Some(text) {
                fs_err::write(site.work.join(name), text)?;
            }
        }
        let labels: crate::model::Set<&str> = commands.steps.iter().map(|step| step.label.as_str()).collect();
        memo.lock().unwrap().steps.retain(|label, _| labels.contains(label.as_str()));
        let cache_sizes: u64 = site.caches.iter().map(|(path, _)| disk::size(path)).sum();
        let mut stages = commands
            .steps
            .chunk_by(|a, b| a.parallelism == Parallelism::Alongside && b.parallelism == Parallelism::Alongside);
        let outcome = stages.try_for_each(|stage| self.run_stage(stage, |step| self.run_remembering(site, step, memo)));
        self.job
            .pass
            .engine
            .store
            .grew_by(site.caches.iter().map(|(path, _)| disk::size(path)).sum::<u64>().saturating_sub(cache_sizes));
        outcome?;
        if commands.relative_rpaths { self.relativize_rpaths(site, out) } else { Ok(()) }
    }

    /// Runs steps side by side, on as many slots as are free at each moment.
    fn run_stage(&self, steps: &[Step], run: impl Fn(&Step) -> Result<()> + Sync) -> Result<()> {
        let (grant, next) = (self.job.grant, AtomicUsize::new(0));
        let reserved = grant.reserved();
        let work = |needs_slot: bool| {
            while next.load(Ordering::SeqCst) < steps.len() {
                if needs_slot && !grant.try_take_one() {
                    std::thread::sleep(std::time::Duration::from_millis(5));
                    continue;
                }
                let outcome = steps.get(next.fetch_add(1, Ordering::SeqCst)).map_or(Ok(()), &run);
                if needs_slot {
                    grant.release_one();
                }
                outcome.inspect_err(|_| next.store(steps.len(), Ordering::SeqCst))?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..grant.limit().min(steps.len()))
                .map(|number| scope.spawn(move || work(number >= reserved)))
                .collect();
            let own = work(false);
            helpers.into_iter().map(|helper| helper.join().expect("a step does not panic")).fold(own, Result::and)
        })
    }

    fn run_remembering(&self, site: &Site, step: &Step, memo: &Mutex<Memo>) -> Result<()> {
        let (host, workspace) = (&self.job.pass.engine.host, self.job.pass.engine.workspace);
        if step.role != Role::Remembered || !site.is_kept {
            let (outcome, Trace { facts, uses, .. }) = self.run_step(site, step);
            // What a collecting step used is used again by every run, and leaves nothing in the folder.
            if step.role != Role::Collect {
                let mut memo = memo.lock().unwrap();
                memo.facts.extend(facts);
                memo.misses.extend(uses.into_iter().filter(|used| used.fact.seen == crate::model::Seen::Absent));
            }
            return outcome;
        }
        let digest = Digest::of(&serde_json::to_vec(step)?);
        let earlier = memo.lock().unwrap().steps.remove(&step.label).filter(|earlier| earlier.step == digest);
        let is_made = || step.makes.iter().all(|path| Path::new(&workspace.locate(path)).exists());
        if let Some(earlier) = earlier.filter(|_| is_made()) {
            let broken = host
                .broken(&earlier.facts)
                .first()
                .copied()
                .or_else(|| Use::first_broken(&earlier.uses, host))
                .map(|(fact, now)| host.describe(fact, now));
            match broken {
                Some(why) => self.job.log.say(&format!("kiln: {} runs again, as {why}", step.label))?,
                None => {
                    memo.lock().unwrap().steps.insert(step.label.clone(), earlier);
                    return Ok(());
                }
            }
        }
        let (outcome, Trace { facts, uses, .. }) = self.run_step(site, step);
        if outcome.is_ok() && self.traces() {
            memo.lock().unwrap().steps.insert(step.label.clone(), Remembered { step: digest, facts, uses });
        }
        outcome
    }
}
