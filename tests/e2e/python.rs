//! The `venv` kind, with real pip and wheels that kiln itself makes for a folder that stands in for an index.

use crate::harness::Project;

/// Puts a wheel in `@ROOT@/index`. Its module has `VERSION`, and a command of its name prints that.
pub(crate) fn publish(project: &Project, name: &str, version: &str, requires: &str) {
    let wheel =
        format!("{{name: {name}, version: '{version}', requires: [{requires}], scripts: {{{name}: '{name}:main'}}}}");
    project
        .write("../publisher/kiln.yaml", &format!("nodes: {{w: {{source: ./src, wheel: {wheel}}}}}"))
        .remove("../publisher/src");
    project
        .write(&format!("../publisher/src/{name}.py"), &format!("VERSION = '{version}'\ndef main(): print(VERSION)\n"));
    project.sh("kiln build -qf @ROOT@/publisher; mkdir -p @ROOT@/index; cp @ROOT@/publisher/out/w/*.whl @ROOT@/index");
}

pub(crate) fn with_local_index(project: Project) -> Project {
    project.with("PIP_NO_INDEX", "1").with("PIP_FIND_LINKS", "@ROOT@/index")
}

#[test]
fn versions_are_locked_and_the_venv_moves() {
    let project = with_local_index(Project::new(
        "nodes:\n  py: {venv: [top]}\n  use: {deps: py, run: 'python -c \"import top, leaf; print(leaf.VERSION)\" > \"$out/f\"'}",
    ));
    publish(&project, "leaf", "1.0", "");
    publish(&project, "top", "1.0", "leaf");
    project.write("../home/.config/pip/pip.conf", "[install]\nno-deps = true\n");
    let result = project.with("PIP_TARGET", "@ROOT@/elsewhere").build("").omits("note").field("py", "result");
    assert!(project.read("kiln.lock").ends_with("venv:\n  python3 top:\n  - leaf==1.0\n  - top==1.0\n"));
    project.build("").ran("");
    publish(&project, "leaf", "2.0", "");

    let moved = project.second_checkout();
    project.remove("../project");
    moved.build("py use --offline").ran("");
    assert_eq!(
        moved.sh("out/py/bin/leaf; set +u; source out/py/bin/activate; python -c 'import top; top.main()'"),
        "1.0\n1.0"
    );
    moved.build("").ran("").omits("rescued");
    assert_eq!(moved.build("py --force").field("py", "result"), result);
    moved.kiln("update py").exits(0).says("[leaf==1.0] -> [leaf==2.0]");
    moved.build("").ran("use");
    assert_eq!(moved.read("out/use/f"), "2.0\n");
}

#[test]
fn a_venv_layers_on_another_and_takes_wheels_of_nodes() {
    let project = with_local_index(Project::new(
        "nodes:
  base: {venv: {packages: top, no_deps: true}}
  mine: {source: ./src, wheel: {name: mine, version: '1', requires: top}}
  layer: {venv: {base: base, packages: [mine, leaf]}}
  use: {deps: layer, run: 'python -c \"import mine, top; print(mine.X)\" > \"$out/f\"; top >> \"$out/f\"'}",
    ));
    publish(&project, "leaf", "1.0", "");
    publish(&project, "top", "3.0", "leaf");
    project.write("src/mine.py", "X = 1").build("");
    assert_eq!(
        project.sh("find out/base out/layer -name '*.dist-info' -printf '%H/%f\\n' | sort | xargs"),
        "out/base/top-3.0.dist-info out/layer/leaf-1.0.dist-info out/layer/mine-1.dist-info"
    );
    let moved = project.second_checkout();
    moved.write("src/mine.py", "X = 2").build("--locked").ran("mine layer use");
    assert_eq!(moved.read("out/use/f"), "2\n3.0\n");
    let lock = moved.read("kiln.lock");
    moved.kiln("update").exits(0).omits("dropped");
    assert_eq!(moved.read("kiln.lock"), lock);
    moved.remove("kiln.lock").kiln("fetch").exits(0);
    moved.build("--locked").ran("");
    moved.kiln("update use").exits(2).says("such as `layer`");
}

#[test]
fn a_missing_package_or_interpreter_is_named() {
    with_local_index(Project::new("nodes: {py: {venv: absent}}"))
        .fails("")
        .says("No matching distribution found for absent");
    Project::new("nodes: {py: {venv: {python: 2.1}}}").fails("").says("`python2.1` is not on PATH");
}

#[test]
fn a_python_script_hits_elsewhere_and_its_imports_are_seen() {
    let project = Project::new("nodes: {a: {run: 'python3 tools/main.py > \"$out/f\"'}}");
    project
        .write("tools/main.py", "import json, helper\nprint(json.dumps(helper.X))")
        .write("tools/helper.py", "X = 1")
        .build("")
        .omits("note");
    project.sh("python3 tools/main.py; test -d tools/__pycache__");
    project.build("").ran("");
    project.second_checkout().build("").ran("");
    project.write("tools/helper.py", "X = 22").build("").ran("a").says("tools/helper.py changed");
}

/// A build backend that needs nothing, and a program: `backend.py FOLDER` packs the module in the current folder.
const BACKEND: &str = r#"import glob, sys, zipfile
def build_wheel(folder, *_, **__):
    [name] = [file[:-3] for file in glob.glob("*.py") if file != "backend.py"]
    with zipfile.ZipFile(f"{folder}/{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", open(f"{name}.py").read())
        more = "".join(open(file).read() for file in glob.glob("metadata"))
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{more}")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    return f"{name}-1-py3-none-any.whl"
if __name__ == "__main__": build_wheel(sys.argv[1])
"#;

fn write_package(project: &Project, folder: &str, name: &str, version: &str) {
    let settings = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n";
    project.write(&format!("{folder}/pyproject.toml"), settings).write(&format!("{folder}/backend.py"), BACKEND);
    project.write(&format!("{folder}/{name}.py"), &format!("VERSION = '{version}'\n"));
}

/// Moves the branch `main` of `@ROOT@/repo`, and returns the commit.
fn commit_package(project: &Project, version: &str) -> String {
    write_package(project, "../repo", "pkg", version);
    project.sh("cd ../repo; git init -q; git add .; git commit -qm next; git rev-parse HEAD")
}

fn installed(project: &Project, node: &str, module: &str) -> String {
    project.sh(&format!("out/{node}/bin/python -IBc 'import {module}; print({module}.VERSION)'"))
}

#[test]
fn a_branch_is_pinned_whoever_requires_it() {
    for packages in ["'pkg @ git+file://localhost@ROOT@/repo@main'", "'git+file://@ROOT@/repo'", "mine"] {
        let project = with_local_index(Project::new(&format!(
            "nodes:\n  py: {{venv: [{packages}, leaf]}}
  mine: {{source: ./src, wheel: {{name: mine, version: '1', requires: ['pkg @ git+file://localhost@ROOT@/repo@main']}}}}"
        )));
        publish(&project, "leaf", "1.0", "");
        let commit = commit_package(&project, "first");
        let result = project.write("src/mine.py", "").build("py").field("py", "result");
        let lock = project.read("kiln.lock");
        assert!(lock.contains("version: 2\n") && lock.contains(&commit), "{lock}");
        commit_package(&project, "second");
        assert_eq!(project.build("py --locked --cache-dir ../fresh").field("py", "result"), result);
        project.write("src/mine.py", "edited = True").build("py --locked");
        assert_eq!((installed(&project, "py", "pkg"), project.read("kiln.lock")), ("first".to_owned(), lock));
        project.kiln("update py").exits(0);
        assert_eq!(installed(&project, "py", "pkg"), "second");
    }
}

#[test]
fn a_file_at_a_url_is_pinned_by_its_hash() {
    let project = with_local_index(Project::new("params: {url: ''}\nnodes: {py: {venv: ['pkg @ ${{ url }}']}}"));
    let wheel = project.path("../pkg-1-py3-none-any.whl");
    let server = crate::servers::Mock::start(move |_| crate::servers::Reply::Body(std::fs::read(&wheel).unwrap()));
    let pack =
        |version| (write_package(&project, "../pkg", "pkg", version), project.sh("cd ../pkg; python3 backend.py .."));
    let [local, served] = ["file://@ROOT@".to_owned(), format!("http://{}", server.address)]
        .map(|at| format!("-D url={at}/pkg-1-py3-none-any.whl"));
    pack("first");
    project.build(&local);
    project.build(&served);
    pack("second");
    project.fails(&local).says("was replaced").says("run `kiln update`");
    project.build(&format!("{served} --offline")).ran("");
    project.fails(&format!("{served} --locked --cache-dir ../fresh")).says("run `kiln update`");
    project.kiln(&format!("update {local}")).exits(0);
    assert_eq!(installed(&project, "py", "pkg"), "second");
    project.build("-D url=file://@ROOT@/pkg").says("has no commit or hash to pin");
}

#[test]
fn every_spelling_of_a_requirement_finds_the_wheel_node() {
    let project = with_local_index(Project::new(
        r#"params: {package: ''}
nodes:
  wheel: {source: ./src, wheel: {name: my-wheel, version: '1', requires: ['leaf; extra == "more"']}}
  py: {venv: ['${{ package }}']}"#,
    ));
    for (name, version) in [("my_wheel", "1"), ("my_wheel", "2"), ("leaf", "1"), ("wheel", "9")] {
        publish(&project, name, version, "");
    }
    project.write("src/my_wheel.py", "VERSION = 'ours'");
    for package in ["My_Wheel", "my.wheel==1", "wheel[more]", "my-wheel [more] >=1 ; os_name == \"posix\""] {
        project.build(&format!("py -D 'package={package}'"));
        assert_eq!(installed(&project, "py", "my_wheel"), "ours", "{package}");
        assert_eq!(project.sh("find out/py -name leaf.py").is_empty(), !package.contains("more"), "{package}");
    }
    project.fails("py -D package=my-wheel==2");
    project.build("py -D 'package=wheel>=2'");
    assert_eq!(installed(&project, "py", "wheel"), "9");
}

#[test]
fn a_wheel_that_a_dependency_made_wins() {
    let project = with_local_index(Project::new(
        r#"nodes:
  built: {source: ./src, run: 'mkdir "$out/dist"; python3 -I backend.py "$out/dist"'}
  direct: {deps: built, venv: leaf}
  by-node: {deps: built, venv: built}
  indirect: {deps: built, venv: top}
  with-extra: {deps: built, venv: [other, leaf]}
  base: {venv: leaf}
  layer: {deps: built, venv: {base: base, packages: leaf}}"#,
    ));
    publish(&project, "leaf", "1", "");
    publish(&project, "top", "1", "leaf");
    publish(&project, "other", "1", "'leaf[more]'");
    write_package(&project, "src", "leaf", "ours");
    project.write("src/metadata", "Provides-Extra: more\n").build("");
    for node in ["direct", "by-node", "indirect", "with-extra", "layer"] {
        assert_eq!(installed(&project, node, "leaf"), "ours", "{node}");
    }
    assert_eq!(installed(&project, "base", "leaf"), "1");
    // Three of them share a pin, which must settle.
    project.build("--locked");
    project.second_checkout().build("--locked").ran("");
}
