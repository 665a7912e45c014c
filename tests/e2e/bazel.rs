//! The `bazel` kind, on real Bazel.

use crate::harness::Project;

/// A workspace that needs no network.
pub(crate) fn write_workspace(project: &Project, folder: &str) {
    project.copy_in("graphs/ovtf/bridge/op/third_party", &format!("{folder}/third_party"));
    project.write(&format!("{folder}/.bazelignore"), "third_party\n").write(
        &format!("{folder}/WORKSPACE"),
        "[local_repository(name = name, path = 'third_party/' + name) for name in ['rules_cc', 'rules_java']]",
    );
}

fn workspace(pipeline: &str, folder: &str) -> Project {
    let project = Project::new(pipeline);
    write_workspace(&project, folder);
    project.write(&format!("{folder}/main.c"), "int value(void);\nint main(void) { return value(); }");
    project.write(&format!("{folder}/value.c"), "int value(void) { return 3; }");
    project.write(
        &format!("{folder}/BUILD"),
        "cc_binary(name = 'app', srcs = ['main.c', 'value.c'])\ngenrule(name = 'texts', outs = ['doc/a/x.txt', 'doc/y.txt'], cmd = 'for f in $(OUTS); do echo text > $$f; done')",
    );
    project
}

#[test]
fn outputs_are_real_files_that_move_and_an_edit_is_one_compile() {
    let project = workspace(
        "nodes:
  app:
    source: ./src
    bazel:
      configure: echo 'build --subcommands' > .bazelrc
      startup: --host_jvm_args=-Xmx1g
      targets: [':app', ':texts']
      flags: [-c, opt]
      outputs: [app, 'doc/**/*.txt']
      after: echo after > \"$out/after\"",
        "src",
    );
    project.build("").omits("note");
    let tree = project.tree("out/app");
    assert!(
        tree.keys().eq(["a", "a/x.txt", "after", "app", "y.txt"]) && tree["app"].starts_with("(x) \x7fELF"),
        "{:?}",
        tree.keys()
    );
    project.build("").ran("");
    let moved = project.second_checkout();
    moved.build("").ran("");
    moved.try_sh("out/app/app").exits(3);

    project.edit("src/value.c", "3", "4").build("").says("; incremental");
    project.kiln("log app").says("Compiling value.c").omits("Compiling main.c");
    project.try_sh("out/app/app").exits(4);
    project
        .edit("kiln.yaml", "[app,", "[ap,")
        .fails("")
        .says("; incremental")
        .says("the output bazel-bin/ap was not built");
    // Hits work at any path, but Bazel itself does not.
    moved
        .edit("src/value.c", "3", "5")
        .fails("")
        .says("bazel does not currently work properly from paths containing spaces");
}

#[test]
fn init_builds_a_bazel_project() {
    let project = workspace("", ".");
    project.remove("kiln.yaml").sh("kiln init; kiln build");
    project.try_sh("out/project/app").exits(3);
    project.build("").ran("");
}
