//! Carries out each kind of plan, and leaves its result both in `out/` and in the store.

use super::job::{Attempt, Job};
use super::present::link_digest;
use super::site::Site;
use crate::assemble::Assembler;
use crate::exec::trace::Detail;
use crate::fetch::{Fetcher, Offers, Pin, Subject, finish_venv};
use crate::model::plan::{Action, Git, Source, Step, Venv, Written, result_path};
use crate::model::{Digest, Folder, Map, NodeId, Tree};
use crate::workspace::{Captured, Filling, Inspect};
use anyhow::{Result, bail};
use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

impl Attempt<'_> {
    /// The result's digest and tree.
    pub(super) fn produce(&self) -> Result<(Digest, Tree)> {
        let Job { pass, node, plan, .. } = self.job;
        let Captured { digest, tree } = match &plan.action {
            Action::Commands(_) | Action::Compile(_) => self.run_commands()?,
            Action::Image(image) => self.build_image(image)?,
            Action::Alias(target) => {
                self.job.announce(None);
                pass.engine.workspace.link(&node.name, target, link_digest(target))?;
                Captured {
                    digest: pass.outcome(node.alias_of.expect("an alias has a target")).result,
                    tree: Tree::default(),
                }
            }
            action => {
                self.job.announce(None);
                self.in_scratch(action, &pass.engine.workspace.scratch()?.path)?
            }
        };
        Ok((digest, tree))
    }

    fn in_scratch(&self, action: &Action, scratch: &Path) -> Result<Captured> {
        let Job { pass, plan, scans, .. } = self.job;
        let site = std::sync::OnceLock::new();
        let set_rpath = |file: &Path, rpath: &str| match site.get_or_init(|| self.site(scratch, None)) {
            Ok(site) => self.set_rpath(site, file, rpath),
            Err(error) => Err(anyhow::anyhow!("{error:#}")),
        };
        let trees = std::sync::Mutex::new(Map::<Source, Arc<Tree>>::default());
        let tree_of = |source: &Source| {
            if let Some(tree) = trees.lock().unwrap().get(source) {
                return Ok(Some(tree.clone()));
            }
            let tree = self.tree_of(source)?.map(|stored| Arc::new(stored.tree));
            trees.lock().unwrap().extend(tree.clone().map(|tree| (source.clone(), tree)));
            Ok(tree)
        };
        let (workspace, store) = (pass.engine.workspace, pass.engine.store);
        let assembler = Assembler {
            workspace,
            store,
            runner: &self.runner,
            scratch,
            source: plan.source.as_ref(),
            tree_of: &tree_of,
            set_rpath: &set_rpath,
        };
        match action {
            Action::Import => self.place(self.source()?.expect("an import has a source").tree),
            Action::Patch(patch) => self.place(assembler.patch(patch, scans.input_files())?),
            Action::Copy(rules) => self.place(assembler.copy(rules)?),
            Action::Wheel(wheel) => {
                self.fill(false, |out| assembler.wheel(wheel, out).map(|tie| self.findings.lock().unwrap().tie = tie))
            }
            Action::Write(files) => self.fill(true, |out| self.write_files(files, out)),
            Action::Git(git) => self.fill(false, |out| self.check_out(git, scratch, out)),
            Action::Download(download) => self
                .fill(false, |out| self.set_pin(self.fetcher(scratch).download(download, self.pin().as_ref(), out)?))
                .and_then(|made| self.vouch_for(made)),
            Action::Venv(venv) => {
                self.fill(true, |out| self.make_venv(venv, scratch, out)).and_then(|made| self.vouch_for(made))
            }
            Action::Commands(_) | Action::Compile(_) | Action::Image(_) | Action::Alias(_) => {
                unreachable!("these have work folders of their own, or need none")
            }
        }
    }

    /// Empties `out/NAME`, lets `make` fill it, and stores it. What is `made_here` may hold paths and secrets.
    pub(super) fn fill(&self, made_here: bool, make: impl FnOnce(&Path) -> Result<()>) -> Result<Captured> {
        let filling = self.job.pass.engine.workspace.begin(&self.job.node.name)?;
        make(filling.path())?;
        self.capture(filling, made_here)
    }

    pub(super) fn capture(&self, filling: Filling, made_here: bool) -> Result<Captured> {
        let (engine, name) = (self.job.pass.engine, &self.job.node.name);
        let may_have_replaced_it = self.findings.lock().unwrap().may_have_replaced_result;
        if !engine.workspace.is_still_held() || (filling.was_removed() && !may_have_replaced_it) {
            bail!("out/{name} was removed while it ran, so what is there is not its whole result");
        }
        self.check_undisturbed()?;
        let secrets = if made_here { self.secrets() } else { Vec::new() };
        engine.workspace.capture(name, &filling, engine.store, Inspect { made_here, secrets: &secrets })
    }

    /// The secrets that its commands can know.
    pub(super) fn secrets(&self) -> Vec<Vec<u8>> {
        let Job { pass, node, settings, .. } = self.job;
        let all = pass.engine.secrets(pass.pipeline);
        let declared = all.declared.iter().filter(|_| node.always_runs);
        let inserted = settings.inserted.iter().filter(|secret| secret.is_telling());
        let mut secrets: Vec<Vec<u8>> = all.of_urls.iter().chain(declared).cloned().collect();
        secrets.extend(inserted.map(|secret| secret.value().into()));
        secrets.extend(if node.late { node.register_credentials() } else { Vec::new() });
        secrets.extend(super::secret_values(&settings.secrets));
        secrets
    }

    /// Makes a tree whose files are stored the node's result.
    fn place(&self, tree: Tree) -> Result<Captured> {
        let engine = self.job.pass.engine;
        self.check_undisturbed()?;
        let digest = engine.store.put_tree(&tree)?;
        engine.workspace.restore(&self.job.node.name, digest, &tree, engine.store)?;
        Ok(Captured { digest, tree })
    }

    pub(super) fn source(&self) -> Result<Option<Captured>> {
        self.job.plan.source.as_ref().map_or(Ok(None), |source| self.tree_of(source))
    }

    /// `None` for a node that the key does not cover.
    fn tree_of(&self, source: &Source) -> Result<Option<Captured>> {
        let Job { pass, node, scans, .. } = self.job;
        let engine = pass.engine;
        if let Source::Node(name) = source {
            let Some(other) = self.job.find_covered(name) else { return Ok(None) };
            let digest = pass.fetch(other).map(|()| pass.outcome(other).result)?;
            return Ok(Some(Captured { digest, tree: engine.store.hold_tree(digest)? }));
        }
        let folder = Folder::of(source).expect("it is no node");
        let imported = engine.workspace.import(&folder, scans.folder(node, &folder), engine.store)?;
        if imported.digest != scans.folder(node, &folder).digest {
            self.findings.lock().unwrap().reread.push((folder.path, imported.digest));
        }
        Ok(Some(imported))
    }

    pub(super) fn fetcher<'f>(&'f self, scratch: &'f Path) -> Fetcher<'f> {
        self.job.pass.fetcher(&self.runner, scratch)
    }

    /// Pins what can be pinned without doing the node's work: git refs and images.
    pub(super) fn resolve_pins(&self) -> Result<()> {
        let Job { pass, id, plan, pins, .. } = self.job;
        for (subject, slot) in pins.lock().unwrap().iter_mut().filter(|(_, pin)| pin.is_none()) {
            let scratch = pass.engine.workspace.scratch()?;
            let fetcher = self.fetcher(&scratch.path);
            let pin = match (&*subject, &plan.action) {
                (Subject::Git(_), Action::Git(git)) => fetcher.resolve_git(git)?,
                (Subject::Image(name), _) => {
                    fetcher.obtain_image(name, None, pass.engine.options.renew.contains(id))?
                }
                _ => continue,
            };
            *slot = Some(pass.engine.lock.set(subject, pin)?);
        }
        Ok(())
    }

    /// The one pin of a git, download or venv node.
    fn pin(&self) -> Option<Pin> {
        self.job.pins.lock().unwrap().first().and_then(|(_, pin)| pin.clone())
    }

    fn set_pin(&self, pin: Pin) -> Result<()> {
        if let Some((subject, slot)) = self.job.pins.lock().unwrap().first_mut() {
            self.job.pass.engine.lock.set(subject, pin.clone())?;
            // The key must describe what was made, even if another node has pinned something else meanwhile.
            *slot = Some(pin);
        }
        Ok(())
    }

    fn check_out(&self, git: &Git, scratch: &Path, out: &Path) -> Result<()> {
        let fetcher = self.fetcher(scratch);
        let commit = self.pin().map_or_else(|| fetcher.resolve_git(git), Ok)?;
        fetcher.check_out(git, &commit.to_string(), out)
    }

    fn write_files(&self, files: &BTreeMap<String, Written>, out: &Path) -> Result<()> {
        for (name, Written { text, executable }) in files {
            let path = out.join(name);
            crate::disk::with_parents(&path, || fs_err::write(&path, self.job.pass.engine.workspace.locate(text)))?;
            fs_err::set_permissions(&path, std::fs::Permissions::from_mode(if *executable { 0o755 } else { 0o644 }))?;
        }
        Ok(())
    }

    /// Making the empty venv is traced, which ties the result to its interpreter. Filling it is a fetch.
    fn make_venv(&self, venv: &Venv, scratch: &Path, out: &Path) -> Result<()> {
        let site: Site = self.site(scratch, None)?;
        let args =
            ["-I", "-B", "-m", "venv", "--without-pip", &result_path(&self.job.node.name)].map(str::to_owned).into();
        self.run_step(
            &site,
            &Step { label: "making the venv".to_owned(), program: venv.python.clone(), args, ..Step::default() },
            Detail::Nothing,
        )
        .0?;
        let pass = self.job.pass;
        let base = venv.base.as_ref().map(|base| pass.unaliased(pass.find(base).expect("a base is a node")));
        finish_venv(out, base.map(|base| out.with_file_name(&pass.graph[base].name)).as_deref())?;
        if venv.packages.is_empty() {
            return Ok(());
        }
        let folder = |id: NodeId| out.with_file_name(&pass.graph[id].name);
        let base_of = |&id: &NodeId| match pass.node(id).plan().action {
            Action::Venv(Venv { base, .. }) => Some(pass.unaliased(pass.find(&base?)?)),
            _ => None,
        };
        let bases: Vec<_> = std::iter::successors(base, base_of).map(folder).collect();
        let offers = Offers::find(self.job.visible.iter().map(|&dep| (pass.graph[dep].name.clone(), folder(dep))))?;
        let installed =
            self.fetcher(scratch).install(venv, self.pin().as_ref(), &offers, site.environment, (out, &bases))?;
        installed.unpinned.inspect(|package| self.spoil(format!("`{package}` has no commit or hash to pin")));
        self.set_pin(installed.pin)
    }
}
