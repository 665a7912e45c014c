//! Remote execution, on a real buildbox-casd. Its workers see no folder of the test's.

use crate::harness::{Project, eventually};
use crate::relocation::write_library;
use crate::services::{self, Service, fresh_runner};

fn cluster(pipeline: &str) -> (Service, Project) {
    let service = services::buildbox(&Project::new(pipeline));
    // Without its debug information the program is a fraction of the size.
    service.project.sh(&format!("strip -o @ROOT@/worker '{}'", crate::harness::KILN));
    let project = service
        .project
        .with("KILN_REMOTE_EXEC", format!("grpc://127.0.0.1:{}", service.relay.port))
        .with("KILN_REMOTE_WORKER", "@ROOT@/worker");
    (service, project)
}

#[test]
fn a_library_its_program_and_a_wheel_are_built_there_and_work_here() {
    let (service, project) = cluster(
        "nodes:
  lib: {source: ./lib, cmake: }
  app: {source: ./app, deps: lib, cmake: }
  bulk: {run: 'head -c 9000000 /dev/urandom > $out/f'}
  size: {deps: bulk, inputs: word, pass_env: GREETING, run: '(cat word; echo $GREETING; wc -c < out/bulk/f) > $out/__init__.py'}
  package: {copy: [{from: lib, files: 'lib/*.so', to: answer}, {from: size, files: '*.py', to: answer}]}
  wheel: {source: package, wheel: {name: answer, version: '1'}}",
    );
    write_library(project.write("word", "# "));
    let (project, pool) = (project.with("GREETING", "hello"), "--remote-property OSFamily=linux");
    let run =
        project.build(&format!("app wheel size --push {pool}")).ran("lib app bulk size package wheel").omits("note");
    assert_eq!(run.stderr.matches("on a remote worker").count(), 6);
    assert!(service.relay.moved()[1] < 1_000_000 && !project.exists("out/bulk"));
    assert_eq!(project.sh("out/app/bin/app; cat out/size/*.py"), "42\n# hello\n9000000");
    assert!(project.sh("python3 -m zipfile -l out/wheel/*.whl").contains("answer/libanswer.so"));
    assert!(
        project
            .read("out/lib/lib/pkgconfig/answer.pc")
            .starts_with(&format!("prefix={}", project.path("out/lib").display()))
    );
    project.kiln("log lib").says("Building C object");

    project.build(&format!("app wheel {pool}")).ran("");
    project.write("word", "## ").build(&format!("size {pool}")).ran("size");
    assert!(service.relay.moved().iter().all(|&bytes| bytes < 1_000_000));
    let runner = fresh_runner(&project);
    runner.build(&format!("app {pool}")).ran("");
    assert_eq!(runner.sh("out/app/bin/app"), "42");
    runner.build("lib -n --remote-property OSFamily=other").says("is for the remote workers");
    runner.with("KILN_REMOTE_EXEC", "").build("lib").ran("lib").omits("on a remote worker");
}

#[test]
fn what_cannot_travel_stays_here() {
    let here = "test -e @ROOT@/worker";
    let (_service, project) = cluster(&format!(
        r#"nodes:
  secret: {{secrets: TOKEN, run: {here}}}
  always: {{cache: false, run: {here}}}
  asked: {{local: true, run: '{here}; echo local > $out/f'}}
  outside: {{inputs: ../worker, run: {here}}}
  there: {{deps: asked, run: 'if {here}; then exit 1; fi; cp out/asked/f $out'}}
  back: {{deps: there, local: true, run: cp out/there/f $out}}
  tied: {{run: 'printf "\0%s" $out > $out/f'}}"#
    ));
    project.with("TOKEN", "a-long-token").build("").says("runs again here");
    assert_eq!(
        (project.read("out/back/f"), project.read("out/tied/f")),
        ("local\n".to_owned(), format!("\0{}", project.path("out/tied").display()))
    );
}

fn is_sleeping(seconds: &str) -> bool {
    let is_it = |process: std::path::PathBuf| {
        std::fs::read(process.join("cmdline")).is_ok_and(|words| words == format!("sleep\0{seconds}\0").as_bytes())
    };
    kilnwork::disk::children("/proc".as_ref()).any(is_it)
}

#[test]
fn failures_timeouts_lost_connections_and_interrupts_end_as_they_should() {
    let [brief, long] = [2, 600].map(|seconds| format!("{seconds}.{}", std::process::id()));
    let (service, project) = cluster(&format!(
        "nodes:
  failing: {{run: 'seq 300000; echo the cause; exit 3'}}
  slow: {{timeout: 200ms, run: sleep 600}}
  cut: {{run: 'sleep {brief}; echo done > $out/f'}}
  stopped: {{run: 'sleep {long}; true'}}"
    ));
    project.fails("failing").says("the cause").says("status 3");
    assert!(project.kiln("log failing").stdout.contains("\n1234\n"));
    project.fails("slow").says("200ms");

    let build = project.start("build cut");
    eventually("the node to start", || is_sleeping(&brief).then_some(()));
    service.relay.cut();
    build.finish().exits(0).ran("cut").omits("note");
    assert_eq!(project.read("out/cut/f"), "done\n");

    let build = project.start("build stopped");
    eventually("the node to start", || is_sleeping(&long).then_some(()));
    build.signal(rustix::process::Signal::INT);
    build.finish().exits(130);
    eventually("the worker to stop it", || (!is_sleeping(&long)).then_some(()));
}

#[test]
fn tls_and_a_token_get_through_a_gateway() {
    let (service, project) = cluster("nodes: {a: {run: 'echo made > \"$out/f\"'}}");
    let certificate = services::certificate(&project);
    let gateway = services::nginx_with(
        &project,
        &format!(
            "ssl http2; {certificate}
            ssl_verify_client optional_no_ca; if ($ssl_client_verify = NONE) {{ return 403; }}
            location / {{ if ($http_authorization != 'Bearer the-right-token') {{ return 401; }} grpc_pass 127.0.0.1:{}; }}",
            service.relay.port
        ),
    );
    let project = project
        .with("KILN_REMOTE_CACHE", "")
        .with("KILN_REMOTE_EXEC", format!("grpcs://127.0.0.1:{}", gateway.relay.port));
    let token = "--remote-header 'authorization=Bearer the-right-token'";
    fresh_runner(&project).build(token).says("certificate").omits("on a remote worker");
    let project = project.with("SSL_CERT_FILE", "@ROOT@/certificate");
    fresh_runner(&project).build(token).says("refused the credentials");
    let project =
        project.with("KILN_REMOTE_CLIENT_CERT", "@ROOT@/certificate").with("KILN_REMOTE_CLIENT_KEY", "@ROOT@/key");
    fresh_runner(&project)
        .with("KILN_REMOTE_HEADER", "authorization=Bearer wrong")
        .build("")
        .says("refused the credentials");
    project.build(token).says("on a remote worker").omits("note");
    assert_eq!(project.read("out/a/f"), "made\n");
}
