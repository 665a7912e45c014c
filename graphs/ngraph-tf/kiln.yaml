# The ngraph-bridge wheel, with TensorFlow and OpenVINO beneath it. The params are build_ngtf.py's options.
cache: ../../cache
default: [wheel, import-check, artifacts]

params:
  tf_version: {default: v2.2.0, help: TensorFlow's tag}
  use_prebuilt_tensorflow: {type: bool, default: false, help: Install that version with pip}
  use_tensorflow_from_location: {default: "", help: Take TensorFlow from a folder that build_tf.py or this graph made}
  use_intel_tensorflow: {type: bool, default: false, help: Use TensorFlow with MKL}
  use_openvino_from_location: {default: "", help: Take OpenVINO from an install folder}
  use_grappler_optimizer: {type: bool, default: false, help: Build the bridge as a Grappler pass}
  disable_cpp_api: {type: bool, default: false, help: Leave out the C++ tests and examples}
  debug_build: {type: bool, default: false, help: Build OpenVINO and the bridge with debug information}
  verbose_build: {type: bool, default: false, help: Log every compiler command}
  target_arch: {default: native, help: The value for -march}
  artifacts_dir: {default: "", help: Also copy the wheel and the libraries to this folder}
  cxx11_abi: {default: "", choices: ["", 0, 1], help: "The C++ ABI. If it is given, OpenVINO need not wait for TensorFlow"}
  bridge_url: {default: "https://github.com/tensorflow/ngraph-bridge.git", help: The bridge's repository}
  bridge_ref: {default: master, help: "Its branch, tag or commit"}
  backend: {default: CPU, env: NGRAPH_TF_BACKEND, help: The device that the tests use}

checks:
  - require: ${{ not (use_prebuilt_tensorflow and use_tensorflow_from_location) }}
    message: use_prebuilt_tensorflow and use_tensorflow_from_location exclude each other

vars:
  from_pip: ${{ use_prebuilt_tensorflow }}
  from_source: ${{ not from_pip and not use_tensorflow_from_location }}
  tf_artifacts: ${{ out('tensorflow') }}/artifacts/tensorflow
  has_cpp: ${{ not from_pip and not disable_cpp_api }}
  abi: ${{ cxx11_abi if cxx11_abi != '' else read('tensorflow-abi', 'flag') }}

include:
  - {file: ../recipes/tensorflow-src.yaml, params: {tf_ref: "${{ tf_version }}"}}
  - file: ../recipes/tensorflow.yaml
    params: {source: tensorflow-patched, enabled: "${{ from_source }}", deps: [], flags: []}
  - file: ../recipes/openvino.yaml
    params: {enabled: "${{ not use_openvino_from_location }}", patches: patches/openvino}
  - tests.yaml

nodes:
  tensorflow-patched:
    source: tensorflow-src
    patch: patches/tensorflow
  tensorflow-folder:
    when: ${{ use_tensorflow_from_location != '' }}
    dir: ${{ use_tensorflow_from_location }}
  tensorflow:
    when: ${{ not from_pip }}
    alias: ${{ 'tensorflow-built' if from_source else 'tensorflow-folder' }}
  tensorflow-python:
    venv:
      base: python
      packages: ${{ ('intel-' if use_intel_tensorflow else '') ~ 'tensorflow==' ~ tf_version if from_pip else tf_artifacts }}
  tensorflow-abi:
    deps: tensorflow-python
    run: |
      python -c 'import tensorflow as tf; print(tf.__cxx11_abi_flag__)' > "$out/flag"
      [[ -z ${{ cxx11_abi }} || ${{ cxx11_abi }} == $(<"$out/flag") ]] ||
        { echo "error: cxx11_abi is ${{ cxx11_abi }}, but this TensorFlow has $(<"$out/flag")"; exit 1; }

  openvino-folder:
    when: ${{ use_openvino_from_location != '' }}
    dir: ${{ use_openvino_from_location }}
  openvino:
    alias: ${{ 'openvino-folder' if use_openvino_from_location else 'openvino-built' }}

  bridge-src:
    git: {url: "${{ bridge_url }}", ref: "${{ bridge_ref }}"}
  bridge-patched:
    source: bridge-src
    patch: patches/bridge
  bridge:
    source: bridge-patched
    # It asks the `python` on PATH about TensorFlow, and clones abseil and googletest.
    deps: [tensorflow-python, tensorflow-abi, openvino]
    network: true
    env: {VERBOSE: "${{ 1 if verbose_build }}"}
    cmake:
      generator: Unix Makefiles
      options:
        NGRAPH_TF_INSTALL_PREFIX: ${{ self }}
        OPENVINO_ARTIFACTS_DIR: ${{ out('openvino') }}
        TF_SRC_DIR: ${{ out('tensorflow') ~ '/tensorflow' if has_cpp or use_tensorflow_from_location }}
        UNIT_TEST_ENABLE: ON
        UNIT_TEST_TF_CC_DIR: ${{ tf_artifacts if has_cpp }}
        NGRAPH_TF_USE_GRAPPLER_OPTIMIZER: ${{ 'YES' if use_grappler_optimizer else 'NO' }}
        CMAKE_CXX_FLAGS: -march=${{ target_arch }}
        CMAKE_BUILD_TYPE: ${{ 'Debug' if debug_build }}
      # Its install step stages a Python package and packs it. The package and the version are what is kept.
      after: |
        cp -R python/ngraph_bridge "$out"
        basename python/dist/ngraph_tensorflow_bridge-*.whl | cut -d- -f2 > "$out/version"

  package:
    copy:
      - {from: bridge, files: [ngraph_bridge, "!ngraph_bridge/lib*.so*", "!ngraph_bridge/plugins.xml"]}
      - {from: bridge, files: lib/libngraph_bridge.so, to: ngraph_bridge, rpath: [$ORIGIN, $ORIGIN/../tensorflow]}
      - from: openvino
        files:
          - deployment_tools/inference_engine/lib/intel64/*
          - deployment_tools/inference_engine/external/tbb/lib/*
          - deployment_tools/ngraph/lib/*
        to: ngraph_bridge
        rpath: $ORIGIN
  wheel:
    source: package
    wheel: {name: ngraph_tensorflow_bridge, version: "${{ read('bridge', 'version') }}"}

  installed:
    venv: {base: tensorflow-python, packages: [wheel, pytest]}
  import-check:
    deps: installed
    run: |
      python -I -B - <<'PYTHON' | tee "$out/versions.txt"
      import tensorflow, ngraph_bridge
      assert ngraph_bridge.is_grappler_enabled() == ${{ 'True' if use_grappler_optimizer else 'False' }}
      print("TensorFlow", tensorflow.__version__, "\n", ngraph_bridge.__version__)
      PYTHON

  artifacts:
    when: ${{ artifacts_dir != '' }}
    deps: import-check
    cache: false
    run: |
      mkdir -p ${{ artifacts_dir }}/lib
      cp ${{ out('wheel') }}/*.whl ${{ artifacts_dir }}
      cp -R ${{ out('package') }}/ngraph_bridge/lib* ${{ artifacts_dir }}/lib
