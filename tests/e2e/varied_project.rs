//! One small C project that changes at random, written out for CMake, make or Bazel.
//!
//! Its build files leave out every edge that people leave out: a generator's data, a linker script, a tool from a
//! dependency, a tool that the build itself makes, and the sources of a sub-build. One of its commands builds on its
//! own output, and another alters that in place.

use crate::harness::Project;
use fastrand::Rng;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Tool {
    Ninja,
    CMakeWithMake,
    Make,
    Bazel,
}

/// Files that hold one number each.
const VALUES: [&str; 15] = [
    "src/a.c",
    "src/b.c",
    "src/c.c",
    "src/first/x.h",
    "src/second/x.h",
    "src/second/gen.h",
    "src/v1.h",
    "src/v2.h",
    "src/VERSION",
    "src/alter.sed",
    "src/maker.c",
    "src/sub/sub.c",
    "dep/bin/stamp",
    "dep/include/dep.h",
    "../system/system.h",
];

pub(crate) struct VariedProject {
    pub(crate) project: Project,
    tool: Tool,
    random: Rng,
    values: BTreeMap<&'static str, u32>,
    /// Which of the optional parts it has now.
    has: BTreeSet<&'static str>,
    /// The generator's data: it makes one file for each row.
    rows: BTreeMap<char, u32>,
    written: BTreeMap<String, String>,
}

impl VariedProject {
    pub(crate) fn new(tool: Tool, seed: u64) -> VariedProject {
        let mut random = Rng::with_seed(seed);
        let collect = "cp -R parts made.txt pile.txt sub.txt \"$out\"; find . -maxdepth 1 -type f -perm -u+x -exec cp -t \"$out\" {} +";
        let build = match tool {
            Tool::Ninja => format!("cmake: {{install: false, after: '{collect}'}}"),
            Tool::CMakeWithMake => format!("cmake: {{install: false, generator: Unix Makefiles, after: '{collect}'}}"),
            Tool::Make => format!("incremental: true\n    run: 'make -s; {collect}'"),
            Tool::Bazel => "bazel: {targets: ':all', flags: [--spawn_strategy=local, \"--action_env=CPATH=${{ out('dep') }}/include:@ROOT@/system\"], outputs: ['*.txt', '*.bin', '*.so']}".to_owned(),
        };
        let project = Project::new(&format!(
            "nodes:\n  dep: {{dir: dep}}\n  app:\n    source: ./src\n    deps: dep\n    {build}\n"
        ));
        if tool == Tool::Bazel {
            crate::bazel::write_workspace(&project, "src");
        }
        let has = ["generated header", "extra target", "c.c"].into_iter().filter(|_| random.bool()).collect();
        let (values, rows) = (VALUES.into_iter().map(|path| (path, 0)).collect(), [('p', 0)].into());
        let mut varied = VariedProject { project, tool, random, values, has, rows, written: BTreeMap::new() };
        varied.write();
        varied
    }

    /// Makes one change, and returns its name.
    pub(crate) fn change(&mut self) -> String {
        const PARTS: [&str; 11] = [
            "generated header",
            "moved header",
            "extra target",
            "c.c",
            "shadow",
            "other link",
            "other folder link",
            "other name",
            "other exports",
            "mistake",
            "failing generator",
        ];
        let number = self.random.u32(1..10_000);
        // Most of the time the project builds.
        let was_broken = self.has.remove("mistake") | self.has.remove("failing generator");
        let name = match self.random.u8(..10) {
            0..=4 => {
                let path = VALUES[self.random.usize(..VALUES.len())];
                self.values.insert(path, number);
                format!("an edit to {path}")
            }
            5 => {
                let row = self.random.char('q'..='s');
                if self.rows.remove(&row).is_none() || self.random.bool() {
                    self.rows.insert(row, number);
                }
                format!("the row {row}")
            }
            _ => {
                let part = PARTS[self.random.usize(..PARTS.len())];
                let comes = !self.has.remove(part) && self.has.insert(part);
                format!("{part} {}", if comes { "comes" } else { "goes" })
            }
        };
        self.write();
        if was_broken { format!("a repair and {name}") } else { name }
    }

    fn pick<T>(&self, part: &str, with: T, without: T) -> T {
        if self.has.contains(part) { with } else { without }
    }

    /// Writes what differs, half the time with an old time.
    fn write(&mut self) {
        let wanted = self.files();
        self.written.keys().filter(|path| !wanted.contains_key(*path)).for_each(|path| _ = self.project.remove(path));
        for (path, text) in wanted.iter().filter(|(path, text)| self.written.get(*path) != Some(text)) {
            if let Some(target) = text.strip_prefix("-> ") {
                std::os::unix::fs::symlink(target, self.project.remove(path).path(path)).unwrap();
                continue;
            }
            if text.starts_with("#!") {
                self.project.write_program(path, text)
            } else {
                self.project.write(path, text)
            };
            if self.random.bool() {
                let file = std::fs::File::open(self.project.path(path)).unwrap();
                file.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(1 << 30)).unwrap();
            }
        }
        self.written = wanted;
    }

    fn files(&self) -> BTreeMap<String, String> {
        let mut files = BTreeMap::new();
        for (&path, value) in &self.values {
            let stem = path.rsplit('/').next().unwrap().split('.').next().unwrap();
            let text = match path {
                "src/c.c" if !self.has.contains("c.c") => continue,
                "src/first/x.h" if !self.has.contains("shadow") => continue,
                "src/a.c" => format!(
                    "#include <x.h>\n#include <gen.h>\n#include \"link.h\"\nint a(void) {{ return {value} + X + GEN + V; }}\n"
                ),
                "src/b.c" => format!(
                    "#include <dep.h>\n#include \"@ROOT@/system/system.h\"\n#include \"current/d.h\"\nint b(void) {{ return {value} + DEP + SYSTEM + D {}; }}\n",
                    self.pick("mistake", "oops", "")
                ),
                "src/c.c" => format!("int c(void) {{ return {value} + VERSION; }}\n"),
                "src/maker.c" | "src/sub/sub.c" => {
                    format!("int puts(const char *);\nint main(void) {{ return puts(\"{value}\") < 0; }}\n")
                }
                "src/v1.h" | "src/v2.h" => format!("#define V {value}{}\n", &stem[1..]),
                "src/alter.sed" => format!("s/^/{value} /\n"),
                "src/VERSION" => value.to_string(),
                "dep/bin/stamp" => format!("#!/bin/sh\necho {value}\n"),
                _ => format!("#define {} {value}\n", stem.to_uppercase()),
            };
            files.insert(path.to_owned(), text);
        }
        let rows: String = self.rows.iter().map(|(row, value)| format!("{row} {value}\n")).collect();
        let generator = "here=$(dirname \"$0\"); mkdir -p \"$2\" \"$(dirname \"$1\")\"
echo \"#define GEN ($(stamp) + $(cksum < \"$here/table\" | cut -c1-4))\" > \"$1\"
while read -r row value; do [ $row != stop ] || exit 1; echo $value > \"$2/$row.txt\"; done < \"$here/table\"\n";
        let fixed = [
            ("src/first/keep.h", ""),
            ("src/one/d.h", "#define D 1\n"),
            ("src/two/d.h", "#define D 2\n"),
            ("src/main.c", "int a(void), b(void);\nint main(void) { return a() + b() + VERSION; }\n"),
            ("src/lib.c", "int one(void) { return 1; }\nint two(void) { return 2; }\n"),
            ("src/lib.map", self.pick("other exports", "{ global: two; local: *; };", "{ global: one; local: *; };")),
            ("src/link.h", self.pick("other link", "-> v2.h", "-> v1.h")),
            ("src/current", self.pick("other folder link", "-> two", "-> one")),
            ("src/gen.sh", generator),
            ("src/pile.sh", "cat pile.txt made.txt > pile.new 2> /dev/null; mv pile.new pile.txt\n"),
            ("src/table", &format!("{}{rows}", self.pick("failing generator", "stop 0\n", ""))),
            (
                "src/sub/Makefile",
                "sub.txt: sub.o\n\tcc sub.o -o sub.run; ./sub.run > $@; rm sub.run\nsub.o: $(FROM)/sub.c\n\tcc -c $< -o $@\n",
            ),
        ];
        files.extend(fixed.map(|(path, text)| (path.to_owned(), text.to_owned())));
        let (name, text) = match self.tool {
            Tool::Ninja | Tool::CMakeWithMake => ("CMakeLists.txt", self.lists()),
            Tool::Make => ("Makefile", self.makefile()),
            Tool::Bazel => ("BUILD", self.build_file()),
        };
        files.insert(format!("src/{name}"), text);
        files
    }

    /// The program's name, and where the generator puts its header. Only `gen` and `moved` are searched.
    fn names(&self) -> (&'static str, &'static str) {
        let header =
            self.pick("generated header", self.pick("moved header", "moved/gen.h", "gen/gen.h"), "unused/gen.h");
        (self.pick("other name", "tool", "app"), header)
    }

    fn lists(&self) -> String {
        let ((program, header), c) = (self.names(), self.pick("c.c", "c.c", ""));
        let extra = self.pick("extra target", "add_executable(extra maker.c)", "");
        format!(
            "cmake_minimum_required(VERSION 3.16)
project(varied C)
file(STRINGS VERSION version)
add_compile_definitions(VERSION=${{version}})
find_path(DEP dep.h)
include_directories(first ${{CMAKE_BINARY_DIR}}/gen ${{CMAKE_BINARY_DIR}}/moved second ${{DEP}})
add_custom_command(OUTPUT {header} COMMAND sh ${{CMAKE_SOURCE_DIR}}/gen.sh {header} parts DEPENDS gen.sh)
add_executable({program} main.c a.c b.c {c} ${{CMAKE_BINARY_DIR}}/{header})
add_library(lib SHARED lib.c)
target_link_options(lib PRIVATE -Wl,--version-script=${{CMAKE_SOURCE_DIR}}/lib.map)
add_executable(maker maker.c)
add_custom_command(OUTPUT made.txt COMMAND ./maker > made.txt)
add_custom_command(OUTPUT sub.stamp COMMAND make -s -f ${{CMAKE_SOURCE_DIR}}/sub/Makefile FROM=${{CMAKE_SOURCE_DIR}}/sub && touch sub.stamp)
add_custom_command(OUTPUT pile.txt COMMAND sh ${{CMAKE_SOURCE_DIR}}/pile.sh DEPENDS made.txt)
add_custom_command(OUTPUT altered COMMAND sed -i -f ${{CMAKE_SOURCE_DIR}}/alter.sed pile.txt && touch altered DEPENDS pile.txt alter.sed)
add_custom_target(texts ALL DEPENDS altered sub.stamp)
add_dependencies(texts maker)
{extra}
"
        )
    }

    fn makefile(&self) -> String {
        let ((program, header), extra) = (self.names(), self.pick("extra target", "extra", ""));
        format!(
            "CFLAGS := -DVERSION=$(shell cat VERSION) -Ifirst -Igen -Imoved -Isecond
all: {program} liblib.so altered sub.stamp {extra}
{program}: main.o $(patsubst %.c,%.o,$(wildcard ?.c))\n\tcc $^ -o $@
%.o: %.c | {header}\n\tcc $(CFLAGS) -c $< -o $@.tmp\n\tmv $@.tmp $@
{header}: gen.sh\n\tsh ./gen.sh $@ parts
liblib.so: lib.c\n\tcc -shared -fPIC $< -Wl,--version-script=lib.map -o $@
maker extra: maker.c\n\tcc $< -o $@
made.txt: | maker\n\t./maker >> $@
pile.txt: made.txt\n\tsh pile.sh
altered: pile.txt alter.sed\n\tsed -i -f alter.sed $< && touch $@
sub.stamp:\n\t$(MAKE) -f sub/Makefile FROM=sub && touch $@
"
        )
    }

    fn build_file(&self) -> String {
        let ((program, header), version) = (self.names(), self.values["src/VERSION"]);
        let extra = self.pick("extra target", "cc_binary(name = 'extra.bin', srcs = ['maker.c'])", "");
        format!(
            "genrule(name = 'header', srcs = ['gen.sh'], outs = ['{header}', 'all.txt'], cmd = 'd=$$(mktemp -d); sh ./gen.sh $(location {header}) $$d; cat $$d/* > $(location all.txt)')
cc_binary(
    name = '{program}.bin',
    srcs = glob(['main.c', 'a.c', 'b.c', 'c.c', '**/*.h']) + ['{header}'],
    copts = ['-DVERSION={version}', '-Ifirst', '-I$(BINDIR)/gen', '-I$(BINDIR)/moved', '-Isecond'],
)
cc_binary(name = 'liblib.so', srcs = ['lib.c'], linkshared = True, linkopts = ['-Wl,--version-script=lib.map'])
cc_binary(name = 'maker.bin', srcs = ['maker.c'])
genrule(name = 'made', srcs = ['maker.bin'], outs = ['made.txt'], cmd = '$< > $@; cat sub/sub.c >> $@')
{extra}
"
        )
    }
}
