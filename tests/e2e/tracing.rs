//! What a node was seen to use completes its key, and it may not do what the key cannot hold.

use crate::harness::{KILN, Project};

pub(crate) fn script(text: &str) -> Project {
    Project::new(&format!("nodes:\n  a:\n    run: |\n      {}\n", text.replace('\n', "\n      ")))
}

#[test]
fn an_undeclared_file_reruns_just_the_nodes_that_used_it() {
    let project = Project::new("nodes:\n  a: {run: cat own @ROOT@/host/file > $out/f}\n  b: {run: echo b > $out/f}");
    project.write("own", "1").write("../host/file", "1").build("");
    project.write("own", "2").build("").ran("a").says("a: own changed\n");
    let reason = project
        .fill("a: @ROOT@/host/file changed (if that does not matter, use --accept-host, or list it in `host.ignore`)");
    project.write("../host/file", "2").build("").ran("a").says(&reason);
    project
        .write("own", "1")
        .write("../host/file", "1")
        .write("../host/unrelated", "")
        .write("unrelated", "")
        .build("")
        .ran("");
    assert_eq!(project.read("out/a/f"), "11");
}

#[test]
fn a_system_header_and_a_file_that_shadows_it_are_seen() {
    let project = script("cc -I@ROOT@/a -isystem @ROOT@/b main.c -o $TMPDIR/p; $TMPDIR/p > $out/f");
    project
        .write("main.c", "#include <x.h>\nint puts(const char *);\nint main(void) { puts(X); }")
        .write("../a/other.h", "");
    project.write("../b/x.h", "#define X \"one\"").build("");
    project.write("../b/x.h", "#define X \"two\"").build("").ran("a").says("/b/x.h changed");
    project.write("../a/x.h", "#define X \"three\"").build("").ran("a").says("/a/x.h appeared");
    assert_eq!(project.read("out/a/f"), "three\n");
}

#[test]
fn a_library_and_an_interpreter_are_seen() {
    let project = script("@ROOT@/script > $out/f");
    project
        .write("lib.c", "int value = VALUE;")
        .write("main.c", "#include <stdio.h>\nextern int value;\nint main(void) { printf(\"%d\", value); }");
    let library = |value| project.sh(&format!("cc -shared -fPIC -DVALUE={value} lib.c -o ../libv.so"));
    library(1);
    project.sh("cp -L $(ldd /bin/sh | grep -o '^\\s*/[^ ]*') ../loader; cc main.c -L.. -lv -Wl,-rpath,@ROOT@,--dynamic-linker=@ROOT@/loader -o ../interpreter");
    project.write_program("../script", "#!@ROOT@/interpreter\n").build("");
    library(2);
    project.build("").ran("a").says("libv.so changed");
    assert_eq!(project.read("out/a/f"), "2");
    for file in ["interpreter", "loader"] {
        project.sh(&format!("echo >> ../{file}"));
        project.build("").ran("a").says(&format!("/{file} changed"));
    }
}

#[test]
fn every_way_to_name_a_file_is_seen_in_a_static_program() {
    let project = script("./probe @ROOT@/host");
    project.write(
        "probe.c",
        r#"#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
static void *in_thread(void *folder) {
  open("thread", O_RDONLY);
  char *arguments[] = {"program", 0};
  syscall(SYS_execveat, *(int *)folder, "program", arguments, arguments + 1, 0);
  return 0;
}
int main(int count, char **arguments) {
  char buffer[512];
  unsigned long long how[3] = {0};
  int folder = open(arguments[1], O_PATH);
  openat(folder, "openat", O_RDONLY);
  syscall(437, folder, "openat2", how, sizeof how);
  syscall(SYS_statx, folder, "statx", 0, 0, buffer);
  fstatat(folder, "fstatat", (struct stat *)buffer, 0);
  faccessat(folder, "faccessat", R_OK, 0);
  readlinkat(folder, "link", buffer, sizeof buffer);
  readdir(fdopendir(openat(folder, "listed", O_RDONLY)));
  fchdir(openat(folder, "listed", O_RDONLY));
  chdir("..");
  access("access", R_OK);
  open("listed/../relative", O_RDONLY);
  open((char *)1, O_RDONLY);
  pthread_t thread;
  pthread_create(&thread, 0, in_thread, &folder);
  pause();
}"#,
    );
    project.sh("cc -w -static -pthread probe.c -o probe; mkdir -p ../host/listed; cp /bin/true ../host/program; ln -s one ../host/link");
    project.build("").omits("not cached");
    let created = ["openat", "openat2", "statx", "fstatat", "faccessat", "access", "relative", "thread"]
        .map(|name| (format!("touch {name}"), format!("/{name} appeared")));
    let changed = [
        ("ln -sf two link", "link changed"),
        ("touch listed/new", "/listed changed"),
        ("echo >> program", "/program changed"),
    ];
    for (change, reason) in created.iter().map(|(change, reason)| (change.as_str(), reason.as_str())).chain(changed) {
        project.build("").ran("");
        project.sh(&format!("cd ../host; {change}"));
        project.build("").ran("a").says(reason);
    }
}

#[test]
fn links_are_followed_wherever_they_start_and_resolved_again() {
    let project = Project::new(
        "nodes:\n  l: {run: ln -s @ROOT@/current $out/link}\n  a: {deps: l, run: 'ln -s $PWD/out/l/link $TMPDIR/x; cat $TMPDIR/x/f ../beside > \"$out/f\"'}",
    );
    project
        .write("../v1/f", "1")
        .write("../v2/f", "2")
        .write("../v3/f", "2")
        .write("../beside", "!")
        .sh("ln -s v1 ../current");
    project.build("");
    project.sh("ln -sfn v2 ../current");
    project.build("").ran("a").says("/current/f changed");
    project.sh("ln -sfn v3 ../current");
    project.build("").ran("");
    // What is reached by `..` is another file in another checkout.
    project.sh("mkdir -p ../deeper/copy; cp kiln.yaml ../deeper/copy; echo other > ../deeper/beside");
    project.build("-f @ROOT@/deeper/copy").ran("a").says("../beside changed");
}

#[test]
fn a_search_along_path_goes_by_the_first_hit() {
    let project = script("tool > $out/f; command -v optional-tool >> $out/f || true");
    project.write_program("../bin/tool", "#!/bin/sh\necho 1").build("");
    project.write_program("../bin/never-run", "").write_program("../elsewhere/tool", "#!/bin/sh\necho 1");
    let elsewhere = project.with("PATH", "/nowhere:@ROOT@/elsewhere:/usr/bin:/bin");
    elsewhere.build("").ran("");
    elsewhere
        .write_program("../elsewhere/tool", "#!/bin/sh\necho 2")
        .build("")
        .ran("a")
        .says(&project.fill("`tool` on PATH (@ROOT@/elsewhere/tool) changed"));
    project.build("").ran("");
    project.write_program("../bin/optional-tool", "").build("").ran("a").says("`optional-tool` on PATH");
}

#[test]
fn the_same_launcher_in_another_installation_is_another_tool() {
    let project = script("tool > $out/f");
    for version in ["1", "2"] {
        project
            .write_program(&format!("../v{version}/bin/tool"), "#!/bin/sh\ncat \"${0%/*}/../share/version\"")
            .write(&format!("../v{version}/share/version"), version);
        project.with("PATH", format!("@ROOT@/v{version}/bin:/usr/bin:/bin")).build("").ran("a");
        assert_eq!(project.read("out/a/f"), version);
    }
}

#[test]
fn a_search_upward_is_made_again_from_each_checkout() {
    let project = script(
        "d=$PWD; until [ -e \"$d/.version\" ] || [ -z \"$d\" ]; do d=${d%/*}; done; cat \"$d/.version\" > \"$out/f\"",
    );
    project.write("../.version", "1").build("");
    let moved = project.second_checkout();
    moved.build("").ran("");
    moved.sh("echo nearer > ../.version");
    moved.build("").ran("a").says(".version above the project changed");
    assert_eq!(moved.read("out/a/f"), "nearer\n");
}

#[test]
fn what_a_node_makes_itself_and_the_machines_identity_are_left_out() {
    let project = script(
        "d=$(mktemp -d @ROOT@/XXXXXX); echo x > $d/f; cat $d/f /etc/passwd /proc/uptime >/dev/null; rm -r $d; echo ran >> @ROOT@/log; ls /tmp . >/dev/null",
    );
    project.build("");
    project.second_checkout().build("").ran("");
    let record = project
        .kiln("explain a")
        .says("the list of files in the project")
        .omits("  /etc/passwd")
        .omits("  /proc")
        .omits("the CPU");
    assert!(
        !record.stdout.split("Its last run").skip(1).any(|facts| facts.contains(project.root.to_str().unwrap())),
        "{}",
        record.stdout
    );
    script("cc -march=native -E - > /dev/null").sh("kiln build; kiln explain a | grep 'the CPU'");
}

#[test]
fn a_missing_edge_is_an_error_whether_or_not_the_result_is_there() {
    let project =
        Project::new("nodes:\n  a: {run: echo > $out/f}\n  b: {run: cat out/a/f || true}\n  c: {run: ls out/a}");
    project.fails("b").says("it opened out/a/f, but does not depend on `a`; add `a` to its `deps`");
    project.build("a");
    project.fails("b").says("add `a` to its `deps`");
    project.build("c").says("its result is not cached: it looked at out/a without depending on `a`");
    project.build("c").ran("c");
}

#[test]
fn writes_outside_a_nodes_own_folders_are_refused() {
    let project = Project::new(
        "params: {do: x}\nnodes:
  dep: {source: ../source, run: echo dep > $out/f}
  a: {deps: dep, run: 'eval ${{ do }}'}",
    );
    project.write("file", "mine").write("dir/inner", "").write("../source/file", "mine").build("dep");
    let before = (project.tree("../source"), project.tree("out/dep"));
    let attempts = [
        "echo x > new",
        "echo x >> file",
        "rm file",
        "mv file $out",
        "chmod +x file",
        "touch file",
        "truncate -s0 file",
        "mkdir new",
        "ln -s x new",
        "rm -r dir",
        "echo x > out/dep/f",
        "rm out/dep/f",
        "mkdir out/other",
        "echo x > @ROOT@/source/file",
        "touch @ROOT@/cache/v1/x",
        "ln -s $PWD $TMPDIR/l; echo x > $TMPDIR/l/file",
    ];
    for attempt in attempts {
        project.fails(&format!("-D 'do={attempt}'")).says("Read-only file system").says("kiln refused a write to ");
    }
    project.fails("-D 'do=ln file $out/f'").says("kiln refused a hard link to file");
    assert_eq!(
        (project.read("file"), project.names("."), (project.tree("../source"), project.tree("out/dep"))),
        ("mine".into(), vec!["dir".into(), "file".into(), "kiln.yaml".into(), "out".into()], before)
    );
    project.build("-D 'do=mkdir -p dir $out/x; rm -f absent; touch new || true'").omits("refused");
}

#[test]
fn the_network_needs_leave_and_loopback_does_not() {
    let project = Project::new(
        "params: {to: x, network: {type: bool, default: no}}\nnodes:
  a: {network: '${{ network }}', run: 'echo ${http_proxy-none} > $out/f; exec 3<>/dev/tcp/${{ to }}/8000'}",
    );
    project.write(
        "../inside.sh",
        &format!(
            "set -eu; ip link set lo up; ip address add 192.0.2.1/32 dev lo
python3 -c 'import socket, time; s = socket.create_server((\"\", 8000)); open(\"../up\", \"w\"); time.sleep(100)' >/dev/null 2>&1 & trap \"kill $!\" EXIT
until [ -e ../up ]; do sleep 0.05; done
{KILN} build -D to=127.0.0.1; cat out/a/f
! {KILN} build -D to=192.0.2.1
{KILN} build -D to=192.0.2.1 -D network=yes; cat out/a/f"
        ),
    );
    let run = project
        .with("http_proxy", "http://127.0.0.1:9")
        .try_sh("PATH=$PATH:/usr/sbin:/sbin unshare --map-root-user --net bash ../inside.sh")
        .exits(0);
    assert_eq!(
        run.says("kiln refused a connection to 192.0.2.1:8000; set `network: true`").stdout,
        "none\nhttp://127.0.0.1:9\n"
    );
}

#[test]
fn download_folders_are_kept_and_in_no_key() {
    let project = Project::new(
        "params: {v: 1}\nnodes: {a: {caches: ~/.m2, run: 'echo ${{ v }} >> ~/.m2/list; cp ~/.m2/list \"$out\"'}}",
    );
    project.build("");
    let moved = project.second_checkout();
    moved.build("-D v=2");
    assert_eq!(moved.read("out/a/list"), "1\n2\n");
    project.build("").ran("");
}

#[test]
fn the_host_can_be_ignored_or_accepted() {
    let project = script("cat @ROOT@/host/a @ROOT@/host/b > $out/f");
    project.write("../host/a", "1").write("../host/b", "1").build("");
    project.write("../host/a", "2").build("--accept-host").ran("").says("accepted today's host");
    project.build("").ran("");
    project
        .edit("kiln.yaml", "nodes:", "host: {ignore: ['@ROOT@/*/b']}\nnodes:")
        .write("../host/b", "2")
        .build("")
        .ran("");
    project.write("../host/a", "3").build("").ran("a");
}

#[test]
fn an_untraced_record_never_serves_a_traced_node() {
    let project = script("cat hidden > $out/f; grep TracerPid /proc/self/status > $out/tracer");
    project.write("hidden", "1").build("--no-trace");
    assert_eq!(project.read("out/a/tracer"), "TracerPid:\t0\n");
    project.write("hidden", "2").build("--no-trace").ran("");
    project.edit("kiln.yaml", "    run", "    trace: false\n    run").build("").ran("");
    project
        .edit("kiln.yaml", "    trace: false\n", "")
        .build("")
        .ran("a")
        .says("its cached result was made without tracing");
}

/// Makes `../deny PROGRAM…`, which runs a program with a system call forbidden if its second argument has one of `bits`.
pub(crate) fn deny(project: &Project, call: &str, bits: &str) {
    project.write(
        "../deny.c",
        "#include <linux/filter.h>\n#include <linux/seccomp.h>\n#include <sys/prctl.h>\n#include <sys/syscall.h>\n#include <unistd.h>
int main(int count, char **arguments) {
  struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, CALL, 0, 3),
                                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 24), BPF_JUMP(BPF_JMP | BPF_JSET, BITS, 0, 1),
                                BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){6, rules});
  return execv(arguments[1], arguments + 1);
}",
    );
    project.sh(&format!("cc -DCALL=SYS_{call} -DBITS={bits} ../deny.c -o ../deny"));
}

#[test]
fn without_notifications_ptrace_sees_and_refuses_the_same() {
    let project = script(
        "cat loose > $out/f; if touch stray; then exit 1; fi
ls -l /proc/$PPID/fd 2>&1 | grep -c 'seccomp notify' || true",
    );
    deny(&project, "seccomp", "SECCOMP_FILTER_FLAG_NEW_LISTENER");
    for (text, words) in [("1", "1 ran"), ("1", "0 ran"), ("2", "loose changed")] {
        project.write("loose", text).try_sh(&format!("../deny {KILN} build")).exits(0).says(words);
    }
    assert!(project.kiln("log a").stdout.ends_with("\n0\n"));
    project.build("").ran("");

    // Docker forbids this call, and notifications do without it.
    deny(&project, "pidfd_getfd", "-1");
    project.sh(&format!("../deny {KILN} build --force"));
    assert!(project.kiln("log a").stdout.ends_with(if cfg!(target_arch = "x86_64") { "\n1\n" } else { "\n0\n" }));
}

#[test]
fn commands_that_run_in_turn_or_at_once_each_get_their_own_record() {
    let nodes: String = (0..24).map(|n| format!("  n{n}: {{run: 'cat loose/{n} > $out/f & wait'}}\n")).collect();
    let project = Project::new(&format!("nodes:\n{nodes}"));
    (0..24).for_each(|n| _ = project.write(&format!("loose/{n}"), "1"));
    project.build("-j 4");
    for n in 0..24 {
        project.write(&format!("loose/{n}"), "2").build("-j 4").ran(&format!("n{n}"));
    }
}

#[test]
fn a_program_that_is_rewritten_has_its_new_interpreter_recorded() {
    let project = script(
        "for name in one two; do echo \"#!@ROOT@/$name\" > $TMPDIR/p; chmod +x $TMPDIR/p; sleep 0.02; $TMPDIR/p; done",
    );
    project.sh("cp /bin/true ../one; cp /bin/true ../two");
    project.build("");
    project.sh("cp /bin/echo ../two");
    project.build("").ran("a");
}

#[test]
fn where_ptrace_is_denied_hits_are_taken_and_nothing_is_cached() {
    let project =
        Project::new("nodes:\n  a: {run: echo > $out/f}\n  b: {run: echo > $out/f}\n  c: {run: echo > $out/f}");
    deny(&project, "ptrace", "-1");
    project.build("a");
    for _ in 0..2 {
        let run = project.try_sh(&format!("../deny {KILN} build")).exits(0).says("2 ran, 1 cached");
        assert_eq!(run.stderr.matches("note   commands cannot be traced here").count(), 1, "{}", run.stderr);
    }
    project.build("").ran("b c");
}

#[test]
fn a_trace_that_may_be_incomplete_is_not_cached() {
    let project = script("./probe || true");
    project
        .write("probe.c", "int chroot(const char *);\nint main(void) { return chroot(\"/usr\"); }")
        .sh("cc probe.c -o probe");
    project.build("").says("its trace is incomplete, because of chroot");
    project.build("").ran("a");
    if cfg!(target_arch = "x86_64") {
        project
            .write(
                "probe.c",
                "int main(void) { int call = 20; __asm__ volatile(\"int $0x80\" : \"+a\"(call)); return 0; }",
            )
            .sh("cc probe.c -o probe");
        project.build("").says("a program for another architecture");
    }
}

#[test]
fn signals_job_control_and_exit_codes_are_as_they_are_untraced() {
    let project = script(
        r#"state() { cut -d' ' -f3 /proc/$1/stat | tr t T; }
trap 'echo caught' USR1; kill -USR1 $$
sleep 100 & sleeper=$!
kill -STOP $sleeper; until [ $(state $sleeper) = T ]; do :; done; sleep 0.1; state $sleeper
kill -CONT $sleeper; until [ $(state $sleeper) = S ]; do :; done
kill -TERM $sleeper; wait $sleeper || echo $?
sh -c 'kill -SEGV $$' 2>/dev/null || echo $?
yes | head -n 1 || echo ${PIPESTATUS[0]}
exit 7"#,
    );
    for mode in ["", "--no-trace"] {
        project.fails(mode).says("exited with status 7");
        let log = project.kiln("log a").stdout;
        assert_eq!(
            log.lines().filter(|line| !line.starts_with("a: line")).collect::<Vec<_>>(),
            ["caught", "T", "143", "139", "y", "141"]
        );
    }
}

#[test]
fn it_works_for_a_user_who_is_not_root() {
    let project = Project::from_repository("graphs/hello").with("PATH", "/usr/bin:/bin");
    let is_root = rustix::process::geteuid().is_root();
    let as_user =
        if is_root { "chown -R 65534:65534 @ROOT@; setpriv --reuid=65534 --regid=65534 --clear-groups" } else { "" };
    project.sh(&format!("cp {KILN} ../kiln; echo '  locked: {{run: \"mkdir -p $out/d/e; touch $out/d/e/f; chmod -R a-w $out $HOME\"}}' >> kiln.yaml"));
    project.try_sh(&format!("{as_user} ../kiln build")).exits(0).says("4 ran").omits("note");
    project.try_sh(&format!("{as_user} sh -c '../kiln clean && ../kiln build'")).exits(0).says("0 ran, 4 cached");
    project.second_checkout().build("").ran("");
}

#[test]
fn signals_interrupt_only_what_they_would_interrupt_untraced() {
    let project =
        Project::new("nodes: {a: {source: ./src, run: 'cc main.c -o main; mkfifo pipe; ./main > $out/said'}}");
    project.write(
        "src/main.c",
        r#"#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>
static void ignore(int signal) {}
int main(void) {
  struct stat status;
  int failures = 0;
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, 0);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, 0);
  for (int round = 0; round < 10000; round++)
    failures += stat("main.c", &status) != 0 || close(open("/dev/null", O_WRONLY)) != 0 || close(open("main.c", O_RDONLY)) != 0;
  printf("%d %d", failures, open("pipe", O_RDONLY) < 0 && errno == EINTR);
}"#,
    );
    project.build("");
    assert_eq!(project.read("out/a/said"), "0 1");
}

#[test]
fn an_empty_result_that_was_installed_elsewhere_is_pointed_out() {
    let project = script("mkdir @ROOT@/prefix; touch @ROOT@/prefix/lib");
    project.build("").says(&project.fill("its result is empty, but it made @ROOT@/prefix/lib"));
}

#[test]
fn a_path_that_was_read_is_followed_anew_once_it_is_a_link() {
    // `d/f` is looked at, and then leads to `@ROOT@/folder/f` by each way that there is.
    let ways = [
        "ln -sf $to/f $d/f",
        "rm -f $d/f; ln -s $to/f $d/f",
        "ln -s $to/f $d/g; mv $d/g $d/f",
        "ln -s $to/f $d/g; ln -Pf $d/g $d/f",
        "mv $d $d.old; ln -s $to $d",
        "rm -r $d; ln -s $to $d",
        "rm -r $d; mkdir $d.new; ln -s $to/f $d.new; mv $d.new $d; ls $d/",
    ];
    for (way, first) in ways.into_iter().flat_map(|way| [(way, "touch $d/f"), (way, "")]) {
        let start = format!("d=$KILN_WORK/d to=@ROOT@/folder; mkdir $d\n{first}\ncat $d/f || true");
        let project = script(&format!("{start}\n{way}\ncat $d/f > $out/f"));
        project.write("../folder/f", "1").build("");
        project.write("../folder/f", "2").build("");
        assert_eq!(project.read("out/a/f"), "2", "after {first}; {way}");
    }
}
