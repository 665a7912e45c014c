//! The `cmake` kind and its kept work folder: an incremental build always equals a clean one.

use crate::cc::spy_on_compiler;
use crate::harness::Project;

const LISTS: &str = "cmake_minimum_required(VERSION 3.16)
project(app C)
option(FOO \"\" OFF)
file(STRINGS version.txt VERSION)
file(GLOB SOURCES *.c)
add_executable(app ${SOURCES})
target_include_directories(app PRIVATE first second)
set_source_files_properties(main.c PROPERTIES COMPILE_DEFINITIONS \"FOO=\\\"${FOO} ${VERSION}\\\"\")
install(TARGETS app)
";

fn project() -> Project {
    let project = Project::new(
        "params: {foo: '', source: ./src}\nnodes:\n  app:\n    source: ${{ source }}\n    cmake: {options: {FOO: '${{ foo or none }}'}}",
    );
    project
        .write("src/CMakeLists.txt", LISTS)
        .write("src/version.txt", "v1")
        .write("src/second/x.h", "#define X 1\n")
        .write("src/first/keep", "");
    project.write(
        "src/main.c",
        "#include <stdio.h>\nint a(void), b(void);\nint main(void) { printf(\"%s %d %d\", FOO, a(), b()); }\n",
    );
    project
        .write("src/a.c", "#include <x.h>\nint a(void) { return X; }\n")
        .write("src/b.c", "int b(void) { return 1; }\n");
    project
}

fn printed(project: &Project) -> String {
    project.sh("out/app/bin/app")
}

#[test]
fn one_edit_is_one_compile() {
    let project = project();
    let compiled = spy_on_compiler(&project);
    project.build("").says("clean (no work folder yet)");
    compiled();
    project.edit("src/b.c", "1", "2").kiln("build -n").says("source ./src changed (b.c changed); incremental");
    project.build("").says("; incremental\n");
    assert_eq!((compiled(), printed(&project)), ("b.c".to_owned(), "OFF v1 1 2".to_owned()));
    project.kiln("log app").omits("Configuring done");
    project.write("src/version.txt", "v2").build("").says("incremental");
    assert_eq!((compiled(), printed(&project)), ("main.c".to_owned(), "OFF v2 1 2".to_owned()));
    project.kiln("log app").says("cmake configure runs again, as version.txt changed");
    project.build("--force").says("clean (it is forced)");
    assert_eq!(compiled(), "a.c b.c main.c");
}

#[test]
fn a_header_that_shadows_another_is_one_compile() {
    let project = project();
    let compiled = spy_on_compiler(&project);
    project.build("");
    compiled();
    project.write("src/first/x.h", "#define X 2\n").build("").omits("clean");
    assert_eq!((compiled(), printed(&project)), ("a.c".to_owned(), "OFF v1 2 1".to_owned()));
}

#[test]
fn a_link_that_leads_to_another_old_file_is_noticed() {
    let project = Project::new(
        "nodes:
  headers: {dir: headers}
  by-cmake: {source: ./src, deps: headers, cmake: }
  by-cc: {source: ./src, deps: headers, cc: {files: main.c, name: app}}",
    );
    let lists =
        "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_executable(app main.c)\ninstall(TARGETS app)";
    project
        .write("src/CMakeLists.txt", &format!("{lists}\ninclude_directories($ENV{{CMAKE_PREFIX_PATH}}/include)"))
        .write("src/main.c", "int main(void) { return 10 *\n#include \"own.h\"\n+\n#include <other.h>\n; }");
    project.sh(
        "mkdir -p headers/include headers/lib; for n in 1 2 3; do echo $n | tee src/$n.h > headers/include/$n.h; done",
    );
    for (change, status) in [
        ("echo 1 > src/own.h; ln -s 1.h headers/include/other.h", 11),
        ("ln -sf 2.h src/own.h", 21),
        ("ln -sf 3.h src/own.h", 31),
        ("ln -sf 2.h headers/include/other.h", 32),
        ("rm src/own.h; echo 4 > src/own.h", 42),
        ("cc -shared -xc /dev/null -o headers/lib/libx.so.1.0; ln -s libx.so.1.0 headers/lib/libx.so.1", 42),
        ("cd headers/lib; ln -s libx.so.1.0 libx.so", 42),
        ("rm headers/lib/libx.so", 42),
    ] {
        project.sh(change);
        let said = project.build("").stderr;
        assert_eq!(said.matches("clean").count(), if status == 11 { 2 } else { 0 }, "after {change}: {said}");
        for node in ["by-cmake", "by-cc"] {
            project.try_sh(&format!("out/{node}/bin/app")).exits(status);
        }
    }
    project.sh("kiln clean headers; echo 5 > src/own.h");
    project.build("-n").says("incremental").omits("clean");
}

#[test]
fn a_removed_option_is_gone_and_two_configurations_are_kept() {
    let project = project();
    let compiled = spy_on_compiler(&project);
    project.build("-D foo=ON");
    project.build("").says("cmake configure -DFOO was removed; clean (its configuration is new)");
    assert_eq!(printed(&project), "OFF v1 1 1");
    compiled();
    for (value, arguments, expected) in [("2", "-D foo=ON", "ON v1 1 2"), ("3", "", "OFF v1 1 3")] {
        project.write("src/b.c", &format!("int b(void) {{ return {value}; }}")).build(arguments).says("incremental");
        assert_eq!((compiled(), printed(&project)), ("b.c".to_owned(), expected.to_owned()));
    }
    project.edit("src/CMakeLists.txt", "\"\" OFF", "\"\" ON").build("");
    assert_eq!(printed(&project), "ON v1 1 3");
}

#[test]
fn a_compiler_edited_in_place_means_a_clean_build() {
    let project = project();
    project.build("");
    let real = project.sh("command -v cc");
    for value in ["7", "8"] {
        project
            .write_program("../bin/cc", &format!("#!/bin/sh\nexec {real} -D'VALUE={value}' \"$@\""))
            .write("src/b.c", "int b(void) { return VALUE; }");
        project.build("").ran("app").says("; clean (");
        assert_eq!(printed(&project), format!("OFF v1 1 {value}"));
    }
    project.edit("../bin/cc", "VALUE=8", "VALUE=9").build("").says("app: `cc` on PATH");
}

#[test]
fn an_incremental_record_still_holds_what_earlier_runs_used() {
    let project = project();
    project
        .write("../system/y.h", "#define Y 1")
        .write("src/a.c", "#include \"@ROOT@/system/y.h\"\nint a(void) { return Y; }")
        .build("");
    project.edit("src/b.c", "1", "2").build("").says("incremental");
    project.write("../system/y.h", "#define Y 5").sh("touch -d 2001-01-01 ../system/y.h");
    project.build("").ran("app").says("y.h changed");
    assert_eq!(printed(&project), "OFF v1 5 2");
}

#[test]
fn a_failure_is_resumed_and_leaves_nothing_behind() {
    let project = project();
    let compiled = spy_on_compiler(&project);
    project.build("");
    project
        .edit("src/a.c", "X", "X + 1")
        .write("src/b.c", "oops")
        .fails("-j 1")
        .says("cmake build exited with status")
        .says("error: expected");
    compiled();
    project.write("src/b.c", "int b(void) { return 5; }").build("").says("incremental");
    assert_eq!((compiled(), printed(&project)), ("b.c".to_owned(), "OFF v1 2 5".to_owned()));
    project.edit("src/a.c", "X + 1", "X").write("src/b.c", "int b(void) { return 1; }\n").build("").ran("");
    project.edit("src/b.c", "1", "6").build("");
    assert_eq!(printed(&project), "OFF v1 1 6");
}

#[test]
fn an_interrupted_build_goes_on_where_it_stopped_and_a_killed_one_starts_clean() {
    use rustix::process::Signal;
    for (signal, words, again) in [(Signal::INT, "; incremental", ""), (Signal::KILL, "; clean", "a.c b.c main.c")] {
        let project = project();
        let (compiled, gate) = (spy_on_compiler(&project), project.gate("gate"));
        project.edit(
            "src/CMakeLists.txt",
            "install(",
            "add_custom_command(TARGET app POST_BUILD COMMAND sh -c \"read x < @ROOT@/gate\" VERBATIM)\ninstall(",
        );
        let started = project.start("build");
        let held = gate.await_arrival();
        started.signal(signal);
        started.finish();
        // The writer learns that its reader is gone only once it is.
        crate::harness::eventually("the build to end", || std::io::Write::write(&mut &held, b"x").err());
        drop(held);
        compiled();
        let started = project.start("build");
        gate.pass(|| ());
        started.finish().exits(0).says(words);
        assert_eq!(compiled(), again);
    }
}

#[test]
fn archives_with_old_times_rebuild_just_what_changed() {
    let project = project();
    let compiled = spy_on_compiler(&project);
    project
        .edit("kiln.yaml", "nodes:", "nodes:\n  archive: {download: {url: '../${{ version }}.tar', strip: 1}}")
        .edit("kiln.yaml", "source: ./src", "source: archive, version: 1");
    for version in ["2", "1", "3"] {
        project
            .write("src/b.c", &format!("int b(void) {{ return {version}; }}"))
            .sh(&format!("tar --mtime=2001-01-01 -cf ../{version}.tar src"));
        project.build(&format!("-D version={version}"));
        assert_eq!(
            (compiled().as_str(), printed(&project)),
            (if version == "2" { "a.c b.c main.c" } else { "b.c" }, format!("OFF v1 1 {version}"))
        );
    }
}

#[test]
fn a_rebuilt_dependency_with_the_same_headers_recompiles_nothing() {
    let project = Project::new(
        "params: {use: lib}\ndefault: app\nnodes:\n  lib: {source: ./lib, cmake: }\n  other: {source: ./other, cmake: }\n  app: {source: ./app, deps: '${{ use }}', cmake: }",
    );
    crate::relocation::write_library(&project);
    let compiled = spy_on_compiler(&project);
    project.sh("cp -r lib other; sed -i s/42/7/ other/answer.c; kiln build");
    compiled();
    project.edit("lib/answer.c", "42", "43").build("").ran("lib app");
    assert_eq!((compiled(), printed(&project)), ("answer.c".to_owned(), "43".to_owned()));
    project.write("lib/answer.h", "#define answer() 1\n").build("");
    assert_eq!((compiled(), printed(&project)), ("main.c".to_owned(), "1".to_owned()));
    project.build("-D use=other");
    assert_eq!(printed(&project), "7");
}

#[test]
fn a_configure_step_that_alters_its_source_gets_the_original_again() {
    let project = project();
    project
        .edit(
            "src/CMakeLists.txt",
            "option(",
            "file(RENAME ${CMAKE_SOURCE_DIR}/first/x.h ${CMAKE_SOURCE_DIR}/first/x.h.off)\noption(",
        )
        .write("src/first/x.h", "#error");
    project.build("");
    project.edit("src/a.c", "X", "X + 1").build("").omits("rescued");
    assert_eq!((printed(&project), project.read("src/first/x.h")), ("OFF v1 2 1".to_owned(), "#error".to_owned()));
}

#[test]
fn dir_targets_after_and_other_generators() {
    let project = project();
    project.edit("src/CMakeLists.txt", "install(", "add_custom_target(broken ALL false)\ninstall(");
    let node = "{source: ., cmake: {dir: src, targets: app, generator: Unix Makefiles, after: 'grep CMAKE_BUILD_TYPE: CMakeCache.txt > $out/type'}}";
    project.write("kiln.yaml", &format!("nodes: {{app: {node}}}")).build("");
    assert_eq!(
        (printed(&project), project.read("out/app/type")),
        ("OFF v1 1 1".to_owned(), "CMAKE_BUILD_TYPE:STRING=Release\n".to_owned())
    );
    project.sh("mkdir ../few; ln -s $(command -v cmake) ../few");
    project
        .edit("kiln.yaml", "generator: Unix Makefiles, ", "")
        .with("PATH", "@ROOT@/few")
        .fails("")
        .says("`ninja` is not on PATH; install it with `apt install ninja-build`");
}

#[test]
fn a_run_node_starts_clean_unless_it_is_incremental() {
    let project = Project::new(
        "params: {keep: no}\nnodes:\n  a: {source: ./src, incremental: '${{ keep }}', run: 'make -s; cp log \"$out\"'}",
    );
    project
        .write("src/Makefile", "all: a.o b.o\n%.o: %.in\n\tcp $< $@; echo $@ >> log\n")
        .write("src/a.in", "")
        .write("src/b.in", "")
        .build("-j 1");
    project.write("src/a.in", "1").build("-j 1 -D keep=yes");
    assert_eq!(project.read("out/a/log"), "a.o\nb.o\n");
    project.write("src/a.in", "2").build("-j 1 -D keep=yes").says("incremental");
    assert_eq!(project.read("out/a/log"), "a.o\nb.o\na.o\n");
    project.kiln("clean --work").exits(0);
    assert!(project.exists("out/a/log") && !project.exists("out/.kiln/work/a"));
}

#[test]
fn an_incremental_run_that_remakes_its_source_is_run_again_clean() {
    let project = Project::new("nodes: {a: {source: ./src, incremental: true, run: 'make -s; cp made \"$out\"'}}");
    project.write("src/Makefile", "made: in\n\tcp in made\n").write("src/in", "1").write("src/made", "1").build("");
    project.write("src/in", "2").build("").says("it remade made of its source");
    assert_eq!(project.build("").field("a", "result"), project.build("--force").field("a", "result"));
}

#[test]
fn a_dependency_that_was_edited_during_a_run_is_restored_for_the_next() {
    let project = Project::new(
        "nodes:
  dep: {run: 'echo good > $out/f'}
  middle: {deps: dep, incremental: true, run: 'read < @ROOT@/gate'}
  top: {deps: [dep, middle], run: 'cp out/dep/f $out'}",
    );
    let (gate, build) = (project.gate("gate"), project.start("build"));
    gate.pass(|| _ = project.write("out/dep/f", "bad"));
    build.finish().exits(0);
    assert_eq!(project.read("out/top/f"), "good\n");
}

#[test]
fn gcc_keeps_system_paths_as_they_are_unless_a_clang_tool_may_see_the_flag() {
    let project = project();
    let has_flag =
        || (project.build(""), project.read("out/.kiln/work/app/build/build.ninja")).1.contains("-fno-canonical");
    assert!(has_flag());
    for (name, value) in [("CMAKE_EXPORT_COMPILE_COMMANDS", "ON"), ("CMAKE_C_CLANG_TIDY", "true")] {
        project.write("src/CMakeLists.txt", &LISTS.replace("option(", &format!("set({name} {value})\noption(")));
        assert!(!has_flag(), "with {name}");
    }
}
