//! `kiln.lock`, when someone else writes to it during a build.

use crate::harness::{Project, Run};

/// Pins `a`, waits, and then pins `b`.
fn build_while(change: impl FnOnce(&Project)) -> (Project, Run) {
    let project = Project::new(
        "nodes:\n  a: {download: a.bin}\n  wait: {deps: a, run: 'read < @ROOT@/gate'}\n  b: {deps: wait, download: b.bin}",
    );
    let gate = project.write("a.bin", "a").write("b.bin", "b").gate("gate");
    let started = project.start("build");
    gate.pass(|| change(&project));
    let run = started.finish();
    (project, run)
}

#[test]
fn pins_that_came_or_went_meanwhile_stay_so() {
    let (project, run) = build_while(|project| _ = project.edit("kiln.lock", "a.bin:", "pulled.bin:"));
    run.exits(0);
    assert_eq!(project.sh("grep -o '[a-z]*\\.bin' kiln.lock | xargs"), "b.bin pulled.bin");
}

#[test]
fn a_pin_that_came_meanwhile_is_not_replaced() {
    let (project, run) = build_while(|project| _ = project.edit("kiln.lock", "a.bin:", "b.bin:"));
    run.exits(1).says("run `kiln update`");
    assert!(project.read("kiln.lock").ends_with(&format!("b.bin: {}\n", project.sh("sha256sum a.bin | cut -c-64"))));
}

#[test]
fn a_file_with_a_merge_conflict_is_left_alone() {
    let (project, run) = build_while(|project| _ = project.write("kiln.lock", "<<<<<<< ours\n"));
    run.says("kiln.lock is damaged");
    assert_eq!(project.read("kiln.lock"), "<<<<<<< ours\n");
}

#[test]
fn a_link_to_a_shared_file_stays_a_link() {
    let (project, run) =
        build_while(|project| drop(project.sh("mv kiln.lock ../shared.lock; ln -s ../shared.lock kiln.lock")));
    run.exits(0);
    assert_eq!(project.sh("test -L kiln.lock; grep -o '[a-z]*\\.bin' ../shared.lock | xargs"), "a.bin b.bin");
}
