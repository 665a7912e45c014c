//! What reruns a node, and what does not.

use crate::harness::Project;

const COPY: &str = "nodes: {a: {inputs: in, run: cp in $out/f}}";

#[test]
fn only_declared_variables_are_seen() {
    let project = Project::new("nodes: {a: {run: 'echo \"${FOO-unset}\" > $out/f'}}");
    project.with("FOO", "a").build("").ran("a");
    project.with("FOO", "b").build("").ran("");
    assert_eq!(project.read("out/a/f"), "unset\n");
    project.edit("kiln.yaml", "{run", "{pass_env: FOO, run").with("FOO", "a").build("").ran("a");
    project.with("FOO", "b").build("").ran("a").says("a: the variable FOO changed");
    assert_eq!(project.read("out/a/f"), "b\n");
    project.with("FOO", "").build("").ran("a");
    project.build("").ran("a");
}

#[test]
fn the_environment_is_the_documented_one() {
    let project = Project::new(
        "nodes: {a: {run: 'env | cut -d= -f1 | sort | xargs > $out/names; umask > $out/umask; ls -A $HOME $TMPDIR | grep -v : | wc -w > $out/n'}}",
    );
    project.with("https_proxy", "http://127.0.0.1:9").with("SSL_CERT_FILE", "/dev/null").sh("umask 077; kiln build");
    let expected = "CCACHE_DISABLE GIT_CEILING_DIRECTORIES HOME KILN_JOBS KILN_WORK LC_ALL MAKEFLAGS PATH PWD PYTHONDONTWRITEBYTECODE SCCACHE_RECACHE SHELL SHLVL SOURCE_DATE_EPOCH SSL_CERT_FILE TMPDIR TZ _ out\n";
    assert_eq!(
        [project.read("out/a/names"), project.read("out/a/umask"), project.read("out/a/n")],
        [expected, "0022\n", "0\n"]
    );
}

#[test]
fn a_changed_script_reruns_and_comments_and_unused_params_do_not() {
    let project = Project::new("params: {used: 1, unused: 1}\nnodes:\n  a: {run: 'echo ${{ used }} > $out/f'}");
    project.build("");
    project.build("-D used=2").ran("a").says("a: the script changed from `echo '1' > $out/f` to `echo '2' > $out/f`");
    project.build("-D unused=2").ran("");
    project
        .edit("kiln.yaml", "  a: {", "  # A comment.\n  a: {description: new, timeout: 1h, retries: 2, jobs: 1, ")
        .build("")
        .ran("");
    project.with("TERM", "vt100").build("-j 7").ran("");
}

#[test]
fn the_exec_bit_counts_and_other_mode_bits_do_not() {
    let project = Project::new(COPY);
    project.write("in", "x").build("");
    project.sh("chmod 664 in");
    project.build("").ran("");
    project.sh("chmod +x in");
    project.build("").ran("a").says("input in changed");
    assert_eq!(project.tree("out/a")["f"], "(x) x");
}

#[test]
fn an_edit_with_the_same_size_and_time_is_seen_and_a_touch_is_none() {
    let project = Project::new(COPY);
    project.write("in", "aaa").build("");
    project.build("");
    project.sh("touch -r in ../time; printf bbb > in; touch -r ../time in");
    project.build("").ran("a");
    project.sh("touch in");
    project.build("").ran("");
    project.sh("for n in $(seq 100 199); do printf $n > in; kiln build -q; [[ $(cat out/a/f) == $n ]]; done");
}

#[test]
fn an_input_edited_during_the_run_is_not_cached() {
    for (declared, back_in_time) in [("inputs: in, ", false), ("inputs: in, ", true), ("", false)] {
        let project = Project::new(&format!(
            "nodes: {{a: {{{declared}run: 'test -e in; read < @ROOT@/before; cp in $out/f; read < @ROOT@/after'}}}}"
        ));
        let (before, after) = (project.gate("before"), project.gate("after"));
        let build = |during: &str, then: &str| {
            let started = project.start("build");
            before.pass(|| _ = (project.read("in") != during).then(|| project.write("in", during)));
            after.pass(|| _ = (during != then).then(|| project.write("in", then)));
            started.finish().exits(0).ran("a")
        };
        project.write("in", "A");
        build("B", if back_in_time { "A" } else { "B" }).says("its result is not cached: in changed while it ran");
        project.write("in", "A");
        build("A", "A").omits("its result is not cached");
        assert_eq!(project.read("out/a/f"), "A");
    }
}

#[test]
fn a_dependency_edited_during_the_run_spoils_the_result() {
    let project =
        Project::new("nodes:\n  a: {run: echo a > $out/f}\n  b: {deps: a, run: 'read < @ROOT@/gate; cp out/a/f $out'}");
    let (gate, started) = (project.gate("gate"), project.start("build"));
    gate.pass(|| _ = project.write("out/a/f", "edited"));
    started.finish().exits(0).says("out/a changed while it ran");
    let started = project.start("build");
    gate.pass(|| ());
    started.finish().exits(0).ran("b");
    assert_eq!(project.read("out/b/f"), "a\n");
}

#[test]
fn ignored_files_count_as_inputs_and_are_hidden_from_a_source() {
    let project = Project::new(
        "nodes:\n  input: {inputs: dir, run: cat dir/ignored > $out/f}\n  copy: {source: ./dir, run: ls -A > $out/f}",
    );
    project
        .write("dir/.gitignore", "ignored\n")
        .write("dir/ignored", "1")
        .write("dir/.git/HEAD", "x")
        .write(".gitignore", "*\n")
        .build("");
    assert_eq!(project.read("out/copy/f"), ".gitignore\n");
    project.write("dir/ignored", "2").build("").ran("input");
    project.write("dir/.git/HEAD", "y").build("").ran("");
    project.write("dir/new", "").build("").ran("input copy").says("source ./dir changed (new was added)");
}

#[test]
fn globs_add_and_exclude() {
    let project = Project::new("nodes: {a: {inputs: ['src/**/*.c', 'é d/*', '!src/skip'], run: 'true'}}");
    project
        .write("src/a.c", "")
        .write("src/deep/b.c", "")
        .write("src/skip/c.c", "")
        .write("src/a.h", "")
        .write("é d/x y", "")
        .build("");
    project.write("src/skip/c.c", "2").write("src/a.h", "2").build("").ran("");
    project.write("src/deep/er/c.c", "").build("").ran("a").says("input src/deep/er/c.c was added");
    project.remove("é d/x y").write("é d/z", "").build("").ran("a").says("input é d/x y was removed");
}

#[test]
fn the_whole_project_as_a_source_leaves_out_what_kiln_writes() {
    let project = Project::new("cache: my-cache\nnodes: {a: {source: ., inputs: ., run: ls -A > $out/f}}")
        .with("KILN_CACHE_DIR", "");
    project.build("");
    project.write("kiln.lock", "version: 1\n").build("").ran("");
    assert_eq!(project.read("out/a/f"), "kiln.yaml\n");
}

#[test]
fn an_input_that_is_a_link_counts_by_its_content() {
    let project = Project::new("nodes: {a: {inputs: link, trace: false, run: cat link > $out/f}}");
    project.write("../real", "1").sh("ln -s ../real link");
    project.build("");
    project.write("../real", "2").build("").ran("a");
}

#[test]
fn the_same_bytes_stop_a_rebuild_in_the_same_build() {
    let project = Project::new(
        "default: last\nnodes:
  always: {cache: false, run: 'cut -c1 @ROOT@/value > $out/f; cp @ROOT@/value generated'}
  middle: {deps: always, run: cp out/always/f $out}
  last: {deps: middle, inputs: generated, run: cat out/middle/f generated > $out/f}",
    );
    project.write("../value", "a1").build("").ran("always middle last");
    project.build("").ran("always");
    project.write("../value", "a2").build("").ran("always last");
    project
        .write("../value", "b2")
        .build("")
        .ran("always middle last")
        .says("middle: dependency always changed (f changed)");
    assert_eq!(project.read("out/last/f"), "b\nb2");
}

#[test]
fn force_reruns_one_node_and_only_uses_what_was_last_built() {
    let project = Project::new(
        "nodes:\n  a: {inputs: in, run: cp in $out}\n  b: {deps: a, inputs: own, run: cat out/a/in own > $out/f}",
    );
    project.write("in", "1").write("own", "x").kiln("build b --only").exits(2).says("`a` as it was last built");
    project.build("");
    project.build("a --force").ran("a").says("a: --force");
    project.build("b --force").ran("b");
    project.write("in", "2").write("own", "y").build("b --only").ran("b");
    assert_eq!(project.read("out/b/f"), "1y");
    project.build("").ran("a b");
    project.write("in", "1").build("").ran("");
}

#[test]
fn another_cache_starts_afresh() {
    let project = Project::new(COPY);
    project.write("in", "x").build("");
    project.build("--cache-dir ../other").ran("a");
    project.second_checkout().build("--cache-dir @ROOT@/other").ran("");
}

#[test]
fn a_change_of_kind_is_one_reason() {
    let project = Project::new("nodes: {a: {dir: src}}");
    project.write("src/f", "").build("");
    let run = project.edit("kiln.yaml", "dir: src", "source: ./src, run: 'true'").build("");
    assert_eq!(run.field("a", "reason"), "it is no longer taken from the folder src");
}
