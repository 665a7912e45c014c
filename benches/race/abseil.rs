//! Real sources: what tracing costs on abseil, and what a one-line edit of a patch costs.

use crate::graph::turn;
use crate::timing::{JOBS, Site, heading, locate, race as run, real_source};
use std::cell::Cell;

const OPTIONS: &str = "-G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_CXX_STANDARD=17 -DBUILD_TESTING=OFF -DCMAKE_POLICY_VERSION_MINIMUM=3.5 -DCMAKE_CXX_FLAGS=-fno-canonical-system-headers";
/// By the time that they take to compile, the first is in the middle of abseil's files, and the second near the bottom.
const EDITED: [&str; 2] = ["absl/strings/str_split.cc", "absl/strings/ascii.cc"];

/// A patch that puts one line at the top of a file, whose first line now is `first`.
fn patch(file: &str, first: &str, line: &str) -> String {
    format!("--- a/{file}\n+++ b/{file}\n@@ -1 +1,2 @@\n+{line}\n {first}\n")
}

fn with_sources(tar: &std::path::Path) -> Site {
    let site = Site::new();
    site.sh(&format!("mkdir abseil; tar -xf '{}' -C abseil --strip-components=1", tar.display()));
    site.write("app/main.cc", "#include <absl/strings/ascii.h>\n#include <cstdio>\nextern int mark0, mark1;\nint main() { std::printf(\"%s %d %d\", absl::AsciiStrToUpper(\"a\").c_str(), mark0, mark1); }\n");
    let lists = "cmake_minimum_required(VERSION 3.16)\nproject(app CXX)\nfind_package(absl REQUIRED)\nadd_executable(app main.cc)\ntarget_link_libraries(app absl::strings)\ninstall(TARGETS app)\n";
    site.write("app/CMakeLists.txt", lists);
    site
}

pub(crate) fn race() {
    let Some(tar) = real_source("abseil") else { return };
    let (kiln, hand, bob) = (with_sources(&tar), with_sources(&tar), locate("bob").map(|_| with_sources(&tar)));
    kiln.write(
        "kiln.yaml",
        format!(
            "params: {{export: OFF}}
nodes:
  src: {{download: {{url: '{}', strip: 1}}}}
  patched: {{source: src, patch: patches}}
  abseil: {{source: patched, cmake: {{options: {{CMAKE_CXX_STANDARD: 17, BUILD_TESTING: OFF, CMAKE_EXPORT_COMPILE_COMMANDS: '${{{{ export }}}}'}}}}}}
  app: {{source: ./app, deps: abseil, cmake: {{options: {{CMAKE_CXX_STANDARD: 17}}}}}}
  wheel: {{source: app, wheel: {{name: app, version: 1}}}}",
            tar.display()
        ),
    );
    let originals = EDITED.map(|file| hand.read(&format!("abseil/{file}")));
    let marks = Cell::new(0);
    let edit = |site: &Site, file: usize| {
        let (line, original) = (format!("int mark{file} = {};", marks.replace(marks.get() + 1) + 1), &originals[file]);
        site.write(&format!("patches/{file}.patch"), patch(EDITED[file], original.lines().next().unwrap(), &line));
        hand.dir.eq(&site.dir).then(|| site.write(&format!("abseil/{}", EDITED[file]), format!("{line}\n{original}")));
    };
    let edited = |site: &Site, file: usize, line: &str, program: &str| {
        // `cmake --install` cuts times to whole seconds, so by hand a quick second edit would go unnoticed.
        std::thread::sleep(std::time::Duration::from_millis(1100));
        edit(site, file);
        let took = site.time(line);
        assert_eq!(site.sh(program).split(' ').nth(1 + file), Some(&*marks.get().to_string()));
        took
    };
    let make = |name: &str| format!("cmake --build build-{name} -j{JOBS}; cmake --install build-{name}");
    let configure = |name: &str| {
        format!(
            "cmake -S {name} -B build-{name} {OPTIONS} -DCMAKE_INSTALL_PREFIX=$PWD/{name}-installed -DCMAKE_PREFIX_PATH=$PWD/abseil-installed"
        )
    };
    let zip = format!("{} -I -m zipfile -c", hand.sh("python3 -c 'import sys; print(sys.executable)'"));
    let pack = &format!("cd app-installed; {zip} ../app.whl bin");
    let bash = |steps: &[&str]| format!("bash -ec '{}'", steps.join("; "));
    let build = &format!("kiln build -j{JOBS} wheel app");

    heading();
    [&kiln, &hand].into_iter().chain(&bob).for_each(|site| (0..EDITED.len()).for_each(|file| edit(site, file)));
    let cold_kiln = |flags: &str| {
        kiln.wipe("out ../cache").time("kiln build patched");
        kiln.time(&format!("kiln build -j{JOBS} abseil {flags}"))
    };
    let cold_hand = || hand.wipe("build-abseil abseil-installed").time(&bash(&[&configure("abseil"), &make("abseil")]));
    for (work, flags, rounds) in
        [("abseil with `compile_commands.json`, cold", "-D export=ON", 1), ("abseil with CMake, cold", "", 5)]
    {
        run(work, rounds, &[("kiln", Some(&|| cold_kiln(flags))), ("the same commands bare", Some(&cold_hand))]);
    }

    kiln.time(build);
    hand.time(&bash(&[&configure("app"), &make("app")]));
    let bob_build = &format!("bob dev wheel -j{JOBS}");
    if let Some(bob) = &bob {
        write_bob_recipes(bob, &zip);
        bob.time(bob_build);
    }
    let incremental = |file| edited(&kiln, file, build, "out/app/bin/app");
    let by_hand = |file, first| {
        edited(&hand, file, &bash(&[first, &make("abseil"), &make("app"), pack]), "app-installed/bin/app")
    };
    for (file, work) in
        ["one line of a patch to a file of middling size", "the same, to a small file"].into_iter().enumerate()
    {
        run(
            work,
            11,
            &[
                ("kiln", Some(&|| incremental(file))),
                ("ninja, install and pack by hand", Some(&|| by_hand(file, "true"))),
                ("the same into empty folders", Some(&|| by_hand(file, "rm -r abseil-installed app-installed"))),
                ("Bob", turn!(bob => edited(bob, file, bob_build, "dev/dist/app/1/workspace/bin/app"))),
            ],
        );
    }
    let clean = || (kiln.time("kiln clean --work"), incremental(0)).1;
    run("the middling file", 1, &[("kiln", Some(&|| incremental(0))), ("kiln without its work folders", Some(&clean))]);
}

/// Bob's quickest way: the patch is a source, and only what it changes is written into a kept copy.
fn write_bob_recipes(site: &Site, zip: &str) {
    site.write("config.yaml", "bobMinimumVersion: '0.25'\n");
    site.write("default.yaml", "whitelist: [PATH]\n");
    let cmake = format!(
        "[ -e build.ninja ] || cmake -S \"$source\" -B . {OPTIONS} -DCMAKE_INSTALL_PREFIX=$PWD/install -DCMAKE_PREFIX_PATH=${{2-}}\n  cmake --build . -j{JOBS}; cmake --install ."
    );
    let recipe = |name: &str, head: &str, source: &str| {
        let text = format!(
            "{head}\nbuildScript: |\n  export PATH='{}'\n  {source}\n  {cmake}\npackageScript: cp -a $1/install/. .\n",
            std::env::var("PATH").unwrap()
        );
        site.write(&format!("recipes/{name}.yaml"), text);
    };
    let import = |folder: &str, to: &str| format!("{{scm: import, url: {folder}, dir: {to}}}");
    let apply = |(number, file)| {
        format!(
            "patch -o patched $1/abseil/{file} $1/patches/{number}.patch; cmp -s patched src/{file} || cp patched src/{file}"
        )
    };
    let patched = format!(
        "source=$PWD/src; rsync -a --exclude /{} $1/abseil/ src; {}",
        EDITED.join(" --exclude /"),
        EDITED.into_iter().enumerate().map(apply).collect::<Vec<_>>().join("; ")
    );
    recipe(
        "abseil",
        &format!("checkoutSCM: [{}, {}]", import("abseil", "abseil"), import("patches", "patches")),
        &patched,
    );
    recipe("app", &format!("depends: [abseil]\ncheckoutSCM: {}", import("app", ".")), "source=$1");
    site.write(
        "recipes/wheel.yaml",
        format!("root: true\ndepends: [app]\nbuildScript: {zip} app.whl $2/bin\npackageScript: cp $1/app.whl .\n"),
    );
}

/// TensorFlow's 30,000 files as a source, with a build that does next to nothing, so that all the time is kiln's own.
pub(crate) fn large_source() {
    let Some(tar) = real_source("tensorflow") else { return };
    let site = Site::new();
    let nodes = "patched: {source: src, patch: patches/mark.patch}\n  built: {source: patched, incremental: true, run: head -n 1 configure.py > $out/f}";
    site.write("kiln.yaml", format!("nodes:\n  src: {{download: {{url: '{}', strip: 1}}}}\n  {nodes}", tar.display()));
    site.sh(&format!("mkdir ../plain; tar -xf '{}' -C ../plain --strip-components=1", tar.display()));
    let (first, marks) = (site.sh("head -n 2 ../plain/configure.py"), Cell::new(0));
    let edited = || {
        let line = format!("# {}", marks.replace(marks.get() + 1));
        site.write(
            "patches/mark.patch",
            patch("configure.py", &first.replace('\n', "\n "), &line).replace("@@ -1 +1,2", "@@ -1,2 +1,3"),
        );
        let took = site.time("kiln build");
        assert_eq!(site.read("out/built/f").trim(), line);
        took
    };
    let copy = || site.wipe("../copy").time("cp -a ../plain ../copy");
    heading();
    run(
        "TensorFlow's tree: unpack, patch, store and copy, cold",
        3,
        &[("kiln", Some(&|| (site.wipe("out ../cache"), edited()).1)), ("one `cp -a`", Some(&copy))],
    );
    run("one line of a patch: kiln's own share", 7, &[("kiln", Some(&edited)), ("one `cp -a`", Some(&copy))]);
    run(
        "restoring the patched tree",
        5,
        &[("kiln", Some(&|| site.wipe("out/patched").time("kiln build patched"))), ("one `cp -a`", Some(&copy))],
    );
}
