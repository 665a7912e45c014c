//! Working on one node: `--override`, `edit`, `diff`, `shell` and `watch`.

use crate::harness::{KILN, Project, Started, eventually};

fn project() -> Project {
    let project = Project::new(
        "nodes:
  src: {git: ../repo}
  patched: {source: src, patch: patches/*.patch}
  app: {source: patched, env: {GREETING: hi}, cc: main.c}",
    );
    project.write("../repo/main.c", "int main(void) {\n  return 1;\n}\n").write("../repo/.gitignore", "*.tmp\n");
    project.write(
        "patches/1.patch",
        "--- a/main.c\n+++ b/main.c\n@@ -1,3 +1,3 @@\n int main(void) {\n-  return 1;\n+  return 2;\n }\n",
    );
    crate::git::commit(&project, "repo", "one");
    project
}

fn status(project: &Project) -> i32 {
    project.try_sh("out/app/bin/app").status.unwrap()
}

#[test]
fn a_folder_stands_in_for_a_source_or_a_result() {
    let project = project();
    project
        .write("../mine/main.c", "int main(void) { return 7; }")
        .build("--override patched=../mine")
        .ran("patched app");
    assert_eq!(status(&project), 7);
    project.write_program("../prebuilt/bin/app", "#!/bin/sh\nexit 8").build("--override app=../prebuilt").ran("app");
    assert_eq!(status(&project), 8);
    project.build("");
    assert_eq!(status(&project), 2);
    project.kiln("build --override ap=../mine").exits(2).says("did you mean `app`?");
}

#[test]
fn edits_become_a_patch() {
    let project = project();
    project.build("");
    project.kiln("edit app patches").exits(2).says("is not empty");
    project.kiln("edit app ../work").exits(0).says("builds here now take `patched` from ../work");
    project
        .build("")
        .ran("patched")
        .says(&project.fill("patched: built from your checkout in @ROOT@/work, until `kiln edit patched --stop`"));
    project.edit("../work/main.c", "2", "oops").fails("").says(&project.fill("| @ROOT@/work/main.c:2:10: error:"));
    project.edit("../work/main.c", "oops", "3").write("../work/new.h", "// new\n").write("../work/x.tmp", "").build("");
    assert_eq!(status(&project), 3);
    project.sh("kiln diff app > ../2.patch; mv ../2.patch patches; kiln edit app --stop");
    project.build("").ran("patched").omits("your checkout");
    assert_eq!(project.sh("git -C ../work status --short"), "M main.c\n?? new.h");
    project.kiln("diff app").exits(2).says("is not being edited");
}

#[test]
fn compiler_messages_name_the_users_own_files() {
    let project = Project::new("nodes: {app: {source: ./src, cmake: }}");
    project
        .write(
            "src/CMakeLists.txt",
            "cmake_minimum_required(VERSION 3.16)\nproject(p C)\nadd_executable(p sub/main.c)\n",
        )
        .write("src/sub/main.c", "oops");
    project.fails("").says(&project.fill("| @ROOT@/project/src/sub/main.c:1:1: error:"));
}

#[test]
fn a_shell_has_the_nodes_folder_and_environment_and_cannot_spoil_the_cache() {
    let project = project();
    assert_eq!(
        project
            .with("OUTSIDE", "x")
            .sh("kiln shell app -- bash -c 'echo $GREETING ${OUTSIDE-clean} ${out##*/}; grep return main.c'"),
        "hi clean app\n  return 2;"
    );
    project.build("");
    project.kiln("shell app -- sh -c 'cat main.c; exit 5'").exits(5);
    project.edit("patches/1.patch", "+  return 2", "+  return 3").build("").says("; incremental");
    project.kiln("shell app -- sh -c 'echo \"int main(void) { return 9; }\" | cc -xc -c - -o $KILN_WORK/main.c-*.o; echo > $out/bin/app'").exits(0);
    project.write("../repo/other", "").sh("git -C ../repo add -A; git -C ../repo commit -qm other; kiln update");
    project.build("").says("clean (a shell changed its work folder)").says("rescued");
    assert_eq!(status(&project), 3);
    project.kiln("shell src").exits(2).says("runs no commands");
}

#[test]
fn a_shell_shows_what_a_failure_left() {
    let project = Project::new("nodes: {a: {run: 'echo clue > $KILN_WORK/f; false'}}");
    project.fails("");
    assert_eq!(project.sh("echo 'cat $KILN_WORK/f' | kiln shell a"), "clue");
}

#[test]
fn watch_rebuilds_for_whatever_the_targets_use() {
    let project = Project::new("nodes: {a: {inputs: 'src/*', run: 'cat src/* deep/undeclared > $out/f'}}");
    project.write("src/a", "1").write("deep/undeclared", "!");
    let log = std::fs::File::create(project.path("../log")).unwrap();
    let watch = Started::spawn(project.command(KILN).arg("watch").stderr(log));
    let becomes = |text: &str| {
        let is_there = || std::fs::read_to_string(project.path("out/a/f")).is_ok_and(|found| found == text);
        eventually(text, || (is_there() && project.read("../log").ends_with("Ctrl-C ends it\n")).then_some(()));
    };
    becomes("1!");
    project.write("src/b", "2");
    becomes("12!");
    project.write("deep/undeclared", "?");
    becomes("12?");
    project.edit("kiln.yaml", "run", "rum");
    eventually("the error", || project.read("../log").contains("did you mean `run`?").then_some(()));
    project.edit("kiln.yaml", "rum: 'cat src/*", "run: 'cat src/a");
    becomes("1?");
    watch.signal(rustix::process::Signal::INT);
    watch.finish().exits(130);
}

#[test]
fn a_file_that_git_tracks_is_never_ignored() {
    let project = Project::new(
        "params: {from: src}\ndefault: a\nnodes:\n  src: {git: ../repo}\n  a: {source: '${{ from }}', run: 'cp -R . \"$out\"'}",
    );
    project.write("../repo/made/config.h.in", "tracked");
    crate::git::commit(&project, "repo", "one");
    project.write("../repo/.gitignore", "made/\n.*\n").sh("git -C ../repo add -f .gitignore");
    crate::git::commit(&project, "repo", "two");
    let fetched = project.build("").field("a", "result");
    project.write("../repo/made/config.h", "ignored");
    for arguments in ["--override src=../repo", "-D from=../repo"] {
        assert_eq!(project.build(arguments).field("a", "result"), fetched);
    }
    project.kiln("edit a ../work").exits(0);
    project.build("").ran("src").says("src: it is taken from the folder");
    project.kiln("list").says(&project.fill("taken from @ROOT@/work"));
    project.remove("../work/made/config.h.in").build("").says("made/config.h.in was removed");
}

#[test]
fn an_earlier_checkout_is_taken_up_with_a_word_on_what_it_lacks() {
    let project = project();
    project.sh("kiln edit app ../work; kiln edit app --stop");
    project.kiln("edit app ../work").exits(0).says("taking up the earlier checkout").omits("changed");
    project.kiln("edit app --stop").exits(0);
    project.edit("patches/1.patch", "-  return 1", "-  no longer applies");
    project.kiln("edit app ../work").exits(0).says("made before the source or its patches changed");
}
