//! Changes where programs and libraries look for libraries, with patchelf as a traced step.

use super::job::Attempt;
use super::site::Site;
use crate::exec::{find_in, missing_tool};
use crate::model::plan::{Role, Step};
use crate::parallel;
use crate::workspace::{Stat, elf};
use anyhow::Result;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

impl Attempt<'_> {
    pub(super) fn set_rpath(&self, site: &Site, file: &Path, rpath: &str) -> Result<()> {
        let args = vec!["--set-rpath".to_owned(), rpath.to_owned(), file.to_string_lossy().into_owned()];
        self.run_step(
            site,
            &Step {
                label: "patchelf".to_owned(),
                program: "patchelf".to_owned(),
                args,
                role: Role::Collect,
                ..Step::default()
            },
        )
        .0
    }

    /// Rewrites RPATH entries that lead into results, so that they start at `$ORIGIN`.
    pub(super) fn relativize_rpaths(&self, site: &Site, out: &Path) -> Result<()> {
        let results = out.parent().expect("a result is in out/");
        let files: Vec<_> =
            walkdir::WalkDir::new(out).into_iter().flatten().filter(|entry| entry.file_type().is_file()).collect();
        let linkages: Vec<_> = parallel::map(&files, parallel::MANY, |entry| elf::linkage_of(entry.path()));
        for (entry, linkage) in files.iter().zip(linkages) {
            let Some(linkage) = linkage else { continue };
            let relative = |path: &String| match Path::new(path).strip_prefix(results) {
                Ok(within) if !within.starts_with(".kiln") => {
                    format!("$ORIGIN/{}{}", "../".repeat(entry.depth()), within.display())
                }
                _ => path.clone(),
            };
            let paths: Vec<String> = linkage.search_paths.iter().map(relative).collect();
            if paths == linkage.search_paths {
                continue;
            } else if find_in(site.environment.search_path(), "patchelf").is_none() {
                self.job.log.note(&format!("its RPATHs stay absolute: {}", missing_tool("patchelf")));
                break;
            }
            fs_err::set_permissions(entry.path(), PermissionsExt::from_mode(Stat::of(entry.path())?.kind.mode()))?;
            self.set_rpath(site, entry.path(), &paths.join(":"))?;
        }
        Ok(())
    }
}
