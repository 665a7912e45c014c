//! What the other tables cannot time: `watch`, which does not end, and `image`, which needs an engine.

use crate::graph::Graph;
use crate::timing::{Site, heading, locate, race as run, real_source};
use std::cell::Cell;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

pub(crate) fn watch() {
    heading();
    for nodes in [10, 10_000] {
        let (site, edits) = (Graph::layered(nodes).for_kiln(), Cell::new(0));
        let edit = || site.write(&format!("src/{}", nodes - 1), (edits.replace(edits.get() + 1)).to_string());
        site.time("kiln build");
        let watched = || {
            let mut watch = site.command("kiln watch").stderr(Stdio::piped()).spawn().unwrap();
            let mut lines = BufReader::new(watch.stderr.take().unwrap()).lines().map(Result::unwrap);
            let mut wait_for = |words: &str| assert!(lines.any(|line| line.contains(words)));
            wait_for("watching");
            let began = Instant::now();
            edit();
            wait_for("built  1 ran");
            let took = began.elapsed();
            wait_for("watching");
            watch.kill().and_then(|()| watch.wait()).unwrap();
            took
        };
        run(
            &format!("`watch`, from a saved file to its result, {nodes} nodes"),
            7,
            &[("kiln", Some(&watched)), ("`kiln build`", Some(&|| (edit(), site.time("kiln build")).1))],
        );
    }
}

pub(crate) fn image() {
    let Some(tar) = real_source("tensorflow") else { return };
    if locate("podman").is_none() {
        return println!("Not measured: it needs Podman, which scripts/bench gets.");
    }
    let site = Site::new();
    site.sh(&format!(
        "mkdir context; tar -xf '{}' -C context --strip-components=1 --exclude=.gitignore",
        tar.display()
    ));
    site.write("context/Dockerfile", "FROM scratch\nCOPY . /tensorflow\n");
    site.write("kiln.yaml", "nodes: {image: {source: ./context, image: {}}}");
    let store = site.dir.with_file_name("podman").display().to_string();
    site.write(
        "../podman.conf",
        format!("[storage]\ndriver = 'vfs'\ngraphroot = '{store}/graph'\nrunroot = '{store}/run'\n"),
    );
    let with_store = |line: &str| -> Duration {
        site.time(&format!("env KILN_CONTAINER_ENGINE=podman CONTAINERS_STORAGE_CONF={store}.conf bash -ec '{line}'"))
    };
    let anew = |line: &str| (site.wipe("out ../cache ../podman ../image.tar"), with_store(line)).1;
    let bare =
        "podman build -q --network=none --layers=false --iidfile ../id context; podman save -o ../image.tar $(<../id)";
    heading();
    run(
        "an `image` of TensorFlow's tree, cold",
        1,
        &[("kiln", Some(&|| anew("$KILN build"))), ("`podman build` and `save`", Some(&|| anew(bare)))],
    );
    with_store("$KILN build; $KILN build");
    run(
        "the same, no-op",
        5,
        &[("kiln", Some(&|| with_store("$KILN build"))), ("`podman images`", Some(&|| with_store("podman images")))],
    );
}
