//! The project's path and secrets, inside the compressed files of a result.

use crate::harness::Project;

/// Each packs the file `f` into `$out`.
const PACKERS: &[&str] = &[
    r#"gzip < f > "$out/f.gz""#,
    r#"xz -0 < f > "$out/data""#,
    r#"tar -cjf "$out/f.tar.bz2" f"#,
    r#"bsdtar --format=zip -cf f.whl f; tar -czf "$out/f.tgz" f.whl"#,
    r#"gzip f; tar -cf "$out/f.tar" f.gz"#,
    r#"bsdtar --format=zip -cf f.jar f; { echo '#!/bin/sh'; cat f.jar; } > "$out/app""#,
    r#"head -c 3000000 /dev/urandom | cat - f | gzip -1 > "$out/large.gz""#,
    r#"echo 2.0 > debian-binary; tar -czf data.tar.gz f; ar rc "$out/f.deb" debian-binary data.tar.gz"#,
];

/// One node for each packer, with `word` in the file.
fn project(word: &str) -> (Project, Vec<String>) {
    let names: Vec<String> = (0..PACKERS.len()).map(|index| format!("n{index}")).collect();
    let node = |(name, packer)| {
        format!(
            "  {name}:\n    secrets: TOKEN\n    run: |\n      cd \"$TMPDIR\"; seq -f \"%g {word}\" 200 > f\n      {packer}\n"
        )
    };
    let nodes: String = names.iter().zip(PACKERS).map(node).collect();
    (Project::new(&format!("nodes:\n{nodes}")).with("TOKEN", "made-up-token"), names)
}

#[test]
fn a_packed_path_ties_the_result() {
    let (project, names) = project("$out/lib");
    project.build("").says("f.gz holds the project's path");
    project.build("").ran("");
    project.second_checkout().build("").ran(&names.join(" "));
}

#[test]
fn other_packed_files_are_hits_elsewhere() {
    let (project, _) = project("/usr/lib");
    project.build("").omits("holds the project's path");
    project.second_checkout().build("").ran("");
}

#[test]
fn a_packed_secret_is_refused() {
    let (project, names) = project("$TOKEN");
    assert_eq!(project.fails("-k").says("holds a secret").with_status("failed"), names);
    assert_eq!(project.sh("find out -name '*.gz' -not -path '*/tmp/*'"), "");
}

#[test]
fn compressed_debug_information_ties_the_result() {
    let project = Project::new("nodes: {a: {inputs: a.c, run: 'cc -g -gz -c a.c -o \"$out/a.o\"'}}");
    project.write("a.c", &(0..99).map(|n| format!("int variable_{n};\n")).collect::<String>());
    project.build("").says("a.o holds the project's path");
}

#[test]
fn what_nests_too_deep_is_not_trusted() {
    let script = r#"cd "$out"; echo x > f; for n in {1..12}; do gzip f; mv f.gz f; done"#;
    let project = Project::new(&format!("nodes:\n  a: {{run: '{script}'}}\n  b: {{secrets: TOKEN, run: '{script}'}}"));
    project.build("a");
    project.second_checkout().build("a").ran("a");
    project.with("TOKEN", "made-up-token").fails("b").says("cannot search all of `f`");
}
