//! Checks a commit out of its mirror, with submodules, large files and history if asked.

use super::git_mirror::{Mirror, plain_git};
use super::{Fetcher, Pin, is_local, lock};
use crate::disk;
use crate::exec::{Command, CommandFailed, Mode};
use crate::model::plan::Git;
use crate::model::{Bytes, Map};
use anyhow::{Context, Result, anyhow, bail};
use std::path::Path;

const DEEPEST_SUBMODULE: usize = 16;

struct Submodule {
    path: Bytes,
    url: String,
    commit: String,
}

impl Fetcher<'_> {
    pub fn resolve_git(&self, git: &Git) -> Result<Pin> {
        if lock::is_commit(git) {
            Ok(Pin::Fixed(git.reference.to_ascii_lowercase()))
        } else {
            Mirror::open(self, &git.url)?.resolve(&git.reference)
        }
    }

    /// Fills the empty folder `target`.
    pub fn check_out(&self, git: &Git, commit: &str, target: &Path) -> Result<()> {
        if commit.len() != 40 || hex::decode(commit).is_err() {
            bail!("`{commit}` in kiln.lock is not a commit; run `kiln update`");
        }
        self.check_out_from(git, (&git.url, commit), target, 0)
    }

    fn check_out_from(&self, git: &Git, (url, commit): (&str, &str), target: &Path, depth: usize) -> Result<()> {
        let mirror = Mirror::open(self, url)?;
        let attempt = || {
            mirror.obtain(commit, (depth == 0).then_some(&git.reference), git.keep_git && depth == 0)?;
            self.write_files(git, &mirror, commit, target)?;
            if git.keep_git && depth == 0 { self.write_history(&mirror, commit, target) } else { Ok(()) }
        };
        match attempt() {
            Err(error) if error.is::<CommandFailed>() && !self.offline => {
                self.runner.log.say("the mirror may be damaged; fetching it anew")?;
                disk::children(target).try_for_each(|path| disk::remove(&path))?;
                mirror.reset()?;
                attempt()?;
            }
            outcome => outcome?,
        }
        let submodules = if git.submodules { submodules(&mirror, commit)? } else { Vec::new() };
        let is_parent_local = is_local(&mirror.address);
        drop(mirror);
        for submodule in submodules {
            let own_url = submodule_url(url, &submodule.url);
            if depth >= DEEPEST_SUBMODULE || own_url.starts_with('-') || (is_local(&own_url) && !is_parent_local) {
                bail!(
                    "the submodule {} is refused: it nests too deep, or a remote repository names the local path {own_url}",
                    submodule.path
                );
            }
            let checked_out =
                self.check_out_from(git, (&own_url, &submodule.commit), &submodule.path.under(target), depth + 1);
            checked_out.with_context(|| format!("in the submodule {}", submodule.path))?;
        }
        Ok(())
    }

    fn write_files(&self, git: &Git, mirror: &Mirror, commit: &str, target: &Path) -> Result<()> {
        let index = self.scratch.join("index");
        disk::remove(&index)?;
        let mut settings = vec!["core.bare=false", "core.symlinks=true", "checkout.workers=0"];
        if git.lfs {
            mirror.obtain_large_files(commit)?;
            settings.extend(["filter.lfs.process=git-lfs filter-process", "filter.lfs.required=true"]);
        }
        let read_tree = Command { folder: target.to_owned(), ..mirror.git()? }
            .env("GIT_INDEX_FILE", index)
            .env("GIT_WORK_TREE", target);
        let read_tree = read_tree.args(settings.into_iter().flat_map(|setting| ["-c", setting])).args([
            "read-tree",
            "--reset",
            "-u",
            commit,
        ]);
        self.runner.run(&read_tree.labelled("git read-tree"), Mode::Free)
    }

    /// A `.git` with only the commit's ancestors and their tags, and nothing of the time or place of the fetch.
    fn write_history(&self, mirror: &Mirror, commit: &str, target: &Path) -> Result<()> {
        let dot_git = target.join(".git");
        let tags = self.runner.output(&mirror.git()?.args([
            "for-each-ref",
            "--merged",
            commit,
            "--format=%(objectname) %(refname)",
            "refs/tags",
        ]))?;
        let tags = String::from_utf8_lossy(&tags);
        for folder in ["objects/pack", "refs"] {
            fs_err::create_dir_all(dot_git.join(folder))?;
        }
        fs_err::write(dot_git.join("HEAD"), format!("{commit}\n"))?;
        fs_err::write(dot_git.join("packed-refs"), &*tags)?;
        fs_err::write(dot_git.join("config"), "[core]\n\trepositoryformatversion = 0\n\tbare = false\n")?;
        let wanted: String = tags
            .lines()
            .filter_map(|line| line.split(' ').next())
            .chain([commit])
            .map(|object| format!("{object}\n"))
            .collect();
        let pack = mirror
            .git()?
            .args(["pack-objects", "--quiet", "--revs", "--threads=1", "--delta-base-offset"])
            .args([dot_git.join("objects/pack/pack")]);
        self.runner.output(&Command { input: wanted.into(), ..pack })?;
        self.runner.run(&plain_git(target)?.args(["read-tree", commit]), Mode::Free)
    }
}

fn submodules(mirror: &Mirror, commit: &str) -> Result<Vec<Submodule>> {
    let settings =
        mirror.ask(["config", "--null", "--list", "--blob", &format!("{commit}:.gitmodules")])?.unwrap_or_default();
    let settings = String::from_utf8_lossy(&settings);
    let settings: Map<&str, &str> = settings.split('\0').filter_map(|setting| setting.split_once('\n')).collect();
    let listing =
        mirror.ask(["ls-tree", "-r", "-d", "-z", commit])?.ok_or_else(|| anyhow!("cannot list the commit {commit}"))?;
    let mut submodules = Vec::new();
    for entry in listing.split(|&byte| byte == 0).filter_map(|entry| entry.strip_prefix(b"160000 commit ")) {
        let (commit, path) = (String::from_utf8_lossy(&entry[..40]).into_owned(), Bytes::from(&entry[41..]));
        let section = settings
            .iter()
            .find_map(|(key, value)| key.strip_suffix(".path").filter(|_| value.as_bytes() == &path[..]));
        let setting = |name: &str| settings.get(format!("{}.{name}", section?).as_str()).copied();
        let url = setting("url").ok_or_else(|| anyhow!("the submodule {path} has no URL in .gitmodules"))?.to_owned();
        submodules.extend((setting("update") != Some("none")).then_some(Submodule { path, url, commit }));
    }
    Ok(submodules)
}

/// A URL that starts with `./` or `../` is relative to the parent's, as if that were a folder.
fn submodule_url(parent: &str, url: &str) -> String {
    let (mut base, mut rest, mut separator) = (parent.trim_end_matches('/').to_owned(), url, "/");
    if !url.starts_with("./") && !url.starts_with("../") {
        return url.to_owned();
    }
    while let Some((step @ ("." | ".."), after)) = rest.split_once('/') {
        match base.rfind(['/', ':']).filter(|&at| !matches!(&base[at + 1..], "." | "..")) {
            _ if step == "." => {}
            Some(at) => {
                separator = if base[at..].starts_with(':') { ":" } else { "/" };
                base.truncate(at);
            }
            None => base.push_str("/.."),
        }
        rest = after;
    }
    format!("{base}{separator}{rest}")
}

#[test]
fn relative_submodule_urls_follow_the_parent() {
    assert_eq!(submodule_url("https://host/a/b.git/", "../../c/d.git"), "https://host/c/d.git");
    assert_eq!(submodule_url("git@host:b.git", "../c.git"), "git@host:c.git");
    assert_eq!(submodule_url("git@host:a/b", "./c"), "git@host:a/b/c");
    assert_eq!(submodule_url("../b", "../../c"), "../../c");
}
