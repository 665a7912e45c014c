//! One node that has to run, and its attempts.

use super::NodeSummary;
use super::delegate::StaysLocal;
use super::describe::{Pins, Scans};
use super::findings::Findings;
use super::pass::Pass;
use super::present::Lost;
use crate::exec::cancel::Interrupted;
use crate::exec::{Grant, Log, Runner};
use crate::linux;
use crate::model::plan::{Action, Plan, Settings};
use crate::model::{Description, Event, Failure, Misuse, Node, NodeId, Status, secrets};
use crate::remote::Remote;
use crate::store::Damaged;
use crate::workspace::{HoldsSecret, Workspace};
use anyhow::{Result, anyhow};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

pub(super) struct Finish<'a> {
    pub summary: NodeSummary,
    pub trouble: Option<(anyhow::Error, Failure)>,
    /// Held until the scheduler knows what the node has made ready, so that its slot is not lent meanwhile.
    pub grant: Option<Grant<'a>>,
}

pub(super) struct Job<'a> {
    pub pass: &'a Pass<'a>,
    pub id: NodeId,
    pub node: &'a Node,
    pub plan: Plan,
    pub settings: Settings,
    pub log: &'a Log<'a>,
    pub grant: &'a Grant<'a>,
    pub scans: Scans,
    pub pins: Mutex<Pins>,
    /// The results that are in `out/` for it.
    pub visible: Vec<NodeId>,
    /// Every result that its key covers, sorted.
    pub covered: Vec<NodeId>,
    reason: &'a Reason,
}

/// Why a node runs. It is announced once, as soon as it is known whether the run is incremental.
pub(super) struct Reason {
    why: String,
    remaining: Duration,
    announced: OnceLock<String>,
}

/// One try at a job.
pub(super) struct Attempt<'a> {
    pub job: &'a Job<'a>,
    pub runner: Runner<'a>,
    pub findings: Mutex<Findings>,
}

impl Reason {
    pub(super) fn announce(&self, pass: &Pass, id: NodeId, how: Option<&str>) {
        let (Reason { why, remaining, announced }, node) = (self, &pass.graph[id].name);
        announced.get_or_init(|| {
            let reason = secrets::mask(&how.map_or_else(|| why.clone(), |how| format!("{why}; {how}")));
            let expected = pass.engine.last.get(node).map(|last| Duration::from_millis(last.record.millis));
            pass.engine.listener.hear(Event::Started { node, reason: &reason, expected, remaining: *remaining });
            reason
        });
    }

    pub(super) fn unspoken() -> Reason {
        Reason { why: String::new(), remaining: Duration::ZERO, announced: String::new().into() }
    }
}

/// Without a grant, the node goes to a remote worker.
pub(super) fn run<'a>(
    pass: &'a Pass<'a>,
    id: NodeId,
    (why, remaining): (String, Duration),
    grant: Option<Grant<'a>>,
) -> Finish<'a> {
    let (engine, name, began) = (pass.engine, &pass.graph[id].name, Instant::now());
    let log = Log::begin(name, Workspace::log_file(engine.workspace.project(), name), engine.listener);
    let reason = Reason { why, remaining, announced: OnceLock::new() };
    let mut summary = NodeSummary::new(id, Status::Ran);
    let outcome = match &grant {
        Some(grant) => Job::new(pass, id, &log, grant, &reason).and_then(|job| job.complete(&mut summary)),
        None => pass.delegate(id, &log, &reason, &mut summary),
    };
    let outcome = match outcome {
        Err(error) if error.is::<StaysLocal>() => {
            summary.reason = reason.why;
            return Finish { summary, trouble: Some((error, Failure::default())), grant };
        }
        outcome => outcome,
    };
    if pass.graph[id].always_runs {
        engine.forget_answers();
    }
    (summary.began, summary.took) = (began - engine.started, began.elapsed());
    if summary.status == Status::Ran {
        summary.reason = reason.announced.into_inner().unwrap_or(reason.why);
    }
    let trouble = outcome.err().map(|error| {
        // An earlier result that is still there is known to be out of date.
        let is_outdated =
            engine.workspace.last_placed(name).is_some() && !error.is::<Interrupted>() && !error.is::<Lost>();
        let output = if error.is::<HoldsSecret>() || is_outdated {
            engine.workspace.remove(name).map(|()| None)
        } else {
            engine.workspace.set_aside(name)
        };
        (error, Failure { message: String::new(), log: log.path().map(Into::into), output: output.ok().flatten() })
    });
    match (&trouble, summary.status) {
        (None, Status::Ran) => engine.listener.hear(Event::Ran { node: name, took: summary.took }),
        (None, _) => engine.listener.hear(Event::Withdrawn { node: name }),
        _ => {}
    }
    Finish { summary, trouble, grant }
}

impl<'a> Job<'a> {
    /// Looks at the inputs anew, since hours may have passed since the pass began, and puts the deps in `out/`.
    pub(super) fn new(
        pass: &'a Pass<'a>,
        id: NodeId,
        log: &'a Log<'a>,
        grant: &'a Grant<'a>,
        reason: &'a Reason,
    ) -> Result<Job<'a>> {
        let node = pass.node(id);
        let (plan, settings) = (node.plan(), node.settings());
        let works_on_trees = matches!(
            plan.action,
            Action::Import
                | Action::Patch(_)
                | Action::Copy(_)
                | Action::Write(_)
                | Action::Wheel(_)
                | Action::Alias(_)
        );
        let visible = if works_on_trees { Vec::new() } else { pass.visible_to(id) };
        visible.iter().try_for_each(|&dep| pass.ensure(dep))?;
        let (mut scans, pins) = (Scans::take(pass.engine.workspace, node)?, Mutex::new(pass.pins(id)?));
        // A large folder that has not changed is held once.
        for (scan, earlier) in scans.folders.iter_mut().zip(&pass.scans(id)?.folders) {
            if (scan.digest, scan.needs_index) == (earlier.digest, earlier.needs_index) {
                *scan = earlier.clone();
            }
        }
        let mut covered = pass.covered_by(id);
        covered.sort_unstable();
        Ok(Job { pass, id, node, plan, settings, log, grant, scans, pins, visible, covered, reason })
    }

    /// The node of this name, if the key covers its result.
    pub(super) fn find_covered(&self, name: &str) -> Option<NodeId> {
        self.pass.find(name).filter(|other| self.covered.binary_search(other).is_ok())
    }

    /// Tells the user that the node runs, and why. `how` says what becomes of its work folder.
    pub(super) fn announce(&self, how: Option<&str>) {
        self.reason.announce(self.pass, self.id, how);
    }

    pub(super) fn attempt(&self) -> Attempt<'_> {
        Attempt {
            job: self,
            runner: Runner::new(self.log, Some(self.grant), self.settings.timeout),
            findings: Mutex::default(),
        }
    }

    pub(super) fn describe(&self) -> Description<'a> {
        self.pass.describe(self.id, &self.scans, &self.pins.lock().unwrap())
    }

    fn complete(&self, summary: &mut NodeSummary) -> Result<()> {
        let pass = self.pass;
        let mut retries = self.settings.retries;
        let first_key =
            pass.scans(self.id).map(|scans| pass.describe(self.id, scans, &self.pins.lock().unwrap()).key())?;
        loop {
            let (attempt, began) = (self.attempt(), Instant::now());
            let kills_before = linux::out_of_memory_kills(Duration::from_millis(200));
            let outcome = attempt.resolve_pins().and_then(|()| {
                // With fresh inputs or a new pin, it may be a hit after all.
                let description = self.describe();
                let (key, is_pinned) =
                    (description.key(), self.pins.lock().unwrap().iter().all(|(_, pin)| pin.is_some()));
                if is_pinned
                    && key != first_key
                    && (pass.take_hit(self.id, key, &description)? || pass.take_shared(self.id, key, Remote::entry)?)
                {
                    summary.status = Status::Cached;
                    return Ok(());
                }
                let (result, tree) = pass.healing(&self.covered, || attempt.produce())?;
                summary.peak_memory = attempt.runner.peak_memory();
                attempt.record(result, &tree, began.elapsed())
            });
            let Err(error) = outcome else { return Ok(()) };
            // What a failed run made is kept for a look.
            let workspace = pass.engine.workspace;
            if workspace.last_placed(&self.node.name).is_none() {
                crate::workspace::scrub(&workspace.result_folder(&self.node.name), &attempt.secrets(), i64::MIN)?;
            }
            if error.is::<Interrupted>()
                || error.is::<Lost>()
                || error.is::<Damaged>()
                || error.is::<Misuse>()
                || error.is::<HoldsSecret>()
            {
                return Err(error);
            }
            self.announce(None);
            let was_out_of_memory =
                attempt.runner.lost_a_process() && linux::out_of_memory_kills(Duration::ZERO) > kills_before;
            let next = if was_out_of_memory && self.grant.limit() > 1 {
                self.grant.set_limit(self.grant.limit() / 2);
                format!(
                    "it was killed for lack of memory; trying again with at most {} at a time",
                    jobs(self.grant.limit())
                )
            } else if retries > 0 {
                retries -= 1;
                format!("{error:#}; trying again ({} of {})", self.settings.retries - retries, self.settings.retries)
            } else {
                let memory = was_out_of_memory
                    .then(|| "it was killed for lack of memory, even with one job at a time".to_owned());
                let lines = [format!("{error:#}")]
                    .into_iter()
                    .chain(memory)
                    .chain(attempt.findings.into_inner().unwrap().hints);
                return Err(anyhow!("{}", lines.collect::<Vec<_>>().join("\n")));
            };
            self.log.say(&format!("kiln: {next}"))?;
            self.log.note(&next);
        }
    }
}

fn jobs(count: usize) -> String {
    if count == 1 { "1 job".to_owned() } else { format!("{count} jobs") }
}
