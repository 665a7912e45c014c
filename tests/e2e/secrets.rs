//! Secrets and credentials reach no log, report, lock file or cache.

use crate::harness::Project;
use crate::servers::{Mock, Reply};

const TOKEN: &str = "made-up-token-0123";

/// Nothing but the test's own pipeline holds the token.
#[track_caller]
pub(crate) fn assert_nowhere(project: &Project, secret: &str) {
    assert_eq!(
        project
            .sh(&format!("grep -rlF -e {secret} @ROOT@ --exclude=kiln.yaml || true; find @ROOT@ -name '*{secret}*'")),
        ""
    );
}

#[test]
fn a_secret_is_masked_in_no_key_and_refused_in_a_result() {
    let project = Project::new(
        "nodes:
  prints: {secrets: TOKEN, run: 'printf %s ${TOKEN:0:5}; sleep 0.1; echo ${TOKEN:5} ${#TOKEN}'}
  blind: {run: 'echo ${TOKEN-unset} > $out/f'}
  writes: {secrets: TOKEN, run: 'echo $TOKEN > $out/f'}
  large: {secrets: TOKEN, run: '{ head -c 524280 /dev/zero; echo $TOKEN; } > $out/f'}
  links: {secrets: TOKEN, run: 'ln -s $TOKEN $out/f'}
  probes: {secrets: TOKEN, run: 'test ! -e /opt/$TOKEN'}
  deploys: {cache: false, run: 'echo $TOKEN; exit 1'}",
    );
    let with_token = project.with("TOKEN", TOKEN);
    let run =
        with_token.fails("-k -v prints blind writes large links probes deploys").omits(TOKEN).says("prints | *** 18");
    let run = run
        .says("writes: its output `f` holds a secret, so the result was refused")
        .says("it used a secret in a file's name");
    assert_eq!(run.with_status("failed"), ["deploys", "large", "links", "writes"]);
    assert_eq!(project.read("out/blind/f"), "unset\n");
    with_token.kiln("report").exits(0);
    assert_nowhere(&project, TOKEN);
    project.with("TOKEN", "another").build("prints").ran("");
}

#[test]
fn credentials_in_urls_are_used_and_kept_nowhere() {
    let project = Project::new(
        "params: {base: x, path: file}\nnodes:
  d: {download: '${{ base }}/${{ path }}'}
  g: {git: '${{ base }}/repo/.git'}
  r: {run: 'echo using ${{ base }}'}",
    );
    crate::git::commit(&project, "repo", "one");
    project.write("../file", "content").sh("git -C ../repo update-server-info");
    let root = project.root.clone();
    let server = Mock::start(move |request| match request.headers.contains("Basic bWU6bWFkZS11cC10b2tlbi0wMTIz") {
        true => std::fs::read(root.join(request.target[1..].split('?').next().unwrap()))
            .map_or(Reply::Status(404), Reply::Body),
        false => Reply::Status(401),
    });
    let base = |token: &str| format!("-v -D base=http://me:{token}@{}", server.address);
    project.fails(&format!("-k {} -D path=absent", base(TOKEN))).says("404").omits(TOKEN);
    project.build(&base(TOKEN)).omits(TOKEN);
    assert_eq!(project.read("out/d/file") + &project.read("out/g/f"), "contentone\n");
    for command in ["explain d", "explain r --json", "list", "list --json", "report", "build -n"] {
        project.kiln(&format!("{command} {}", base(TOKEN))).exits(0).omits(TOKEN);
    }
    assert_nowhere(&project, TOKEN);
    project.build(&base("changed-token")).ran("");
    project.fails(&format!("{} -k --force", base("changed-token"))).omits("changed-token");
    project
        .write("kiln.yaml", &format!("nodes: {{a: {{git: {{url: 'https://me:{TOKEN}@host/x', bad: 1}}}}}}"))
        .kiln("check")
        .exits(2)
        .omits(TOKEN);
}

#[test]
fn a_proxys_password_is_masked_and_refused() {
    let project = Project::new(
        "nodes:\n  a: {network: true, run: echo $https_proxy}\n  b: {network: true, run: echo $https_proxy > $out/f}",
    );
    let run = project.with("https_proxy", format!("http://me:{TOKEN}@127.0.0.1:9")).fails("-k -v").omits(TOKEN);
    assert_eq!(run.with_status("failed"), ["b"]);
    assert_nowhere(&project, TOKEN);
}
