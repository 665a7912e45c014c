//! Secrets and credentials reach no log, report, lock file or cache.

use crate::harness::Project;
use crate::python::publish;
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

/// Puts programs on `PATH` that note their arguments in `@ROOT@/arguments`, and then do their work.
fn note_arguments(project: &Project, programs: &[&str]) {
    for program in programs {
        let real = project.sh(&format!("command -v {program}"));
        let script = format!("#!/bin/sh\necho {program} \"$@\" >> @ROOT@/arguments\nexec {real} \"$@\"\n");
        project.write_program(&format!("../bin/{program}"), &script);
    }
}

#[track_caller]
fn assert_never_shown(project: &Project, node: &str, arguments: &str, secret: &str) {
    let explain = format!("explain {node}");
    for command in ["list", "graph", "check", "build -n", &explain] {
        project.kiln(&format!("{command} {arguments}")).exits(0).omits(secret);
        project.kiln(&format!("{command} --json {arguments}")).exits(0).omits(secret);
    }
    project.kiln("report").exits(0);
    assert_nowhere(project, secret);
}

#[test]
fn a_secret_is_masked_in_pieces_and_in_every_usual_encoding() {
    let project = Project::new(
        r#"nodes:
  n:
    secrets: [PEM, WORD, SETTINGS]
    run: |
      echo $PEM; echo "$PEM" | sed 's/^/tool: /'; printf '[%s]\n' $PEM $WORD; printf '%q\n' "$WORD" "$PEM"
      declare -p WORD; (set -x; : "$WORD" "$PEM")
      python3 -c 'import json, os, urllib.parse as u
      for s in os.environ["WORD"], os.environ["PEM"]: print(json.dumps(s), u.quote(s), u.quote_plus(s), repr(s))
      print(json.loads(os.environ["SETTINGS"])["private_key"])'
      for user in a ab abc; do echo "Basic $(printf %s "$user:$WORD" | base64)"; done
      echo "wrapped $(printf %s "$PEM" | base64 -w 30)."
      echo '-----BEGIN PRIVATE KEY----- of a service_account, type in'"#,
    )
    .with("PEM", "-----BEGIN PRIVATE KEY-----\r\nMadeUpLine1+a/b\r\nMadeUpLine2+c/d\r\n-----END PRIVATE KEY-----\r\n")
    .with("WORD", "MadeUpPass'in MadeUpWord\"é$&")
    .with("SETTINGS", "{\n  \"type\": \"service_account\",\n  \"private_key\": \"MadeUpKey1\\nMadeUpKey2\\n\"\n}");
    project.build("-v").omits("MadeUp");
    let log = project.read("out/.kiln/logs/n.log");
    let encoded: Vec<&str> =
        log.lines().filter(|line| line.starts_with("Basic") || line.starts_with("wrapped")).collect();
    assert!(encoded.len() == 4 && encoded.iter().all(|line| line.contains("***") && line.len() < 24), "{log}");
    assert!(log.ends_with("-----BEGIN PRIVATE KEY----- of a service_account, type in\n"), "{log}");
}

#[test]
fn a_param_that_becomes_a_credential_reaches_its_command_and_nothing_else() {
    let project = Project::new(
        r#"params: {token: {env: TOKEN}}
vars: {url: 'https://me:${{ token }}@host.invalid/x'}
nodes:
  bare: {run: 'echo https://me:${{ token }}@host.invalid/x | tee /dev/stderr | cksum > $out/f'}
  quoted: {run: 'echo "https://me:${{ token }}@host.invalid/x" | cksum > $out/f'}
  by_var: {run: 'echo ${{ url }} | cksum > $out/f', description: 'from ${{ url }}'}
  by_env: {env: {URL: '${{ url }}'}, exports: {FROM: '${{ url }}'}, run: 'echo "$URL" | cksum > $out/f'}
  exported: {deps: by_env, run: 'echo "$FROM" | cksum > $out/f'}
  document: {run: "cksum > $out/f <<'END'\nhttps://me:${{ token }}@host.invalid/x\nEND"}
  query: {run: 'echo "$HOME/x?a=1&access_token=${{ token }}"'}
  header: {run: 'echo Bearer ${{ token }}'}"#,
    );
    note_arguments(&project, &["bash"]);
    for (token, rotated) in [("MadeUp-0123", "MadeUp-4567"), ("MadeUp/it's#1 \"$x", "MadeUp/it's#2 \"$y")] {
        let project = project.with("TOKEN", token);
        project.build("--all -v").omits("MadeUp");
        let expected = project.sh("echo \"https://me:$TOKEN@host.invalid/x\" | cksum") + "\n";
        for node in ["bare", "quoted", "by_var", "by_env", "exported", "document"] {
            assert_eq!(project.read(&format!("out/{node}/f")), expected, "{node}");
        }
        project.remove("../arguments").remove("out").remove("../cache").build("");
        let plain = project.with("PATH", std::env::var("PATH").unwrap());
        assert_eq!(project.read("../arguments").lines().count(), 8);
        assert_never_shown(&plain, "bare", "", "MadeUp");
        let rerun = project.with("TOKEN", rotated).build("").with_status("ran");
        assert!(rerun.iter().all(|node| node == "query" && token.contains('#')), "{rerun:?}");
        project.remove("out").remove("../cache");
    }
}

#[test]
fn a_param_is_secret_by_its_variable_or_by_a_node_that_is_off() {
    let project = Project::new(
        "params: {key: {env: KEY}, pin: '', later: '', plain: {env: PLAIN}}\nnodes:
  n: {run: 'echo ${{ key }} ${{ plain }} https://me:${{ pin }}@host.invalid'}
  changed: {run: 'echo ${{ key | upper }}'}
  keeps: {when: '${{ plain == \"keep\" }}', run: 'echo ${{ key }} > $out/f'}
  deploy: {when: false, secrets: KEY, run: 'echo https://host.invalid?sig=${{ later }}'}",
    )
    .with("KEY", "madeupkey")
    .with("PLAIN", "visible");
    let defines = "-D pin=mup7x -D later=made-up-later";
    project.build(&format!("-v {defines}")).says("n | *** visible https://***@host.invalid");
    for secret in ["madeupkey", "MADEUPKEY", "mup7x", "made-up-later"] {
        assert_never_shown(&project, "n", defines, secret);
    }
    project.with("KEY", "anotherkey").build(defines).ran("changed");
    project.with("PLAIN", "keep").fails("keeps").says("holds a secret");
}

#[test]
fn values_that_only_look_like_credentials_keep_their_own_results() {
    let urls = [
        "https://host.invalid?mail=§@corp.invalid",
        "https://host.invalid:8443#§@corp.invalid",
        "https://§@host.invalid",
        "https://christopher-§@host.invalid",
        "postgres://§:made-up-password@host.invalid",
        "sqlserver://host.invalid:1433;user=§@corp.invalid",
        "https://host.invalid:80${{ \"/a/long/path/\" ~ who }}@v1",
        "docker://image:§@sha256:00",
        "https://host.invalid?token=§",
        "https://host.invalid?token=made-up-token&file=§",
        "https://host.invalid?page_token=continue-§",
    ];
    let nodes = urls.iter().enumerate().map(|(number, url)| {
        let url = url.replace('§', "${{ who }}");
        format!(
            "  env{number}: {{env: {{URL: '{url}'}}, run: 'echo \"$URL\" | cksum > $out/f'}}
  script{number}: {{run: 'echo \"{url}\" | cksum > $out/f'}}\n"
        )
    });
    let project = Project::new(&format!("params: {{who: ''}}\nnodes:\n{}", nodes.collect::<String>()));
    for who in ["one", "two", "alice", "carol"] {
        project.build(&format!("-D who={who}"));
        for (number, url) in urls.iter().enumerate() {
            let url = url.replace("${{ \"", "").replace("\" ~ who }}", "§").replace('§', who);
            let expected = project.sh(&format!("echo '{url}' | cksum")) + "\n";
            for node in ["env", "script"] {
                assert_eq!(project.read(&format!("out/{node}{number}/f")), expected, "{node}: {url}");
            }
        }
    }
}

#[test]
fn git_and_its_large_files_log_in_without_arguments() {
    let project = Project::new("params: {url: {env: URL}}\nnodes: {g: {git: {url: '${{ url }}', lfs: true}}}");
    project.sh("git init -q ../repo; cd ../repo; git lfs install --local; git lfs track f");
    crate::git::commit(&project, "repo", "content");
    project.sh("git -C ../repo update-server-info; git config --global credential.helper store");
    let (root, hash) = (project.root.clone(), project.sh("sha256sum ../repo/f | cut -c-64"));
    let server = Mock::start(move |request| {
        // `me:TOKEN`, and `TOKEN:`
        let logins = ["Basic bWU6bWFkZS11cC10b2tlbi0wMTIz", "Basic bWFkZS11cC10b2tlbi0wMTIzOg=="];
        let host = request.headers.lines().find_map(|line| line.strip_prefix("Host: ")).unwrap();
        let action = serde_json::json!({"download": {"href": format!("http://{host}/repo/f")}});
        let batch = serde_json::json!({"objects": [{"oid": hash, "size": 8, "actions": action}]});
        match request.target[1..].split('?').next().unwrap() {
            _ if !logins.iter().any(|login| request.headers.contains(login)) => Reply::Status(401),
            path if path.ends_with("/objects/batch") => Reply::Json(batch),
            path => std::fs::read(root.join(path)).map_or(Reply::Status(404), Reply::Body),
        }
    });
    for login in [format!("me:{}", TOKEN.replacen('-', "%2D", 1)), TOKEN.to_owned()] {
        // git's own trace has the arguments of all the programs that it starts in turn.
        let project = project.with("URL", format!("http://{login}@{}/repo/.git", server.address));
        project.remove("out").remove("../cache").with("GIT_TRACE", "@ROOT@/arguments").build("-v").omits("token-0123");
        assert_eq!(project.read("out/g/f"), "content\n");
        assert!(project.read("../arguments").contains("git-lfs fetch"));
        assert_never_shown(&project, "g", "", "token-0123");
    }
    project.write("../home/.git-credentials", &format!("http://me:{TOKEN}@{}\n", server.address));
    project.remove("out").remove("../cache").with("URL", format!("http://me@{}/repo/.git", server.address)).build("");
    assert_eq!(project.read("out/g/f"), "content\n");
}

#[test]
fn a_token_in_a_query_is_sent_and_is_no_part_of_the_pin() {
    let server = Mock::start(|request| match request.target.split_once("&private_token=made-up-") {
        Some((file, _)) => Reply::Body(file.into()),
        None => Reply::Status(403),
    });
    let url = format!("http://{}/f?v=1&private_token=", server.address);
    let project = Project::new(&format!("params: {{q: {{env: Q}}}}\nnodes: {{d: {{download: '{url}${{{{ q }}}}'}}}}"));
    project.with("Q", "wrong-token").fails("").says("403").omits("wrong-token");
    project.with("Q", TOKEN).build("");
    assert_eq!(project.read("out/d/f"), "/f?v=1");
    assert_never_shown(&project.with("Q", TOKEN), "d", "", TOKEN);
    project.with("Q", "made-up-other").build("--locked --offline").ran("");

    // Earlier releases wrote the token into the name, and a new pin for each token.
    let lock = project.read("kiln.lock").replace("***", TOKEN);
    project.write("kiln.lock", &format!("{lock}  {url}made-up-unused: '{}'\n", "f".repeat(64)));
    project.with("Q", TOKEN).build("--locked --offline").ran("");
}

#[test]
fn a_secret_in_a_path_is_hidden_and_still_tells_two_files_apart() {
    let server = Mock::start(|request| Reply::Body(request.target.len().to_string().into()));
    let project = Project::new(&format!(
        "params: {{key: {{env: KEY}}}}\nnodes:
  d: {{download: 'http://{}/${{{{ key }}}}/f'}}\n  n: {{secrets: KEY, run: 'true'}}",
        server.address
    ));
    for key in ["made-up-key", "made-up-key-too"] {
        project.with("KEY", key).build("");
        assert_eq!(project.read("out/d/f"), (key.len() + 3).to_string());
        assert_never_shown(&project.with("KEY", key), "d", "", "made-up-key");
    }
}

#[test]
fn pip_and_cmake_get_credentials_without_arguments() {
    let project = Project::new(
        "params: {base: {env: BASE}}\nnodes:
  py: {venv: ['leaf @ ${{ base }}/leaf-1.0-py3-none-any.whl']}
  c: {source: ./src, cmake: {install: false, options: {FROM: '${{ base }}'}}}",
    );
    publish(&project, "leaf", "1.0", "");
    let lists = "cmake_minimum_required(VERSION 3.16)\nproject(c NONE)\nstring(MD5 sum ${FROM})\n";
    project.write("src/CMakeLists.txt", &format!("{lists}file(WRITE ${{CMAKE_INSTALL_PREFIX}}/f ${{sum}})\n"));
    let index = project.path("../index");
    let server = Mock::start(move |request| match request.headers.contains("Basic bWU6bWFkZS11cC10b2tlbi0wMTIz") {
        true => std::fs::read(index.join(&request.target[1..])).map_or(Reply::Status(404), Reply::Body),
        false => Reply::Status(401),
    });
    let project = project.with("BASE", format!("http://me:{TOKEN}@{}", server.address)).with("PIP_NO_INDEX", "1");
    note_arguments(&project, &["cmake"]);
    project.build("-v").omits(TOKEN).says("-r /dev/stdin");
    assert_eq!(project.sh("out/py/bin/leaf"), "1.0");
    assert_eq!(project.read("out/c/f"), project.sh("printf %s $BASE | md5sum | cut -c-32"));
    assert!(!project.read("../arguments").contains(TOKEN) && !project.read("kiln.lock").contains(TOKEN));
}

#[test]
fn a_shortened_excerpt_shows_no_part_of_a_password() {
    let password = "MadeUp".repeat(40);
    let project = Project::new(&format!("nodes: {{a: {{git: {{url: 'https://me:{password}@host/x', bad: 1}}}}}}"));
    project.kiln("check").exits(2).says("bad").omits("MadeUp");
}

#[test]
fn a_container_engine_gets_credentials_without_arguments() {
    let project = Project::new(
        "params: {token: {env: TOKEN}}\nnodes:
  image: {source: ./context, image: {args: {URL: 'https://me:${{ token }}@host.invalid'}}}
  n: {container: localhost/base, run: 'echo https://me:${{ token }}@host.invalid | md5sum > $out/f'}",
    );
    project.write("context/Dockerfile", "FROM localhost/base\nARG URL\nRUN echo \"given $URL\"\n");
    let project = crate::containers::with_podman(project, "base", &[]).with("TOKEN", TOKEN);
    note_arguments(&project, &["podman"]);
    // An image's history holds its arguments.
    let run = project.fails("-k -v").says("given https://***@host.invalid").says("holds a secret").omits(TOKEN);
    assert_eq!(run.with_status("failed"), ["image"]);
    assert_eq!(project.read("out/n/f").trim(), project.sh("echo https://me:$TOKEN@host.invalid | md5sum"));
    let arguments = project.read("../arguments");
    assert!(arguments.contains("--build-arg=URL ") && !arguments.contains(TOKEN), "{arguments}");
}
