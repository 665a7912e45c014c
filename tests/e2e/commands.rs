//! What the commands print.

use crate::harness::{KILN, Project};

fn project() -> Project {
    let project = Project::new(
        "params:
  level: {default: 1, choices: [1, 2], help: How hard to try, env: LEVEL}
nodes:
  a: {description: The first, inputs: in, env: {LEVEL: '${{ level }}'}, run: 'cp in \"$out\"; cat @ROOT@/host; echo said'}
  b: {source: a, run: cp in \"$out\"}
  off: {when: no, run: x}",
    );
    project.write("in", "1").write("../host", "");
    project
}

fn without_times(text: &str) -> String {
    text.split_inclusive([' ', '\n', ')'])
        .map(|word| {
            if word.starts_with(char::is_numeric) && word.trim_end_matches([' ', '\n', ')']).ends_with('s') {
                "T"
            } else {
                word
            }
        })
        .collect()
}

#[test]
fn a_build_prints_plain_lines_and_writes_a_report() {
    let project = project();
    let run = project.build("");
    let expected = "run    a: it is not in the cache\ndone   a in Trun    b: it is not in the cache\ndone   b in Tbuilt  2 ran, 0 cached in T       out/b\n";
    assert_eq!((without_times(&run.stderr).as_str(), run.stdout.as_str()), (expected, ""));
    let node = &run.report["nodes"]["a"];
    assert!(
        node["status"] == "ran"
            && node["reason"] == "it is not in the cache"
            && node["seconds"].is_f64()
            && run.field("a", "key").len() == 64
    );
    assert_eq!(project.build("-q -D level=2").ran("a").stderr, "");
    project.build("a -v --force").says("a | said\n");
    assert_eq!(project.sh("mkdir sub; cd sub; kiln log a"), "said");
}

#[test]
fn a_dry_run_says_what_would_run_and_changes_nothing() {
    let project = project();
    project.kiln("build -n").exits(0).says("1 would run, 1 may, 0 cached");
    project.kiln("check").exits(0).says("kiln.yaml is fine: 2 nodes, 1 param");
    assert!(!project.exists("out"));
    project.build("");
    let before = project.tree("out");
    let expected = "run    a: env LEVEL changed from `1` to `2`; input in changed (last took T
maybe  b: it depends on `a`, whose result is not known yet (last took T\n1 would run, 1 may, 0 cached; up to Tof work, by their last runs\n";
    assert_eq!(without_times(&project.write("in", "2").kiln("build -n -D level=2").stdout), expected);
    assert_eq!(project.kiln("build -n --json").json()["nodes"]["b"]["state"], "maybe");
    assert!(project.tree("out") == before);
}

#[test]
fn list_and_graph() {
    let project = project();
    project.build("a");
    let expected = "\
NODE         KIND  STATE     ABOUT
a            run   cached    The first
b (default)  run   to build
off                off

PARAM  VALUE  ABOUT
level  1      How hard to try [1, 2] ($LEVEL)
";
    assert_eq!(project.kiln("list").stdout, expected);
    let list = project.kiln("list --json").json();
    assert!(list["nodes"]["a"]["state"] == "cached" && list["params"][0]["value"] == "1" && list["off"][0] == "off");
    project.kiln("graph").says("digraph kiln {").says("\"a\" -> \"b\";");
    assert_eq!(
        project.kiln("graph --format mermaid").stdout,
        "flowchart LR\n  n0[\"a (run)\"]\n  n1[\"b (run)\"]\n  n0 --> n1\n"
    );
    assert_eq!(project.kiln("graph --json").json()["nodes"][1]["needs"][0]["node"], "a");
}

#[test]
fn explain_gives_the_key_and_record_against_the_nearest_run() {
    let project = project();
    let key = project.build("").field("a", "key");
    project
        .kiln("explain a")
        .says(&format!("a is cached\nkey     {key}\n"))
        .says("  env LEVEL: 1\n")
        .says("  input in: ")
        .says("  `cp` on PATH: ");
    project
        .write("../host", "new")
        .kiln("explain a")
        .says(&project.fill("Against the nearest cached run:\n  @ROOT@/host changed\n"));
    assert_eq!(
        project.kiln("explain a --json -D level=2").json()["differences"][0],
        "env LEVEL changed from `1` to `2`"
    );
    project.kiln("explain b").says("b may run: it depends on `a`");
}

#[test]
fn two_reports_say_why_one_build_missed() {
    let project = project();
    project.sh("kiln build --report ../1.json; kiln build --report ../2.json -D level=2; echo new > ../host; kiln build --report ../3.json");
    assert_eq!(project.kiln("compare ../1.json ../2.json").stdout, "a\n  env LEVEL: 1 -> 2\n");
    project.kiln("compare ../1.json ../3.json").says(&project.fill("a\n  @ROOT@/host: "));
    project.kiln("compare ../1.json ../1.json").says("every node has the same key");
    project.kiln("compare ../1.json in").exits(2).says("is not a report");
}

#[test]
fn a_terminal_gets_bars_that_fit_and_colour_unless_it_is_refused() {
    let project = Project::new(
        "nodes: {a: {run: 'echo \"[3/9] Building a very long line that cannot fit in the window\"; sleep 0.6'}}",
    )
    .with("TERM", "xterm");
    let shown =
        |project: &Project| project.sh(&format!("script -qec 'stty cols 40 rows 20; {KILN} build --force' /dev/null"));
    let screen = shown(&project);
    assert!(
        screen.contains("a  [3/9] Building")
            && !screen.contains("the window")
            && screen.contains("0/1")
            && screen.contains("\x1b[32m"),
        "{screen:?}"
    );
    assert!(!shown(&project.with("NO_COLOR", "1")).contains("\x1b[3"));
}

#[test]
fn ci_gets_signs_of_life_folded_logs_and_a_summary() {
    let project =
        Project::new("nodes:\n  a: {run: 'echo ::error::from the log; sleep 0.7'}\n  b: {deps: a, run: exit 1}");
    let on_github = project
        .with("GITHUB_ACTIONS", "true")
        .with("GITHUB_STEP_SUMMARY", "@ROOT@/summary")
        .with("KILN_HEARTBEAT", "0.2");
    let run = on_github
        .fails("")
        .says("still  a after ")
        .says("::group::log of a\n::stop-commands::")
        .says("::error title=kiln%3A b failed::the script exited");
    let mut is_paused = false;
    for line in run.stderr.lines() {
        is_paused ^= line.starts_with("::stop-commands::") || (line.len() == 68 && line.ends_with("::"));
        assert!(is_paused || !line.contains("from the log"), "{}", run.stderr);
    }
    assert!(project.read("../summary").contains("| b | failed | "));
}

#[test]
fn init_writes_a_pipeline_that_builds() {
    let project = Project::new("");
    project.kiln("init").exits(2).says("is there already");
    project.remove("kiln.yaml").sh("kiln init; kiln build");
    assert_eq!(project.read("out/shout/shout.txt"), "HELLO, WORLD!\n");
    project.remove("kiln.yaml").write("main.c", "int main(void) { return 0; }");
    project
        .write("CMakeLists.txt", "cmake_minimum_required(VERSION 3.16)\nproject(p C)\nadd_executable(p main.c)\n")
        .sh("kiln init; kiln build; out/project/p");
}

#[test]
fn every_help_has_an_example_and_completions_know_the_nodes() {
    let project = project();
    let help = project.kiln("--help").stdout;
    let commands = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next())
        .filter(|name| *name != "help");
    let commands: Vec<&str> = commands.chain(["cache stats", "cache gc", "cache verify"]).collect();
    assert!(commands.len() > 15);
    commands.iter().for_each(|command| {
        _ = project.kiln(&format!("{command} --help")).says("Example:\n  ").says(&format!("kiln {command}"))
    });
    let complete = |words: &str| {
        let call = format!(
            "COMP_WORDS=({words} ''); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); COMP_TYPE=9; $(complete -p kiln | grep -o '_clap[a-z_]*') kiln '' 2>/dev/null"
        );
        project.sh(&format!("set +eu; source <(kiln completions bash); {call}; echo ${{COMPREPLY[*]}}"))
    };
    assert!(complete("kiln build").starts_with("a b ") && complete("kiln build -D") == "level=");
}
