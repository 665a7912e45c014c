//! What kiln writes for other programs: the report in Chromium, the trace for Perfetto, and the schema in a validator.

use crate::harness::{Project, REPOSITORY, Run};
use serde_json::{Value, json};

const CHROMIUM: &str = "chromium --headless --no-sandbox --user-data-dir=@ROOT@/chromium --window-size=1280,800 \
    --no-first-run --no-proxy-server --host-resolver-rules='MAP * ~NOTFOUND' --disable-background-networking \
    --disable-component-update --disable-sync --disable-dev-shm-usage";

/// Runs after the page's own script, and leaves its answer where `--dump-dom` shows it.
const PROBE: &str = r#"<script>{
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).filter((element) => element.checkVisibility()).map((element) => element.textContent);
const facts = () => Object.fromEntries(all("dt").map((name) => [name.textContent, name.nextSibling.textContent]));
const click = (element) => element.dispatchEvent(new Event("click"));
const box = (name) => all("svg g").find((group) => group.lastChild.textContent.startsWith(`${name}:`));
let answer;
try { answer = (() => { BODY })(); } catch (error) { answer = error.stack; }
document.body.textContent = `ANSWER${JSON.stringify(answer).replace(/[<>&]/g, (sign) => `\\u00${sign.charCodeAt().toString(16)}`)}ANSWER`;
}</script>"#;

/// What a JavaScript function with this body returns in the last build's report. `address` follows the file's name.
fn in_browser(project: &Project, flags: &str, address: &str, body: &str) -> Value {
    project.kiln("report -o ../report.html").exits(0);
    project.write("../probed.html", &(project.read("../report.html") + &PROBE.replace("BODY", body)));
    let dom = project.sh(&format!("timeout 120 {CHROMIUM} {flags} --dump-dom 'file://@ROOT@/probed.html{address}'"));
    serde_json::from_str(dom.split("ANSWER").nth(1).unwrap())
        .unwrap_or_else(|error| panic!("the probe did not run ({error}): {dom}"))
}

/// In its last build `source` was cached, `library` ran, `tests` failed and `package` was skipped.
fn every_outcome() -> Project {
    let project = Project::new(
        "params: {n: 1}
nodes:
  source: {run: echo 1 > $out/f}
  library: {deps: source, description: The core, run: 'echo compiled; echo ${{ n }} > $out/f'}
  tests: {deps: library, run: 'echo one is wrong; echo > $out/f; [ ${{ n }} = 1 ]'}
  package: {deps: [source, tests], run: echo > $out/f}",
    );
    project.build("");
    project.edit("kiln.yaml", "n: 1", "n: 2").fails("").ran("library");
    project
}

#[test]
fn the_page_opens_on_the_failure_and_shows_any_node_that_is_chosen() {
    let body = "const shown = () => ({name: one('aside h2').textContent, log: texts('#log'), ...facts()});
        const first = shown();
        click(box('library'));
        const [second, address] = [shown(), location.hash];
        click(one('tr.skipped'));
        return {counts: texts('#counts span'), rows: texts('td:first-child'), first, second, address, third: shown()};";
    let seen = in_browser(&every_outcome(), "", "", body);
    assert_eq!(seen["counts"], json!(["1 ran", "1 cached", "1 failed", "1 skipped"]), "{seen}");
    assert_eq!(seen["rows"], json!(["tests", "library", "package", "source"]));
    let (failed, ran, skipped) = (&seen["first"], &seen["second"], &seen["third"]);
    assert_eq!((&failed["name"], &failed["log"]), (&json!("tests"), &json!(["one is wrong"])));
    assert!(failed["error"].as_str().unwrap().contains("status 1"), "{failed}");
    assert_eq!([&ran["about"], &ran["size"], &ran["needs"], &ran["needed by"]], ["The core", "2 B", "source", "tests"]);
    assert!(ran["reason"].is_string() && ran["time"].as_str().unwrap().ends_with("on the critical path"), "{ran}");
    assert_eq!(seen["address"], "#library");
    assert_eq!((&skipped["outcome"], &skipped["size"]), (&json!("skipped"), &Value::Null));
}

#[test]
fn no_edge_runs_behind_a_box() {
    let body = "const boxes = all('#graph rect');
        const points = (edge) => Array.from({length: 90}, (_, at) => edge.getPointAtLength(edge.getTotalLength() * (at + 5) / 100));
        const isHidden = (edge) => points(edge).some((point) => boxes.some((box) => box.isPointInFill(point)));
        return all('#graph path').map(isHidden);";
    assert_eq!(in_browser(&every_outcome(), "", "", body), json!([false, false, false, false]));
}

#[test]
fn the_page_follows_light_and_dark() {
    let project = every_outcome();
    let body = "const {backgroundColor, color} = getComputedStyle(document.body);
        return [backgroundColor, color].map((colour) => colour.match(/\\d+/)[0] > 128 ? 'light' : 'dark');";
    assert_eq!(in_browser(&project, "--blink-settings=preferredColorScheme=1", "", body), json!(["light", "dark"]));
    assert_eq!(in_browser(&project, "--blink-settings=preferredColorScheme=0", "", body), json!(["dark", "light"]));
}

#[test]
fn a_thousand_nodes_are_all_drawn_and_can_be_found() {
    let nodes = (0..1000).map(|at| {
        let needs = if at < 900 { String::new() } else { format!("n{}", at - 900) };
        format!("  n{at}: {{deps: [{needs}], run: echo log of {at}}}\n")
    });
    let project = Project::new(&format!("nodes:\n{}", nodes.collect::<String>()));
    project.build("");
    let body = "const counts = ['#graph g', '#timeline g', '#rows tr', '#graph path'].map((selector) => all(selector).length);
        const isClickable = all('#graph rect').every((box) => box.getBoundingClientRect().height >= 4);
        click(one('#zoom'));
        Object.assign(one('#search'), {value: 'N777'}).dispatchEvent(new Event('input'));
        return {counts, isClickable, names: new Set(texts('#graph text')).size, log: texts('#log'), found: texts('td:first-child')};";
    assert_eq!(
        in_browser(&project, "", "#n950", body),
        json!({"counts": [1000, 1000, 1000, 100], "isClickable": true, "names": 1000, "log": ["log of 950"], "found": ["n777"]})
    );
}

#[test]
fn markup_in_a_log_or_a_description_stays_text() {
    let text = "</script><img src=x onerror=alert(1)><!--<script>&amp; /*data*/ /*script*/";
    let project = Project::new(&format!("nodes: {{a: {{description: '{text}', inputs: text, run: cat text}}}}"));
    project.write("text", text).build("");
    let seen = in_browser(&project, "", "", "return [all('img').length, one('#log').textContent, facts().about];");
    assert_eq!(seen, json!([0, text, text]));
}

#[test]
fn the_trace_has_a_slice_for_each_run_and_a_track_for_each_slot() {
    // The two meet at a pipe, so they must overlap.
    let project = Project::new(
        "nodes:
  old: {run: 'true'}
  left: {deps: old, cache: false, run: 'read < @ROOT@/meeting; sleep 0.1'}
  right: {deps: old, cache: false, run: 'echo > @ROOT@/meeting'}
  last: {deps: [left, right], run: exit 1}",
    );
    project.gate("meeting");
    project.build("old");
    let build = project.fails("last -j 2");
    project.kiln("report --trace ../trace.json").exits(0);
    let trace: Value = serde_json::from_str(&project.read("../trace.json")).unwrap();
    let slices = trace["traceEvents"].as_array().unwrap();
    assert_eq!(slices.len(), 3, "{trace}");
    let [left, right, last] = ["left", "right", "last"].map(|name| {
        let slice = slices.iter().find(|slice| slice["name"] == name).unwrap();
        assert_eq!(slice["ph"], "X");
        assert_eq!(slice["args"]["status"], build.field(name, "status"));
        assert_eq!(slice["args"]["reason"], build.field(name, "reason"));
        let [track, began, took] = ["tid", "ts", "dur"].map(|field| slice[field].as_u64().unwrap());
        (track, began..began + took)
    });
    assert_eq!((left.0.min(right.0), left.0.max(right.0), last.0), (1, 2, 1));
    assert!(left.1.end - left.1.start >= 100_000, "times are in microseconds: {trace}");
    assert!(last.1.start >= left.1.end.max(right.1.end), "{trace}");
}

/// As an editor would: the files are read with YAML's own types, and held against `kiln schema`.
fn validate(project: &Project, files: &str) -> Run {
    let program = "import json, sys, jsonschema, yaml
schema = json.load(sys.stdin)
validator = jsonschema.validators.validator_for(schema)
validator.check_schema(schema)
for name in sys.argv[1:]:
    error = jsonschema.exceptions.best_match(validator(schema).iter_errors(yaml.safe_load(open(name))))
    print(f'refused {name}: {error.message}' if error else f'accepted {name}')";
    project.write("../validate.py", program);
    project.try_sh(&format!("kiln schema | /usr/bin/python3 ../validate.py {files}")).exits(0)
}

#[test]
fn the_schema_accepts_every_shipped_pipeline() {
    let project = Project::new("");
    project.remove("kiln.yaml").kiln("init").exits(0);
    validate(&project, &format!("kiln.yaml '{REPOSITORY}'/graphs/*/*.yaml"))
        .says("graphs/ovtf/kiln.yaml")
        .omits("refused");
}

#[test]
fn the_schema_refuses_what_kiln_refuses() {
    for wrong in [
        "{nodes: {a: {run: x}}, defualt: a}",
        "nodes: {a: {run: x, dpes: b}}",
        "nodes: {a: {git: {url: x, branch: y}}}",
        "nodes: {a: {git: {ref: y}}}",
        "nodes: {a: {run: {x: y}}}",
        "nodes: {a: {run: x, network: perhaps}}",
        "nodes: [a]",
    ] {
        let project = Project::new(wrong);
        project.kiln("check").exits(2);
        assert!(validate(&project, "kiln.yaml").stdout.starts_with("refused"), "the schema accepts {wrong}");
    }
}
