//! What the runs in a kept work folder have used, and whether the next one can trust what they left there.
//!
//! | what changed | the folder |
//! |---|---|
//! | files of the source or a dependency | is kept; only those files are written |
//! | something that a remembered step read | is kept, and that step runs again |
//! | the host, an undeclared file, a link, or a path looked for in vain | is wiped: the inner build would not notice |

use super::describe::Scans;
use super::pass::Pass;
use crate::exec::trace::Use;
use crate::model::plan::{Action, Commands, Keep, Plan, Role, Settings};
use crate::model::{Bytes, Digest, Fact, Item, NodeId, Probe, Tree};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The memo's name among the folder's books. It is absent while a run is under way, so a kill voids the folder.
pub(super) const MEMO: &str = "memo";

/// What the runs in a work folder have used, all together.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Memo {
    pub configuration: Digest,
    /// Why the folder cannot be trusted.
    pub void: Option<String>,
    pub is_untraced: bool,
    /// Of the steps that run every time. An incremental run reads only part of what a clean one does.
    pub facts: Vec<Fact>,
    pub misses: Vec<Use>,
    pub steps: BTreeMap<String, Remembered>,
    pub inputs: Tree,
    pub links: Links,
    /// The files of the source that its clean run changed or removed.
    pub altered: Vec<Bytes>,
    pub ended: i64,
}

/// The digest of each link's target, by the dependency that has it (`None` for the source) and its path there.
type Links = BTreeMap<(Option<String>, Bytes), Digest>;

#[derive(Serialize, Deserialize)]
pub(super) struct Remembered {
    pub step: Digest,
    pub facts: Vec<Fact>,
    pub uses: Vec<Use>,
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
        Action::Commands(commands) => commands.keep != Keep::OnRequest,
        Action::Compile(_) => true,
        _ => return false,
    };
    settings.incremental.unwrap_or(by_default)
}

/// Whether its work folder is kept for a build that does not hash its own inputs, so that kiln must watch them.
pub(super) fn is_watched(plan: &Plan, settings: &Settings) -> bool {
    is_kept(plan, settings) && !matches!(&plan.action, Action::Commands(commands) if commands.keep == Keep::ByContent)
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
        match self.objection(id, plan, &memo, scans, source) {
            Some(why) => clean(swaps, &why),
            None => Verdict { swaps, memo: Some(memo), words: "incremental".to_owned() },
        }
    }

    pub(super) fn links(&self, id: NodeId, source: Option<&Tree>) -> Links {
        let mut links = Links::new();
        for entry in source.into_iter().flat_map(Tree::entries) {
            if let Item::Link(target) = &entry.item {
                links.insert((None, entry.path.clone()), Digest::of(target));
            }
        }
        for dep in self.visible_to(id) {
            let (name, layout) = (&self.graph[dep].name, self.layout(dep));
            links.extend(layout.links.iter().map(|(path, target)| ((Some(name.clone()), path.clone()), *target)));
        }
        links
    }

    /// A link that came, went or leads elsewhere. A build sees only the file at its end, which may well be old.
    fn changed_link(&self, id: NodeId, memo: &Memo, source: Option<&Tree>) -> Option<Bytes> {
        let (workspace, links) = (self.engine.workspace, self.links(id, source));
        let mut changed = links.keys().chain(memo.links.keys()).filter(|link| links.get(link) != memo.links.get(link));
        changed.find_map(|(dep, path)| {
            let Some(dep) = dep else { return Some(path.clone()) };
            // A forecast restores nothing, so what is in `out/` may be some other result.
            self.find(dep).filter(|&id| workspace.last_placed(dep) == Some(self.wanted(id)))?;
            let place = Bytes::join(format!("out/{dep}").as_bytes(), path);
            // A new version of a shared library comes with new links, and is noticed by its time.
            let has_version = memchr::memmem::find(Bytes::split(path).1, b".so.").is_some();
            let is_noticed = match workspace.stat(place.as_path(), true) {
                Ok(end) => (has_version || path.ends_with(b".so")) && end.stamp.modified > memo.ended,
                Err(_) => has_version,
            };
            (!is_noticed).then_some(place)
        })
    }

    fn objection(&self, id: NodeId, plan: &Plan, memo: &Memo, scans: &Scans, source: Option<&Tree>) -> Option<String> {
        let engine = self.engine;
        if engine.options.force.contains(&id) {
            return Some("it is forced".to_owned());
        } else if memo.void.is_some() {
            return memo.void.clone();
        }
        // Without a trace, only a node that asks for it takes the risk, and never for a traced record.
        let (node, settings) = (self.node(id), self.node(id).settings());
        let takes_the_risk = || {
            settings.incremental == Some(true) && (self.is_untraced(id) || node.always_runs || plan.container.is_some())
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
        if !is_watched(plan, &settings) {
            return None;
        } else if let Some(link) = self.changed_link(id, memo, source) {
            return Some(format!("the link {link} changed"));
        }
        // Unlike the source copy, the project's own files keep whatever times they were given.
        let inputs = scans.input_files();
        let looks_old = |path: &&Bytes| {
            matches!(inputs.get(path), Some(Item::File(_)))
                && engine.workspace.stat(path.as_path(), true).is_ok_and(|stat| stat.stamp.modified <= memo.ended)
        };
        let goes_by_times = node.kind != "cc";
        let old = inputs.changes_from(&memo.inputs).map(|(path, _)| path).filter(|_| goes_by_times).find(looks_old);
        old.map(|path| format!("{path} changed without getting a newer time"))
    }
}
