//! The shipped recipes, unchanged, with their URLs and packages pointed at `tests/stand-ins`.

use crate::containers::{import_base, with_podman};
use crate::harness::{Project, Run};
use crate::python::with_local_index;

/// A copy of `graphs/NAME`, with the stand-ins in `@ROOT@/stand-ins` and `@ROOT@/github.com` for GitHub.
fn graph(name: &str) -> Project {
    let project = Project::new("");
    project.copy_in("graphs/recipes", "../recipes");
    project.copy_in(&format!("graphs/{name}"), ".");
    project.copy_in("tests/stand-ins", "../stand-ins");
    project.copy_in("graphs/ovtf/bridge/op/third_party", "../stand-ins/tensorflow/third_party");
    project.sh("cd ../stand-ins; for folder in */; do cp abi.h options.cmake $folder; done");
    with_local_index(project).with(
        "KILN_MIRRORS",
        "https://github.com/=file://@ROOT@/github.com/ https://zenodo.org/=file://@ROOT@/zenodo.org/",
    )
}

/// Commits a stand-in as it is now, and serves it at this path of GitHub under these refs.
fn serve(project: &Project, stand_in: &str, path: &str, refs: &str) -> String {
    project.sh(&format!(
        "cd @ROOT@/stand-ins/{stand_in}; git init -q; git add -A 2>/dev/null; git commit -qm next
        for ref in {refs}; do git update-ref refs/$ref HEAD; done
        mkdir -p $(dirname @ROOT@/github.com/{path}); ln -sfn $PWD/.git @ROOT@/github.com/{path}; git rev-parse HEAD"
    ))
}

fn publish_index(project: &Project) {
    project
        .sh("cd @ROOT@/stand-ins/index; kiln build -q; mkdir @ROOT@/index; cp out/{small,large}-*/*.whl @ROOT@/index");
}

fn ngraph_tf() -> Project {
    let project = graph("ngraph-tf");
    publish_index(&project);
    serve(&project, "tensorflow", "tensorflow/tensorflow.git", "tags/v2.2.0");
    serve(&project, "ngraph-bridge", "tensorflow/ngraph-bridge.git", "heads/master");
    serve(&project, "ade", "opencv/ade.git", "heads/master");
    project.sh(
        "cd ../stand-ins/openvino; path=inference-engine/thirdparty/ade; git clone -q ../ade $path
        git config -f .gitmodules submodule.ade.path $path; git config -f .gitmodules submodule.ade.url https://github.com/opencv/ade.git",
    );
    serve(&project, "openvino", "openvinotoolkit/openvino", "heads/releases/2021/2");
    project.write("../zenodo.org/record/2535873/files/resnet50_v1.pb", "a model");
    project
}

/// What the installed wheel says that each part was built with.
fn flavours(project: &Project) -> String {
    project.read("out/import-check/versions.txt").split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Of the three nodes that take hours upstream, exactly these ran.
#[track_caller]
fn built(run: Run, expected: &str) {
    let heavy: Vec<String> = run
        .with_status("ran")
        .into_iter()
        .filter(|node| ["bridge", "openvino-built", "tensorflow-built"].contains(&node.as_str()))
        .collect();
    assert_eq!(heavy.join(" "), expected, "{}", run.stderr);
}

const PLAIN: &str = "-D target_arch=x86-64";
const AFTER_BRIDGE: &str = "package wheel installed import-check";

#[test]
fn ngraph_tf_from_source_reruns_only_what_a_change_reaches() {
    let project = ngraph_tf();
    let build = |arguments: &str| project.build(&format!("{PLAIN} {arguments}"));
    build("import-check wheel tests").omits("its result is not cached").omits("holds the project's path");
    assert_eq!(
        flavours(&project),
        "TensorFlow 2.2.0 abi1 plain bridge abi1 plain Release, openvino abi1 plain Release"
    );
    assert!(project.names("out/wheel")[0].starts_with("ngraph_tensorflow_bridge-0.22.0rc4-py3-none-linux_"));
    assert_eq!(project.names("out/tests"), ["gtest.xml", "pytest.xml", "resnet50.txt", "tensorflow.xml"]);
    build("import-check tests").ran("");
    let moved = project.second_checkout();
    moved.sh("cp -R @ROOT@/recipes ..");
    moved.build(&format!("{PLAIN} --offline --locked import-check tests")).ran("");

    let patch = |file: &str, old: &str, new: &str| format!("--- a/{file}\n+++ b/{file}\n@@ -1 +1 @@\n-{old}\n+{new}\n");
    project.write("patches/tensorflow/1.patch", &patch("VERSION", "2.2.0", "2.2.1"));
    let run = build("").ran("tensorflow-patched tensorflow-built tensorflow tensorflow-python tensorflow-abi bridge package installed import-check");
    assert!(
        run.field("tensorflow-built", "reason").ends_with("incremental")
            && flavours(&project).starts_with("TensorFlow 2.2.1 ")
    );
    project
        .remove("patches/tensorflow/1.patch")
        .write("patches/openvino/1.patch", &patch("inference-engine/plugins.xml", "<ie/>", "<ie></ie>"));
    build("").ran(&format!("openvino-patched openvino-built openvino bridge {AFTER_BRIDGE}"));
    project.remove("patches/openvino/1.patch");
    build("").ran("");

    build("-D use_grappler_optimizer=yes import-check tests")
        .says("bridge: cmake configure -DNGRAPH_TF_USE_GRAPPLER_OPTIMIZER changed from `NO` to `YES`");
    assert_eq!(project.read("out/tests/tensorflow.xml"), "ngraph_with_grappler");
    built(build("-D debug_build=yes"), "bridge openvino-built");
    assert!(flavours(&project).ends_with("plain Debug, openvino abi1 plain Debug"));
    built(build("-D disable_cpp_api=yes -D artifacts_dir=@ROOT@/artifacts"), "bridge");
    assert!(
        !project.exists("out/bridge/test/gtest_ngtf")
            && project.exists("../artifacts/lib/libtbb.so")
            && project.names("../artifacts").len() == 2
    );

    build("tensorflow openvino");
    project.sh("cp -R out/tensorflow-built ../tensorflow-folder; cp -R out/openvino-built ../openvino-folder");
    let before = project.tree("../openvino-folder");
    let folders =
        "-D use_tensorflow_from_location=../tensorflow-folder -D use_openvino_from_location=@ROOT@/openvino-folder";
    built(build(&format!("{folders} import-check tests --cache-dir ../fresh")), "bridge");
    assert!(project.tree("../openvino-folder") == before && project.exists("out/tests/gtest.xml"));
    project.kiln(&format!("build {folders} -D use_prebuilt_tensorflow=yes")).exits(2).says("exclude each other");
}

#[test]
fn ngraph_tf_with_tensorflow_from_pip_or_with_mkl_and_a_given_abi() {
    let project = ngraph_tf();
    built(
        project.build(&format!("{PLAIN} -D use_prebuilt_tensorflow=yes import-check tests")),
        "bridge openvino-built",
    );
    assert_eq!(
        flavours(&project),
        "TensorFlow 2.2.0 abi0 plain from tensorflow bridge abi0 plain Release, openvino abi0 plain Release"
    );
    assert!(!project.exists("out/tests/gtest.xml"));
    built(project.build(&format!("{PLAIN} -D use_prebuilt_tensorflow=yes -D use_intel_tensorflow=yes")), "bridge");
    assert!(flavours(&project).contains("from intel-tensorflow"));
    project
        .fails(&format!("{PLAIN} -D use_prebuilt_tensorflow=yes -D cxx11_abi=1"))
        .says("cxx11_abi is 1, but this TensorFlow has 0");

    let arguments = "-D cxx11_abi=0 -D use_intel_tensorflow=yes -D verbose_build=yes";
    assert!(!project.kiln(&format!("graph openvino {arguments}")).stdout.contains("tensorflow"));
    built(project.build(&format!("{arguments} import-check tensorflow")), "bridge openvino-built tensorflow-built");
    assert!(
        flavours(&project).contains(" mkl bridge abi0 ")
            && project.exists("out/tensorflow/artifacts/tensorflow/libiomp5.so")
    );
    for node in ["tensorflow-built", "openvino-built", "bridge"] {
        project.kiln(&format!("log {node}")).says("-march=native");
        project.kiln(&format!("explain {node} {arguments}")).says("the CPU's features");
    }
}

#[test]
fn mkl_containers_are_tagged_only_after_their_test() {
    let project = with_podman(graph("mkl-containers"), "tensorflow/tensorflow:devel", &[]);
    let commit = serve(&project, "tensorflow", "tensorflow/tensorflow.git", "heads/master tags/v2.2.0");
    project
        .write("../stand-ins/tensorflow/VERSION", "2.3.0-plain\n")
        .sh("git -C ../stand-ins/tensorflow checkout -q --detach");
    serve(&project, "tensorflow", "tensorflow/tensorflow.git", "pull/41/head");
    project.kiln("build").exits(2).says("error: no platform is chosen; set one of BUILD_AVX_CONTAINERS");

    let tags = || {
        project.sh("podman images --format '{{.Repository}}:{{.Tag}}' | { grep intel-mkl || true; } | cut -d: -f2 | sort | xargs")
    };
    let settings = |tag: &str| project.sh(&format!("podman run --rm intel-mkl/tensorflow:{tag} cat /settings"));
    let four = project
        .with("BUILD_AVX_CONTAINERS", "yes")
        .with("BUILD_CLX_CONTAINERS", "yes")
        .with("BUILD_PY2_CONTAINERS", "yes");
    assert_eq!(four.build("").with_status("ran").len(), 2 + 3 * 4);
    let all = "nightly-avx512-VNNI-devel-mkl nightly-avx512-VNNI-devel-mkl-py2 nightly-devel-mkl nightly-devel-mkl-py2";
    assert_eq!(
        (tags().as_str(), settings("nightly-avx512-VNNI-devel-mkl-py2").as_str()),
        (all, "2.2.0 icelake python")
    );
    project.sh("podman rmi $(cat out/image-*/id)");
    four.build("").ran("tag-sandybridge-py3 tag-sandybridge-py2 tag-icelake-py3 tag-icelake-py2");
    assert_eq!(tags(), all);

    let one = project.with("BUILD_AVX2_CONTAINERS", "yes");
    one.with("TF_DOCKER_BUILD_DEVEL_BRANCH", "41").fails("").says("MKL is not enabled in this image");
    assert_eq!(tags(), all);
    let switches = [
        ("BUILD_TF_V2_CONTAINERS", "no"),
        ("ENABLE_SECURE_BUILD", "yes"),
        ("BUILD_TF_BFLOAT16_CONTAINERS", "yes"),
        ("ENABLE_DNNL1", "yes"),
        ("IS_NIGHTLY", "yes"),
    ];
    let others = [
        ("ENABLE_HOROVOD", "yes"),
        ("HOROVOD_VERSION", "0.19"),
        ("BAZEL_VERSION", "3.1"),
        ("TF_DOCKER_BUILD_VERSION", "2.2"),
        ("TF_DOCKER_BUILD_DEVEL_BRANCH", "v2.2.0"),
    ];
    let loaded = switches.into_iter().chain(others).fold(one, |project, (name, value)| project.with(name, value));
    loaded.build("");
    assert_eq!(
        settings("2.2-avx2-devel-mkl"),
        "2.2.0 haswell python3 --disable-v2 --secure-build --enable-bfloat16 --enable-dnnl1 --nightly_flag 3.1 0.19"
    );
    loaded
        .with("TF_DOCKER_BUILD_DEVEL_BRANCH", commit)
        .with("BUILD_SKX_CONTAINERS", "yes")
        .build("")
        .ran("tensorflow-src image-skylake-py3 test-skylake-py3 tag-skylake-py3 tag-haswell-py3");
    assert!(tags().contains("2.2-avx512-devel-mkl"));
}

#[test]
fn mkl_dnn_with_each_switch() {
    let project = graph("mkl-dnn").with("LD_LIBRARY_PATH", "/the/callers");
    let commit = serve(&project, "mkl-dnn", "intel/mkl-dnn.git", "heads/master");
    project.sh(
        "name=mklml_lnx_2018.0.3.20180406; mkdir -p ../$name/{lib,include} ../github.com/intel/mkl-dnn/releases/download/v0.14; cd ../$name
        for library in iomp5 mklml_gnu mklml_intel; do
          echo \"int $library(void) { return 1; }\" | cc -shared -fPIC -xc - -Wl,-soname,lib$library.so -o lib/lib$library.so
        done
        echo 'int mklml_intel(void);' > include/mkl_cblas.h; cd ..; tar -czf github.com/intel/mkl-dnn/releases/download/v0.14/$name.tgz $name",
    );
    let build = |arguments: &str| project.build(&format!("-D mkl_dnn_ref={commit} {arguments}"));
    build("");
    assert_eq!(
        project.read("out/load/loaded.txt"),
        "loaded libmklml_intel.so\nloaded libmkldnn.so\ncompile with: -DINTEL_MKL -DEIGEN_USE_VML\n"
    );
    assert_eq!(
        project.names("out/libraries/lib").join(" "),
        "libiomp5.so libmkldnn.so libmkldnn.so.0 libmkldnn.so.0.14.0 libmklml_gnu.so libmklml_intel.so"
    );
    assert!(project.exists("out/headers/include/mkl/mkl_cblas.h") && project.exists("out/headers/include/mkldnn.h"));
    build("-D mkl_dnn=no").ran("libraries headers load");
    assert_eq!(
        project.read("out/load/loaded.txt"),
        "loaded libmklml_intel.so\ncompile with: -DINTEL_MKL -DEIGEN_USE_VML -DINTEL_MKL_ML\n"
    );
    build("-D mkl=no");
    assert_eq!(project.read("out/load/loaded.txt"), "compile with: no MKL\n");
    build("").ran("");
}

/// Debian's Maven repository with a small jar for each of the pom's dependencies, and the params that lead to it.
fn maven_repository(project: &Project) -> String {
    project.write(
        "../jars.py",
        r#"import pathlib, zipfile
def add(group, name, version, classifiers=("",)):
    folder = pathlib.Path("@ROOT@/m2", *group.split("."), name, version)
    folder.mkdir(parents=True, exist_ok=True)
    pom = f"<project><modelVersion>4.0.0</modelVersion><groupId>{group}</groupId><artifactId>{name}</artifactId><version>{version}</version></project>"
    (folder / f"{name}-{version}.pom").write_text(pom)
    for classifier in classifiers:
        with zipfile.ZipFile(folder / f"{name}-{version}{classifier}.jar", "w") as jar:
            for path in [f"has/{name}{classifier}", "reference.conf", "org/datanucleus/x", "META-INF/A.SF"]:
                jar.writestr(path, name + "\n")
add("org.bytedeco", "openblas-platform", "0.3.10-1.5.4")
add("ch.qos.logback", "logback-classic", "1.2.3")
for version, spark in [("1.0.0-SNAPSHOT", "1.0.0_spark_2-SNAPSHOT"), ("0.9.1", "0.9.1_spark_2")]:
    for backend in ["nd4j-native", "nd4j-cuda-9.2"]:
        add("org.nd4j", backend + "-platform", version)
        add("org.nd4j", backend, version, ["-linux-x86_64", "-windows-x86_64"])
    add("org.deeplearning4j", "deeplearning4j-core", version)
    add("org.deeplearning4j", "dl4j-spark-parameterserver_2.11", spark)
    add("org.datavec", "datavec-spark_2.11", spark)
    for part in "api local arrow camel excel geo hadoop jdbc perf".split():
        add("org.datavec", "datavec-" + part, version)"#,
    );
    project.sh("cp -Rs /usr/share/maven-repo ../m2; rm -rf ../m2/ch/qos; python3 ../jars.py");
    let version = |plugin: &str| {
        project.sh(&format!(
            "ls ../m2/org/apache/maven/plugins/maven-{plugin}-plugin | grep -E '^[0-9.]+$' | sort -V | tail -n 1"
        ))
    };
    let plugins =
        ["shade", "compiler", "jar", "resources", "surefire"].map(|plugin| format!("{plugin}={}", version(plugin)));
    format!("-D maven_flags=--offline,-Dmaven.repo.local=@ROOT@/m2 -D plugins={}", plugins.join(","))
}

fn in_jar(project: &Project) -> String {
    project.sh("python3 -m zipfile -l out/jar/*.jar | cut -d' ' -f1 | xargs")
}

#[test]
fn an_uber_jar_on_the_host_and_a_larger_one_serving_for_a_smaller() {
    let project = graph("uber-jar").with("KILN_CONTAINER_ENGINE", "no-such-engine");
    let maven = maven_repository(&project);
    let build = |project: &Project, arguments: &str| project.build(&format!("{maven} {arguments}"));
    project.kiln("build -D scala_version=2.10").exits(2).says("Spark 2 does not work with Scala 2.10");
    build(&project, "").omits("note");
    assert!(project.read("out/pom/pom.xml").contains("<version>${project.version}</version>"));
    assert_eq!(project.names("out/jar"), ["pydl4j-1.0.0-SNAPSHOT-bin.jar"]);
    let listing = in_jar(&project);
    assert!(
        listing.matches("has/").count() >= 17 && !listing.contains("datanucleus") && !listing.contains(".SF"),
        "{listing}"
    );
    build(&project, "").ran("");
    build(&project.second_checkout(), "").ran("");

    build(&project, "-D spark=no -D datavec=no")
        .ran("pom")
        .says("jar: took the cached result that was built with datavec, spark on");
    build(&project, "-D spark=no -D datavec=no -D dl4j_version=0.9.1 -D backend=gpu").ran("pom jar");
    let listing = in_jar(&project);
    assert!(listing.contains("nd4j-cuda-9.2-windows-x86_64") && !listing.contains("datavec"), "{listing}");
}

#[test]
fn an_uber_jar_in_a_container_where_an_engine_works() {
    let project = graph("uber-jar");
    let maven = maven_repository(&project);
    // No image with Maven can be pulled here, so the machine's Maven and Java are mounted into a small one.
    let java = project.sh("ls -d /etc/java-*-openjdk");
    let shared = ["/usr", "/etc/maven", "/etc/alternatives", "@ROOT@/m2"].into_iter().chain(java.lines());
    let volumes: Vec<String> = shared.map(|path| format!("{path}:{path}:ro")).collect();
    let project = with_podman(project, "unused", &volumes.iter().map(String::as_str).collect::<Vec<_>>());
    project.sh("ln -s usr/lib usr/lib64 ../base");
    import_base(&project, "maven:3.3.9-jdk-8");
    project.build(&format!("{maven} -D core=no"));
    project.kiln(&format!("explain jar {maven} -D core=no")).says("container image: maven:3.3.9-jdk-8");
    assert!(in_jar(&project).contains("has/datavec-api") && !in_jar(&project).contains("deeplearning4j-core"));
}

#[test]
fn tensorflow_on_a_system_protobuf_for_each_range_of_versions() {
    let project = graph("system-protobuf");
    publish_index(&project);
    serve(&project, "protobuf", "protocolbuffers/protobuf.git", "tags/v3.9.2");
    for version in ["2.9.3", "2.4.1", "2.3.0", "2.2.0"] {
        project.write("../stand-ins/tensorflow/VERSION", version);
        serve(&project, "tensorflow", "tensorflow/tensorflow.git", &format!("tags/v{version}"));
        let run = project.build(&format!("-D tf_version={version} tensorflow-built protobuf"));
        assert_eq!(run.with_status("ran").contains(&"protobuf".to_owned()), version == "2.9.3");
        let flavour = "import ctypes, sys; f = ctypes.CDLL(sys.argv[1]).tensorflow_flavour; f.restype = ctypes.c_char_p; print(f().decode())";
        let library = "out/tensorflow-built/artifacts/tensorflow/libtensorflow_framework.so.2";
        assert!(
            project
                .sh(&format!("LD_LIBRARY_PATH=out/protobuf/lib python3 -c '{flavour}' {library}"))
                .ends_with("protobuf 3.9.2")
        );
    }
}
