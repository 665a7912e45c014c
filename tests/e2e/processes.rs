//! Stopping, timing out, and logs.

use crate::harness::{KILN, Project, eventually, is_alive};
use rustix::process::Signal;

#[test]
fn no_signal_leaves_a_descendant_or_a_cached_result() {
    for (signal, mode) in [Signal::INT, Signal::TERM, Signal::KILL]
        .into_iter()
        .flat_map(|signal| ["trace: true", "trace: false", "cache: false"].map(|mode| (signal, mode)))
    {
        let project = Project::new(&format!(
            "nodes:\n  a:\n    {mode}\n    run: |
      trap 'exit 0' TERM INT
      (setsid sh -c 'trap \"\" TERM INT HUP; echo $$ > @ROOT@/new; mv @ROOT@/new @ROOT@/pid; exec sleep 600' &)
      read < @ROOT@/gate & wait $!"
        ));
        let (gate, build) = (project.gate("gate"), project.start("build a"));
        let held = gate.await_arrival();
        let grandchild = eventually("the grandchild", || project.exists("../pid").then(|| project.read("../pid")));
        build.signal(signal);
        assert_eq!(build.finish().status, (signal != Signal::KILL).then_some(130), "{mode}");
        eventually("the grandchild to end", || (!is_alive(&grandchild)).then_some(()));
        drop(held);
        project.kiln("build a -n").says("1 would run");
    }
}

#[test]
fn a_node_that_ignores_term_is_killed() {
    let project = Project::new("nodes: {a: {timeout: 200ms, run: 'trap \"\" TERM; echo $$ > @ROOT@/pid; sleep 600'}}");
    project.fails("").says("a: it timed out after 200ms");
    assert!(!is_alive(&project.read("../pid")));
}

#[test]
fn a_daemon_holds_up_neither_the_node_nor_the_next_build() {
    for mode in ["trace: true", "trace: false"] {
        let project =
            Project::new(&format!("nodes: {{a: {{{mode}, run: 'sleep 600 & echo $! > @ROOT@/pid; echo done'}}}}"));
        project.build("");
        assert!(project.kiln("log a").stdout == "done\n" && !is_alive(&project.read("../pid")));
        project.build("--force");
    }
    // What a deploying node starts is meant to stay.
    let project = Project::new("nodes: {a: {cache: false, run: 'sleep 600 & echo $! >> @ROOT@/pids'}}");
    project.build("a");
    project.build("a").omits("waiting");
    project.sh("kill $(cat ../pids)");
}

#[test]
fn standard_input_is_empty_and_there_is_no_terminal() {
    let project = Project::new("nodes: {a: {run: 'cat > $out/f; ! read < /dev/tty'}}");
    project.sh(&format!("echo typed | script -qec '{KILN} build' /dev/null"));
    assert_eq!(project.read("out/a/f"), "");
}

#[test]
fn a_command_has_a_process_group_of_its_own_and_the_huge_pages_of_the_caller() {
    let look = "grep THP_enabled /proc/self/status";
    let project = Project::new(&format!("nodes: {{a: {{run: 'kill -0 -- -$$; {look}'}}}}"));
    project.build("");
    assert_eq!(project.kiln("log a").stdout.trim(), project.sh(look));
}

#[test]
fn a_huge_binary_log_is_whole_and_memory_stays_flat() {
    let project = Project::new("nodes: {a: {run: 'printf \"\\xff\\xfe\"; head -c 1G /dev/zero; printf end; exit 1'}}");
    let measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";
    let run = project
        .try_sh(&format!("python3 -c '{measure}' {KILN} build 2> >(sleep 1; cat >&2)"))
        .exits(0)
        .says("ended  0 ran");
    assert!(run.stdout.trim().parse::<u64>().unwrap() < 100_000 && run.stderr.len() < 5000, "{}", run.stdout);
    assert_eq!(project.sh("kiln log a | wc -c; tail -c 3 out/.kiln/logs/a.log"), format!("{}\nend", (1 << 30) + 5));
}

#[test]
fn a_failure_shows_the_first_error_the_end_and_the_log() {
    let project = Project::new(
        "nodes:\n  a: {run: 'seq 3; echo \"x.c:1: error: the cause\" > /dev/stderr; seq 101 200; exit 2'}",
    );
    let end: String = (181..=200).map(|line| format!("  | {line}\n")).collect();
    project.fails("").says(&format!(
        "FAILED a: the script exited with status 2
  the first error, on line 4 of the log:
  | x.c:1: error: the cause\n  | 101\n  | 102\n  | 103\n  | 104
  the end of the log:\n{end}  the whole log: out/.kiln/logs/a.log\n"
    ));
    Project::new("nodes: {a: {env: {PATH: ''}, run: 'PATH=/nowhere patchelf'}}")
        .fails("")
        .says("`patchelf` is not on PATH; install it with `apt install patchelf`");
}

#[test]
fn retries_start_from_an_empty_output() {
    let project = Project::new(
        "params: {n: 1}\nnodes: {a: {retries: '${{ n }}', trace: false, run: 'mkdir $out/once; echo >> @ROOT@/tries; [ $(wc -l < @ROOT@/tries) = 5 ]'}}",
    );
    project.fails("").says("trying again (1 of 1)");
    project.build("-D n=2").says("trying again (2 of 2)");
}

#[test]
fn a_program_that_was_just_restored_can_run_while_others_start() {
    let nodes: String = (0..40).map(|n| format!("  t{n}: {{run: 'cp /bin/true $out/t; echo {n} >> $out/t'}}\n  u{n}: {{deps: t{n}, run: 'out/t{n}/t ${{{{ v }}}}'}}\n")).collect();
    let project = Project::new(&format!("params: {{v: 1}}\nnodes:\n{nodes}"));
    project.build("-j 16");
    project.remove("out").build("-j 16 -D v=2");
}
