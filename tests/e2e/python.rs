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
