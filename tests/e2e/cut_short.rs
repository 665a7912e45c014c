//! A run that was cut short, or that has effects outside its folders, is never cached.

use crate::harness::{KILN, Project};
use crate::tracing::script;

#[test]
fn a_result_that_was_removed_under_a_run_fails_it() {
    for (removed, arguments) in [("out", ""), ("out", "--no-trace"), ("out/a", ""), ("out/a/first", "")] {
        let project = script("install -D /dev/null $out/first; read < @ROOT@/gate; install -D /dev/null $out/second");
        let (gate, build) = (project.gate("gate"), project.start(&format!("build {arguments}")));
        gate.pass(|| _ = project.remove(removed));
        build.finish().exits(1).says("was removed while it ran");
        let build = project.start(&format!("build {arguments}"));
        gate.pass(|| ());
        build.finish().exits(0).ran("a");
        assert_eq!(project.names("out/a"), ["first", "second"]);
    }
}

#[test]
fn a_script_may_move_and_remove_what_it_has_made() {
    let project = script(
        "cd $out; mkdir -p d/e gone; touch d/e/f gone/f x.d y; mv d moved; mv gone $TMPDIR; rm moved/e/f x.d y; mv absent z || ln absent z || ln /proc/version z || true",
    );
    project.build("");
    assert!(project.tree("out/a").keys().eq(["moved", "moved/e"]));
    script("touch $out/old $TMPDIR/new; rm -r $out; cp -R $TMPDIR $out").build("");
}

#[test]
fn background_work_is_waited_for_and_fails_the_node_if_it_goes_on() {
    for arguments in ["", "--no-trace"] {
        let project = script("seq 3 | tee >(sleep 0.7; cat > $out/late) > /dev/null");
        project.build(arguments).omits("note");
        assert_eq!(project.read("out/a/late"), "1\n2\n3\n");
    }
    let endless = Project::new(
        "nodes:
  script: {run: '(sleep 600; touch $out/f) &'}
  untraced: {trace: false, run: '(sleep 600; touch $out/f) &'}
  writer: {run: 'setsid sleep 600 > $out/f &'}
  idle: {run: 'sleep 600 &'}",
    );
    let run = endless.fails("-k -j 4").says("`bash` was still at work 5s after the script had ended, and was killed");
    assert_eq!(
        run.says("idle: its result is not cached: it left `sleep` running").with_status("failed"),
        ["script", "untraced", "writer"]
    );
    endless.kiln("build -n idle").says("1 would run");
}

#[test]
fn a_change_to_the_machine_is_made_again_by_each_build() {
    let project = Project::new(
        "params: {v: 1}\nnodes:
  writer: {run: 'echo ${{ v }} | tee /opt/file > $out/f'}
  reader: {deps: writer, run: 'cp /opt/file $out'}
  tidy: {run: 'mkdir /opt/d; touch /opt/d/f; rm /opt/d/f; rmdir /opt/d; mkdir -p /opt; echo > @ROOT@/temporary'}",
    );
    let inside =
        format!("mount -t tmpfs none /opt; for v in 1 2 1; do {KILN} build -D v=$v; cat out/reader/file; done");
    let run = project.try_sh(&format!("unshare --map-root-user --mount sh -ec '{inside}'")).exits(0);
    assert_eq!((run.stdout.as_str(), run.stderr.matches("run    tidy").count()), ("1\n2\n1\n", 1), "{}", run.stderr);
    run.says("writer: its result is not cached: it changed /opt/file, which is outside its own folders");
}

#[test]
fn a_secret_stays_in_no_folder_that_a_run_leaves() {
    let project = Project::new(
        "nodes:
  fails: {secrets: TOKEN, run: 'echo $TOKEN | tee $out/f $TMPDIR/f > /dev/null; echo clue > $out/clue; false'}
  refused: {secrets: TOKEN, source: ./src, run: 'echo $TOKEN > .npmrc; cp .npmrc $out'}
  home: {secrets: TOKEN, caches: ~/.m2, run: 'echo $TOKEN | tee ~/.netrc > ~/.m2/settings.xml; ln -s $TOKEN ~/link'}
  kept: {secrets: TOKEN, source: ./src, incremental: true, run: 'echo $TOKEN >> file; touch $KILN_WORK/$TOKEN'}",
    );
    let run = project.write("src/file", "").with("TOKEN", "made-up-token-4567").fails("-k");
    assert_eq!(run.with_status("failed"), ["fails", "refused"]);
    crate::secrets::assert_nowhere(&project, "made-up-token-4567");
    assert_eq!(project.sh("find out -lname 'made-up*'; cat out/.kiln/failed/fails/clue"), "clue");
}
