# A TensorFlow op that computes through OpenVINO: from a git repository to a tested wheel.
cache: ../../cache
default: [wheel, check]

params:
  bridge_url: {default: ./bridge.git, help: The bridge's repository. ./make-repository makes this one}
  bridge_ref: {default: v1.0, help: "Its branch, tag or commit"}
  debug: {type: bool, default: false, help: Build the backend with debug information}

nodes:
  bridge-src:
    git: {url: "${{ bridge_url }}", ref: "${{ bridge_ref }}"}
  bridge:
    source: bridge-src
    patch: patches/*.patch

  tensorflow:
    venv: tensorflow-cpu==2.19.1
  tensorflow-config:
    description: TensorFlow's C++ ABI and folder, as TensorFlow itself reports them
    deps: tensorflow
    run: |
      python - <<'PYTHON'
      import os, pathlib, tensorflow as tf
      out = pathlib.Path(os.environ["out"])
      (out / "abi").write_text(str(tf.__cxx11_abi_flag__))
      (out / "folder").write_text(tf.sysconfig.get_lib())
      PYTHON

  openvino-python:
    # Without its dependencies, one of which is telemetry.
    venv: {packages: openvino==2025.4.1, no_deps: true}
  openvino:
    description: The headers, libraries and CMake files in OpenVINO's wheel
    run: cp -R ${{ out('openvino-python') }}/lib/python3*/site-packages/openvino/{cmake,include,libs} "$out"

  # Each half of the bridge gets only its own folder, so a patch to one does not rebuild the other.
  backend-src:
    copy: {from: bridge, files: backend/**}
  backend:
    source: backend-src
    deps: openvino
    cmake:
      options:
        CMAKE_BUILD_TYPE: ${{ 'Debug' if debug }}
        # Nothing runs in the build folder, and so the library is the same, bit for bit, from any checkout.
        CMAKE_BUILD_WITH_INSTALL_RPATH: ON
        CMAKE_INSTALL_RPATH_USE_LINK_PATH: OFF
        CMAKE_INSTALL_RPATH: $ORIGIN/../../openvino/libs

  op-src:
    copy: {from: bridge, files: op/**}
  op:
    source: op-src
    deps: [tensorflow, backend]
    bazel:
      targets: //:_ovtf_op.so
      flags:
        - --compilation_mode=opt
        - --cxxopt=-D_GLIBCXX_USE_CXX11_ABI=${{ read('tensorflow-config', 'abi') }}
        - --repo_env=TENSORFLOW_DIR=${{ read('tensorflow-config', 'folder') }}
        - --repo_env=BACKEND_DIR=${{ out('backend') }}
      outputs: _ovtf_op.so

  package:
    copy:
      - {from: bridge, files: python/**}
      - {from: op, files: _ovtf_op.so, to: ovtf, rpath: $ORIGIN}
      - {from: backend, files: lib/*.so, to: ovtf, rpath: $ORIGIN}
      # The CPU plugin is opened at run time, so no linker would miss it.
      - from: openvino
        files: [libs/libopenvino.so*, libs/libopenvino_intel_cpu_plugin.so, libs/libtbb*, libs/libhwloc*]
        to: ovtf
  wheel:
    source: package
    wheel: {name: ovtf, version: "1.0", requires: tensorflow-cpu==2.19.1, summary: TensorFlow ops that run on OpenVINO}

  installed:
    description: A fresh venv with TensorFlow and the wheel, and no OpenVINO of its own
    venv: {base: tensorflow, packages: wheel, no_deps: true}
  check:
    deps: installed
    inputs: check.py
    run: python -I -B check.py | tee "$out/result.txt"
