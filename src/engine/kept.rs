//! Runs a node's steps in its work folder, in as many rounds as the folder's history demands.

use super::job::{Attempt, Job};
use super::memo::{MEMO, Memo, is_kept};
use super::site::Site;
use crate::action::{Ending, Files, Ruling, SetAside};
use crate::disk;
use crate::exec::trace::Detail;
use crate::model::plan::{Action, Commands, Parallelism, Role, Source, Step};
use crate::model::{Digest, Entry, Tree, distinct};
use crate::workspace::{Captured, HoldsSecret, Stamp, WorkFolder, scrub};
use anyhow::Result;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Each round mends one link in a chain of edges that the build does not know. After these, the node runs from clean.
const MOST_ROUNDS: usize = 6;

/// What a round in a kept and traced work folder goes by.
struct Followed<'a> {
    memo: Mutex<Memo>,
    files: Files<'a>,
    is_clean: bool,
    /// Set by a step that finds the folder to be of no further use.
    objection: Mutex<Option<String>>,
}

/// How a round ends.
enum Next {
    Done(Result<Captured>),
    Again(Box<Memo>, String),
    Clean(String),
}

impl Attempt<'_> {
    pub(super) fn run_commands(&self) -> Result<Captured> {
        let Job { pass, node, plan, settings, log, .. } = self.job;
        let workspace = pass.engine.workspace;
        let source = self.source()?;
        if source.is_none() && !is_kept(plan, settings) && node.kind == "run" {
            self.job.announce(None);
            let (scratch, began) = (workspace.scratch()?, Stamp::now());
            let site = self.site(&scratch.path, None)?;
            let outcome = self.fill(true, |out| self.run_all(&site, None, None, out).map(drop));
            self.scrub(&site, began)?;
            if outcome.is_err() {
                let _ = scratch.keep_for(&node.name);
            }
            return outcome;
        }

        let work = workspace.work_folder(&node.name);
        let tree = source.as_ref().map(|source| &source.tree);
        self.findings.lock().unwrap().hints = tree.into_iter().flat_map(|tree| self.pitfalls(tree)).collect();
        let (mut memo, mut rounds) = (self.prepare_folder(&work, tree)?, 0);
        loop {
            rounds += 1;
            match self.run_round(&work, source.as_ref(), memo.take())? {
                Next::Done(outcome) => return outcome,
                Next::Again(kept, why) if rounds < MOST_ROUNDS => {
                    log.say(&format!("kiln: building again what the build took for up to date: {why}"))?;
                    work.reuse()?;
                    memo = Some(*kept);
                }
                Next::Again(_, why) | Next::Clean(why) => {
                    log.note(&format!("{why}; running it clean"));
                    work.wipe(source.is_some())?;
                }
            }
        }
    }

    /// `earlier` is the folder's memo, unless it is empty.
    fn run_round(&self, work: &WorkFolder, source: Option<&Captured>, earlier: Option<Memo>) -> Result<Next> {
        let Job { pass, id, node, plan, settings, .. } = self.job;
        let (engine, tree, is_clean) = (pass.engine, source.map(|source| &source.tree), earlier.is_none());
        let place = |source: &Captured| work.place_source(source.digest, &source.tree, !is_clean, engine.store);
        let copy = source.map(place).transpose()?;
        if let Some(original) = plan.source.as_ref().and_then(|source| pass.original_of(source)) {
            self.job.log.point_at(&original, &work.source_path());
        }
        let site = self.site(&work.path, copy.as_ref().map(|copy| &*copy.path))?;
        let memo = Mutex::new(earlier.unwrap_or_default());
        let followed = Followed { memo, files: pass.files(*id, tree), is_clean, objection: Mutex::default() };
        let is_followed = is_kept(plan, settings) && self.traces();

        let (filling, began) = (engine.workspace.begin(&node.name)?, Stamp::now());
        let ruling = self.run_all(&site, tree, is_followed.then_some(&followed), filling.path());
        self.scrub(&site, began)?;
        let altered = copy.map(|copy| work.release_source(copy)).transpose()?.unwrap_or_default();
        let mut memo = followed.memo.into_inner().unwrap();
        if !altered.is_empty() {
            memo.history.distrust_steps();
        }
        let remade = altered.iter().find(|path| !is_clean && memo.altered.binary_search(path).is_err());
        let outcome = match (ruling, remade) {
            (Ok(Ruling::Clean(why)), _) => return Ok(Next::Clean(why)),
            // make has gone by the times, which in a clean run are all the same.
            (Ok(_), Some(path)) => {
                return Ok(Next::Clean(format!("it remade {path} of its source, which a clean run may not")));
            }
            (Ok(Ruling::Again(why)), _) => return Ok(Next::Again(memo.into(), why)),
            (Ok(Ruling::Stands), _) => self.capture(filling, true),
            (Err(error), _) => Err(error),
        };
        if is_clean {
            memo.altered = altered;
        }
        let may_keep =
            engine.workspace.is_still_held() && !outcome.as_ref().is_err_and(|error| error.is::<HoldsSecret>());
        if is_kept(plan, settings) && may_keep {
            if outcome.is_err() {
                self.check_undisturbed()?;
            }
            self.leave_memo(work, memo, tree)?;
        }
        self.findings.lock().unwrap().incremental = !is_clean;
        Ok(Next::Done(outcome))
    }

    /// Removes the files with a secret that the commands have left in their folders since `began`.
    fn scrub(&self, site: &Site, began: i64) -> Result<()> {
        let secrets = self.secrets();
        let mut folders = site.caches.iter().map(|(path, _)| path).chain([&site.work]);
        folders.try_for_each(|folder| scrub(folder, &secrets, began))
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
    fn leave_memo(&self, work: &WorkFolder, mut memo: Memo, source: Option<&Tree>) -> Result<()> {
        let Job { pass, id, plan, scans, .. } = self.job;
        memo.untraced = (!self.traces()).then(|| pass.outline(*id, scans, source));
        let mut findings = self.findings.lock().unwrap();
        distinct(&mut memo.facts);
        findings.facts.extend(memo.facts.iter().cloned());
        let idler = self.runner.killed_idler().map(|name| format!("it left `{name}` running"));
        let why = findings.uncacheable.clone().or(idler);
        memo.void = why.map(|why| format!("its last run could not be trusted: {}", crate::model::secrets::mask(&why)));
        if memo.void.is_some() {
            (memo.facts, memo.history) = Default::default();
        }
        memo.history.tidy();
        memo.configuration = pass.configuration(*id, plan);
        work.write(MEMO, &memo)
    }

    /// Builds, and if that stands, collects the result. A failure that stands is an error.
    fn run_all(&self, site: &Site, source: Option<&Tree>, followed: Option<&Followed>, out: &Path) -> Result<Ruling> {
        let compiled;
        let commands = match &self.job.plan.action {
            Action::Commands(commands) if self.job.plan.container.is_some() => {
                return self.run_in_container(site, &commands.steps[0]).map(|()| Ruling::Stands);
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
        let cache_sizes = || site.caches.iter().map(|(path, _)| disk::size(path)).sum::<u64>();
        let size_before = cache_sizes();
        let ruling = self.run_steps(site, commands, followed);
        self.job.pass.engine.store.grew_by(cache_sizes().saturating_sub(size_before));
        if let Ok(Ruling::Stands) = ruling {
            self.mend_run_paths(site, out, commands.relative_rpaths)?;
        }
        ruling
    }

    fn run_steps(&self, site: &Site, commands: &Commands, followed: Option<&Followed>) -> Result<Ruling> {
        let run = |steps: &[Step]| {
            let is_alongside = |step: &Step| step.parallelism == Parallelism::Alongside;
            steps.chunk_by(|a, b| is_alongside(a) && is_alongside(b)).try_for_each(|stage| {
                self.run_stage(stage, |step| match followed {
                    Some(followed) => self.run_followed(site, step, followed),
                    None => self.run_step(site, step, Detail::Nothing).0,
                })
            })
        };
        let Some(Followed { memo, files, is_clean, objection }) = followed else {
            return run(&commands.steps).map(|()| Ruling::Stands);
        };
        let (building, collecting) =
            commands.steps.split_at(commands.steps.partition_point(|step| step.role != Role::Collect));
        {
            let history = &mut memo.lock().unwrap().history;
            history.keep_only_steps(&building.iter().map(identity).collect(), files)?;
            history.begin(files)?;
        }
        let built = run(building);
        if let Some(why) = objection.lock().unwrap().take() {
            return Ok(Ruling::Clean(why));
        }
        let ending = match (&built, self.runner.check()) {
            (Ok(()), _) => Ending::Succeeded,
            (Err(_), Ok(())) => Ending::Failed,
            (Err(_), Err(_)) => Ending::Stopped,
        };
        let ruling = memo.lock().unwrap().history.review(ending, *is_clean, files)?;
        if ruling == Ruling::Stands {
            built.and_then(|()| run(collecting))?;
        }
        Ok(ruling)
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

    /// Runs a step unless its outputs are still good, and adds what it did to the history.
    fn run_followed(&self, site: &Site, step: &Step, followed: &Followed) -> Result<()> {
        let (memo, files) = (|| followed.memo.lock().unwrap(), &followed.files);
        match step.role {
            _ if followed.objection.lock().unwrap().is_some() => Ok(()),
            // What it uses is used again by every run.
            Role::Collect => {
                let (outcome, trace) = self.run_step(site, step, Detail::Writes);
                memo().history.add_litter(trace.commands, None);
                outcome
            }
            Role::Build => {
                let (outcome, trace) = self.run_step(site, step, Detail::Commands);
                memo().facts.extend(trace.facts);
                memo().history.add(trace.commands, files);
                outcome
            }
            Role::Remembered => self.run_remembered(site, step, followed),
        }
    }

    fn run_remembered(&self, site: &Site, step: &Step, followed: &Followed) -> Result<()> {
        let (memo, files, identity) = (|| followed.memo.lock().unwrap(), &followed.files, identity(step));
        let Some(why) = memo().history.objection_to_step(identity, files) else { return Ok(()) };
        why.iter().try_for_each(|why| self.job.log.say(&format!("kiln: {} runs again, as {why}", step.label)))?;
        let made = memo().history.made_by_step(identity, files);
        let aside = SetAside::new(made, site.work.join(format!(".earlier-{}", identity.short())))?;
        let (outcome, trace) = self.run_step(site, step, Detail::Step);
        if outcome.is_err() {
            aside.put_back()?;
            memo().history.add_litter(trace.commands, Some(identity));
            return outcome;
        }
        let lost = aside.keep_unchanged(&step.renews)?.map(|target| format!("{target} is no longer built"));
        memo().facts.extend(trace.facts);
        if let objection @ Some(_) = lost.or(memo().history.add_step(identity, &step.label, trace.commands, files)) {
            *followed.objection.lock().unwrap() = objection;
        }
        Ok(())
    }
}

fn identity(step: &Step) -> Digest {
    Digest::of(&serde_json::to_vec(step).expect("plans have only text keys"))
}
