//! `graphs/ovtf`, with the real TensorFlow and OpenVINO. It is the one test that needs a package index.

use crate::harness::Project;
use crate::services;

/// About how many bytes all records of the graph take, with their facts and the listings that `read()` needs.
const RECORDS: u64 = 200_000;

/// The graph, with its repository made, and pip set up as the caller has it.
pub(crate) fn project() -> Project {
    let mut project = Project::from_repository("graphs/ovtf");
    let is_for_pip = |name: &str| {
        name.starts_with("PIP_")
            || name.contains("CERT")
            || name.contains("CA_BUNDLE")
            || name.to_lowercase().ends_with("_proxy")
    };
    project.env.extend(std::env::vars().filter(|(name, _)| is_for_pip(name)).map(|(name, value)| (name, value.into())));
    project.env.insert("HOME".to_owned(), std::env::home_dir().unwrap().into());
    project.sh("./make-repository");
    project
}

#[test]
fn tensorflow_computes_through_openvino_and_nothing_is_done_twice() {
    let project = project();
    let notes = project.build("").says("needs libtensorflow_framework.so.2, which is not in the wheel").stderr;
    assert_eq!(notes.matches("note").count(), 1, "{notes}");
    assert!(
        project
            .read("out/check/result.txt")
            .starts_with("TensorFlow 2.19.1 computed relu(x @ w) through OpenVINO 2025.4.1: it matches numpy")
    );
    project.kiln("explain op").says("--cxxopt: -D_GLIBCXX_USE_CXX11_ABI=1");
    project.build("").ran("");

    let (backend, python) = ("patches/0001-keep-float32.patch", "patches/0002-report-version.patch");
    project
        .edit(python, "inside this package", "in this package")
        .build("")
        .ran("bridge backend-src op-src package wheel installed check");
    project.edit(python, "in this package", "inside this package").build("").ran("");
    project.edit(backend, "Compute in", "Keep to").build("").ran("bridge");
    project
        .edit(backend, "f32));", "f32), ov::hint::num_requests(1));")
        .build("wheel")
        .ran("bridge backend-src op-src backend op package wheel")
        .omits("; clean");
    project.edit(backend, ", ov::hint::num_requests(1)", "").build("").ran("");

    project.remove("out").build("wheel").ran("");
    assert_eq!(
        (project.names("out"), project.names("out/wheel")),
        (vec!["wheel".to_owned()], vec![format!("ovtf-1.0-py3-none-linux_{}.whl", std::env::consts::ARCH)])
    );

    let server = services::nginx(&project);
    server.project.build("--push").omits("note");
    server.relay.moved();
    let runner = services::fresh_runner(&server.project);
    runner.build("wheel").ran("").omits("note");
    let (wheel, [_, downloaded]) = (kilnwork::disk::size(&runner.path("out/wheel")), server.relay.moved());
    println!("downloaded {downloaded} bytes for a wheel of {wheel}");
    assert!(downloaded <= wheel + wheel / 10 + RECORDS);

    let moved = project.second_checkout();
    project.remove("../project");
    moved.build("--offline --locked installed check").ran("");
    assert!(moved.sh("out/installed/bin/python -I -B check.py").contains("it matches numpy"));
}
