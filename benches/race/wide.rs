//! Shapes and sizes far from the usual, to see that time and memory grow no faster than the job.

use crate::graph::{COMMIT_ALL, Graph};
use crate::timing::{KILN, Site, real_source, shown};

/// What is timed, what is done first, and kiln's arguments.
type Step<'a> = (&'a str, &'a str, &'a str);

/// The figures are of kiln and not of the disk, so what a step reads is read once before.
const NEW_CHECKOUT: &str = "rm -rf out; tar -C ../cache --exclude=git -c . | cat > /dev/null; $KILN check > /dev/null";

const LIFE: &[Step] =
    &[("cold", "", "build"), ("no-op", "$KILN build -q", "build"), ("new checkout", NEW_CHECKOUT, "build")];

const GRAPH_STEPS: &[Step] = &[
    ("after an edit of `kiln.yaml`", "echo '# edit' >> kiln.yaml", "build"),
    ("after every file was touched", "find src -type f -exec touch {} +", "build"),
    ("`build -n`", "", "build -n"),
    ("`check`", "", "check"),
    ("`list`", "", "list"),
    ("`graph`", "", "graph"),
    ("`explain`", "", "explain n9999"),
    ("`report`", "", "report"),
    ("`cache stats`", "", "cache stats"),
    ("`cache verify`", "", "cache verify"),
    ("`cache gc`", "", "cache gc"),
    ("`clean`", "", "clean"),
];

const TREE_STEPS: &[Step] = &[
    ("`dir`, cold", "", "build tree"),
    ("`copy`, cold", "", "build copy"),
    ("`wheel`, cold", "", "build wheel"),
    ("no-op", "$KILN build -q tree", "build tree"),
    ("new checkout", NEW_CHECKOUT, "build tree"),
];

const SOURCE_STEPS: &[Step] = &[
    ("`git`, cold", "", "build git"),
    ("`update`", "", "update git"),
    ("`fetch` of a `download`", "", "fetch download"),
    ("`alias`", "", "build alias"),
    ("`template`", "", "build template"),
    ("`cc`, 100 small files, cold", "", "build cc"),
    ("the same after one edit", "echo >> c/1.c", "build cc"),
    ("`shell`, which makes the source copy", "", "shell on-git -- true"),
    ("`edit`", "", "edit on-git ../edited"),
    ("`diff`", "echo >> ../edited/configure.py", "diff on-git"),
    ("a build from that checkout", "", "build git"),
    ("the same, no-op", "$KILN build -q git", "build git"),
    ("`log`", "", "log cc"),
    ("`compare`", "$KILN build -q cc --report ../a.json", "compare ../a.json ../a.json"),
    ("`schema`", "", "schema"),
    ("`completions`", "", "completions bash"),
    ("`init`", "rm kiln.yaml", "init"),
];

/// One column for each piece of work, which is made only when its turn comes.
fn table(steps: &[Step], works: &[(&str, &dyn Fn() -> Site)]) {
    let column = |(_, make): &(&str, &dyn Fn() -> Site)| {
        let site = make();
        let cell = |(_, set_up, arguments): &Step| {
            site.sh(&format!("{set_up}\nsync"));
            // A child of this process would start out with its peak.
            let took = site.time(&format!("/usr/bin/time -f %M -o ../memory '{KILN}' {arguments}"));
            format!("{}, {} MB", shown(took), site.read("../memory").trim().parse::<u64>().unwrap() * 1024 / 1_000_000)
        };
        steps.iter().map(cell).collect()
    };
    let columns: Vec<Vec<String>> = works.iter().map(column).collect();
    let names: Vec<&str> = works.iter().map(|(name, _)| *name).collect();
    println!("| step | {} |\n|---|{}", names.join(" | "), "---|".repeat(names.len()));
    for (row, (step, ..)) in steps.iter().enumerate() {
        println!("| {step} | {} |", columns.iter().map(|column| &*column[row]).collect::<Vec<_>>().join(" | "));
    }
    println!();
}

fn of_node(node: &str) -> Site {
    let site = Site::new();
    site.write("kiln.yaml", format!("nodes:\n  a: {node}"));
    site
}

fn of_files(files: usize) -> Site {
    let site = Site::new();
    for file in 0..files {
        site.write(&format!("tree/{}/{}/{file}.h", file / 10_000, file / 100), format!("file {file}\n").repeat(100));
    }
    let nodes =
        "tree: {dir: tree}, copy: {copy: {from: tree, to: a}}, wheel: {source: copy, wheel: {name: a, version: 1}}";
    site.write("kiln.yaml", format!("nodes: {{{nodes}}}"));
    site
}

pub(crate) fn shapes() {
    let chain = || Graph((0..10_000).map(|node: usize| node.checked_sub(1).into_iter().collect()).collect()).for_kiln();
    let fan = || Graph((0..=10_000).map(|node| (0..node / 10_000 * node).collect()).collect()).for_kiln();
    let venv = || {
        let site = of_node("{venv: tensorflow-cpu==2.19.1}");
        // Fills pip's download cache.
        site.time("kiln fetch");
        site.wipe("out ../cache");
        site
    };
    table(
        LIFE,
        &[
            ("a chain 10000 deep", &chain),
            ("one node with 10000 dependencies", &fan),
            ("one 5 GB file", &|| of_node("{run: 'head -c 5G /dev/zero > $out/f'}")),
            ("TensorFlow's venv", &venv),
        ],
    );
}

pub(crate) fn many_nodes() {
    let of = |nodes| move || Graph::layered(nodes).for_kiln();
    table(&[LIFE, GRAPH_STEPS].concat(), &[("10000 nodes", &of(10_000)), ("100000 nodes", &of(100_000))]);
}

pub(crate) fn many_files() {
    table(TREE_STEPS, &[("30000 files", &|| of_files(30_000)), ("300000 files", &|| of_files(300_000))]);
}

pub(crate) fn other_kinds_and_commands() {
    let Some(tar) = real_source("tensorflow") else { return };
    let make = || {
        let (site, tar) = (Site::new(), tar.display());
        site.sh(&format!("mkdir ../git; cd ../git; tar -xf '{tar}' --strip-components=1"));
        site.sh(&format!("cd ../git; {COMMIT_ALL}"));
        (0..100).for_each(|file| site.write(&format!("c/{file}.c"), format!("int f{file}(void) {{ return 0; }}")));
        let nodes = format!(
            "nodes:
  git: {{git: ../git}}
  download: {{download: '{tar}'}}
  alias: {{alias: git}}
  template: {{template: {{text: text, to: file}}}}
  cc: {{cc: {{files: c, type: shared}}}}
  on-git: {{source: git, run: 'true'}}"
        );
        site.write("kiln.yaml", nodes);
        site
    };
    table(SOURCE_STEPS, &[("with TensorFlow's tree", &make)]);
}
