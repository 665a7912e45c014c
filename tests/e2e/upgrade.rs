//! What release 0.1.0 stored still opens. `tests/released/README.md` says how the data was made.

use crate::harness::{Project, REPOSITORY};

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "keys hold the architecture")]
fn its_sources_serve_offline_and_its_commands_run_again() {
    for (kept, arguments) in [("out", ""), ("cache", ""), ("shared", "--remote-cache file://@ROOT@/shared")] {
        let project = Project::new("");
        project.sh(&format!("tar -C .. -xf '{REPOSITORY}/tests/released/0.1.0.tar.gz' --no-same-owner"));
        if kept != "out" {
            project.remove("out");
        }
        if kept == "shared" {
            project.remove("../cache");
        }
        let lock = project.read("kiln.lock");
        let run = project.build(&format!("--offline --locked --all {arguments}")).ran("use").omits("note");
        assert_eq!(project.read("out/use/f"), "from git\nfrom a download\nnow\n", "with {kept}");
        assert_eq!(project.read("kiln.lock"), lock);
        if kept == "out" {
            run.says("use: an earlier release made its result");
        }
        project.kiln("cache verify").exits(0).says("nothing is damaged");
    }
}
