//! One node whose result is 20,000 files and 350 MB, unpacked from a tar.

use crate::graph::{TURBO, turbo_workspace, turn};
use crate::timing::{BAZEL, Site, bazel_workspace, heading, locate, race as run};
use std::path::Path;

const FILES: usize = 20_000;

/// Files of 2 to 33 kB in 400 folders. They compress about as well as source code.
pub(crate) fn write_tar(path: &Path) {
    let mut random = fastrand::Rng::with_seed(1);
    let words: Vec<String> =
        (0..4000).map(|_| (0..random.usize(2..14)).map(|_| random.lowercase()).chain([' ']).collect()).collect();
    let mut tar = tar::Builder::new(std::io::BufWriter::new(std::fs::File::create(path).unwrap()));
    for file in 0..FILES {
        let (size, mut text) = (random.usize(2000..33_000), String::new());
        while text.len() < size {
            let common = random.usize(1..words.len());
            text += &words[random.usize(..common)];
        }
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        tar.append_data(&mut header, format!("{}/{}/{file}.txt", file / 1000, file / 50), text.as_bytes()).unwrap();
    }
    tar.finish().unwrap();
}

pub(crate) fn for_kiln(tar: &Path) -> Site {
    let site = Site::new();
    site.sh(&format!("cp '{}' big.tar", tar.display()));
    site.write("kiln.yaml", "nodes: {big: {inputs: big.tar, run: tar -xf big.tar -C $out}}");
    site
}

pub(crate) fn for_bazel(tar: &Path) -> Option<Site> {
    let site = locate("bazel").map(|_| Site::new())?;
    bazel_workspace(&site);
    site.sh(&format!("cp '{}' big.tar", tar.display()));
    site.write(
        "unpack.bzl",
        "def _unpack(context):
    folder = context.actions.declare_directory('big')
    context.actions.run(inputs = [context.file.tar], outputs = [folder], executable = 'tar', arguments = ['-xf', context.file.tar.path, '-C', folder.path])
    return DefaultInfo(files = depset([folder]))
unpack = rule(_unpack, attrs = {'tar': attr.label(allow_single_file = True)})",
    );
    site.write("BUILD", "load(':unpack.bzl', 'unpack')\nunpack(name = 'all_files', tar = 'big.tar')");
    Some(site)
}

pub(crate) fn fingerprint(site: &Site, folder: &str) -> String {
    site.sh(&format!("cd {folder}; find -L . -type f | sort | xargs cksum | cksum"))
}

pub(crate) fn race() {
    let plain = Site::new();
    let tar = plain.dir.join("big.tar");
    write_tar(&tar);
    plain.sh("mkdir big; tar -xf big.tar -C big");
    let (kiln, bazel, turbo) = (for_kiln(&tar), for_bazel(&tar), locate("turbo").map(|_| Site::new()));
    if let Some(turbo) = &turbo {
        turbo.write(
            "packages/big/package.json",
            r#"{"name": "big", "scripts": {"build": "mkdir big && tar -xf big.tar -C big"}}"#,
        );
        turbo.sh(&format!("cp '{}' packages/big", tar.display()));
        turbo_workspace(turbo, "big/**");
    }
    let bazel_build = &format!("{BAZEL} build //...");
    bazel.as_ref().map(|bazel| bazel.time(bazel_build));
    heading();
    run(
        "20000-file result, cold",
        5,
        &[
            ("kiln", Some(&|| kiln.wipe("out ../cache").time("kiln build"))),
            ("Turborepo", turn!(turbo => turbo.wipe("packages/big/big ../cache").time(TURBO))),
        ],
    );
    run(
        "the same, restore",
        7,
        &[
            ("kiln", Some(&|| kiln.wipe("out/big").time("kiln build"))),
            ("Turborepo", turn!(turbo => turbo.wipe("packages/big/big").time(TURBO))),
            (
                "Bazel",
                turn!(bazel => (bazel.time(&format!("{BAZEL} clean")), bazel.wipe("nothing").time(bazel_build)).1),
            ),
            ("`cp -a`", Some(&|| plain.wipe("copy").time("cp -a big copy"))),
        ],
    );
    run(
        "the same, no-op",
        11,
        &[
            ("kiln", Some(&|| kiln.time("kiln build"))),
            ("Turborepo", turn!(turbo => turbo.time(TURBO))),
            ("Bazel", turn!(bazel => bazel.time(bazel_build))),
        ],
    );
    for (site, folder) in
        [(Some(&kiln), "out/big"), (turbo.as_ref(), "packages/big/big"), (bazel.as_ref(), "bazel-bin/big")]
    {
        site.inspect(|site| assert_eq!(fingerprint(site, folder), fingerprint(&plain, "big")));
    }
}
