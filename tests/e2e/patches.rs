//! The `patch` kind.

use crate::harness::Project;

const LINES: &str = "1\n2\n3\n4\n5\n6\n7\n8\n9\n";
const FIVE: &str = "--- a/f\n+++ b/f\n@@ -4,3 +4,3 @@\n 4\n-5\n+five\n 6\n";

fn project() -> Project {
    let project = Project::new("nodes: {p: {source: ./src, patch: [patches/*.patch]}}");
    project.write("src/f", LINES).write("patches/1.patch", FIVE);
    project
}

#[test]
fn the_result_is_always_the_pristine_source_with_the_current_patches() {
    let project = project();
    // git would skip every file, without a word, if it found this repository.
    project.sh("git init -q ..");
    project.edit("patches/1.patch", "--- a", "diff --git a/f b/f\n--- a").build("");
    project.build("--force");
    assert_eq!(project.read("out/p/f"), LINES.replace('5', "five"));
    project.write("patches/2.patch", &FIVE.replace("-5\n+five", "-five\n+FIVE")).build("");
    assert_eq!(project.read("out/p/f"), LINES.replace('5', "FIVE"));
    project.remove("patches/2.patch").edit("patches/1.patch", "five", "V").build("");
    assert_eq!((project.read("out/p/f"), project.read("src/f")), (LINES.replace('5', "V"), LINES.to_owned()));
    project.edit("kiln.yaml", "patches/*.patch", "").build("");
    assert_eq!(project.read("out/p/f"), LINES);
}

#[test]
fn a_patch_that_upstream_has_merged_gets_its_own_message() {
    project().write("src/f", &LINES.replace('5', "five")).fails("").says("patches/1.patch is already applied");
}

#[test]
fn shifted_lines_apply_and_changed_context_does_not() {
    let project = project();
    project.write("src/f", &format!("a\nb\n{LINES}")).build("");
    project.write("patches/1.patch", &format!("{FIVE}@@ -8,2 +8,2 @@\n eight\n-9\n+nine\n"));
    project.fails("").says("patches/1.patch does not apply: hunk 2 (line 8) of f does not match the source");
    assert!(!project.exists("out/p"));
    project.write("patches/1.patch", &FIVE.replace("/f", "/x/f")).fails("").says("check `strip` and `dir`");
}

#[test]
fn odd_but_valid_patches_apply() {
    let project = project();
    project
        .write_program("src/run", "old\n")
        .write("src/bare", "old")
        .write("src/gone/x", "x\n")
        .write("src/é name", "old\n")
        .write("src/moved", LINES)
        .write("src/dir/kept", "");
    project.write("patches/1.patch", "--- a/run\n+++ b/run\n@@ -1 +1 @@\n-old\n+new\n--- a/bare\n+++ b/bare\n@@ -1 +1 @@\n-old\n\\ No newline at end of file\n+new\n\\ No newline at end of file\n");
    project.sh(
        "cp -a src ../w; cd ../w; git init -q; git add -A; git commit -qm a
        git rm -qr gone; git mv moved dir/there; echo new > 'é name'; chmod +x f; ln -s f link; printf '\\0\\1' > binary; git add -A
        git diff --cached --binary > ../project/patches/2.patch",
    );
    project.build("");
    project.write_program("../w/run", "new\n").write("../w/bare", "new").remove("../w/.git");
    assert_eq!(project.tree("out/p"), project.tree("../w"));
}

#[test]
fn a_patch_as_people_save_it_gives_the_same_result() {
    let project = project();
    let result = project.build("").field("p", "result");
    for saved in [
        FIVE.replace('\n', "\r\n"),
        format!("\u{feff}{FIVE}"),
        FIVE.trim_end().to_owned(),
        format!("Subject: x\n\nA message.\n---\n{FIVE}-- \n2.40\n"),
    ] {
        assert_eq!(project.write("patches/1.patch", &saved).build("").field("p", "result"), result, "{saved:?}");
    }
    project
        .write("src/f", &LINES.replace('\n', "\r\n"))
        .write("patches/1.patch", &FIVE.replace('\n', "\r\n"))
        .build("");
    assert_eq!(project.read("out/p/f"), LINES.replace('5', "five").replace('\n', "\r\n"));
}

#[test]
fn a_patch_that_changes_nothing_is_an_error() {
    for text in ["", "only words\n", &FIVE.replace("five", "5")] {
        project().write("patches/1.patch", text).fails("").says("patches/1.patch changes nothing");
    }
    project()
        .write("patches/1.patch", "*** a/f\n--- b/f\n***************\n*** 5 ****\n! 5\n--- 5 ----\n! five\n")
        .fails("")
        .says("is a context diff");
}

#[test]
fn a_patch_cannot_write_outside_the_source() {
    let project = project();
    project.write("../outside/sentinel", "5\n").sh("ln -s @ROOT@/outside src/link");
    let change = |path: &str| format!("--- {path}\n+++ {path}\n@@ -1 +1 @@\n-5\n+changed\n");
    let through_new_link = "diff --git a/new b/new\nnew file mode 120000\n--- /dev/null\n+++ b/new\n@@ -0,0 +1 @@\n+@ROOT@/outside\n\\ No newline at end of file\n".to_owned() + &change("a/new/sentinel");
    for patch in [
        change("a/../../../../../../outside/sentinel"),
        change("a/@ROOT@/outside/sentinel"),
        change("a/link/sentinel"),
        through_new_link,
    ] {
        project.write("patches/1.patch", &patch).fails("");
        assert_eq!(project.read("../outside/sentinel"), "5\n");
    }
}

#[test]
fn the_long_form_has_strip_dir_and_files_from_other_results() {
    let project = Project::new(
        "nodes:\n  theirs: {dir: patches}\n  p:\n    source: ./src\n    patch: {files: [\"${{ out('theirs') }}/*.patch\"], strip: 0, dir: sub}",
    );
    project.write("src/sub/f", LINES).write("patches/1.patch", &FIVE.replace("a/", "").replace("b/", "")).build("");
    assert_eq!(project.read("out/p/sub/f"), LINES.replace('5', "five"));
}
