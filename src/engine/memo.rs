//! What is known of a kept work folder, and whether the next run can start from it.
//!
//! A change to the machine wipes the folder. What a change to the source, a dependency or the project means is for
//! the folder's [`History`] to say.

use super::describe::Scans;
use super::pass::Pass;
use crate::action::{Files, History};
use crate::model::plan::{Action, Commands, Plan, Role, Settings};
use crate::model::{Bytes, Digest, Fact, Hasher, Item, NodeId, Probe, Tree};
use serde::{Deserialize, Serialize};

/// The memo's name among the folder's books, with the version of its format. It is absent while a run is under way,
/// so a kill voids the folder.
pub(super) const MEMO: &str = "memo-2";

/// What the runs in a work folder have used, all together.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Memo {
    pub configuration: Digest,
    /// Why the folder cannot be trusted.
    pub void: Option<String>,
    /// If its last run was not traced: the digest of all that went in, but for the contents of the source's files.
    pub untraced: Option<Digest>,
    /// An incremental run reads only part of what a clean one does.
    pub facts: Vec<Fact>,
    pub history: History,
    /// The files of the source that its clean run changed or removed.
    pub altered: Vec<Bytes>,
}

/// What to do with a node's work folders.
pub(super) struct Verdict {
    /// The parked folder is the one to use, or the one to give up.
    pub swaps: bool,
    /// `None` for a clean run.
    pub memo: Option<Memo>,
    pub words: String,
}

pub(super) fn is_kept(plan: &Plan, settings: &Settings) -> bool {
    let by_default = match &plan.action {
        Action::Commands(commands) => commands.is_incremental,
        Action::Compile(_) => true,
        _ => return false,
    };
    settings.incremental.unwrap_or(by_default)
}

/// Whether the history knows which commands a fact is about.
fn is_in_history(fact: &Fact) -> bool {
    !fact.probe.is_about_host() && !matches!(fact.probe, Probe::Bytecode(_))
}

impl Pass<'_> {
    /// All that a folder's contents follow from, but for the files that go in.
    pub(super) fn configuration(&self, id: NodeId, plan: &Plan) -> Digest {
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

    pub(super) fn files<'f>(&'f self, id: NodeId, source: Option<&'f Tree>) -> Files<'f> {
        let workspace = self.engine.workspace;
        let copy = workspace.work_folder(&self.graph[id].name).source_path();
        Files {
            host: &self.engine.host,
            source,
            source_copy: copy.strip_prefix(workspace.project()).unwrap_or(&copy).into(),
        }
    }

    /// Changes nothing on the disk. The node's dependencies should be in `out/`.
    pub(super) fn judge_folder(&self, id: NodeId, plan: &Plan, scans: &Scans, source: Option<&Tree>) -> Verdict {
        let (workspace, name) = (self.engine.workspace, &self.graph[id].name);
        let configuration = self.configuration(id, plan);
        let clean = |swaps, why: &str| Verdict { swaps, memo: None, words: format!("clean ({why})") };
        let (swaps, mut memo) = match workspace.work_folder(name).read::<Memo>(MEMO) {
            Some(current) if current.configuration == configuration => (false, current),
            current => match workspace.parked_folder(name).read::<Memo>(MEMO) {
                Some(parked) if parked.configuration == configuration => (true, parked),
                _ if current.is_some() => return clean(true, "its configuration is new"),
                _ => return clean(false, "no work folder yet"),
            },
        };
        match self.objection(id, plan, &mut memo, scans, source) {
            Some(why) => clean(swaps, &why),
            None => Verdict { swaps, memo: Some(memo), words: "incremental".to_owned() },
        }
    }

    /// What [`Memo::untraced`] holds. Without a trace, only an edit to a file of the source is left to the build.
    pub(super) fn outline(&self, id: NodeId, scans: &Scans, source: Option<&Tree>) -> Digest {
        let mut hasher = Hasher::default();
        for entry in source.into_iter().flat_map(Tree::entries) {
            hasher.field(&*entry.path).field(if let Item::Link(target) = &entry.item { &target[..] } else { b"" });
        }
        self.visible_to(id).into_iter().for_each(|dep| _ = hasher.digest(&self.outcome(dep).result));
        hasher.digest(&scans.input_files().digest()).finish()
    }

    /// Brings the memo up to date with the files that go in, as far as it is still of use.
    fn objection(
        &self,
        id: NodeId,
        plan: &Plan,
        memo: &mut Memo,
        scans: &Scans,
        source: Option<&Tree>,
    ) -> Option<String> {
        let (host, node) = (&self.engine.host, self.node(id));
        if self.engine.options.force.contains(&id) {
            return Some("it is forced".to_owned());
        } else if memo.void.is_some() {
            return memo.void.clone();
        }
        if memo.untraced.is_some() {
            // Only a node that asks for it takes the risk, and never for a traced record.
            let stays_untraced = self.is_untraced(id) || node.always_runs || plan.container.is_some();
            if !stays_untraced || node.settings().incremental != Some(true) {
                return Some("its last run was not traced".to_owned());
            }
        }
        if memo.untraced.is_some() || self.is_untraced(id) {
            let is_same = memo.untraced == Some(self.outline(id, scans, source));
            return (!is_same).then(|| "it is not traced, and more has changed than the text of its source".to_owned());
        }
        let (followed, others): (Vec<Fact>, Vec<Fact>) =
            std::mem::take(&mut memo.facts).into_iter().partition(is_in_history);
        if let Some((fact, now)) = host.broken(&others).first() {
            return Some(host.describe(fact, *now));
        }
        memo.facts = others;
        memo.facts.extend(followed.into_iter().map(|fact| host.fact(fact.probe)));
        memo.history.notice(&self.files(id, source))
    }
}
