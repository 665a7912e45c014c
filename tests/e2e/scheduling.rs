//! Order, job slots and memory.

use crate::harness::{KILN, Project};

/// `work` takes a moment, and notes in `@ROOT@/log` when it begins and ends. `peak` reads the most at once.
fn with_counting_tool(project: Project) -> Project {
    project.write_program("../bin/work", "#!/bin/sh\necho +1 >> @ROOT@/log; sleep 0.25; echo -1 >> @ROOT@/log\n");
    project.write("src/Makefile", "all: 1 2 3 4 5 6 7 8\n1 2 3 4 5 6 7 8:\n\t@work\n");
    let targets: String = (0..8).map(|number| format!("add_custom_target(t{number} ALL work)\n")).collect();
    project.write("src/CMakeLists.txt", &format!("cmake_minimum_required(VERSION 3.16)\nproject(p NONE)\n{targets}"));
    project
}

fn peak(project: &Project) -> usize {
    project.sh("awk '{ now += $1; if (now > most) most = now } END { print most }' ../log; rm ../log").parse().unwrap()
}

#[test]
fn a_node_starts_the_moment_that_it_is_ready() {
    let project = Project::new(
        "nodes:
  slow: {timeout: 60s, run: read < @ROOT@/gate}
  first: {run: 'true'}
  second: {deps: first, timeout: 60s, run: echo > @ROOT@/gate}",
    );
    project.gate("gate");
    project.build("-j 2");
}

#[test]
fn a_failure_stops_the_build_unless_it_keeps_going() {
    let project =
        Project::new("nodes:\n  bad: {run: 'false'}\n  after: {deps: bad, run: 'true'}\n  other: {run: 'true'}");
    assert_eq!(project.fails("-j 1").with_status("skipped"), ["after", "other"]);
    let run = project.fails("-j 1 -k").ran("other").says("ended  1 ran, 0 cached, 1 failed, 1 skipped");
    assert_eq!(run.field("after", "reason"), "`bad` was not built");
}

#[test]
fn the_longest_remaining_path_goes_first() {
    let project = Project::new(
        "params: {v: 1}\nnodes:
  short: {run: 'echo ${{ v }}'}
  head: {run: 'echo ${{ v }} > $out/f'}
  tail: {deps: head, run: 'true'}
  long: {run: 'echo ${{ v }}; sleep 2'}",
    );
    let first = |arguments| {
        project.build(arguments).stderr.split([' ', ':']).filter(|word| !word.is_empty()).nth(1).unwrap().to_owned()
    };
    assert_eq!([first("-j 1"), first("-j 1 -D v=2")], ["head", "long"]);
}

#[test]
fn make_and_ninja_share_one_budget() {
    let project = with_counting_tool(Project::new(
        "nodes:\n  make: {matrix: {n: [1, 2]}, source: ./src, run: make}\n  ninja: {matrix: {n: [1, 2]}, source: ./src, cmake: }",
    ));
    for (arguments, expected) in
        [("-j 4", 4), ("make-1 -j 3 --force", 3), ("ninja-1 -j 3 --force", 3), ("make-1 ninja-1 -j 1 --force", 1)]
    {
        project.build(arguments);
        assert_eq!(peak(&project), expected, "{arguments}");
    }
}

#[test]
fn an_old_ninja_and_a_script_that_takes_a_count_get_reserved_slots() {
    let project = with_counting_tool(Project::new(
        "nodes:
  old: {source: ./src, cmake: }
  counted: {source: ./src, run: make -j$KILN_JOBS}
  fixed: {source: ./src, jobs: 2, run: 'make; echo $KILN_JOBS > $out/f'}",
    ));
    let real = project.sh("command -v ninja");
    project.write_program(
        "../bin/ninja",
        &format!("#!/bin/sh\n[ \"$1\" != --version ] || exec echo 1.11.1\nunset MAKEFLAGS; exec {real} \"$@\""),
    );
    for (arguments, most) in [("old -j 3", 3), ("counted -j 3", 3), ("fixed -j 5", 2), ("-j 3 --force", 3)] {
        project.build(arguments);
        assert_eq!(peak(&project), most, "{arguments}");
    }
    assert_eq!(project.read("out/fixed/f"), "2\n");
}

#[test]
fn tokens_that_die_with_their_holder_come_back() {
    let project = with_counting_tool(Project::new(
        "nodes:\n  thief: {run: '(read -N3 -u100; kill -KILL $BASHPID) || true'}\n  after: {source: ./src, deps: thief, run: make}",
    ));
    project.build("-j 4");
    assert_eq!(peak(&project), 4);
}

#[test]
fn kiln_joins_an_outer_make() {
    let project = with_counting_tool(Project::new("nodes: {a: {matrix: {n: [1, 2, 3]}, source: ./src, run: make}}"));
    project.write("Makefile", &format!("all: kiln a b c\nkiln:\n\t+{KILN} build\na b c:\n\twork; work\n"));
    project.try_sh("make -j5").exits(0).omits("tokens");
    assert_eq!(peak(&project), 5);
}

#[test]
fn nodes_that_claim_all_memory_take_turns() {
    let project = with_counting_tool(Project::new("nodes: {a: {matrix: {n: [1, 2, 3]}, memory: 100TB, run: work}}"));
    project.build("-j 3");
    assert_eq!(peak(&project), 1);
}

/// A memory cgroup beneath the test's own.
struct Cap(std::path::PathBuf);

impl Cap {
    fn new(project: &Project, bytes: &str) -> Cap {
        let script = format!(
            "if own=$(grep -Po '(?<=:memory:).*' /proc/self/cgroup); then
  group=/sys/fs/cgroup/memory$own/{0}; mkdir $group; echo {bytes} > $group/memory.limit_in_bytes; echo 0 > $group/memory.swappiness
else
  group=/sys/fs/cgroup$(dirname $(grep -Po '(?<=^0::).*' /proc/self/cgroup))/{0}; mkdir $group; echo {bytes} > $group/memory.max; echo 0 > $group/memory.swap.max
fi; echo $group",
            project.root.file_name().unwrap().display()
        );
        Cap(project.sh(&script).into())
    }
}

impl Drop for Cap {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.0);
    }
}

#[test]
#[ignore = "needs leave to make a cgroup; scripts/test runs it where it has that"]
fn under_a_memory_cap_a_killed_node_is_retried_with_fewer_jobs_and_peaks_are_learned() {
    let project = Project::new(
        "params: {v: 1}\nnodes:
  wide: {run: 'for n in $(seq $KILN_JOBS); do hog & pids+=($!); done; for pid in ${pids[@]}; do wait $pid; done'}
  single: {matrix: {n: [1, 2]}, run: 'echo ${{ v }}; hog'}",
    );
    project.write("../hog.c", "#include <stdlib.h>\n#include <string.h>\n#include <unistd.h>\nint main(void) { memset(malloc(200 << 20), 1, 200 << 20); usleep(1200000); }");
    project.sh("mkdir ../bin; cc -O0 -fno-builtin ../hog.c -o ../bin/hog");
    let cap = Cap::new(&project, "350M");
    let capped = |arguments: &str| {
        project.try_sh(&format!("echo $$ > {}/cgroup.procs; kiln build {arguments}", cap.0.display())).exits(0)
    };
    capped("wide -j 4")
        .says("wide: it was killed for lack of memory; trying again with at most 2 jobs")
        .says("at most 1 job at a time");
    capped("single -j 1");
    capped("single -j 2 -D v=2").omits("lack of memory");
}
