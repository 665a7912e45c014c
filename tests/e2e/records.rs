//! A record holds all that shaped its result, and an unrelated change to the machine breaks none.

use crate::harness::{KILN, Project};
use crate::tracing::script;

/// Builds, makes a change, and checks what `out/a/f` holds before and after.
#[track_caller]
fn follows(project: &Project, change: &str, [before, after]: [&str; 2]) {
    project.build("").omits("not cached");
    project.build("").ran("");
    assert_eq!(project.sh("xargs < out/a/f"), before);
    project.sh(change);
    project.build("");
    assert_eq!(project.sh("xargs < out/a/f"), after, "after {change} with {}", project.read("kiln.yaml"));
}

/// Runs a script in a mount namespace of its own, where these folders of the system are empty and its to change.
fn on_changed_system(project: &Project, folders: &str, script: &str) -> String {
    let mounts = format!("for d in {folders}; do mount -t tmpfs none $d; done");
    let kiln = format!("kiln() {{ {KILN} \"$@\" 2>&1 | tee /dev/stderr | grep -o '[0-9]* ran'; }}");
    project.write("../inside.sh", &format!("set -eu; PATH=$PATH:/sbin:/usr/sbin; {mounts}\n{kiln}\n{script}"));
    project.sh("unshare --map-root-user --mount bash @ROOT@/inside.sh | xargs")
}

#[test]
fn a_link_is_a_fact_however_it_was_passed() {
    let ways = [
        "cd LINK; cat x",
        "cat LINK/*",
        "tar -C LINK -c x | tar -xO",
        "find LINK/ -type f -exec cat {} +",
        "LINK/show",
    ];
    let program = "#include <libgen.h>\n#include <stdlib.h>\n#include <unistd.h>
int main(void) { chdir(dirname(realpath(\"/proc/self/exe\", 0))); execl(\"/bin/cat\", \"cat\", \"x\", (char *)0); }";
    for (way, place) in ways.into_iter().flat_map(|way| [(way, "."), (way, "@ROOT@/host")]) {
        let project = script(&format!("({}) > $out/f", way.replace("LINK", &format!("{place}/current"))));
        let show = if way.ends_with("show") { "cc -w @ROOT@/show.c -o v1/show; cp v1/show v2" } else { "" };
        project.write("../show.c", program).sh(&format!(
            "mkdir -p {place}/v{{1,2}}; cd {place}; echo 1 > v1/x; echo 2 > v2/x; ln -s v1 current; {show}"
        ));
        follows(&project, &format!("ln -sfn v2 {place}/current"), ["1", "2"]);
    }
}

#[test]
fn a_file_that_becomes_a_link_to_the_same_bytes_is_noticed_by_who_can_tell() {
    for way in ["find lib -type l | wc -l", "cat lib/a > /dev/null; test -L lib/a && echo 1 || echo 0"] {
        let project = script(&format!("({way}) > $out/f"));
        follows(project.write("lib/a", "x").write("lib/b", "x"), "ln -sf b lib/a", ["0", "1"]);
    }
}

#[test]
fn files_are_seen_through_proc_and_in_memory_file_systems() {
    let ways = [
        "exec 3<.; cat /proc/self/fd/3/in",
        "exec 3<.; cat /dev/fd/3/in",
        "cat /proc/$$/task/$$/cwd/in",
        "cat /proc/thread-self/root$PWD/in",
    ];
    for way in ways {
        follows(script(&format!("({way}) > $out/f")).write("in", "1"), "echo 2 > in", ["1", "2"]);
    }
    let project = script("cat /run/sdk /dev/shm/sdk > $out/f");
    let steps = "echo 1 | tee /run/sdk > /dev/shm/sdk; kiln build; for f in /run /dev/shm; do echo 2 > $f/sdk; kiln build; done";
    assert_eq!(on_changed_system(&project, "/run /dev/shm", steps), "1 ran 1 ran 1 ran");
}

#[test]
fn a_call_that_fails_changes_nothing_and_still_tells_something() {
    for attempt in ["rmdir @ROOT@/sdk", "mv -T @ROOT@/full @ROOT@/sdk", "mkdir @ROOT@/sdk/v"] {
        let project = script(&format!("! {attempt} 2>/dev/null; cat @ROOT@/sdk/v > $out/f"));
        follows(project.write("../sdk/v", "1").write("../full/x", ""), "echo 2 > ../sdk/v", ["1", "2"]);
    }
    follows(&script("(mkdir flag 2>&1 || true) | grep -c exists > $out/f || true"), "touch flag", ["0", "1"]);
}

#[test]
fn a_search_that_goes_on_after_its_first_hit_is_recorded_to_its_end() {
    let project = script("tool > $out/f");
    project.write_program("../bin/tool", "#!/bin/bash\nPATH=${PATH#*:@ROOT@/bin:} exec tool");
    project.write_program("../last/tool", "#!/bin/sh\necho old").write_program("../new/tool", "#!/bin/sh\necho new");
    let with = |middle| project.with("PATH", format!("@ROOT@/bin:@ROOT@/{middle}:@ROOT@/last:/usr/bin:/bin"));
    follows(&with("middle"), "cp -R ../new ../middle", ["old", "new"]);
    with("other").build("").ran("");
    assert_eq!(project.read("out/a/f"), "old\n");

    let project = script("d=$PWD; for i in 1 2 3; do cat $d/.settings 2>/dev/null || true; d=${d%/*}; done > $out/f");
    project.sh("mkdir -p ../group/project; mv kiln.yaml ../group/project; echo near > ../group/.settings");
    follows(&project.at("../group/project"), "echo far > @ROOT@/.settings", ["near", "near far"]);
}

#[test]
fn what_lies_above_and_beside_the_project_is_that_of_each_checkout() {
    for way in ["cat ../*.txt", "cd ../beside; cat x", "cat $(dirname $PWD)/beside/x"] {
        let root = script(&format!("({way}) > $out/f"));
        root.sh("for n in 1 2; do mkdir -p ../r$n/{p$n,beside}; cp kiln.yaml ../r$n/p$n; echo $n | tee ../r$n/x.txt > ../r$n/beside/x; done");
        for n in 1..=2 {
            let project = root.at(&format!("../r{n}/p{n}"));
            project.build("");
            assert_eq!(project.read("out/a/f"), format!("{n}\n"), "with {way}");
        }
    }
    let root = script("cat ../*.txt > $out/f");
    root.sh("mkdir -p ../r/p; cp kiln.yaml ../r/p; echo a > ../r/a.txt");
    follows(&root.at("../r/p"), "echo b > ../b.txt", ["a", "a b"]);
    let project = script("cat @ROOT@/sdk/*.txt > $out/f").with("PATH", "@ROOT@/sdk/bin:/usr/bin:/bin");
    follows(project.write("../sdk/a.txt", "a\n"), "echo b > ../sdk/b.txt", ["a", "a b"]);
}

#[test]
fn cmake_runs_again_for_a_package_that_it_looked_for_and_for_no_other() {
    let project = Project::new("nodes: {a: {source: ./src, cmake: }}");
    project.write(
        "src/CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.16)\nproject(p C)\nfind_package(Threads)\nfind_package(Zork QUIET)\nset(NAME quux)
find_library(Q ${NAME}2)\nfile(GLOB KITS /opt/kit-*)\nfile(WRITE ${CMAKE_INSTALL_PREFIX}/f \"${Zork_FOUND} ${Q} ${KITS}\")",
    );
    let steps = "mkdir /usr/local/lib/cmake; kiln build
mkdir /opt/unrelated /usr/local/lib/cmake/Unrelated; touch /usr/local/lib/libunrelated.{a,so,so.1}; kiln build
mkdir -p /opt/zork-1.0/cmake; touch /opt/zork-1.0/cmake/ZorkConfig.cmake; kiln build
touch /usr/local/lib/libquux2.a; kiln build; mkdir /opt/kit-7; kiln build; cat out/a/f";
    let seen = on_changed_system(&project, "/opt /usr/local/lib", steps);
    assert_eq!(seen, "1 ran 0 ran 1 ran 1 ran 1 ran 1 /usr/local/lib/libquux2.a /opt/kit-7");

    let project = script("echo /opt/* > $out/f");
    assert_eq!(
        on_changed_system(&project, "/opt", "kiln build; mkdir /opt/new; kiln build; cat out/a/f"),
        "1 ran 1 ran /opt/new"
    );
}

#[test]
fn a_pattern_without_a_start_takes_every_name_of_a_crowded_folder() {
    let project = script("make -s > $out/f");
    project.write("Makefile", "all: ; echo $(wildcard /opt/*/bin)\n");
    let steps = "kiln build; mkdir -p /opt/new/bin; kiln build; cat out/a/f";
    assert_eq!(on_changed_system(&project, "/opt", steps), "1 ran 1 ran /opt/new/bin");
}

#[test]
fn make_and_meson_do_not_run_again_for_an_unrelated_package() {
    let make = script("make -s > $out/f");
    make.write("Makefile", "all: /usr/local/include/used.h ; cat $<\n");
    let meson = script("LIBRARY_PATH=/usr/local/lib meson setup $KILN_WORK/b");
    meson.write("meson.build", "project('p', 'c')\nmeson.get_compiler('c').find_library('quux', required: false)\n");
    for (project, used) in [(make, "include/used.h"), (meson, "lib/libquux.a")] {
        let steps = format!(
            "touch /usr/local/include/used.h; kiln build
touch /usr/local/{{include/unrelated.h,lib/libunrelated.so}}; kiln build; echo '!<arch>' > /usr/local/{used}; kiln build"
        );
        assert_eq!(on_changed_system(&project, "/usr/local/include /usr/local/lib", &steps), "1 ran 0 ran 1 ran");
    }
}

#[test]
fn pip_does_not_depend_on_the_names_in_etc() {
    let project = script("python3 -m pip download --no-index --find-links . -r none.txt --dest $out");
    project.write("none.txt", "").build("").omits("not cached");
    project.kiln("explain a").says("os-release").omits("the list of files in /etc:");
}

#[test]
fn gold_links_again_for_a_library_that_it_looked_for_and_for_no_other() {
    for options in ["-lquux", "@options"] {
        let link = format!("cc -fuse-ld=gold main.c -L/usr/local/lib {options} -o $out/p");
        let project = script(&format!("if {link}; then echo yes; else echo no; fi > $out/f"));
        project.write("main.c", "int main(void) {}").write("options", "-lquux\n");
        let steps = "kiln build; touch /usr/local/lib/libunrelated.{a,so,so.1}; kiln build
ar rc /usr/local/lib/libquux.a; kiln build; cat out/a/f";
        assert_eq!(on_changed_system(&project, "/usr/local/lib", steps), "1 ran 0 ran 1 ran yes");
    }
}

#[test]
fn a_python_script_on_path_does_not_depend_on_its_neighbours() {
    let project = script("tool > $out/f");
    project
        .write_program("../bin/tool", "#!/usr/bin/python3\ntry: import extra\nexcept ImportError: print('none')")
        .build("");
    project.write_program("../bin/unrelated", "").build("").ran("");
    follows(&project, "echo 'print(\"extra\")' > ../bin/extra.py", ["none", "extra"]);
}

#[test]
fn a_library_that_ldconfig_puts_first_is_noticed_and_another_is_not() {
    let project = script("./program > $out/f");
    project.write("main.c", "int v(void), printf(const char *, ...);\nint main(void) { printf(\"%d\", v()); }");
    let steps = "mkdir ../first ../second; printf '@ROOT@/first\\n@ROOT@/second\\n' > ../conf
cp /etc/ld.so.cache ../table; mount --bind ../table /etc/ld.so.cache
add() { echo \"int v(void) { return $3; }\" | cc -shared -xc - -Wl,-soname,$2 -o ../$1/$2; ldconfig -X -f ../conf -C @ROOT@/new; cat ../new > ../table; }
add second libv.so.1 1; cc main.c ../second/libv.so.1 -o program; kiln build
add first libunrelated.so.1 0; kiln build; add first libv.so.1 2; kiln build; cat out/a/f";
    assert_eq!(on_changed_system(&project, "/var/cache", steps), "1 ran 0 ran 1 ran 2");
}

#[test]
fn a_record_made_under_host_ignore_holds_only_there() {
    let project = script("cat @ROOT@/header > $out/f");
    let plain = project.read("kiln.yaml");
    project
        .write("../header", "old")
        .write("kiln.yaml", &format!("{plain}host: {{ignore: '@ROOT@/header'}}"))
        .build("");
    project.write("../header", "new").build("").ran("");
    project.write("kiln.yaml", &plain).build("").ran("a").says("header was in `host.ignore`");
    assert_eq!(project.read("out/a/f"), "new");
}

#[test]
fn bytecode_counts_when_python_does_not_check_it_and_stays_in_a_result() {
    let project = script(
        "/usr/bin/python3 -c 'import m; print(m.V)' > $out/f; mkdir $out/__pycache__; touch $out/__pycache__/x.pyc",
    );
    let compile = "/usr/bin/python3 -m compileall -qf --invalidation-mode unchecked-hash m.py";
    project.write("m.py", "V = 1").sh(compile);
    follows(project.write("m.py", "V = 2"), compile, ["1", "2"]);
    project.remove("out").build("").ran("");
    assert!(project.exists("out/a/__pycache__/x.pyc"));
}

#[test]
fn certificates_and_the_cpu_count_for_who_reads_them() {
    let project = script("cat /etc/ssl/bundle > $out/f; grep -c . /proc/cpuinfo > /dev/null");
    let steps = "for n in 1 2; do echo $n > /etc/ssl/bundle; kiln build; done; cat out/a/f";
    assert_eq!(on_changed_system(&project, "/etc/ssl", steps), "1 ran 1 ran 2");
    project.kiln("explain a").says("the CPU's features");
}

#[test]
fn a_compiler_cache_cannot_hide_a_header() {
    let compile = "cd $TMPDIR; CCACHE_DIR=@ROOT@/ccache ccache cc -I@ROOT@/first -I@ROOT@/second -c @ROOT@/main.c";
    let project = script(&format!("{compile}; grep -ao 'from-[a-z]*' main.o > $out/f"));
    project
        .write("../main.c", "#include <x.h>\nconst char x[] = X;")
        .write("../second/x.h", "#define X \"from-second\"");
    project
        .write("../first/other.h", "")
        .sh("touch -d 2001-01-01 ../main.c ../second/x.h; kiln build; kiln build --force");
    follows(&project, "echo '#define X \"from-first\"' > ../first/x.h", ["from-second", "from-first"]);
}
