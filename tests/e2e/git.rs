//! The `git` kind and the lock file, against real repositories.

use crate::harness::Project;
use crate::servers::{Mock, Reply};

const PIPELINE: &str = "params: {url: 'file://@ROOT@/repo', ref: main, submodules: no, lfs: no, keep_git: no}\nnodes:
  src:
    git: {url: '${{ url }}', ref: '${{ ref }}', submodules: '${{ submodules }}', lfs: '${{ lfs }}', keep_git: '${{ keep_git }}'}";

/// Commits `f` with this text in `@ROOT@/NAME`, and returns the commit.
pub(crate) fn commit(project: &Project, name: &str, text: &str) -> String {
    project.sh(&format!("git init -q @ROOT@/{name}; cd @ROOT@/{name}; echo {text} > f; git add -A; git commit -qm {text}; git rev-parse HEAD"))
}

#[test]
fn a_branch_stays_pinned_until_it_is_updated() {
    let project = Project::new(PIPELINE);
    let first = commit(&project, "repo", "one");
    project.kiln("build --locked").exits(2).says("kiln.lock has no pin for");
    project.build("").ran("src");
    assert_eq!(project.names("out/src"), ["f"]);
    let expected = format!(
        "# Written by kiln. Commit it, and change it with `kiln update`.\nversion: 1\ngit:\n  file://@ROOT@/repo main:\n    branch_at: {first}\n"
    );
    assert_eq!(project.read("kiln.lock").replace('\'', ""), project.fill(&expected));
    commit(&project, "repo", "two");
    project.sh("cd ../repo; echo forced > f; git commit -qa --amend -m forced; mv ../repo ../away");
    project
        .remove("out")
        .build("--locked")
        .ran("")
        .says(&format!("the branch main is pinned at {}; `kiln update` moves it", &first[..12]));
    assert_eq!(project.read("out/src/f"), "one\n");
    project.build("--force --offline").ran("src");
    project.sh("mv ../away ../repo");
    project.kiln("update").exits(0).says(&format!("{first} -> "));
    project.build("").ran("");
    assert_eq!(project.read("out/src/f"), "forced\n");
}

#[test]
fn tags_commits_and_pull_requests_are_refs() {
    let project = Project::new(PIPELINE);
    let first = commit(&project, "repo", "one");
    commit(&project, "repo", "two");
    project.sh("cd ../repo; git tag -am v2 v2.0; git checkout -q --detach");
    commit(&project, "repo", "proposed");
    project.sh("cd ../repo; git update-ref refs/pull/7/head HEAD; git checkout -q main");
    for (reference, text) in
        [("v2.0", "two"), (&first, "one"), (&first[..9], "one"), ("pull/7/head", "proposed"), ("HEAD", "two")]
    {
        project.build(&format!("-D ref={reference}"));
        assert_eq!(project.read("out/src/f").trim(), text);
    }
    project.build("-D ref=v2.0").omits("the branch");
    project.fails("-D ref=v2.1").says("has no branch, tag or commit `v2.1`; did you mean `v2.0`?");
    project.fails("-D url=file://@ROOT@/nothing").says("cannot reach the repository");
    project.kiln("build -D ref=--upload-pack=x").exits(2).says("is not a branch, tag or commit");
}

#[test]
fn one_mirror_gets_no_more_than_it_needs_and_falls_back_for_an_unadvertised_commit() {
    let project = Project::new(PIPELINE);
    let commits: Vec<String> = (0..8).map(|number| commit(&project, "repo", &number.to_string())).collect();
    let count = || {
        project.sh("git --git-dir $(echo ../cache/v1/git/*/mirror) cat-file --batch-all-objects --batch-check | grep -c commit")
    };
    project.build("");
    assert_eq!(count(), "1");
    // The first protocol refuses what no ref points at.
    project.sh("git config --global protocol.version 0");
    for number in [2, 0] {
        project.build(&format!("-D ref={}", commits[number]));
        assert_eq!(project.read("out/src/f"), format!("{number}\n"));
    }
    assert_eq!(project.sh("ls -d ../cache/v1/git/*/ | wc -l"), "1");
    project.fails(&format!("-D ref={}", "a".repeat(40))).says("does not have the commit");
}

#[test]
fn submodules_are_found_by_relative_and_rewritten_urls() {
    let project = Project::new(PIPELINE);
    let add = |parent: &str, path: &str, url: &str, commit: &str| {
        let settings = format!(
            "git config -f .gitmodules submodule.s.{path}.path {path}; git config -f .gitmodules submodule.s.{path}.url {url}"
        );
        project.sh(&format!("cd ../{parent}; {settings}; git add .gitmodules; git update-index --add --cacheinfo 160000,{commit},{path}; git commit -qm {path}; git rev-parse HEAD"))
    };
    let (leaf, other) = (commit(&project, "libs/leaf", "leaf"), commit(&project, "libs/other", "other"));
    commit(&project, "libs/middle", "middle");
    commit(&project, "repo", "top");
    add("repo", "third/middle", "../libs/middle", &add("libs/middle", "leaf", "../leaf", &leaf));
    add("repo", "other", "git@example.invalid:other", &other);
    project.sh("git config --global url.@ROOT@/libs/.insteadOf git@example.invalid:");
    project.build("");
    assert!(project.tree("out/src/other").is_empty());
    for arguments in ["", "--force"] {
        project.build(&format!("-D submodules=yes {arguments}")).ran("src");
        assert_eq!(
            project.sh("cd out/src; cat third/middle/f third/middle/leaf/f other/f; find . -name .git"),
            "middle\nleaf\nother"
        );
    }
}

#[test]
fn large_files_are_content_with_lfs_and_an_error_without_the_tool() {
    let project = Project::new(PIPELINE);
    project.sh("git init -q ../repo; cd ../repo; git lfs install --local; git lfs track f");
    commit(&project, "repo", "content");
    project.sh("mkdir ../few; ln -s $(command -v git bash) ../few");
    project.with("PATH", "@ROOT@/few").fails("-D lfs=yes").says("`git-lfs` is not on PATH; install it with");
    project.build("");
    assert!(project.read("out/src/f").starts_with("version https://git-lfs"));
    project.build("-D lfs=yes").ran("src");
    assert_eq!(project.read("out/src/f"), "content\n");
}

#[test]
fn describe_works_with_history_and_never_finds_the_users_repository() {
    let project = Project::new(&format!(
        "{PIPELINE}\n  version: {{source: src, run: 'git describe --tags --dirty > $out/f || echo unknown > $out/f'}}"
    ));
    project.sh("git init -q; git add -A; git commit -qm mine; git tag users-own");
    commit(&project, "repo", "one");
    project.sh("git -C ../repo tag -am v1 v1");
    let head = commit(&project, "repo", "two");
    project.build("");
    assert_eq!(project.read("out/version/f"), "unknown\n");
    let result = project.build("-D keep_git=yes").field("src", "result");
    assert_eq!(project.read("out/version/f"), format!("v1-1-g{}\n", &head[..7]));
    project.sh("git -C ../repo checkout -qb other");
    commit(&project, "repo", "unrelated");
    project.sh("git -C ../repo tag v9; kiln update -D keep_git=yes");
    project.build("-D keep_git=yes").ran("");
    assert_eq!(project.build("src -D keep_git=yes --cache-dir ../fresh").field("src", "result"), result);
}

#[test]
fn the_users_settings_do_not_change_content() {
    let project = Project::new(PIPELINE);
    project
        .write("../repo/.gitattributes", "hidden export-ignore\n")
        .write("../repo/hidden", "x\n")
        .write_program("../repo/run", "x\n")
        .sh("ln -s f ../repo/link");
    commit(&project, "repo", "one");
    project
        .write("../home/.config/git/attributes", "* text eol=crlf\n")
        .sh("git config --global core.autocrlf true; git config --global core.symlinks false");
    project.with("GIT_DIR", "/nowhere").with("GIT_INDEX_FILE", "/nowhere/index").build("");
    let tree = project.tree("out/src");
    assert_eq!([&tree["f"], &tree["hidden"], &tree["link"], &tree["run"]], ["one\n", "x\n", "-> f", "(x) x\n"]);
}

#[test]
fn a_damaged_mirror_is_fetched_anew() {
    let project = Project::new(PIPELINE);
    commit(&project, "repo", "one");
    project.build("");
    for damage in [
        "chmod u+w objects/pack/*; truncate -s 150 objects/pack/*.pack",
        "touch shallow.lock; rm -f objects/pack/*",
        "rm HEAD",
    ] {
        project.sh(&format!("cd ../cache/v1/git/*/mirror; {damage}"));
        project.build("--force");
        assert_eq!(project.read("out/src/f"), "one\n");
    }
}

#[test]
fn a_mirror_stands_in_for_a_url_outside_the_key() {
    let project = Project::new(PIPELINE);
    commit(&project, "mirror/team/repo", "one");
    let arguments = "-D url=https://example.invalid/team/repo";
    project.fails(&format!("{arguments} --offline")).says("run `kiln fetch` once without --offline");
    project.with("KILN_MIRRORS", "https://example.invalid/=file://@ROOT@/mirror/").build(arguments).ran("src");
    project.build(arguments).ran("");
    project
        .edit("kiln.yaml", "nodes:", "mirrors: {'https://example.invalid/team': ../mirror/team}\nnodes:")
        .build(&format!("{arguments} --cache-dir ../fresh"))
        .ran("src");
    assert!(!project.read("kiln.lock").contains("mirror"));
}

#[test]
fn a_server_that_wants_a_password_fails_at_once_with_a_hint() {
    let (project, server) = (Project::new(PIPELINE), Mock::start(|_| Reply::Status(401)));
    let build = format!("script -qec '{} build -D url=http://{}/repo' /dev/null", crate::harness::KILN, server.address);
    project.try_sh(&build).exits(1).says("wants credentials, and kiln never prompts");
}

#[test]
fn a_damaged_or_newer_lock_is_left_as_it_is() {
    let project = Project::new(PIPELINE);
    commit(&project, "repo", "one");
    project.write("kiln.lock", "version: 1\n<<<<<<< HEAD\n").kiln("build").exits(2).says("kiln.lock is damaged");
    project.write("kiln.lock", "version: 3\nnew: {}\n").kiln("build").exits(2).says("install a newer kiln");
    assert_eq!(project.read("kiln.lock"), "version: 3\nnew: {}\n");
    project.remove("kiln.lock").kiln("fetch").exits(0);
    project
        .write("kiln.lock", &format!("\u{feff}{}", project.read("kiln.lock").replace('\n', "\r\n")))
        .build("--locked")
        .ran("");
    project.remove("kiln.lock").build("").ran("");
}

#[test]
fn an_update_builds_nothing() {
    let project = Project::new(
        "nodes:
  first: {run: 'true'}
  a: {deps: first, git: ../repo}
  heavy: {source: a, run: 'cp f $out'}
  b: {deps: heavy, git: {url: ../repo, ref: main}}",
    );
    commit(&project, "repo", "one");
    project.build("");
    commit(&project, "repo", "two");
    project.kiln("update").exits(0).says("run    a:").omits("heavy").says("b: its pin is dropped");
}
