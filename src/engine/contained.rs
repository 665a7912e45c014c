//! Builds images, and runs scripts in them. Neither is traced: the image's id and the mounts are the whole host.

use super::job::{Attempt, Job};
use super::site::Site;
use crate::exec::container::{Contained, ContainerEngine};
use crate::fetch::Subject;
use crate::model::plan::{Container, Image, Step};
use crate::model::{Item, Pattern};
use crate::workspace::Captured;
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};

impl Attempt<'_> {
    /// The exact name of an image from outside the graph, which the engine then has.
    fn outside_image(&self, name: &str, scratch: &Path) -> Result<String> {
        let pins = self.job.pins.lock().unwrap().clone();
        let pin =
            pins.into_iter().find(|(subject, _)| *subject == Subject::Image(name.to_owned())).and_then(|(_, pin)| pin);
        let pin = pin.unwrap_or_else(|| crate::fetch::Pin::Fixed(name.to_owned()));
        Ok(self.fetcher(scratch).obtain_image(name, Some(&pin), false)?.to_string())
    }

    pub(super) fn build_image(&self, image: &Image) -> Result<Captured> {
        let Job { pass, node, plan, .. } = self.job;
        let workspace = pass.engine.workspace;
        self.job.announce(None);
        let engine = ContainerEngine::find()?;
        let (work, source) = (workspace.work_folder(&node.name), self.source()?.expect("an image node has a source"));
        work.wipe(true)?;
        let file = work.path.join("Dockerfile");
        fs_err::write(&file, pass.build_file(plan, image)?.pinned(|name| self.outside_image(name, &work.path))?)?;
        let copy = work.place_source(source.digest, &source.tree, false, pass.engine.store)?;
        let arguments: Vec<_> =
            image.args.iter().map(|(name, value)| (name.clone(), workspace.locate(value))).collect();
        self.job.grant.widen();
        let outcome =
            self.fill(true, |out| engine.build(&self.runner, (&file, &copy.path), &arguments, self.has_network(), out));
        work.release_source(copy)?;
        outcome
    }

    pub(super) fn run_in_container(&self, site: &Site, step: &Step) -> Result<()> {
        let Job { pass, node, plan, settings, scans, visible, .. } = self.job;
        let workspace = pass.engine.workspace;
        let engine = ContainerEngine::find()?;
        self.findings.lock().unwrap().may_have_replaced_result = true;
        let image = match plan.container.as_ref().expect("it runs in a container") {
            Container::Image(name) => self.outside_image(name, &site.work)?,
            Container::Node(name) => {
                let image = pass.unaliased(pass.find(name).expect("it is a node"));
                let id = pass.read_file(image, "id", 256);
                ensure!(
                    id.is_ok() || pass.graph[image].kind == "image",
                    "`container` names `{name}`, which is not an `image` node"
                );
                let id = String::from_utf8_lossy(&id?).trim().to_owned();
                if !engine.has(&self.runner, &id)? {
                    pass.ensure(image)?;
                    engine.load(&self.runner, &workspace.result_folder(&pass.graph[image].name))?;
                }
                id
            }
        };
        let mut mounts: Vec<(PathBuf, bool)> =
            vec![(workspace.result_folder(&node.name), true), (site.work.clone(), true)];
        mounts.extend(site.caches.iter().map(|(path, _)| (path.clone(), true)));
        mounts.extend(visible.iter().map(|&dep| (workspace.result_folder(&pass.graph[dep].name), false)));
        // A whole folder is one mount, unless it holds something that the key leaves out.
        let (inputs, project) = (scans.input_files(), workspace.project().as_std_path());
        let literal =
            plan.inputs.iter().filter(|text| Pattern::is_literal(text)).filter_map(|text| Pattern::new(text).ok());
        let is_whole = |folder: &Pattern| {
            walkdir::WalkDir::new(project.join(&folder.base)).into_iter().count()
                == 1 + inputs.below(folder.base.as_bytes()).len()
        };
        let folders: Vec<Pattern> = literal.filter(is_whole).collect();
        let files = inputs.entries().iter().filter(|entry| {
            matches!(entry.item, Item::File(_)) && !folders.iter().any(|folder| folder.covers(&entry.path))
        });
        mounts.extend(
            folders
                .iter()
                .map(|folder| project.join(&folder.base))
                .chain(files.map(|entry| entry.path.under(project)))
                .map(|path| (path, false)),
        );
        if !mounts.iter().any(|(path, _)| site.start.starts_with(path)) {
            // The project's folder must exist inside, to start in and to mount on, and must show nothing else.
            fs_err::create_dir_all(site.work.join("project"))?;
            for (path, _) in mounts.iter().filter(|(path, _)| path.starts_with(project)) {
                let point = site.work.join("project").join(path.strip_prefix(project)?);
                if path.is_dir() {
                    fs_err::create_dir_all(point)?
                } else {
                    crate::disk::with_parents(&point, || fs_err::write(&point, ""))?
                }
            }
        }
        let mut environment = site.environment.clone();
        self.share_slots(step, &mut environment)?;
        let script = self.script_text(step.script.as_ref().expect("a run node is one script"), &mut environment);
        let stand_in = site.work.join("project");
        let contained = Contained {
            image: &image,
            script: &script,
            folder: &site.start,
            stand_in: stand_in.is_dir().then_some(&stand_in),
            environment: &environment,
            hidden: &settings.secrets,
            mounts: &mounts,
            network: self.has_network(),
        };
        engine.run(&self.runner, &contained)
    }
}
