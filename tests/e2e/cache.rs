//! The cache under stress: kills, damage, full disks, crowds and collection.

use crate::harness::{KILN, Project};
use rustix::process::Signal;

/// Each result has a tiny, a packed and a large file.
const CHAIN: &str = "params: {v: 1}\nx-make: &make
  run: |
    set +o pipefail; seed=\"${{ v }} $(cat ${CMAKE_PREFIX_PATH-/dev}/{tiny,null} 2>/dev/null | cksum)\"
    echo $seed > $out/tiny; yes $seed | head -c 20000 > $out/packed; yes $seed | head -c 600000 > $out/large
nodes:
  a: {<<: *make}
  b: {<<: *make, deps: a}
  c: {copy: b}
  d: {<<: *make, deps: c}";

fn expected(project: &Project, v: usize) -> std::collections::BTreeMap<String, String> {
    let clean = project.at(&format!("../clean-{v}"));
    clean.write("kiln.yaml", CHAIN).build(&format!("-D v={v} --cache-dir ../clean-cache"));
    clean.tree("out/d")
}

#[test]
fn a_kill_at_any_moment_needs_no_clean_up() {
    let project = Project::new(CHAIN);
    let began = std::time::Instant::now();
    project.build("-D v=0");
    let whole = began.elapsed();
    for moment in 1..=50 {
        let arguments = format!("build --all -D v={}", if moment % 5 == 0 { moment - 2 } else { moment });
        let started = project.start(&arguments);
        std::thread::sleep(whole * moment / 50 / if moment % 5 == 0 { 20 } else { 1 });
        started.signal(Signal::KILL);
        started.finish();
        project.kiln(&arguments).exits(0).omits("rescued");
        project.kiln(&arguments).exits(0).ran("");
        let after = project.tree("out/d");
        project.remove("out/d").kiln(&format!("{arguments} --force")).exits(0);
        assert!(project.tree("out/d") == after && project.tree("out/b") == project.tree("out/c"));
    }
    project.kiln("cache verify").says("nothing is damaged");
    assert_eq!(project.sh("kiln cache gc >/dev/null; find ../cache/v1/tmp ../cache/v1/leases -mindepth 2"), "");
}

#[test]
fn any_damaged_file_heals_by_itself() {
    let project = Project::new(CHAIN);
    let expected = expected(&project, 1);
    let damages = ["truncate -s -3 $file", "rm $file", "printf X | dd of=$file bs=1 seek=9 conv=notrunc status=none"];
    for (area, damage) in ["blobs", "packs", "trees", "records", "facts", "id"]
        .into_iter()
        .flat_map(|area| damages.map(|damage| (area, damage)))
    {
        project.remove("../cache").build("");
        project.sh(&format!("for file in $(find ../cache/v1/{area} -type f); do {damage}; done"));
        project.remove("out").build("--all");
        assert!(project.tree("out/d") == expected, "{area}: {damage}");
        project.remove("out").build("--all").ran("");
    }
    for damage in damages {
        project.sh(&format!("for file in $(find out/.kiln/state -type f); do {damage}; done"));
        project.build("").ran("");
        assert!(project.tree("out/d") == expected, "state: {damage}");
    }
}

#[test]
fn two_builds_of_one_node_are_never_mixed() {
    let project = Project::new(
        "nodes:
  random: {run: head -c 600000 /dev/urandom > $out/f}
  first: {deps: random, run: cksum < out/random/f > $out/f}
  second: {deps: random, inputs: in, run: cksum < out/random/f > $out/f}",
    );
    project.write("in", "1").build("");
    project.remove("out").remove("../cache/v1/blobs").write("in", "2");
    project
        .build("")
        .ran("random first second")
        .says("random: its result is missing or damaged in the cache, so it is built again");
    assert_eq!(project.read("out/first/f"), project.read("out/second/f"));
}

#[test]
fn a_result_that_is_still_in_out_is_not_built_again() {
    let project = Project::new(CHAIN);
    project.build("");
    project.kiln("cache gc --max-size 0").says("0 B left");
    project.build("").ran("");
    project.edit("kiln.yaml", "{copy: b}", "{copy: {from: b, files: [tiny, large]}}").build("").ran("c d");
}

#[test]
fn a_full_disk_is_a_clear_error_and_the_retry_is_right() {
    let project = Project::new(
        "nodes:
  stored: {run: 'ulimit -Sf unlimited; seq 200000 > $out/f'}
  logged: {run: seq 200000}",
    );
    let limited = |node: &str| {
        project.try_sh(&format!("ulimit -Sf 500; exec {KILN} build {node}")).exits(1).says("File too large")
    };
    limited("stored").says("to the cache");
    limited("logged").says("cannot write the log");
    project.build("").ran("stored logged");
    project.remove("out");
    limited("stored").says("cannot restore out/stored/f");
    project.build("").ran("").omits("rescued");
    assert_eq!(project.sh("wc -l < out/stored/f"), "200000");
}

#[test]
fn eight_builds_share_one_cache() {
    let project = Project::new(CHAIN);
    let expected = [expected(&project, 1), expected(&project, 2)];
    let mut checkouts: Vec<Project> = (0..6).map(|number| project.at(&format!("../checkout-{number}"))).collect();
    checkouts.iter().for_each(|checkout| _ = checkout.write("kiln.yaml", CHAIN));
    checkouts.extend(checkouts[..2].to_vec());
    let builds: Vec<_> = checkouts
        .iter()
        .enumerate()
        .map(|(number, checkout)| checkout.start(&format!("build -D v={}", number % 2 + 1)))
        .collect();
    builds.into_iter().for_each(|build| _ = build.finish().exits(0));
    assert!(checkouts.iter().enumerate().all(|(number, checkout)| checkout.tree("out/d") == expected[number % 2]));
}

#[test]
fn a_second_build_in_one_checkout_says_that_it_waits() {
    let project = Project::new("nodes: {a: {run: read < @ROOT@/gate}}");
    let (gate, first) = (project.gate("gate"), project.start("build"));
    let mut second = None;
    gate.pass(|| {
        let log = std::fs::File::create(project.path("../second")).unwrap();
        second = Some(crate::harness::Started::spawn(project.command(KILN).arg("build").stderr(log)));
        crate::harness::eventually("it to say so", || {
            project.read("../second").contains("waiting for another kiln command in this checkout").then_some(())
        });
    });
    first.finish().exits(0);
    second.unwrap().finish().exits(0);
    assert!(project.read("../second").contains("0 ran, 1 cached"));
}

#[test]
fn a_build_survives_collection_to_nothing_and_a_tiny_cap() {
    let project = Project::new(CHAIN).with("KILN_CACHE_MAX_SIZE", "1kB");
    for v in [1, 2, 1, 2] {
        let mut build = project.start(&format!("build -D v={v}"));
        while !build.has_ended() {
            project.kiln("cache gc --max-size 0").exits(0);
        }
        build.finish().exits(0);
        assert!(project.tree("out/d") == expected(&project, v));
    }
    assert!(project.kiln("cache stats --json").json()["total_bytes"].as_u64().unwrap() <= 1000);
}

#[test]
fn the_least_recently_used_goes_first() {
    let project =
        Project::new("params: {v: 1}\nnodes: {a: {run: 'set +o pipefail; yes ${{ v }} | head -c 1000000 > $out/f'}}")
            .with("KILN_CACHE_MAX_SIZE", "2.5MB");
    project.build("-D v=1");
    project.build("-D v=2");
    project.sh("find ../cache/v1 -type f -exec touch -d '1 hour ago' {} +");
    project.build("-D v=1").ran("");
    project.build("-D v=3").says("dropped the least recently used");
    project.build("-D v=1").ran("");
    project.build("-D v=2").ran("a");
    project.kiln("cache stats").says("for 2 keys").says("work folders");
}

#[test]
fn verify_drops_what_is_damaged() {
    let project = Project::new(CHAIN);
    project.build("a");
    project.sh("echo >> $(find ../cache/v1/blobs -type f)");
    project.kiln("cache verify").exits(0).says("dropped 1 damaged result and 1 record");
    project.remove("out").build("a").ran("a").omits("damaged");
}

#[test]
fn the_cache_is_the_flag_then_the_variable_then_the_file_then_the_users() {
    let project = Project::new("cache: of-file\nnodes: {}");
    let folder = |project: &Project, flag: &str| {
        project.kiln(&format!("cache stats --json {flag}")).json()["folder"]
            .as_str()
            .unwrap()
            .replace(project.root.to_str().unwrap(), "")
    };
    let unset = project.with("KILN_CACHE_DIR", "");
    assert_eq!(
        [folder(&project, "--cache-dir flag"), folder(&project, ""), folder(&unset, "")],
        ["/project/flag", "/cache", "/project/of-file"]
    );
    assert_eq!(folder(unset.write("kiln.yaml", "nodes: {}"), ""), "/home/.cache/kiln");
}

#[test]
fn the_cache_and_the_work_folders_are_private() {
    let project = Project::new(CHAIN);
    let modes = |paths: &str| project.sh(&format!("stat -c %a {paths} | xargs"));
    project.sh("umask 022; kiln build --push --remote-cache file://@ROOT@/far/shared");
    assert_eq!(modes("../cache ../cache/v1 ../far/shared out/.kiln"), "700 700 700 700");
    assert_eq!(modes("out out/d out/d/tiny"), "755 755 644");
    project.sh("umask 002; kiln build --cache-dir ../new; umask 022; mkdir ../empty; kiln build --cache-dir ../empty");
    assert_eq!(modes("../new ../new/v1 ../empty ../empty/v1"), "700 700 755 700");

    // As earlier releases left them, under each of the usual umasks.
    for (before, after) in [("755", "700 700"), ("775", "770 770")] {
        project.sh(&format!("chmod {before} ../cache ../cache/v1 out out/.kiln"));
        project.build("").ran("");
        assert_eq!(modes("../cache/v1 out/.kiln"), after);
    }
}

#[test]
fn a_cache_that_a_group_prepared_is_writable_for_it_whatever_the_umask() {
    let project = Project::new(&format!("{CHAIN}\n  g: {{git: '@ROOT@/repo'}}"));
    crate::git::commit(&project, "repo", "one");
    for (mode, within) in [("2775", ""), ("770", ""), ("2770", "/new")] {
        project.remove("out").remove("../team").sh(&format!("mkdir -m {mode} ../team"));
        project.sh(&format!("umask 022; kiln build --cache-dir ../team{within}"));
        assert_eq!(project.sh(&format!("stat -c %a ../team{within}/v1 out/d/tiny kiln.lock | xargs")), "2770 644 644");
        assert_eq!(project.sh(&format!("find ../team{within}/v1 ! -perm -g=r -o -perm -u=w ! -perm -g=w")), "");
    }
}

#[test]
fn a_folder_with_someone_elses_files_is_refused_and_left_as_it_is() {
    let project = Project::new(CHAIN);
    for file in ["v1", "v1/tmp/notes/n", "v1/.gitignore", "v1/id", "v1/users.py", "v1/blobs/ab/photo", "v1/git/x.lock"]
    {
        project.remove("../cache").write(&format!("../cache/{file}"), "mine");
        let look = || project.sh("find ../cache -printf '%p %m %s %T@\\n'");
        let before = look();
        for command in ["build", "list", "cache gc --max-size 0", "cache verify"] {
            project.kiln(command).exits(2).says("since kiln did not make").says("choose another with --cache-dir");
        }
        assert_eq!(look(), before, "{file}");
    }
    project.kiln("build --cache-dir ../own --push --remote-cache file://@ROOT@/cache").exits(2).says("did not make");
}

#[test]
fn files_beside_the_cache_or_put_into_it_later_stay() {
    let project = Project::new(CHAIN);
    project.write("../cache/README.md", "mine").write("../cache/.gitignore", "*");
    project.build("");
    let strays = ["README.md", "v1/tmp/notes/n", "v1/blobs/ab/photo", "v1/leases/flat", "v1/git/x/f", "v1/git/x.lock"];
    strays.iter().for_each(|file| _ = project.write(&format!("../cache/{file}"), "mine"));
    project.write("../cache/v1/id", "damaged").kiln("cache gc --max-size 0").exits(0);
    project.kiln("cache verify").exits(0);
    assert!(strays.iter().all(|file| project.read(&format!("../cache/{file}")) == "mine"));
}

#[test]
fn many_can_create_one_cache_at_once() {
    let project = Project::new("nodes: {}");
    for _ in 0..20 {
        project.remove("../cache");
        let all: Vec<_> = (0..6).map(|_| project.start("cache gc")).collect();
        all.into_iter().for_each(|started| _ = started.finish().exits(0));
    }
}
