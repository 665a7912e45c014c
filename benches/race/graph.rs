//! Graphs of trivial nodes in ten layers. Each reads one source file and up to five results, and runs `cat | cksum`.

use crate::timing::{BAZEL, JOBS, Site, bazel_workspace, heading, locate, race as run};
use std::cell::Cell;

const LAYERS: usize = 10;

pub(crate) struct Graph(pub(crate) Vec<Vec<usize>>);

impl Graph {
    pub(crate) fn layered(nodes: usize) -> Graph {
        let (width, mut random) = (nodes / LAYERS, fastrand::Rng::with_seed(nodes as u64));
        let deps = |node: usize| {
            let mut deps: Vec<usize> = (0..if node < width { 0 } else { random.usize(1..=5) })
                .map(|_| (node / width - 1) * width + random.usize(..width))
                .collect();
            deps.sort_unstable();
            deps.dedup();
            deps
        };
        Graph((0..nodes).map(deps).collect())
    }

    /// One text for each node, from its number and its dependencies as `spelt`, joined by `separator`.
    fn each(
        &self,
        spelt: impl Fn(usize) -> String,
        separator: &str,
        text: impl Fn(usize, String) -> String,
    ) -> Vec<String> {
        self.0
            .iter()
            .enumerate()
            .map(|(node, deps)| text(node, deps.iter().map(|&dep| spelt(dep)).collect::<Vec<_>>().join(separator)))
            .collect()
    }

    fn site(&self) -> Site {
        let site = Site::new();
        (0..self.0.len()).for_each(|node| site.write(&format!("src/{node}"), format!("source {node}\n")));
        site
    }

    pub(crate) fn for_kiln(&self) -> Site {
        let (site, names) = (self.site(), self.each(|dep| format!("n{dep}"), ", ", |_, deps| deps));
        let node = |node: usize, files| {
            format!(
                "  n{node}:\n    inputs: src/{node}\n    deps: [{}]\n    run: cat src/{node} {files} | cksum > $out/sum\n",
                names[node]
            )
        };
        site.write("kiln.yaml", format!("nodes:\n{}", self.each(|dep| format!("out/n{dep}/sum"), " ", node).concat()));
        site
    }

    fn for_ninja(&self) -> Option<Site> {
        let site = locate("ninja").map(|_| self.site())?;
        let builds = self.each(
            |dep| format!("out/{dep}"),
            " ",
            |node, deps| format!("build out/{node}: sum src/{node} {deps}\n"),
        );
        site.write("build.ninja", format!("rule sum\n  command = cat $in | cksum > $out\n{}", builds.concat()));
        Some(site)
    }

    pub(crate) fn for_bazel(&self) -> Option<Site> {
        let site = locate("bazel").map(|_| self.site())?;
        bazel_workspace(&site);
        let rule = |node, deps| {
            format!(
                "genrule(name = 'n{node}', srcs = ['src/{node}', {deps}], outs = ['out/{node}'], cmd = 'cat $(SRCS) | cksum > $@')\n"
            )
        };
        site.write("BUILD", self.each(|dep| format!("':n{dep}'"), ", ", rule).concat());
        Some(site)
    }

    fn for_turbo(&self) -> Option<Site> {
        let site = locate("turbo").map(|_| Site::new())?;
        let files = self.each(|dep| format!("../n{dep}/sum"), " ", |_, files| files);
        let package = |node: usize, deps| {
            format!(
                r#"{{"name": "n{node}", "version": "1.0.0", "dependencies": {{{deps}}}, "scripts": {{"build": "cat src {} | cksum > sum"}}}}"#,
                files[node]
            )
        };
        for (node, package) in self.each(|dep| format!(r#""n{dep}": "*""#), ", ", package).into_iter().enumerate() {
            site.write(&format!("packages/n{node}/package.json"), package);
            site.write(&format!("packages/n{node}/src"), format!("source {node}\n"));
        }
        turbo_workspace(&site, "sum");
        Some(site)
    }
}

pub(crate) const COMMIT_ALL: &str =
    "git init -q; git add -A; git -c user.name=bench -c user.email=bench@example.invalid -c gc.auto=0 commit -qm work";

pub(crate) const TURBO: &str =
    "turbo run build --cache-dir=../cache --concurrency=2 --output-logs=none --no-update-notifier";

pub(crate) fn turbo_workspace(site: &Site, output: &str) {
    site.write("package.json", r#"{"name": "root", "packageManager": "npm@10.0.0", "workspaces": ["packages/*"]}"#);
    site.write("package-lock.json", r#"{"name": "root", "lockfileVersion": 3, "packages": {}}"#);
    site.write(
        "turbo.json",
        format!(r#"{{"tasks": {{"build": {{"dependsOn": ["^build"], "outputs": ["{output}"]}}}}}}"#),
    );
    site.write(".gitignore", format!("{}\n.turbo\n", output.trim_end_matches("/**")));
    site.sh(COMMIT_ALL);
}

/// Makes a turn of a peer that may be missing.
macro_rules! turn {
    ($site:ident => $body:expr) => {
        $site.as_ref().map(|$site| move || $body).as_ref().map(|turn| turn as &dyn Fn() -> std::time::Duration)
    };
}
pub(crate) use turn;

pub(crate) fn race() {
    heading();
    let (build, ninja_build, bazel_build) =
        (&format!("kiln build -j{JOBS}"), &format!("ninja -j{JOBS}"), &format!("{BAZEL} build //..."));
    for nodes in [10, 1000, 10_000] {
        let graph = Graph::layered(nodes);
        let (kiln, ninja) = (graph.for_kiln(), graph.for_ninja());
        let (turbo, bazel) = if nodes == 1000 { (graph.for_turbo(), graph.for_bazel()) } else { (None, None) };
        let last = nodes - 1;
        let check = || {
            let outputs = [
                (&ninja, format!("out/{last}")),
                (&turbo, format!("packages/n{last}/sum")),
                (&bazel, format!("bazel-bin/out/{last}")),
            ];
            outputs.iter().for_each(|(site, path)| {
                _ = site.as_ref().inspect(|site| assert_eq!(site.read(path), kiln.read(&format!("out/n{last}/sum"))))
            });
        };
        kiln.time(build);
        ninja.as_ref().map(|ninja| ninja.time(ninja_build));
        let no_op = || {
            let took = kiln.time(build);
            assert!(kiln.log().contains(" 0 ran"));
            took
        };
        // Before Bazel's server is started, which slows whatever runs after it.
        run(
            &format!("no-op, {nodes} nodes"),
            101,
            &[("kiln", Some(&no_op)), ("ninja", turn!(ninja => ninja.time(ninja_build)))],
        );
        for (site, line) in [(&turbo, TURBO), (&bazel, bazel_build)] {
            site.as_ref().map(|site| site.time(line));
        }
        check();
        if nodes == 10_000 {
            // A virtual machine may hand idle memory back to its host, and is then slow to get it again.
            let rest = || std::thread::sleep(std::time::Duration::from_secs(2));
            run(
                "the same, after two idle seconds",
                7,
                &[
                    ("kiln", Some(&|| (rest(), no_op()).1)),
                    ("ninja", turn!(ninja => (rest(), ninja.time(ninja_build)).1)),
                ],
            );
            // The first node of the last layer but one that has three dependants.
            let edited = (nodes - 2 * nodes / LAYERS..)
                .find(|node| graph.0.iter().filter(|deps| deps.contains(node)).count() == 3)
                .unwrap();
            let count = Cell::new(0);
            let edit = |site: &Site, line: &str| {
                site.write(&format!("src/{edited}"), (count.replace(count.get() + 1) / 2).to_string());
                site.time(line)
            };
            run(
                "one edit that reruns 4 of 10000 nodes",
                21,
                &[("kiln", Some(&|| edit(&kiln, build))), ("ninja", turn!(ninja => edit(ninja, ninja_build)))],
            );
        }
        if nodes == 1000 {
            run(
                "the same, beside Bazel's server",
                21,
                &[
                    ("kiln", Some(&no_op)),
                    ("Turborepo", turn!(turbo => turbo.time(TURBO))),
                    ("Bazel", turn!(bazel => bazel.time(bazel_build))),
                ],
            );
            let bazel_anew = |bazel: &Site, cache: &str| {
                bazel.time(&format!("{BAZEL} clean"));
                bazel.wipe(cache).time(bazel_build)
            };
            for (work, flag) in
                [("new checkout, warm cache, 1000 nodes", ""), ("the same, restoring every node (`--all`)", " --all")]
            {
                run(
                    work,
                    7,
                    &[
                        ("kiln", Some(&|| kiln.wipe("out").time(&format!("{build}{flag}")))),
                        (
                            "Turborepo",
                            turn!(turbo => turbo.wipe("packages/*/sum packages/*/.turbo .turbo").time(TURBO)),
                        ),
                        ("Bazel", turn!(bazel => bazel_anew(bazel, "nothing"))),
                    ],
                );
            }
            run(
                "cold, 1000 nodes",
                5,
                &[
                    ("kiln", Some(&|| kiln.wipe("out ../cache").time(build))),
                    ("ninja", turn!(ninja => ninja.wipe("out .ninja_log").time(ninja_build))),
                    ("Bazel", turn!(bazel => bazel_anew(bazel, "../cache"))),
                ],
            );
        }
        check();
    }
}
