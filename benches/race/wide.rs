//! Shapes and sizes far from the usual, to see that time and memory grow no faster than the job.

use crate::graph::Graph;
use crate::timing::{Site, shown};

fn rows(site: &Site, work: &str, steps: &[(&str, &str, &str)]) {
    for (step, set_up, line) in steps {
        site.sh(&format!("{set_up}\nsync"));
        let (took, memory) = site.measure(line);
        println!("| {work} | {step} | {} | {} MB |", shown(took), memory / 1_000_000);
    }
}

const LIFE: &[(&str, &str, &str)] = &[
    ("cold", "", "kiln build"),
    ("no-op", "$KILN build -q", "kiln build"),
    ("new checkout", "rm -rf out", "kiln build"),
];

pub(crate) fn measure() {
    println!("| work | step | time | peak memory |\n|---|---|---|---|");
    rows(
        &Graph((0..10_000).map(|node: usize| node.checked_sub(1).into_iter().collect()).collect()).for_kiln(),
        "a chain 10000 deep",
        LIFE,
    );
    rows(
        &Graph((0..=10_000).map(|node| (0..if node == 10_000 { node } else { 0 }).collect()).collect()).for_kiln(),
        "one node with 10000 dependencies",
        LIFE,
    );

    for nodes in [10_000, 100_000] {
        let (site, work) = (Graph::layered(nodes).for_kiln(), &format!("{nodes} nodes"));
        rows(&site, work, LIFE);
        let later = [
            ("after an edit of kiln.yaml", "echo '# edit' >> kiln.yaml", "kiln build"),
            ("after every file was touched", "find src -type f -exec touch {} +", "kiln build"),
        ];
        rows(&site, work, &later);
        for command in [
            "build -n",
            "check",
            "list",
            "graph",
            "explain n9999",
            "report",
            "cache stats",
            "cache verify",
            "cache gc",
            "clean",
        ] {
            rows(&site, work, &[(&format!("`{command}`"), "", &format!("kiln {command}"))]);
        }
    }

    for files in [30_000, 300_000] {
        let site = Site::new();
        (0..files).for_each(|file| {
            site.write(&format!("tree/{}/{}/{file}.h", file / 10_000, file / 100), format!("file {file}\n").repeat(100))
        });
        site.write("kiln.yaml", "nodes:\n  tree: {dir: tree}\n  copy: {copy: {from: tree, to: package}}\n  wheel: {source: copy, wheel: {name: a, version: 1}}");
        let steps = ["tree", "copy", "wheel"]
            .map(|node| (format!("`{node}`, cold").replace("tree", "dir"), format!("kiln build {node}")));
        steps.iter().for_each(|(step, line)| rows(&site, &format!("{files} files"), &[(step, "", line)]));
        rows(
            &site,
            &format!("{files} files"),
            &[("no-op", "$KILN build -q tree", "kiln build tree"), ("restore", "rm -rf out", "kiln build tree")],
        );
    }

    let site = Site::new();
    site.write("kiln.yaml", "nodes: {a: {run: 'head -c 5G /dev/zero > $out/f'}}");
    rows(&site, "one 5 GB file", LIFE);
}
