//! `graphs/ovtf` against a plain script with the same commands.

use crate::timing::{BAZEL, JOBS, Site, heading, locate, race as run};

/// What a person would write: one step after another, with the same tools and flags.
const SCRIPT: &str = r#"
mkdir plain; cd plain; top=$PWD
export PYTHONDONTWRITEBYTECODE=1
environment() { python3 -m venv --without-pip "$1"; }
install() { python3 -m pip --python "$1/bin/python" install --quiet --no-compile "${@:2}"; }
git clone --quiet --depth 1 --branch v1.0 "file://$top/../bridge.git" bridge 2>/dev/null
git -C bridge apply "$top"/../patches/*.patch
environment tensorflow; install tensorflow tensorflow-cpu==2.19.1
environment openvino-python; install openvino-python --no-deps openvino==2025.4.1
read -r abi folder < <(tensorflow/bin/python -c 'import tensorflow as tf; print(tf.__cxx11_abi_flag__, tf.sysconfig.get_lib())')
mkdir openvino; cp -R openvino-python/lib/python3*/site-packages/openvino/{cmake,include,libs} openvino
cmake -S bridge/backend -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$top/openvino" -DCMAKE_INSTALL_PREFIX="$top/backend"
cmake --build build; cmake --install build
echo "build -c opt --jobs=JOBS --cxxopt=-D_GLIBCXX_USE_CXX11_ABI=$abi --repo_env=TENSORFLOW_DIR=$folder --repo_env=BACKEND_DIR=$top/backend" > bridge/op/.bazelrc
(cd bridge/op; bazel --batch --output_base="$top/bazel" build //:_ovtf_op.so)
cp -R bridge/python package
cp --no-preserve=mode bridge/op/bazel-bin/_ovtf_op.so backend/lib/*.so openvino/libs/{libopenvino.so*,libopenvino_intel_cpu_plugin.so,libtbb*,libhwloc*} package/ovtf
patchelf --set-rpath '$ORIGIN' package/ovtf/{_ovtf_op,libovtf_backend}.so
mkdir package/ovtf-1.0.dist-info; cd package
printf 'Metadata-Version: 2.1\nName: ovtf\nVersion: 1.0\n' > ovtf-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: false\n' > ovtf-1.0.dist-info/WHEEL; touch ovtf-1.0.dist-info/RECORD
python3 -m zipfile -c ../ovtf-1.0-py3-none-any.whl *; cd ..
environment installed; echo "${folder%/*}" > "$(echo installed/lib/*/site-packages)/base.pth"
install installed --no-deps ovtf-1.0-py3-none-any.whl
installed/bin/python -I -B ../check.py
"#;

pub(crate) fn site() -> Site {
    let site = Site::new();
    site.sh(&format!("tar -C '{}/graphs/ovtf' --exclude=./out --exclude=./kiln.lock --exclude=./bridge.git -c . | tar -x; ./make-repository", env!("CARGO_MANIFEST_DIR")));
    site
}

pub(crate) fn race() {
    if ["bazel", "cmake", "ninja", "patchelf"].into_iter().any(|tool| locate(tool).is_none()) {
        return println!("Not measured: it needs Bazel, CMake, ninja and patchelf, which scripts/bench gets.");
    }
    let (site, build) = (site(), &format!("kiln build -j{JOBS}"));
    site.write("../plain.sh", SCRIPT.replace("JOBS", &JOBS.to_string()));
    let checked = |took, said: String| said.contains("it matches numpy").then_some(took).unwrap();
    // Fills pip's download cache for both.
    site.time("kiln fetch");
    heading();
    run(
        "`graphs/ovtf`, cold",
        3,
        &[
            ("kiln", Some(&|| checked(site.wipe("out ../cache").time(build), site.read("out/check/result.txt")))),
            (
                "a plain script",
                Some(&|| checked(site.wipe("plain").time("bash -euo pipefail ../plain.sh"), site.log())),
            ),
        ],
    );
    let op = Site::new();
    op.sh(&format!("cp -R '{}'/plain/bridge/op/{{.bazelrc,[A-Zdpt]*}} .", site.dir.display()));
    let bazel_build = &format!("{BAZEL} build //:_ovtf_op.so");
    op.time(bazel_build);
    run(
        "`graphs/ovtf`, no-op",
        21,
        &[
            ("kiln", Some(&|| site.time(build))),
            ("a warm Bazel server, on the op alone", Some(&|| op.time(bazel_build))),
        ],
    );
}
