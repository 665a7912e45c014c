//! What a pipeline's text means: scalars, expressions, params, matrices and includes.

use crate::harness::Project;

#[test]
fn scalars_keep_their_text() {
    let project = Project::new(
        "params: {p: 3.10}\nvars: {v: 010}\nnodes:
  a:
    matrix: {m: [3.10, 1e3]}
    env: {A: 1234567890123456789012345678901234567890, B: OFF, C: no, D: null, E: ~, F: 0x10, G: True, H: }
    run: echo ${{ p }} ${{ v }} ${{ m }} $A $B $C $D \"$E\" $F $G \"[$H]\" > $out/f",
    );
    project.build("").ran("a-3.10 a-1e3");
    assert_eq!(
        project.read("out/a-1e3/f"),
        "3.10 010 1e3 1234567890123456789012345678901234567890 OFF no null ~ 0x10 True []\n"
    );
}

#[test]
fn a_bom_and_crlf_give_the_same_keys() {
    let pipeline = "nodes:\n  a:\n    run: |\n      echo one > $out/f\n      echo two >> $out/f\n";
    let project = Project::new(&format!("\u{feff}{}", pipeline.replace('\n', "\r\n")));
    project.build("");
    assert_eq!(project.read("out/a/f"), "one\ntwo\n");
    project.write("kiln.yaml", pipeline).build("").ran("");
}

#[test]
fn anchors_merge_and_own_keys_win() {
    let project = Project::new(
        "x-base: &base {env: {A: base}, run: echo $A > $out/f}\nnodes:\n  a: {<<: *base}\n  b: {<<: *base, env: {A: own}}",
    );
    project.build("");
    assert_eq!(project.read("out/a/f") + &project.read("out/b/f"), "base\nown\n");
}

#[test]
fn shell_syntax_stays_and_values_stay_text() {
    let project = Project::new(
        r#"params: {p: x, words: [a b, c]}
nodes:
  a:
    run: |
      list=(1 2); x=y
      printf '%s\n' ${#list[@]} ${x} '$ORIGIN {{ }}' ${{ p }} "<${{ p }}>" '<${{ p }}>' ${{ words }} ${{ 'v' if false }} ${{ '${{' }} > $out/f
      cat >> $out/f <<END
      ${{ p }}
      END"#,
    );
    let value = "$(touch @ROOT@/ran) 'a'  \"b\" `c` \\ *";
    project.build(&format!("-D {}", shlex::try_quote(&format!("p={value}")).unwrap()));
    let value = project.fill(value);
    assert_eq!(
        project.read("out/a/f"),
        format!("2\ny\n$ORIGIN {{{{ }}}}\n{value}\n<{value}>\n<{value}>\na b\nc\n${{{{\n{value}\n")
    );
    assert!(!project.exists("../ran"));
}

#[test]
fn what_yields_nothing_is_dropped_and_an_unreached_result_is_no_dependency() {
    let project = Project::new(
        "params: {on: {type: bool, default: off}}\ndefault: a\nnodes:
  b: {run: echo b > $out/f}
  a:
    deps: [\"${{ 'b' if on }}\"]
    env:
      GONE: ${{ 'here' if on }}
      LONGER: a${{ 'b' if on }}c
      DIR: ${{ out('b') if on else 'none' }}
    run: echo ${GONE-unset} $LONGER ${DIR##*/} ${{ on }} ${{ host.os }} > ${{ self }}/f",
    );
    project.build("").ran("a");
    assert_eq!(project.read("out/a/f"), "unset ac none false linux\n");
    project.build("-D on=YES").ran("a b");
    assert_eq!(project.read("out/a/f"), "here abc b true linux\n");
}

#[test]
fn read_puts_only_the_text_in_the_key() {
    let project = Project::new(
        "vars: {flag: \"${{ read('probe', 'flag') }}\"}\nnodes:
  probe: {inputs: [flag, other], run: cp flag other $out}
  user:
    run: echo ${{ flag }} ${{ 'new' if flag == '1' else 'old' }} ${{ flag | int + 1 }} > $out/f",
    );
    project.write("flag", " 1\n").write("other", "x").build("").ran("probe user");
    assert_eq!(project.read("out/user/f"), "1 new 2\n");
    project.write("other", "y").build("").ran("probe");
    project.write("flag", "0").build("").ran("probe user");
    assert_eq!(project.read("out/user/f"), "0 old 1\n");
    project.edit("kiln.yaml", "if flag == '1'", "if flag").kiln("build").exits(2).says("would count as true");
    project.edit("kiln.yaml", "'probe', 'flag'", "'probe', 'flags'").fails("").says("did you mean `flag`?");
}

#[test]
fn params_come_from_the_command_line_then_the_environment_then_the_default() {
    let project = Project::new(
        "params:
  arch: {default: haswell, choices: [native, haswell, skylake], env: TARGET_ARCH}
  count: {type: int, default: 2}
checks: [{require: \"${{ count < 5 }}\", message: \"${{ count }} is too many\"}]
nodes: {a: {run: \"echo ${{ arch }} ${{ count * 2 }} > $out/f\"}}",
    );
    let built = |project: &Project, arguments| (project.build(arguments), project.read("out/a/f")).1;
    assert_eq!(built(&project, ""), "haswell 4\n");
    assert_eq!(built(&project.with("TARGET_ARCH", "native"), ""), "native 4\n");
    assert_eq!(built(&project.with("TARGET_ARCH", "native"), "-D arch=skylake -D count=3"), "skylake 6\n");
    project
        .with("TARGET_ARCH", "skylak")
        .kiln("build")
        .exits(2)
        .says("$TARGET_ARCH: the param `arch` cannot be `skylak`");
    project.kiln("build -D count=7").exits(2).says("error: 7 is too many").says("kiln.yaml:4");
    project.kiln("list -D count=7").exits(0).says("count  7");
}

#[test]
fn a_matrix_name_means_the_matching_instance_or_all() {
    let project = Project::new(
        "params: {systems: [a, b]}\nnodes:
  lib:
    matrix: {system: '${{ systems }}'}
    run: echo ${{ system }} > $out/f
  app:
    matrix: {system: '${{ systems }}', python: [2, 3]}
    when: ${{ python == '3' or system == 'a' }}
    run: echo $(cat ${{ out('lib') }}/f) ${{ python }} > $out/f
  never: {when: no, run: exit 1}
  all: {deps: [app, never], run: 'cat out/app-*-[23]/f > $out/f || cat out/app-a-2/f'}",
    );
    project.build("app").ran("lib-a lib-b app-a-2 app-a-3 app-b-3");
    assert_eq!(project.read("out/app-b-3/f"), "b 3\n");
    project.build("app-c-3 -D systems=a,c").ran("lib-c app-c-3");
    assert_eq!(project.kiln("graph all --json").json()["nodes"].as_array().unwrap().len(), 6);
    project.kiln("build never").exits(2).says("is off with these params");
}

#[test]
fn an_include_takes_params_and_can_be_used_twice() {
    let project = Project::new(
        "params: {shared: s}\nenv: {TOP: top}\ninclude:
  - {file: recipes/lib.yaml, prefix: one-, params: {name: \"${{ read('source', 'f') }}\"}}
  - {file: recipes/lib.yaml, prefix: two-}
nodes: {source: {run: echo read > $out/f}}",
    );
    project.write(
        "recipes/lib.yaml",
        "params: {name: default, shared: unused}\nvars: {loud: '${{ name | upper }}'}\nnodes:
  base: {run: 'echo ${{ loud }} ${{ shared }} $TOP > $out/f'}
  lib: {copy: base}",
    );
    project.build("").ran("source one-base one-lib two-base two-lib");
    assert_eq!(project.read("out/one-lib/f") + &project.read("out/two-lib/f"), "READ s top\nDEFAULT s top\n");
    project.build("-D name=set").ran("two-base two-lib");
    project.edit("recipes/lib.yaml", "copy: base", "copy: bass").kiln("check").exits(2).says("recipes/lib.yaml:5:15");
}

#[test]
fn an_alias_brings_its_target_and_that_ones_exports() {
    let project = Project::new(
        "params: {prebuilt: {type: bool, default: no}}\ndefault: user\nnodes:
  built:
    run: mkdir $out/bin; printf '#!/bin/sh\\necho built' > $out/bin/tool; chmod +x $out/bin/tool
    exports: {FLAVOUR: source, PYTHONPATH: '${{ self }}/py'}
  binary: {dir: vendor, exports: {FLAVOUR: binary, PYTHONPATH: /vendor}}
  tool: {alias: \"${{ 'binary' if prebuilt else 'built' }}\"}
  user:
    deps: tool
    env: {PYTHONPATH: /own}
    run: echo $(tool) $(${{ out('tool') }}/bin/tool) $FLAVOUR ${PYTHONPATH/$PWD/} > $out/f",
    );
    project.write_program("vendor/bin/tool", "#!/bin/sh\necho vendor").build("").ran("built tool user");
    assert_eq!(project.read("out/user/f"), "built built source /own:/out/built/py\n");
    project.build("-D prebuilt=1").ran("binary tool user");
    assert_eq!(project.read("out/user/f"), "vendor vendor binary /own:/vendor\n");
    project.remove("out").build("tool").ran("");
    assert_eq!(project.sh("readlink out/tool; out/tool/bin/tool"), "built\nbuilt");
    project.edit("kiln.yaml", "FLAVOUR: source", "FLAVOUR: changed").build("").ran("tool user");
}

#[test]
fn templates_have_conditions_and_loops_and_leave_other_dollars_alone() {
    let project = Project::new(
        "params: {items: [a, b], unused: x, on: {type: bool, default: yes}}\nnodes:\n  t: {template: [pom.xml.in, {to: sub/v, text: '${{ self }}'}]}",
    );
    let template = "\u{feff}<v>${project.version} ${#x} {{ y }}</v>\r\n${% for item in items %}\r\n<i>${{ item }}</i>\r\n${% endfor %}\r\n${% if on %}\r\n${{ on }}\r\n${% endif %}\r\n";
    project.write("pom.xml.in", template).build("");
    assert_eq!(project.read("out/t/pom.xml"), "<v>${project.version} ${#x} {{ y }}</v>\n<i>a</i>\n<i>b</i>\ntrue\n");
    project.build("-D unused=y").ran("");
    let moved = project.second_checkout();
    moved.build("").ran("");
    assert_eq!(moved.read("out/t/sub/v"), moved.path("out/t").to_str().unwrap());
    project.edit("pom.xml.in", "item }}", "item }}!").build("").ran("t");
    project
        .edit("pom.xml.in", "{{ on }}", "{{ onn }}")
        .kiln("check")
        .exits(2)
        .says("pom.xml.in:6: unknown name `onn`; did you mean `on`?");
}

#[test]
fn which_and_the_environment_are_looked_at_again_for_a_saved_graph() {
    let project = Project::new("nodes: {a: {run: \"echo ${{ 'yes' if which('rare-tool') else 'no' }} > $out/f\"}}");
    project.build("");
    project.write_program("../bin/rare-tool", "").build("").ran("a");
    assert_eq!(project.read("out/a/f"), "yes\n");
}

#[test]
fn a_result_with_more_switches_on_serves_only_if_all_else_matches() {
    let project = Project::new(
        "params: {version: 1, x: {type: bool, default: no}, y: {type: bool, default: no}}\nnodes:
  list: {template: {to: f, text: '${{ version }} ${{ x }} ${{ y }}'}}
  jar: {source: list, accept_more: [x, y], run: cp f $out}",
    );
    project.build("-D x=1").ran("list jar");
    project.build("").ran("list").says("jar: took the cached result that was built with x on");
    assert_eq!(project.read("out/jar/f"), "1 true false");
    project.build("-D version=2").ran("list jar");
    project.build("-D y=1").ran("list jar");
    project.build("--force").ran("jar");
    project.build("").ran("").omits("took");
    assert_eq!(project.read("out/jar/f"), "1 false false");
}

#[test]
fn a_bare_build_never_deploys() {
    let project =
        Project::new("nodes:\n  a: {run: 'true'}\n  deploy: {deps: a, cache: false, run: touch @ROOT@/deployed}");
    project.build("").ran("a");
    assert!(!project.exists("../deployed"));
    project.build("deploy").ran("deploy");
    project.build("deploy").ran("deploy").says("deploy: it has `cache: false`");
}

#[test]
fn a_block_in_inline_text_is_refused() {
    let project = Project::new("nodes: {t: {template: {text: '${% if true %}y${% endif %}', to: t}}}");
    project.kiln("check").exits(2).says("only in a template that is a `file`");
}
