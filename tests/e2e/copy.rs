//! The `copy` and `dir` kinds.

use crate::harness::Project;

fn project(rules: &str) -> Project {
    let project = Project::new(&format!(
        "nodes:\n  other: {{run: echo other > $out/f}}\n  a: {{dir: prebuilt}}\n  l: {{run: \"ln -s ${{{{ out('other') }}}}/f $out/link\"}}\n  c:\n    copy: {rules}"
    ));
    project
        .write("prebuilt/lib/libx.so.1", "x")
        .write("prebuilt/lib/sub/liby.so", "y")
        .write("prebuilt/include/x/x.h", "h")
        .write("prebuilt/.gitignore", "*\n");
    project.sh("ln -s libx.so.1 prebuilt/lib/libx.so; ln -s ../include prebuilt/lib/headers");
    project
}

#[track_caller]
fn copied(rules: &str) -> String {
    let project = project(rules);
    project.build("c");
    project
        .tree("out/c")
        .iter()
        .filter(|(_, state)| *state != "folder")
        .map(|(path, state)| format!("{path}={} ", state.trim()))
        .collect::<String>()
        .trim()
        .to_owned()
}

#[test]
fn fixed_leading_folders_are_dropped_and_links_stay_links() {
    assert_eq!(copied("{from: a, files: 'lib/*.so*', to: bridge}"), "bridge/libx.so=-> libx.so.1 bridge/libx.so.1=x");
    assert_eq!(copied("{from: a, files: ['lib/**/*.so', '!**/libx*']}"), "sub/liby.so=y");
    assert_eq!(copied("{from: a, files: [include, lib/sub/liby.so]}"), "include/x/x.h=h liby.so=y");
    assert_eq!(
        copied("[{from: a, files: 'include/**'}, {from: ./prebuilt/include, to: x}, {from: other, when: false}]"),
        "x/x.h=h x/x/x.h=h"
    );
}

#[test]
fn rename_and_follow() {
    assert_eq!(copied("{from: a, files: 'lib/libx.so', follow: true, rename: libz.so}"), "libz.so=x");
    assert_eq!(copied("{from: a, files: include, rename: headers, to: sdk}"), "sdk/headers/x/x.h=h");
    assert_eq!(
        copied("[{from: a, files: lib/headers, follow: true}, {from: l, follow: true}]"),
        "headers/x/x.h=h link=other"
    );
}

#[test]
fn no_match_and_two_files_for_one_name_are_errors() {
    project("{from: a, files: 'lib/*.a'}")
        .fails("c")
        .says("`lib/*.a` matches nothing in `a`; lib holds headers, libx.so, libx.so.1, sub");
    project("[{from: other}, {from: a, files: lib/libx.so.1, rename: f}]")
        .fails("c")
        .says("f would come from both f in `other` and lib/libx.so.1 in `a`");
    project("[{from: other}, {from: a, files: include, to: f}]").fails("c").says("would lie inside a file");
    project("{from: a, files: 'lib/*.so*', rename: x}").fails("c").says("`rename` needs one match");
}

#[test]
fn rpath_changes_the_copies_and_never_the_originals() {
    let project = project("{from: a, files: 'lib/*', rpath: $ORIGIN}");
    project.sh("echo 'int puts(const char *); void f(void) { puts(\"\"); }' | cc -shared -fPIC -xc - -Wl,-rpath,/opt/x -o prebuilt/lib/libreal.so");
    project.build("a c");
    assert_eq!(project.sh("for folder in out/c out/a/lib prebuilt/lib; do patchelf --print-rpath $folder/libreal.so; done; cat out/c/libx.so"), "$ORIGIN\n/opt/x\n/opt/x\nx");
}

#[test]
fn copying_needs_nothing_restored() {
    let project = project("{from: a, files: include}");
    project.build("c");
    project.remove("out").edit("kiln.yaml", "files: include", "files: lib").build("c").ran("c");
    assert_eq!(project.names("out"), ["c"]);
}

#[test]
fn a_bundle_that_would_load_other_libraries_says_so() {
    project("{from: a, files: 'lib/*.so'}").build("c").says("libx.so is a link to libx.so.1, which is not copied");
    let project = Project::new(
        "nodes:
  x: {cc: {files: x.c, type: shared}}
  app: {deps: x, cc: main.c}
  bundle: {copy: [{from: app}, {from: x}]}
  wheel: {source: bundle, wheel: {name: a, version: 1}}",
    );
    project.write("x.c", "int x(void) { return 0; }").write("main.c", "int x(void);\nint main(void) { return x(); }");
    project
        .build("")
        .says("bundle: bin/app still looks for libraries in out/x")
        .says("wheel: bin/app needs libx.so, but its run path does not lead to the one in the wheel");
    project.edit("kiln.yaml", "{from: app}", "{from: app, rpath: $ORIGIN/../lib}").build("").omits("note");
    project.edit("kiln.yaml", ", {from: x}", "").build("").says("bin/app needs libx.so, which is not in the wheel");
}
