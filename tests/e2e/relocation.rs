//! Results move between checkouts, or say why they cannot.

use crate::harness::Project;

/// A shared library with CMake and pkg-config files, whose `.pc` holds its absolute prefix.
pub(crate) fn write_library(project: &Project) {
    project.write(
        "lib/CMakeLists.txt",
        r#"cmake_minimum_required(VERSION 3.16)
project(answer C)
set(CMAKE_C_FLAGS "-g")
add_library(answer SHARED answer.c)
target_include_directories(answer INTERFACE $<INSTALL_INTERFACE:include>)
file(WRITE ${CMAKE_BINARY_DIR}/answer.pc "prefix=${CMAKE_INSTALL_PREFIX}\nName: a\nDescription: a\nVersion: 1\nCflags: -I\${prefix}/include\nLibs: -L\${prefix}/lib -lanswer\n")
install(TARGETS answer EXPORT answer DESTINATION lib)
install(EXPORT answer FILE answer-config.cmake DESTINATION lib/cmake/answer)
install(FILES answer.h DESTINATION include)
install(FILES ${CMAKE_BINARY_DIR}/answer.pc DESTINATION lib/pkgconfig)
"#,
    );
    project
        .write("lib/answer.h", "int answer(void);\n")
        .write("lib/answer.c", "const char *file = __FILE__;\nint answer(void) { return 42; }\n");
    project.write(
        "app/CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nfind_package(answer REQUIRED)\nadd_executable(app main.c)\ntarget_link_libraries(app answer)\ninstall(TARGETS app)\n",
    );
    project.write(
        "app/main.c",
        "#include <answer.h>\n#include <stdio.h>\nint main(void) { printf(\"%d\\n\", answer()); }\n",
    );
}

#[test]
fn a_library_and_its_program_work_elsewhere_with_the_original_gone() {
    let project = Project::new(
        "nodes:
  lib: {source: ./lib, cmake: {options: {CMAKE_C_FLAGS: -O0}}}
  app: {source: ./app, deps: lib, cmake: }
  by-pkg-config: {source: ./app, deps: lib, run: 'eval cc main.c $(pkg-config --cflags --libs answer) -o \\\"$out\\\"/app'}",
    );
    write_library(&project);
    project.build("app").omits("holds the project's path");
    let moved = project.second_checkout();
    project.remove("../project");
    moved.build("app").ran("");
    assert_eq!(moved.names("out"), ["app", "lib"]);
    assert_eq!(moved.sh("out/app/bin/app"), "42");
    moved.edit("app/main.c", "%d", "new %d").build("").ran("app by-pkg-config");
    assert_eq!(moved.sh("out/app/bin/app; LD_LIBRARY_PATH=out/lib/lib out/by-pkg-config/app"), "new 42\nnew 42");
}

#[test]
fn text_links_and_scripts_follow_the_checkout_and_bring_what_they_point_into() {
    let project = Project::new(
        r#"nodes:
  tool: {run: 'mkdir $out/bin; cp /bin/sh $out/bin/sh; echo data > $out/data'}
  extra: {run: 'true'}
  unneeded: {run: 'true'}
  a:
    deps: [tool, unneeded]
    carries: extra
    run: |
      echo "prefix=$out" > "$out/text"
      ln -s ${{ out('tool') }}/data "$out/link"
      printf '#!%s\necho ran\n' ${{ out('tool') }}/bin/sh > "$out/script"; chmod +x "$out/script"
  user: {deps: a, inputs: in, run: cat out/tool/data > "$out/f"}"#,
    );
    let key = project.write("in", "1").build("").field("a", "result");
    let moved = project.second_checkout();
    project.remove("../project");
    moved.build("a").ran("");
    assert_eq!(moved.names("out"), ["a", "extra", "tool"]);
    assert_eq!(moved.read("out/a/text"), format!("prefix={}\n", moved.path("out/a").display()));
    assert_eq!(moved.sh("cat out/a/link; out/a/script"), "data\nran");
    moved.write("in", "2").build("").ran("user");
    assert_eq!(moved.build("a --force").field("a", "result"), key);
}

#[test]
fn a_checkout_that_moves_with_its_results_has_them_rewritten() {
    let project = Project::new("nodes: {a: {run: echo \"$out\" > \"$out/f\"}}");
    project.build("");
    project.sh("cp -a . ../copy");
    let moved = project.at("../copy");
    moved.build("").ran("").omits("rescued");
    assert_eq!(moved.read("out/a/f"), moved.fill("@ROOT@/copy/out/a\n"));
}

#[test]
fn a_path_in_a_binary_ties_the_result_and_the_file_is_named() {
    let project =
        Project::new(r#"nodes: {a: {inputs: main.c, run: 'cc main.c "-DPREFIX=\"$out\"" -o "$out/program"'}}"#);
    project.write("main.c", "int puts(const char *);\nint main(void) { puts(PREFIX); }\n");
    project.build("").says("a: program holds the project's path, so this result is a hit only at this path");
    let moved = project.second_checkout();
    moved.build("").ran("a").says("because program holds that path");
    assert_eq!(moved.sh("out/a/program"), moved.path("out/a").to_str().unwrap());
    project.remove("out").build("").ran("");
    assert_eq!(project.sh("out/a/program"), project.path("out/a").to_str().unwrap());
}

#[test]
fn every_other_trace_of_the_path_ties_too() {
    let scripts = [
        "pwd > \"$out/f\"",
        "ln -s \"$PWD/kiln.yaml\" \"$out/f\"",
        "echo \"$TMPDIR\" > \"$out/f\"",
        "{ head -c 786430 /dev/zero; echo \"$out\"; } > \"$out/f\"",
    ];
    for script in scripts {
        let project = Project::new(&format!("nodes:\n  a:\n    run: |\n      {script}\n  b: {{copy: a}}"));
        project.build("").says("a: f holds the project's path").says("b: f holds");
        project.second_checkout().build("").ran("a b");
    }
}

#[test]
fn a_second_checkout_hits_until_a_file_differs() {
    let project = Project::from_repository("graphs/hello");
    project.build("");
    assert_eq!(project.read("out/greeting/greeting.txt"), "Hello, world!\n");
    let moved = project.second_checkout();
    moved.build("hello greeting").ran("");
    assert_eq!(moved.sh("out/hello/bin/hello there"), "Hello, there!");
    moved.edit("src/greet.h", "void greet", "/* Greets. */ void greet").build("").ran("greet hello greeting");
}

#[test]
fn a_script_compiles_against_its_dependencies_without_flags() {
    let project = Project::new(
        "nodes:
  lib: {source: ./lib, cmake: }
  app: {source: ./app, deps: lib, run: 'cc main.c -lanswer -o \"$out/app\"; /sbin/ldconfig -N -X -v >/dev/null 2>&1'}",
    );
    write_library(&project);
    project.build("app lib").omits("note");
    assert_eq!(project.sh("LD_LIBRARY_PATH=out/lib/lib out/app/app"), "42");
}
