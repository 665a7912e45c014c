//! A kept work folder gives what a clean one would, whichever edges the build's own files leave out.

use crate::cc::spy_on_compiler;
use crate::harness::Project;

fn cmake(lists: &str) -> Project {
    let project = Project::new("nodes:\n  tools: {dir: tools}\n  a: {source: ./src, deps: tools, cmake: }");
    let lists = format!("cmake_minimum_required(VERSION 3.16)\nproject(p C)\n{lists}\n");
    project.write("src/CMakeLists.txt", &lists).write_program("tools/bin/tool", "#!/bin/sh\necho 1");
    project
}

fn make(makefile: &str, script: &str) -> Project {
    let project =
        Project::new(&format!("nodes:\n  a:\n    source: ./src\n    incremental: true\n    run: |\n      {script}"));
    project.write("src/Makefile", makefile);
    project
}

#[test]
fn a_generator_runs_again_for_its_data_and_its_tool_and_nothing_else_does() {
    let project = cmake(
        "add_custom_command(OUTPUT made.c COMMAND sh ${CMAKE_SOURCE_DIR}/make.sh ${CMAKE_SOURCE_DIR}/data > made.c)
add_executable(p main.c made.c)\ninstall(TARGETS p)",
    );
    let compiled = spy_on_compiler(&project);
    project.write("src/make.sh", "echo \"int made = 10 * $(tool) + $(cat \"$1\");\"").write("src/data", "1");
    project.write("src/main.c", "extern int made;\nint main(void) { return made; }").build("");
    compiled();
    for (file, text, status) in [("src/data", "2", 12), ("tools/bin/tool", "#!/bin/sh\necho 3", 32)] {
        project.write(file, text).build("").says("; incremental").omits("clean");
        assert_eq!((compiled().as_str(), project.try_sh("out/a/bin/p").status), ("made.c", Some(status)));
    }
    project.kiln("log a").says("took for up to date: out/tools/bin/tool changed, which `");
}

#[test]
fn a_command_that_runs_again_meets_nothing_of_its_earlier_run() {
    // Each makes `f` from the value in `v`, but only in a folder where it has not run before.
    let makefiles = [
        "f: v\n\tar cq lib.a v; ar p lib.a > f",
        "f: v\n\ttest -d d || (mkdir d; cp v d); cat d/v > f",
        "f: v\n\tcp -r data d; cat v > f; test ! -e d/data || echo nested >> f",
        "f: v\n\tln -s v link && cat link > f",
        "f: v\n\tgzip -k v && zcat v.gz > f",
        "done: f v\n\tsed -i s/X/$$(cat v)/ f && touch $@\nf:\n\tprintf X > f",
        "done: unpacked\n\tsed -i s/X/$$(cat v)/ f && touch $@\nunpacked:\n\tprintf X > f; touch $@",
        "done: f\n\tsed -i s/X// f && touch $@\nf: v\n\t(cat f v 2> /dev/null; printf X) > new; mv new f",
        "all: f\n\tsed -i s/^./$$(cat v)\\&/ f; sed -i s/X// f\nf:\n\tprintf X > f",
    ];
    for makefile in makefiles {
        let project = make(makefile, "make -s; cp f $out");
        project.write("src/data/x", "").write("src/v", "1").build("");
        for value in ["2", "3"] {
            project.write("src/v", value).build("").says("; incremental").omits("clean");
            assert_eq!(project.read("out/a/f"), value, "{makefile}");
        }
    }
}

#[test]
fn a_folder_that_was_taken_away_does_not_fail_the_build() {
    let project = make("done:\n\ttest -d d || (mkdir d; cp v d)\n\ttouch $@", "make -s; cp -r d $out");
    for value in ["1", "2"] {
        project.write("src/v", value).build("");
        assert_eq!(project.read("out/a/d/v"), value);
    }
}

#[test]
fn a_file_of_the_configure_step_that_the_build_alters_is_made_anew() {
    let project = cmake(
        "file(WRITE ${CMAKE_BINARY_DIR}/f X)
add_custom_target(alter ALL sed -i -f ${CMAKE_SOURCE_DIR}/alter.sed f)\ninstall(FILES ${CMAKE_BINARY_DIR}/f DESTINATION .)",
    );
    for value in ["1", "2", "3"] {
        project.write("src/alter.sed", &format!("s/X/{value}/")).build("");
        assert_eq!(project.read("out/a/f"), value);
    }
}

#[test]
fn bazel_does_not_find_a_header_that_is_no_longer_generated() {
    let project =
        Project::new("nodes: {a: {source: ./src, bazel: {targets: ':p', outputs: p, flags: --spawn_strategy=local}}}");
    crate::bazel::write_workspace(&project, "src");
    let build = "genrule(name = 'g', outs = ['gen/v.h', 'other.h'], cmd = 'echo \"#define V 1\" | tee $(OUTS)')
cc_binary(name = 'p', srcs = glob(['**/*.h']) + ['p.c', ':g'], copts = ['-I$(BINDIR)/gen', '-Iplain'])";
    project.write("src/BUILD", build).write("src/plain/v.h", "#define V 2");
    project.write("src/p.c", "#include <v.h>\nint main(void) { return V; }").build("");
    for (old, new, status) in [("gen/v.h", "moved/v.h", 2), ("moved/v.h", "gen/v.h", 1), (", ':g'", "", 2)] {
        project.edit("src/BUILD", old, new).build("").omits("clean");
        assert_eq!(project.try_sh("out/a/p").status, Some(status), "{old} to {new}");
    }
}

#[test]
fn a_failure_that_old_generated_code_causes_is_not_reported() {
    let project = cmake(
        "add_custom_command(OUTPUT made.h COMMAND cp ${CMAKE_SOURCE_DIR}/data made.h)
add_executable(p main.c made.h)\ntarget_include_directories(p PRIVATE ${CMAKE_BINARY_DIR})\ninstall(TARGETS p)",
    );
    project
        .write("src/data", "#define OLD 1")
        .write("src/main.c", "#include <made.h>\nint main(void) { return OLD; }")
        .build("");
    project.write("src/data", "#define NEW 2").edit("src/main.c", "OLD", "NEW").build("").omits("clean");
    project.try_sh("out/a/bin/p").exits(2);
}

#[test]
fn a_sub_build_behind_a_stamp_is_built_and_installed_again() {
    let project = cmake(
        "include(ExternalProject)
ExternalProject_Add(sub SOURCE_DIR ${CMAKE_SOURCE_DIR}/sub CMAKE_ARGS -DCMAKE_INSTALL_PREFIX=${CMAKE_INSTALL_PREFIX})
install(FILES note DESTINATION .)",
    );
    let compiled = spy_on_compiler(&project);
    let lists = "cmake_minimum_required(VERSION 3.16)\nproject(s C)\nadd_executable(s s.c t.c)\ninstall(TARGETS s)";
    project.write("src/sub/CMakeLists.txt", lists).write("src/sub/t.c", "int t;").write("src/note", "1");
    project.write("src/sub/s.c", "int main(void) { return 1; }").build("");
    compiled();
    for (file, text, files) in [("src/sub/s.c", "int main(void) { return 2; }", "s.c"), ("src/note", "2", "")] {
        project.write(file, text).build("").omits("clean");
        assert_eq!((compiled().as_str(), project.try_sh("out/a/bin/s").status), (files, Some(2)));
    }
}

#[test]
fn a_new_source_or_a_mistake_in_the_lists_keeps_the_folder_and_a_lost_target_does_not() {
    let project = cmake(
        "configure_file(config.in config.h)\ninclude_directories(${CMAKE_BINARY_DIR})\nadd_executable(old main.c)",
    );
    let compiled = spy_on_compiler(&project);
    project.edit("kiln.yaml", "cmake: ", "cmake: {after: 'find . -maxdepth 1 -type f -perm -u+x > $out/programs'}");
    project
        .write("src/config.in", "")
        .write("src/main.c", "#include <config.h>\nint main(void) { return 0; }")
        .build("");
    compiled();
    project.edit("src/CMakeLists.txt", "main.c", "main.c more.c").fails("").says("Cannot find source file");
    project.write("src/more.c", "int more;").build("").omits("clean");
    assert_eq!(compiled(), "more.c");
    project.edit("src/CMakeLists.txt", "old", "new").build("").says("is no longer built; running it clean");
    assert_eq!(project.read("out/a/programs"), "./new\n");
}

#[test]
fn configuring_again_neither_sees_nor_spoils_what_the_build_has_made() {
    let finds = "add_custom_target(t ALL COMMAND echo \"set(SEEN yes)\" > later.cmake VERBATIM)
include(${CMAKE_BINARY_DIR}/later.cmake OPTIONAL)\nfile(WRITE ${CMAKE_BINARY_DIR}/f \"${SEEN}\")";
    let spoils = "file(WRITE ${CMAKE_BINARY_DIR}/f stand-in)
add_custom_command(OUTPUT stamp COMMAND echo -n > f COMMAND touch stamp)\nadd_custom_target(t ALL DEPENDS stamp)";
    for lists in [finds, spoils] {
        let project = cmake(&format!("{lists}\ninstall(FILES ${{CMAKE_BINARY_DIR}}/f DESTINATION .)"));
        project.build("");
        project.edit("src/CMakeLists.txt", "project(", "# edited\nproject(").build("").ran("a");
        assert_eq!(project.read("out/a/f"), "");
    }
}

#[test]
fn python_takes_no_old_bytecode_for_a_quick_edit() {
    let project = make("f: m.py\n\t/usr/bin/python3 -E -c 'import m; print(m.V)' > f\n", "make -s; cp f \"$out\"");
    for value in 1..=4 {
        project.write("src/m.py", &format!("V = {value}")).build("");
        assert_eq!(project.read("out/a/f"), format!("{value}\n"));
    }
}

#[test]
fn what_the_last_script_does_to_the_build_folder_is_undone() {
    let project = cmake("add_executable(p p.c)\nadd_executable(q q.c)");
    project.edit(
        "kiln.yaml",
        "cmake: ",
        "cmake: {after: 'mkdir staged; echo x >> p; mv p q staged; cp -R staged $out'}",
    );
    project.write("src/p.c", "int main(void) { return 1; }").write("src/q.c", "int main(void) { return 1; }").build("");
    let kept = project.edit("src/q.c", "1", "2").build("").omits("clean").field("a", "result");
    assert_eq!(kept, project.build("--force").field("a", "result"));
}

#[test]
fn no_old_output_is_removed_through_a_link() {
    let project = make("../d/made:\n\tmkdir -p ../d; cp data $@\n", "make -s");
    project.write("src/data", "1").write("../mine/made", "mine").build("");
    project.sh("cd out/.kiln/work/a; rm -r d; ln -s @ROOT@/mine d");
    project.write("src/data", "2").build("");
    assert_eq!(project.read("../mine/made"), "mine");
}

#[test]
fn under_make_a_header_is_one_compile_and_a_flag_is_a_clean_build() {
    let project = make(
        "F := -DV=$(shell cat version)\np: a.o b.o\n\tcc $^ -o $@\n%.o: %.c\n\tcc $(F) -MMD -c $<\n-include *.d\n",
        "make -s; ./p || true; cp p a.h \"$out\"",
    );
    let compiled = spy_on_compiler(&project);
    project.write("src/a.c", "#include \"a.h\"\nint a = A;").write("src/a.h", "#define A 1").write("src/version", "10");
    project.write("src/b.c", "extern int a;\nint main(void) { return a + V; }").build("");
    compiled();
    for (file, text, words, files, status) in [
        ("src/a.h", "#define A 22", "; incremental", "a.c", 32),
        ("src/a.h", "#define A 3", "; incremental", "a.c", 13),
        ("src/version", "20", "; incremental", "a.c b.c", 23),
        (
            "src/Makefile",
            "p:\n\tcc -DV=30 a.c b.c -o p\n",
            "clean (Makefile changed, which `make` had used)",
            "a.c b.c",
            33,
        ),
    ] {
        project.write(file, text).build("").says(words).omits("running it clean");
        assert_eq!((compiled().as_str(), project.try_sh("out/a/p").status), (files, Some(status)), "after {file}");
    }
}

#[test]
fn a_variable_that_the_script_reads_from_a_file_reaches_make() {
    let project = make("made:\n\techo $$V > $@\n", "export V=$(cat version); make -s; cp made \"$out\"");
    project.write("src/version", "1").build("");
    project.write("src/version", "2").build("").says("clean (version changed");
    assert_eq!(project.read("out/a/made"), "2\n");
}

#[test]
fn what_a_failed_recipe_left_is_not_taken_for_finished() {
    for between in ["; ", "\n\t"] {
        let project = make(&format!("made:\n\techo half > $@{between}sh ./finish\n"), "make -s; cp made \"$out\"");
        project.write("src/finish", "test ! -e down && echo whole >> made").write("src/down", "").fails("");
        project.fails("");
        project.write("src/finish", "echo whole >> made").build("");
        assert_eq!(project.read("out/a/made"), "half\nwhole\n");
    }
}

#[test]
fn bazel_drops_old_outputs_and_sees_its_dependencies_and_has_no_cache_of_its_own() {
    let project = Project::new(
        "nodes:
  dep: {dir: dep}
  a:
    source: ./src
    bazel: {targets: ':all', outputs: made, flags: [--disk_cache=@ROOT@/disk, \"--repo_env=DEP=${{ out('dep') }}\"]}",
    );
    let rule = "def _r(c):\n    c.file('BUILD', 'exports_files([\"f\"])')\n    c.file('f', c.read(c.os.environ['DEP'] + '/read'))\nr = repository_rule(_r)";
    project.write("src/r.bzl", rule).write("src/WORKSPACE", "load(':r.bzl', 'r')\nr(name = 'r')");
    project.write(
        "src/BUILD",
        "[genrule(name = f + '_', srcs = [f, '@r//:f'], outs = ['made/' + f + '/x'], cmd = 'cat $(SRCS) > $@; tool >> $@') for f in glob(['*.txt'])]",
    );
    project.write("src/a.txt", "a").write("src/b.txt", "b").write("dep/read", "1");
    project.write_program("dep/bin/tool", "#!/bin/sh\necho 1").build("");
    project.remove("src/b.txt").write("dep/read", "2").build("").omits("clean");
    assert_eq!(
        project.sh("cd out/a; find . -mindepth 1 | sort; cat made/*/x"),
        "./made\n./made/a.txt\n./made/a.txt/x\na21"
    );
    project.edit("dep/bin/tool", "1", "3").build("").omits("clean");
    assert_eq!((project.read("out/a/made/a.txt/x"), project.exists("../disk")), ("a23\n".to_owned(), false));
}

#[test]
fn a_file_that_a_person_adds_to_the_source_copy_is_rescued_and_a_builds_is_not() {
    for incremental in ["true", "false"] {
        let project = make("all:\n\tmkdir -p objects; touch objects/made\n", "make -s; ls . objects > \"$out/f\"");
        project.edit("kiln.yaml", "true", incremental).write("src/a", "1").build("");
        let listed = project.read("out/a/f");
        project.kiln("shell a -- sh -c 'echo mine | tee new.c > objects/notes'").exits(0);
        project.write("src/a", "2").build("").says("rescued");
        assert_eq!(project.sh("cd out/.kiln/rescued/a/*; grep -r . | sort"), "new.c:mine\nobjects/notes:mine");
        assert_eq!(project.read("out/a/f"), listed);
        project
            .write("out/.kiln/work/a/src/later.c", "mine")
            .kiln("clean")
            .exits(0)
            .says("later.c changed outside kiln");
    }
}

#[test]
fn cmake_installs_from_its_build_folder_what_it_built() {
    let project = cmake(
        "add_executable(p p.c)\ninstall(TARGETS p)\ninstall(CODE \"file(WRITE \\${CMAKE_BINARY_DIR}/staged \\${CMAKE_INSTALL_CONFIG_NAME})\")",
    );
    project.write("src/p.c", "int main(void) {\n#ifdef NDEBUG\nreturn 1;\n#endif\n}");
    for (fields, config, status) in [
        ("", "Release", 1),
        ("generator: Ninja Multi-Config, ", "Release", 1),
        ("generator: Ninja Multi-Config, options: {CMAKE_BUILD_TYPE: Debug}, ", "Debug", 0),
    ] {
        project
            .write("kiln.yaml", &format!("nodes: {{a: {{source: ./src, cmake: {{{fields}after: 'cp staged $out'}}}}}}"))
            .build("");
        assert_eq!(
            (project.read("out/a/staged").as_str(), project.try_sh("out/a/bin/p").status),
            (config, Some(status))
        );
    }
}

#[test]
fn a_cargo_build_script_runs_again_for_data_that_it_does_not_list() {
    let tools = std::path::Path::new(env!("CARGO")).parent().unwrap().display();
    let build =
        format!("PATH='{tools}':$PATH cargo build --offline --target-dir $KILN_WORK/t; $KILN_WORK/t/debug/p > $out/f");
    let project = make("", &build);
    let main =
        |word| format!(r#"fn main() {{ print!("{word} {{}}", include_str!(concat!(env!("OUT_DIR"), "/copy"))) }}"#);
    project.write("src/Cargo.toml", "[package]\nname = 'p'\nedition = '2021'\n[workspace]\n").write(
        "src/build.rs",
        r#"fn main() {
            println!("cargo:rerun-if-changed=build.rs");
            std::fs::copy("data", std::env::var("OUT_DIR").unwrap() + "/copy").unwrap();
        }"#,
    );
    project.write("src/data", "1").write("src/src/main.rs", &main("a")).build("");
    project.write("src/src/main.rs", &main("b")).build("").says("; incremental").omits("clean");
    assert_eq!(project.read("out/a/f"), "b 1");
    project.write("src/data", "2").build("");
    assert_eq!(project.read("out/a/f"), "b 2");
}
