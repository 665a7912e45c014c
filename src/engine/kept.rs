//! Runs a node's steps in its work folder, and skips those that the folder's memo vouches for.

use super::job::{Attempt, Job};
use super::memo::{MEMO, Memo, Remembered, is_kept, is_watched};
use super::site::Site;
use crate::disk;
use crate::exec::trace::{Trace, Use};
use crate::model::plan::{Action, Parallelism, Role, Source, Step};
use crate::model::{Digest, Entry, Tree};
use crate::workspace::{Captured, Stamp, WorkFolder};
use anyhow::Result;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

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
        let tree = source.as_ref().map(|source| &source.tree);
        self.findings.lock().unwrap().hints = tree.into_iter().flat_map(|tree| self.pitfalls(tree)).collect();
        let earlier = self.prepare_folder(&work, tree)?;
        let is_incremental = earlier.is_some();
        let memo = Mutex::new(earlier.unwrap_or_default());
        let copy = source
            .as_ref()
            .map(|source| work.place_source(source.digest, &source.tree, is_incremental, pass.engine.store))
            .transpose()?;
        if let Some(original) = plan.source.as_ref().and_then(|source| pass.original_of(source)) {
            self.job.log.point_at(&original, &work.source_path());
        }
        let site = self.site(&work.path, copy.as_ref().map(|copy| &*copy.path), is_watched(plan, settings))?;
        let outcome = self.fill(true, |out| self.run_all(&site, tree, &memo, out));

        let altered = copy.map(|copy| work.release_source(copy)).transpose()?.unwrap_or_default();
        let mut memo = memo.into_inner().unwrap();
        let remade = altered.iter().find(|path| memo.altered.binary_search(path).is_err());
        if let Some(path) = remade.filter(|_| is_incremental && node.kind == "run" && outcome.is_ok()) {
            // make has gone by the times, which in a clean run are all the same. Without a memo the next run is clean.
            self.job.log.note(&format!("it remade {path} of its source, which a clean run may not; running it clean"));
            return self.run_commands();
        }
        let altered_source = !altered.is_empty();
        if !is_incremental {
            memo.altered = altered;
        }
        if is_kept(plan, settings) && !outcome.as_ref().is_err_and(|error| error.is::<crate::workspace::HoldsSecret>())
        {
            if outcome.is_err() {
                self.check_undisturbed()?;
            }
            self.leave_memo(&work, memo, tree, altered_source)?;
        }
        self.findings.lock().unwrap().incremental = is_incremental;
        outcome
    }

    /// What often makes a build of other people's sources fail.
    fn pitfalls(&self, source: &Tree) -> impl Iterator<Item = String> + use<> {
        let Job { pass, node, plan, .. } = self.job;
        let wraps_all = |first: &&Entry| {
            source.entries().len() > 1 && source.below(&first.path).len() + 1 == source.entries().len()
        };
        let wrapper =
            source.entries().first().filter(wraps_all).filter(|_| matches!(plan.source, Some(Source::Node(_))));
        let has_space = node.kind == "run" && pass.engine.workspace.project().as_str().contains(' ');
        let of_wrapper = wrapper.map(|folder| {
            format!("its source holds only the folder {}; `strip: 1` drops that from a `download`", folder.path)
        });
        let of_space =
            has_space.then(|| "the project's path has a space, which many makefiles cannot cope with".to_owned());
        of_wrapper.into_iter().chain(of_space)
    }

    /// Leaves the work folder ready for a run, and returns its memo if that run is incremental.
    fn prepare_folder(&self, work: &WorkFolder, source: Option<&Tree>) -> Result<Option<Memo>> {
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
    fn leave_memo(&self, work: &WorkFolder, mut memo: Memo, source: Option<&Tree>, altered_source: bool) -> Result<()> {
        let Job { pass, id, plan, settings, scans, .. } = self.job;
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
        if is_watched(plan, settings) {
            (memo.inputs, memo.links) = (Tree::clone(scans.input_files()), pass.links(*id, source));
        }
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
