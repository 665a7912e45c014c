//! Results come back whole, and nothing of a person's is lost when they do.

use crate::harness::Project;

const VERSIONS: &str = "params: {v: 1}\nnodes:
  a:
    run: echo same > $out/same; echo ${{ v }} > $out/version; [ ${{ v }} = 2 ] || { mkdir $out/d; echo b > $out/d/b; }";

#[test]
fn links_modes_and_empty_folders_survive() {
    let project = Project::new(
        r"nodes:
  empty: {run: 'true'}
  a:
    run: |
      cd $out; mkdir -p lib a/empty locked __pycache__; echo x > lib/libx.so.1.0; echo y > locked/y; chmod 555 locked locked/y
      ln -s libx.so.1.0 lib/libx.so.1; ln -s libx.so.1 lib/libx.so; ln -s lib lib64; ln -s nowhere dangling
      head -c 700000 /dev/zero > large; echo z > $'odd\xff\nname'
  copy: {copy: a}",
    );
    project.build("--all");
    let built = project.tree("out/a");
    assert_eq!(
        [&built["lib/libx.so"], &built["lib64"], &built["dangling"], &built["a/empty"], &built["locked/y"]],
        ["-> libx.so.1", "-> lib", "-> nowhere", "folder", "(x) y\n"]
    );
    project.remove("out").build("--all").ran("");
    assert!(
        project.tree("out/a") == built && project.tree("out/copy") == built && project.tree("out/empty").is_empty()
    );
}

#[test]
fn a_restore_replaces_and_keeps_the_times_of_what_is_the_same() {
    let project = Project::new(VERSIONS);
    project.build("");
    let (same, mut version) = (project.modified("out/a/same"), project.modified("out/a/version"));
    for v in [2, 1, 2] {
        crate::harness::eventually("the clock to move", || {
            project.write("../tick", "x").modified("../tick").gt(&version).then_some(())
        });
        project.build(&format!("-D v={v}"));
        assert_eq!(project.exists("out/a/d"), v == 1);
        assert_eq!(project.modified("out/a/same"), same);
        assert!(project.modified("out/a/version") > version);
        version = project.modified("out/a/version");
    }
    project.remove("out").build("-D v=2").ran("");
    assert_eq!(project.names("out/a"), ["same", "version"]);
}

#[test]
fn a_file_with_an_old_time_gets_the_present_one() {
    let project = Project::new("nodes: {a: {run: touch -d 2001-01-01 $out/f}}");
    project.build("");
    assert!(project.modified("out/a/f") >= project.modified("kiln.yaml"));
}

#[test]
fn a_persons_edits_are_rescued_and_the_result_comes_back() {
    let project = Project::new(VERSIONS);
    project.build("");
    let built = project.tree("out/a");
    project.sh("echo more >> out/a/same; rm out/a/version; echo mine > out/a/d/notes");
    project.build("").ran("").says("a: out/a/same and 1 more changed outside kiln; rescued to out/.kiln/rescued/a/");
    assert_eq!(project.tree("out/a"), built);
    project.sh("echo again > out/a/added");
    project.build("-D v=2").ran("a").says("rescued");
    project.sh("echo last > out/a/version");
    project.kiln("clean").exits(0).says("your rescued files stay");
    assert_eq!(project.sh("cat $(find out/.kiln/rescued -type f) | sort | xargs"), "again last mine more same");
    assert!(project.names("out").is_empty());
}

#[test]
fn a_folder_replaced_by_a_link_is_not_written_through() {
    let project = Project::new(VERSIONS);
    project.build("");
    project.sh("mv out/a/d ../mine; ln -s @ROOT@/mine out/a/d");
    project.build("-D v=2");
    project.build("").ran("");
    assert_eq!((project.read("../mine/b"), project.tree("out/a")["d"].as_str()), ("b\n".to_owned(), "folder"));
}

#[test]
fn edits_in_a_source_copy_are_rescued() {
    let project = Project::new("nodes: {a: {source: ./src, run: 'cp f $out; echo build >> g'}}");
    project.write("src/f", "1").write("src/g", "").build("");
    project.write("src/f", "2").build("").omits("rescued");
    project.write("out/.kiln/work/a/src/f", "mine").build("--force").says("rescued");
    assert_eq!(
        (project.sh("cat out/.kiln/rescued/a/*/f"), project.read("out/a/f")),
        ("mine".to_owned(), "2".to_owned())
    );
}

#[test]
fn no_edit_reaches_the_cache() {
    let project = Project::new(
        "nodes:
  a: {run: 'echo small > $out/small; yes | head -c 900000 > $out/large || true; echo host > @ROOT@/host; ln @ROOT@/host $out/linked'}
  b: {deps: a, trace: false, run: echo b | tee -a out/a/small out/a/large}",
    );
    project.build("a");
    let built = project.tree("out/a");
    assert_ne!(project.inode("out/a/linked"), project.inode("../host"));
    project.remove("out").build("a");
    assert_eq!(project.sh("find out/a -type f -links +1"), "");
    project.sh("echo hand | tee -a out/a/small out/a/large");
    project.build("b");
    project.remove("out").build("a").ran("");
    assert!(project.tree("out/a") == built);
}

#[test]
fn only_what_is_needed_is_restored_and_nothing_stale_stays() {
    let project = Project::new(
        "nodes:
  a: {inputs: in, run: cp in $out}
  b: {deps: a, run: cp out/a/in $out}
  c: {deps: b, inputs: own, run: cat out/b/in own > $out/f}",
    );
    project.write("in", "1").write("own", "x").build("");
    project.write("in", "2").build("");
    project.write("in", "1").build("").ran("");
    assert_eq!(project.read("out/a/in"), "1");
    project.remove("out").build("").ran("").says("1 restored");
    assert_eq!(project.names("out"), ["c"]);
    project.write("own", "y").build("").ran("c");
    assert_eq!(project.names("out"), ["b", "c"]);
    project.build("--all");
    assert_eq!(project.names("out"), ["a", "b", "c"]);
}

#[test]
fn a_failed_output_is_moved_aside() {
    let project = Project::new("params: {status: 0}\nnodes: {a: {run: 'echo half > $out/f; exit ${{ status }}'}}");
    project.build("");
    project
        .fails("-D status=3")
        .says("a: the script exited with status 3")
        .says("its unfinished output: out/.kiln/failed/a");
    assert!(!project.exists("out/a") && project.read("out/.kiln/failed/a/f") == "half\n");
    project.fails("-D status=3");
    project.build("").ran("").omits("rescued");
}

#[test]
fn an_out_folder_of_the_users_is_refused() {
    let project = Project::new(VERSIONS);
    project.write("out/mine", "x").kiln("build").exits(2).says("was not made by kiln");
    project.kiln("clean").exits(2);
    assert_eq!(project.tree("out").len(), 1);
    project.remove("out").build("");
    project.write("out/mine", "x").kiln("clean").exits(0);
    assert_eq!((project.read("out/.gitignore"), project.read("out/mine")), ("*\n".to_owned(), "x".to_owned()));
}

#[test]
fn a_result_holds_only_files_folders_and_links() {
    Project::new("nodes: {a: {run: mkfifo $out/pipe}}").fails("").says("out/a/pipe is a device, pipe or socket");
    Project::new("nodes: {a: {run: 'rmdir $out; ln -s @ROOT@/home $out'}}").fails("").says("is no longer a folder");
}
