//! Wrong pipelines: each is refused before anything runs, at its place, with the fix.

use crate::harness::{Project, Run};

#[track_caller]
fn refused(pipeline: &str) -> Run {
    let project = Project::new(pipeline);
    let run = project.kiln("build").exits(2).omits("panicked");
    assert!(!project.exists("out/a"));
    run
}

#[test]
fn a_misspelt_key_shows_its_line_and_the_fix() {
    let expected = "\
error: unknown key `inptus`
 --> kiln.yaml:4:5
  |
4 |     inptus: x
  |     ^^^^^^
  |
  = help: did you mean `inputs`?
";
    assert_eq!(refused("nodes:\n  a:\n    run: x\n    inptus: x\n").stderr, expected);
}

#[test]
fn a_duplicate_key_shows_both_lines() {
    let expected = "\
error: the key `a` is given twice
 --> kiln.yaml:3:3
  |
2 |   a: {run: x}
  |   - first given here
3 |   a: {run: y}
  |   ^
  |
  = help: remove or rename one of them
";
    assert_eq!(refused("nodes:\n  a: {run: x}\n  a: {run: y}\n").stderr, expected);
    refused("nodes:\n  a:\n    env: {A: 1}\n    run: x\n    env: {B: 1}\n")
        .says("kiln.yaml:5:5")
        .says("3 |     env: {A: 1}");
}

#[test]
fn a_cycle_is_spelled_out() {
    refused("nodes:\n  a: {deps: b, run: x}\n  b: {source: c, run: x}\n  c: {run: \"${{ out('a') }}\"}\n")
        .says("a -> b -> c -> a")
        .says("kiln.yaml:2:3");
    refused("nodes:\n  a: {deps: a, run: x}\n").says("a -> a");
}

#[test]
fn each_kind_of_mistake_has_its_place_and_its_fix() {
    let cases = [
        ("node:\n  a: {run: x}", "1:1", "did you mean `nodes`?"),
        ("nodes:\n  zlib: {run: x}\n  a: {deps: [zlb], run: x}", "3:14", "did you mean `zlib`?"),
        ("nodes:\n  a: {git: {url: x, rev: y}}", "2:21", "did you mean `ref`?"),
        ("nodes:\n  a: {git: {ref: y}}", "2:12", "`url` is missing"),
        ("nodes:\n  a: {run: x, git: y}", "2:15", "has both `run` and `git`"),
        ("nodes:\n  a: {deps: []}", "2:3", "does not say what to do"),
        ("nodes:\n  a: {cmake: {}}", "2:6", "needs a `source`"),
        ("nodes:\n  a: {run: x, retries: many}", "2:24", "expected a whole number, not `many`"),
        ("nodes:\n  a: {run: x, cache: maybe}", "2:22", "expected true or false"),
        ("nodes:\n  a: {run: x, timeout: soon}", "2:24", "write it like 90s"),
        ("nodes:\n  a: {run: [x, y]}", "2:12", "not a list"),
        ("nodes:\n  a: {cc: {files: x.c, type: shard}}", "2:30", "did you mean `shared`?"),
        ("nodes:\n  ../a: {run: x}", "2:3", "cannot be a node's name"),
        ("nodes:\n  a: {copy: {from: ./x, to: ../y}}", "2:29", "does not lead out"),
        ("nodes:\n  a: {download: {url: x, sha256: abc}}", "2:26", "64 hexadecimal digits"),
        ("nodes:\n  a: {source: ., wheel: {name: x, version: one}}", "2:44", "not a Python version"),
        ("nodes:\n  a: {run: x, inputs: [missing.txt]}", "2:24", "matches no file"),
        ("nodes:\n  a: {run: x, inputs: ['a[']}", "2:24", "unclosed character class"),
        ("nodes:\n  a: {run: x, inputs: out/b}", "2:23", "name its node in `deps`"),
        ("nodes:\n  a: {run: x, source: ./missing}", "2:25", "there is no folder"),
        ("nodes:\n  a: {run: x, env: {out: y}}", "2:21", "kiln sets `out` itself"),
        (
            "params: {debug: x}\nnodes:\n  a:\n    run: |\n      echo\n      echo ${{ debgu }}",
            "6:16",
            "did you mean `debug`?",
        ),
        ("nodes:\n  a:\n    run: echo ${{ 'x' if true else nope }}", "3:36", "unknown name `nope`"),
        ("nodes:\n  a:\n    run: echo ${{ host.cpu }}", "3:19", "does not exist"),
        ("nodes:\n  a:\n    run: echo ${{ 1 + }}", "3:19", "syntax error"),
        ("nodes:\n  a:\n    run: echo ${{ 1", "3:15", "never closed"),
        ("params: {p: a b}\nnodes:\n  a:\n    run: echo `echo ${{ p }}`", "4:10", "put it in the node's `env`"),
        ("params: {p: false}\nnodes:\n  a:\n    run: echo ${{ 'x' if p }}", "4:19", "give the param `type: bool`"),
        ("params: {p: 0}\nnodes:\n  a:\n    when: ${{ p }}\n    run: x", "4:15", "would count as true"),
        (
            "nodes:\n  b: {run: x}\n  a:\n    when: ${{ read('b', 'f') == '1' }}\n    run: x",
            "4:11",
            "cannot shape the graph",
        ),
        ("nodes:\n  b: {run: x}\n  a:\n    deps: ${{ read('b', 'f') }}\n    run: x", "4:11", "cannot shape the graph"),
        ("nodes:\n  b: {when: false, run: x}\n  a: {source: b, run: x}", "3:15", "is off here"),
        ("nodes:\n  a:\n    when: false\n    run: ${{ nope }}", "4:14", "unknown name"),
        ("vars: {v: '${{ w }}', w: '${{ v }}'}\nnodes:\n  a: {run: '${{ v }}'}", "1:31", "v -> w -> v"),
        ("params: {p: {help: x}}\nnodes: {}", "1:10", "set it with -D p="),
        ("params: {p: {default: c, choices: [a, b]}}\nnodes: {}", "1:23", "its choices are a, b"),
        ("default: [b]\nnodes:\n  a: {run: x}", "1:11", "unknown node `b`"),
        ("version: 2\nnodes: {}", "1:10", "needs a newer kiln"),
        ("include: other.yaml\nnodes: {}", "1:10", "other.yaml"),
        ("include: kiln.yaml\nnodes: {}", "1:10", "includes itself"),
        ("nodes:\n  a: {git: {url: ${{ x }}}}", "2:19", "put the value in quotes"),
        ("nodes:\n\ta: {run: x}", "2:1", "indent with spaces"),
        ("nodes:\n  a:\n    run: x\n    inputs:\n      - !skip", "5:9", "must be in quotes"),
        ("nodes:\n  é: {run: é, nope: 1}", "2:15", "unknown key `nope`"),
        ("", "1:1", "the file is empty"),
        ("- a", "1:1", "must be a map"),
    ];
    for (pipeline, place, fix) in cases {
        refused(pipeline).says(&format!("kiln.yaml:{place}\n")).says(fix);
    }
}

#[test]
fn wrong_calls_are_named() {
    let project = Project::new("params: {debug: {type: bool, default: no}}\nnodes: {wheel: {run: 'true'}}");
    project.kiln("build whel").exits(2).says("unknown node `whel`; did you mean `wheel`?");
    project.kiln("build -D debgu=1").exits(2).says("did you mean `debug`?");
    project.kiln("build -D debug=perhaps").exits(2).says("must be true or false, not `perhaps`");
    project.kiln("build -j 0").exits(2);
    project.kiln("build -f nope.yaml").exits(2).says("there is no file");
    project.remove("kiln.yaml").kiln("build").exits(2).says("kiln init");
}

#[test]
fn size_nesting_and_aliases_have_limits() {
    let mut laughs = "x-0: &a0 [aaaaaaaa]\n".to_owned();
    (1..12)
        .for_each(|level| laughs += &format!("x-{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(10)));
    refused(&laughs).says("with its aliases expanded");
    let wide = format!("x-a: &a [{}]\nx-b: [{}]\n", "a, ".repeat(3000), "*a, ".repeat(3000));
    refused(&wide).says("more than 4000000 values");
    refused(&format!("nodes: {}", "[".repeat(200_000))).says("nested more than 1000 deep");
    refused(&format!("nodes: {}{}", "[".repeat(100), "]".repeat(100))).says("nested more than 64 deep");
    refused("nodes:\n  a:\n    matrix: {i: '${{ range(200) }}', j: '${{ range(200) }}'}\n    run: x")
        .says("limit of 10000 instances");
    let project = Project::new("");
    project.sh("truncate -s 65M kiln.yaml");
    project.kiln("check").exits(2).says("limit of 64 MiB");
    project.sh(r"printf 'nodes:\n  caf\351: {run: x}\n' > kiln.yaml");
    project.kiln("check").exits(2).says("kiln.yaml:2: the file is not UTF-8");
}

#[test]
fn no_mutation_of_a_pipeline_panics() {
    let original = std::fs::read_to_string(format!("{}/graphs/ovtf/kiln.yaml", crate::harness::REPOSITORY)).unwrap();
    let pieces = [
        "${{", "}}", "[", "]", "{", "}", ": ", "- ", "'", "\"", "\n", "  ", "é", "*a", "&a ", "<<: ", "~", "|", "\\",
        "#", "0",
    ];
    let (project, mut random) = (Project::from_repository("graphs/ovtf"), fastrand::Rng::with_seed(11));
    for _ in 0..250 {
        let mut text: Vec<char> = original.chars().collect();
        let at = random.usize(..text.len() - 20);
        text.splice(at..at + random.usize(..20), pieces[random.usize(..pieces.len())].chars());
        let run = project.write("kiln.yaml", &text.iter().collect::<String>()).kiln("check");
        assert!(matches!(run.status, Some(0 | 2)), "{}\n{}", text.iter().collect::<String>(), run.stderr);
    }
}

#[test]
fn brackets_in_scripts_are_no_nesting() {
    let nodes: String = (0..600).map(|at| format!("  n{at}:\n    run: printf '\\033[31mred\\033[0m'\n")).collect();
    Project::new(&format!("nodes:\n{nodes}")).kiln("check").exits(0);
}

#[test]
fn near_misses_get_their_fix() {
    refused("nodes: {a: {run: x, depends: b}}").says("did you mean `deps`?");
    refused("nodes:\n  a:\n    run: x\n    deps: b, c").says("write a list in brackets: [b, c]");
    for pasted in ["nodes:\n\u{a0}\u{a0}a: {run: x}", "nodes:\n  a:\n    deps:\u{a0}[]\n    run: x"] {
        refused(pasted).says("there is a no-break space here");
    }
    let project = Project::new("nodes: {wheel: {run: x}}");
    project.kiln("build out/wheel").exits(2).says("did you mean `wheel`?");
    project.kiln("build debug=1").exits(2).says("-D debug=1");
    project.kiln("fetch").exits(0).says("there is nothing to fetch");
}
