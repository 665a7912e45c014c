//! What may keep a download or a venv from being a hit, though a record for its key holds.

use super::describe::Pins;
use super::job::{Attempt, Job};
use super::pass::Pass;
use crate::fetch::{LocalFiles, audit};
use crate::model::plan::Action;
use crate::model::{Digest, Hasher, NodeId, Record, Tree};
use crate::remote::{Manifest, Remote};
use crate::workspace::Captured;
use anyhow::Result;

/// Names the note that a result is known to be right for a key.
fn verdict(key: Digest, result: Digest) -> Digest {
    Hasher::default().field("a sound source").digest(&key).digest(&result).finish()
}

impl Pass<'_> {
    fn local_files(&self) -> LocalFiles<'_> {
        LocalFiles::new(self.engine.workspace, self.engine.store, &self.graph.mirrors)
    }

    /// Says which file of this machine is no longer the one that the node is pinned to.
    pub(super) fn replaced_file(&self, id: NodeId, pins: &Pins) -> Option<String> {
        let (node, pin) = (self.node(id), pins.first().and_then(|(_, pin)| pin.as_ref()));
        match node.pinned.then(|| node.plan().action)? {
            Action::Download(download) => self.local_files().replaced_download(&download, pin),
            Action::Venv(_) => self.local_files().replaced_package(pin?),
            _ => None,
        }
    }

    /// Whether a record may be served. `server` has its result, if the local cache does not.
    pub(super) fn is_sound(
        &self,
        id: NodeId,
        key: Digest,
        record: &Record,
        server: Option<(&Remote, &Manifest)>,
    ) -> bool {
        let (store, node) = (self.engine.store, self.node(id));
        if !node.pinned || store.note(verdict(key, record.result)) == Some(true) {
            return true;
        }
        let tree = |result, server: Option<(&Remote, &Manifest)>| -> Option<Tree> {
            store
                .tree(result)
                .ok()
                .or_else(|| server.and_then(|(remote, manifest)| remote.tree(result, manifest, store).ok()))
        };
        let judge = || match node.plan().action {
            Action::Download(download) => {
                let file = self.local_files().of_download(&download);
                Some(audit::is_sound_download(&download, &tree(record.result, server)?, file.as_deref()))
            }
            Action::Venv(venv) => {
                let of_dep = |dep| {
                    let holder = self.holder(dep);
                    tree(self.outcome(dep).result, holder.as_ref().map(|(remote, manifest)| (*remote, manifest)))
                };
                let deps: Vec<Tree> = self.visible_to(id).into_iter().map(of_dep).collect::<Option<_>>()?;
                let (pin, inputs) =
                    (self.pins(id).ok()?.pop().and_then(|(_, pin)| pin), self.scans(id).ok()?.input_files());
                Some(audit::is_sound_venv(&venv, pin.as_ref(), &tree(record.result, server)?, inputs, &deps))
            }
            _ => None,
        };
        let judged = judge();
        if judged == Some(true) && self.engine.workspace.is_claimed() {
            // A cache that cannot be written still serves hits.
            let _ = store.put_note(verdict(key, record.result), &true);
        }
        // A result whose tree is lost is made again as soon as it is needed.
        judged.unwrap_or(true)
    }
}

impl Attempt<'_> {
    /// What was fetched just now needs no audit.
    pub(super) fn vouch_for(&self, made: Captured) -> Result<Captured> {
        let job: &Job = self.job;
        job.pass.engine.store.put_note(verdict(job.describe().key(), made.digest), &true).map(|()| made)
    }
}
