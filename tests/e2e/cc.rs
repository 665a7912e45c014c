//! The `cc` kind.

use crate::harness::Project;

/// A `cc` on PATH that notes each file that it compiles in `@ROOT@/compiled`.
pub(crate) fn spy_on_compiler(project: &Project) -> impl Fn() -> String + use<> {
    let real = project.sh("command -v cc");
    project.write_program("../bin/cc", &format!("#!/bin/sh\nfor word; do case $word in *[Cc][Mm]ake*.c|*/tmp/*detect*|src.c) ;; *.c) echo ${{word##*/}} >> @ROOT@/compiled;; esac; done\nexec {real} \"$@\"\n"));
    let project = project.clone();
    move || project.sh("touch ../compiled; sort ../compiled | xargs; rm ../compiled")
}

#[test]
fn programs_link_to_shared_and_static_libraries_of_c_and_cpp() {
    let project = Project::new(
        "nodes:
  one: {cc: {files: [a/x.c, b/x.c], type: static, headers: a/*.h, flags: -DONE=1}}
  two: {source: ./two, cc: {files: '*', type: shared, name: second}}
  app: {deps: [one, two], env: {CFLAGS: -DTHREE=3}, cc: {files: main.c, link: -lm}}",
    );
    project
        .write("a/x.c", "int a(void) { return ONE; }")
        .write("b/x.c", "int b(void) { return 10; }")
        .write("a/x.h", "int a(void), b(void), two(void);");
    project
        .write("two/two.cc", "#include <string>\nextern \"C\" int two() { return std::string(200, 'x').size(); }")
        .write("two/README", "");
    project.write("main.c", "#include <x.h>\n#include <stdio.h>\nint main(void) { printf(\"%d %s\", a() + b() + two() + THREE, __FILE__); }");
    project.with("CC", "false").with("CFLAGS", "--no-such-flag").build("");
    let moved = project.second_checkout();
    moved.build("").ran("");
    assert_eq!(
        (moved.sh("out/app/bin/app"), moved.names("out")),
        ("214 main.c".to_owned(), vec!["app".to_owned(), "two".to_owned()])
    );
    let fresh = moved.build("--cache-dir @ROOT@/fresh");
    assert_eq!(fresh.field("app", "result"), project.build("").field("app", "result"));
}

#[test]
fn only_what_changed_is_compiled_again() {
    let project = Project::new("nodes: {app: {cc: {files: 'src/*.c', include: [first, include]}}}");
    let compiled = spy_on_compiler(&project);
    project
        .write("src/main.c", "int value(void);\nint main(void) { return value(); }")
        .write("src/value.c", "#include <v.h>\nint value(void) { return V; }");
    let built = |expected: &str, status| {
        project.build("");
        assert_eq!((compiled().as_str(), project.try_sh("out/app/bin/app").status), (expected, Some(status)));
    };
    project.write("include/v.h", "#define V 1").write("first/other.h", "");
    built("main.c value.c", 1);
    project.edit("src/main.c", "value();", "value() + 10;").sh("touch -d 2001-01-01 src/main.c");
    built("main.c", 11);
    project.write("include/v.h", "#define V 2");
    built("value.c", 12);
    project.write("first/v.h", "#define V 3");
    built("value.c", 13);
    project
        .write("first/v.h", "#define V oops")
        .fails("")
        .says("compiling src/value.c exited with status 1")
        .says("error: 'oops' undeclared");
    project.write("first/v.h", "#define V 3").edit("src/main.c", "10", "20");
    built("main.c value.c value.c", 23);
    project.write("include/v.h", "#define V 9");
    built("", 23);
}

#[test]
fn files_compile_side_by_side() {
    let project = Project::new("nodes: {app: {timeout: 60s, cc: ['*.c']}}");
    let real = project.sh("command -v cc");
    // Each compile goes on only once the other has begun.
    project.sh("mkfifo ../meet");
    project.write_program("../bin/cc", &format!("#!/bin/sh\ncase \"$*\" in *' a.c '*) echo > @ROOT@/meet;; *' b.c '*) read x < @ROOT@/meet;; esac\nexec {real} \"$@\"\n"));
    project.write("a.c", "int main(void) { return 0; }").write("b.c", "int b;").build("-j 2");
}
