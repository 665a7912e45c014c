//! Where a node's commands run, and with which variables.

use super::job::{Attempt, Job};
use crate::disk;
use crate::exec::Environment;
use crate::exec::container::{self, ContainerEngine};
use crate::exec::trace::SEARCH_MARKER;
use crate::model::{Bytes, Digest, Map};
use crate::store::Area;
use anyhow::Result;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The kernel takes no longer argument or variable than twice this.
pub(super) const LONGEST_ARGUMENT: usize = 64 << 10;

/// Where a node's commands run.
pub(super) struct Site {
    pub work: PathBuf,
    /// Where a step starts unless it says otherwise.
    pub start: PathBuf,
    pub environment: Environment,
    /// Its dependencies' shared libraries, by the names that the loader is asked for.
    pub libraries: Map<Bytes, PathBuf>,
    /// Its `caches`, held against collection.
    pub caches: Vec<(PathBuf, std::fs::File)>,
}

impl Attempt<'_> {
    pub(super) fn site(&self, work: &Path, source_copy: Option<&Path>) -> Result<Site> {
        let Job { pass, node, settings, .. } = self.job;
        let engine = pass.engine;
        let mut caches = Vec::new();
        for cache in settings.caches.iter().filter(|_| !node.always_runs) {
            let within = Bytes::normalized(&cache.as_bytes()[2..]).unwrap_or_default();
            let kept = engine.store.kept_folder(Area::Downloads, &Digest::of(&within).to_string()[..32])?;
            let link = within.under(&work.join("home"));
            disk::remove(&link)?;
            disk::with_parents(&link, || fs_err::os::unix::fs::symlink(&kept.0, &link))?;
            caches.push(kept);
        }
        let start = source_copy.unwrap_or(engine.workspace.project().as_std_path()).to_owned();
        Ok(Site {
            work: work.to_owned(),
            start,
            environment: self.environment(work),
            libraries: self.libraries(),
            caches,
        })
    }

    /// Only a library that a linker can find counts. Any other is its dependency's own affair.
    fn libraries(&self) -> Map<Bytes, PathBuf> {
        let Job { pass, visible, .. } = self.job;
        let mut libraries = Map::default();
        for &dep in visible.iter().rev().filter(|&&dep| pass.graph[dep].alias_of.is_none()) {
            let (folder, layout) = (pass.engine.workspace.result_folder(&pass.graph[dep].name), pass.layout(dep));
            let paths = &layout.shared_libraries;
            let linked = paths.iter().filter(|path| path.ends_with(".so"));
            let linked: crate::model::Set<PathBuf> =
                linked.filter_map(|path| folder.join(path).canonicalize().ok()).collect();
            for path in paths {
                let has_plain_name =
                    path.split_once(".so.").is_some_and(|(stem, _)| paths.binary_search(&format!("{stem}.so")).is_ok());
                if has_plain_name || folder.join(path).canonicalize().is_ok_and(|real| linked.contains(&real)) {
                    libraries.insert(Bytes::split(path.as_bytes()).1.into(), folder.join(path));
                }
            }
        }
        libraries
    }

    pub(super) fn has_network(&self) -> bool {
        self.job.plan.network && !self.job.pass.engine.options.offline
    }

    fn environment(&self, work: &Path) -> Environment {
        let Job { pass, node, plan, settings, visible, .. } = self.job;
        let (engine, workspace) = (pass.engine, pass.engine.workspace);
        let joined = |folders: &mut dyn Iterator<Item = PathBuf>| {
            folders.map(PathBuf::into_os_string).collect::<Vec<OsString>>().join(":".as_ref())
        };
        let is_callers = node.always_runs && plan.container.is_none();
        let mut environment = if is_callers { Environment::inherited() } else { Environment::clean() };
        if !is_callers {
            environment.set("HOME", work.join("home"));
            environment.set("TMPDIR", work.join("tmp"));
            environment.set(
                "GIT_CEILING_DIRECTORIES",
                joined(
                    &mut [workspace.own("work"), workspace.own("scratch"), workspace.project().join("out").into()]
                        .into_iter(),
                ),
            );
            environment.0.extend(
                Environment::proxies().filter(|_| self.has_network()).map(|(name, value)| (name.into(), value.into())),
            );
            let taken = plan.pass_env.iter().chain(&settings.secrets).filter(|name| *name != "PATH");
            environment.0.extend(taken.filter_map(|name| Some((name.into(), std::env::var_os(name)?))));
        }
        if plan.container.is_some() {
            Environment::certificates().for_each(|(name, _)| drop(environment.0.remove(&name)));
        } else if !is_callers {
            environment.set(
                "PATH",
                joined(
                    &mut [workspace.own(SEARCH_MARKER)].into_iter().chain(engine.host.search_path().iter().cloned()),
                ),
            );
        }
        // Last to first, since each goes in front of the others.
        let has_room = visible.len() * (workspace.project().as_str().len() + 32) < LONGEST_ARGUMENT;
        for &dep in visible.iter().rev() {
            let (folder, layout) = (workspace.result_folder(&pass.graph[dep].name), pass.layout(dep));
            if let Some(engine) =
                (is_callers && pass.graph[dep].kind == "image").then(ContainerEngine::find).and_then(Result::ok)
            {
                environment.set(container::CHOICE, engine.program());
            }
            if layout.has_bin {
                environment.add("PATH", folder.join("bin"));
            }
            // A configure script looks nowhere else, and would take the system's copy without a word.
            if node.kind == "run" {
                layout.has_include.then(|| environment.add("CPATH", folder.join("include")));
                let holds_libraries =
                    |name: &&str| layout.libraries.iter().any(|path| path.split('/').next() == Some(name));
                ["lib64", "lib"]
                    .into_iter()
                    .filter(holds_libraries)
                    .for_each(|name| environment.add("LIBRARY_PATH", folder.join(name)));
            }
            // auditwheel looks for what to bundle as the loader would, and so would pack the system's copy.
            let holders = layout.shared_libraries.iter().filter_map(|path| Some(path.rsplit_once('/')?.0));
            for within in holders.collect::<std::collections::BTreeSet<_>>() {
                environment.add("AUDITWHEEL_LD_LIBRARY_PATH", folder.join(within));
            }
            layout.pkg_config.iter().rev().for_each(|within| environment.add("PKG_CONFIG_PATH", folder.join(within)));
            if pass.graph[dep].alias_of.is_none() && (has_room || layout.has_folders) {
                environment.add("CMAKE_PREFIX_PATH", folder);
            }
            if pass.node(dep).exports_digest.is_some() {
                pass.node(dep)
                    .settings()
                    .exports
                    .iter()
                    .for_each(|(name, value)| environment.add(name, workspace.locate(value)));
            }
        }
        plan.env.iter().for_each(|(name, value)| environment.add(name, workspace.locate(value)));
        environment.set("out", workspace.result_folder(&node.name));
        environment.set("KILN_WORK", work);
        environment.set("KILN_JOBS", self.job.grant.limit().to_string());
        environment
    }
}
