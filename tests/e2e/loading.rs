//! What a node builds runs as it would by hand, and loads the libraries that it was linked with.

use crate::harness::{KILN, Project};
use crate::tracing::{deny, script};

const LISTS: &str = "cmake_minimum_required(VERSION 3.16)
project(p C)
find_library(Z z)
add_executable(m m.c)
target_link_libraries(m ${Z})
install(TARGETS m)";

/// A dependency with a `libz.so.1` of its own, beside the system's.
fn with_own_zlib(nodes: &str) -> Project {
    let project = Project::new(&format!(
        "nodes:\n  zlib: {{run: 'mkdir $out/lib; cc -shared z.c -Wl,-soname,libz.so.1 -o $out/lib/libz.so.1; ln -s libz.so.1 $out/lib/libz.so'}}\n{nodes}"
    ));
    project.write("z.c", "const char *zlibVersion(void) { return \"ours\"; }").write("src/CMakeLists.txt", LISTS);
    project.write(
        "src/m.c",
        "int puts(const char *); const char *zlibVersion(void);\nint main(void) { puts(zlibVersion()); }",
    );
    project
}

#[test]
fn a_result_loads_its_dependencys_library_in_every_kind() {
    let project = with_own_zlib(
        "  by-run: {source: ./src, deps: zlib, run: 'mkdir $out/bin; cc m.c -lz -o $out/bin/m'}
  by-cc: {source: ./src, deps: zlib, cc: {files: m.c, name: m}}
  by-cmake: {source: ./src, deps: zlib, cmake: {options: {CMAKE_SKIP_RPATH: ON}}}
  own: {source: ./src, run: 'cp -R ${{ out(\"zlib\") }}/lib $out; mkdir $out/bin; cc m.c -lz -o $out/bin/m'}",
    );
    project.build("").omits("note");
    let moved = project.second_checkout();
    project.remove("../project");
    for node in ["own", "by-run", "by-cc", "by-cmake"] {
        moved.build(node).ran("");
        assert_eq!(
            (moved.sh(&format!("out/{node}/bin/m")).as_str(), moved.exists("out/zlib")),
            ("ours", node != "own")
        );
    }
}

#[test]
fn no_run_path_is_set_through_a_link_to_someone_elses_file() {
    let project = with_own_zlib(
        "  soft: {deps: zlib, run: 'rmdir $out; ln -s @ROOT@/mine $out'}
  inner: {deps: zlib, run: 'ln -s @ROOT@/mine $out/d; ln -s @ROOT@/mine/m $out/m'}
  hard: {deps: zlib, run: 'ln @ROOT@/mine/m $out/m'}",
    );
    project.sh("kiln build zlib; mkdir ../mine; cc src/m.c -Lout/zlib/lib -lz -o ../mine/m");
    let before = project.tree("../mine");
    assert_eq!(project.fails("-k -j 1").with_status("failed"), ["soft"]);
    assert!(project.tree("../mine") == before && project.sh("out/hard/m") == "ours");
}

#[test]
fn a_program_that_runs_at_once_gets_it_too_and_the_hosts_tools_do_not() {
    let project = with_own_zlib(
        "  a:
    source: ./src
    deps: zlib
    run: |
      cc m.c -lz -o m; ./m > $out/f
      /usr/bin/python3 -I -c 'import zlib; print(zlib.ZLIB_RUNTIME_VERSION[:2])' >> $out/f
      echo ${AUDITWHEEL_LD_LIBRARY_PATH#${out%/*}/} >> $out/f",
    );
    if cfg!(target_arch = "x86_64") {
        project.build("");
        assert_eq!(project.read("out/a/f"), "ours\n1.\nzlib/lib\n");
    }
    deny(&project, "seccomp", "SECCOMP_FILTER_FLAG_NEW_LISTENER");
    project
        .try_sh(&format!("../deny {KILN} build --force"))
        .exits(1)
        .says("libz.so.1 without a run path that leads there");
}

#[test]
fn without_patchelf_a_result_that_would_load_the_systems_library_fails() {
    let project = with_own_zlib("  a: {source: ./src, deps: zlib, run: 'cc m.c -lz -o $out/m'}");
    project.sh("mkdir ../few; ln -s $(command -v bash cc as ld mkdir ln) ../few");
    project
        .with("PATH", "@ROOT@/few")
        .fails("")
        .says("m has no run path to libz.so.1, and would load the system's; `patchelf` is not on PATH");
}

#[test]
fn a_static_pie_program_gets_no_run_path() {
    let project = with_own_zlib(
        "  by-cmake: {source: ./src, deps: zlib, cmake: {after: ./m}}
  by-interface: {source: ./src, cmake: {options: {INHERITED: ON}}}
  by-cc: {source: ./src, deps: zlib, cc: {files: m.c, name: m, link: -static-pie}}",
    );
    let lists = "cmake_minimum_required(VERSION 3.16)\nproject(p C)\nadd_executable(m m.c)\ninstall(TARGETS m)
if(INHERITED)\nadd_library(i INTERFACE)\ntarget_link_options(i INTERFACE -static-pie)\ntarget_link_libraries(m i)
else()\ntarget_link_options(m PRIVATE -static-pie)\nendif()";
    project.write("src/CMakeLists.txt", lists).write("src/m.c", "int main(void) { return 0; }").build("");
    project.sh("for node in by-cmake by-interface by-cc; do out/$node/bin/m; done");
}

#[test]
fn an_rpath_stays_an_rpath() {
    let project = with_own_zlib(
        "  a: {source: ./src, deps: zlib, cmake: {options: {CMAKE_EXE_LINKER_FLAGS: '-Wl,--disable-new-dtags'}}}
  b: {copy: {from: a, rpath: $ORIGIN/elsewhere}}",
    );
    project.build("a b");
    assert_eq!(
        project.sh("readelf -d out/{a,b}/bin/m | grep -o '(R.*PATH)' | xargs; out/a/bin/m"),
        "(RPATH) (RPATH)\nours"
    );
}

#[test]
fn a_leak_checker_works_and_its_program_is_still_seen() {
    let project = script("./checked 2> /dev/null > $out/f && echo sound >> $out/f || echo leaky >> $out/f");
    project.write(
        "checked.c",
        "#include <pthread.h>\n#include <stdlib.h>\n#include <unistd.h>
static void *idle(void *unused) { pause(); return unused; }
static void *leak(void *unused) { for (int n = 0; n < 100; n++) *(volatile char *)malloc(9) = 1; return unused; }
int main(void) {
  pthread_t thread;
  for (int n = 0; n < 3; n++) pthread_create(&thread, 0, idle, 0);
  if (access(\"leak\", F_OK) == 0) { pthread_create(&thread, 0, leak, 0); pthread_join(thread, 0); }
}",
    );
    project.sh("cc -fsanitize=address -pthread checked.c -o checked");
    if cfg!(target_arch = "x86_64") {
        project.build("").omits("note");
        assert_eq!(project.read("out/a/f"), "sound\n");
        project.write("leak", "").build("").ran("a");
        assert_eq!(project.read("out/a/f"), "leaky\n");
        // The script's own process becomes the program.
        project
            .write("kiln.yaml", "nodes: {a: {run: exec ./checked}}")
            .fails("")
            .says("LeakSanitizer: detected memory leaks");
        project.remove("leak").build("");
    }
    deny(&project, "seccomp", "SECCOMP_FILTER_FLAG_NEW_LISTENER");
    project
        .try_sh(&format!("../deny {KILN} build --force"))
        .exits(1)
        .says("`checked` tried to check itself for leaks")
        .says("`trace: false`");
}

#[test]
fn a_probe_that_needs_ptrace_fails_the_node_and_names_the_way_out() {
    let project = script("(./probe && echo yes || echo no) > $out/f");
    project
        .write("probe.c", "#include <sys/ptrace.h>\nint main(void) { return ptrace(PTRACE_TRACEME, 0, 0, 0) != 0; }")
        .sh("cc probe.c -o probe");
    project
        .fails("")
        .says("`probe` tried to use ptrace, which a traced program cannot do here; give the node `trace: false`");
    project.edit("kiln.yaml", "    run", "    trace: false\n    run").build("");
    assert_eq!(project.read("out/a/f"), "yes\n");
}
