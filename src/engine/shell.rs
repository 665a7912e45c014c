//! Sets a node's work folder and environment up for a person.

use super::job::{Job, Reason};
use super::memo::{MEMO, Memo};
use super::pass::Pass;
use super::{Engine, Summary};
use crate::exec::{Environment, Log, Request};
use crate::model::plan::Action;
use crate::model::{Digest, Misuse, NodeId};
use crate::pipeline::Pipeline;
use crate::workspace::Workspace;
use anyhow::{Result, bail};
use std::path::PathBuf;

pub struct Shell {
    pub environment: Environment,
    pub folder: PathBuf,
    node: String,
    /// Taken out of the work folder until the shell has ended, so that a kill leaves the folder void.
    memo: Option<(Memo, Digest)>,
}

impl Engine<'_> {
    /// Builds the node's dependencies. There is no shell if one of them fails.
    pub fn open_shell(&self, pipeline: &Pipeline, id: NodeId) -> Result<(Summary, Option<Shell>)> {
        let (node, plan) = (&pipeline.graph[id], pipeline.graph[id].plan());
        if !matches!(plan.action, Action::Commands(_) | Action::Compile(_)) || plan.container.is_some() {
            bail!(Misuse(format!("`{}` runs no commands on this machine, so there is no shell for it", node.name)));
        }
        let deps: Vec<NodeId> = node.edges.iter().map(|edge| edge.to).collect();
        let outcome = self.passes(pipeline, &deps, |pass| pass.shell(id));
        self.save().and(outcome)
    }

    /// Keeps the work folder for the next build only if the shell changed nothing in it.
    pub fn close_shell(&self, shell: Shell) -> Result<()> {
        let work = self.workspace.work_folder(&shell.node);
        // Succeeds only if the folder was made for the shell and is still empty.
        let _ = self
            .workspace
            .last_placed(&shell.node)
            .is_none()
            .then(|| std::fs::remove_dir(self.workspace.result_folder(&shell.node)));
        let Some((mut memo, marks)) = shell.memo else { return Ok(()) };
        if work.write_marks() != marks {
            memo.void = Some("a shell changed its work folder".to_owned());
        }
        work.write(MEMO, &memo)
    }
}

impl Pass<'_> {
    fn shell(&self, id: NodeId) -> Result<Shell> {
        self.replan(id)?;
        let (engine, name) = (self.engine, &self.graph[id].name);
        let log = Log::unused(name, Workspace::log_file(engine.workspace.project(), name), engine.listener);
        let grant = engine
            .slots()
            .try_reserve(Request { slots: 1, limit: usize::MAX, memory: 0, is_heavy: false })
            .expect("nothing else runs");
        let reason = Reason::unspoken();
        let job = Job::new(self, id, &log, &grant, &reason)?;
        let (attempt, work) = (job.attempt(), engine.workspace.work_folder(name));
        // What a run left is what the person has come to see, so a folder that is there stays as it is.
        work.reuse()?;
        if !work.source_path().exists()
            && let Some(source) = self.healing(&self.covered_by(id), || attempt.source())?
        {
            work.release_source(work.place_source(source.digest, &source.tree, true, engine.store)?)?;
        }
        fs_err::create_dir_all(engine.workspace.result_folder(name))?;
        let site = attempt.site(&work.path, job.plan.source.is_some().then(|| work.source_path()).as_deref())?;
        let memo = work.read(MEMO).map(|memo| (memo, work.write_marks()));
        work.forget(MEMO)?;
        Ok(Shell { environment: site.environment, folder: site.start, node: name.clone(), memo })
    }
}
