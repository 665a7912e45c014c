# TensorFlow from source, as `tensorflow-built`. The result is laid out as ngraph-bridge's build_tf.py leaves it:
#   artifacts/tensorflow/   the wheel and the shared libraries
#   tensorflow/             what C++ code and tests need of the source and build trees
params:
  source: {help: The node that has the sources}
  tf_version: {help: "Their version, such as 2.2.0"}
  enabled: {type: bool, default: true}
  deps: {default: [], help: Nodes whose libraries and exports it is built against}
  flags: {default: [], help: More options for Bazel}
  python_version: {default: python3, help: "The interpreter: a program, or a version such as 3.8"}
  target_arch: {default: native, help: The value for -march}
  cxx11_abi: {default: "", choices: ["", 0, 1], help: The C++ ABI. By default the compiler's}
  use_intel_tensorflow: {type: bool, default: false, help: Use TensorFlow with MKL}
  verbose_build: {type: bool, default: false, help: Log every compiler command}

vars:
  major: ${{ (tf_version | version)[0] }}

nodes:
  python:
    venv:
      python: ${{ python_version }}
      no_deps: true
      packages: [psutil, six>=1.12.0, "numpy>=1.16.0,<1.19.0", wheel>=0.26, setuptools, mock, termcolor>=1.1.0,
                 keras_applications>=1.0.6, "keras_preprocessing>=1.1.1,<1.2", yapf==0.26.0]

  tensorflow-built:
    when: ${{ enabled }}
    source: ${{ source }}
    deps: [python, "${{ deps }}"]
    # Bazel downloads TensorFlow's dependencies, each pinned by its hash.
    network: true
    caches: [~/.cache/bazelisk, ~/.cache/bazel-downloads]
    env:
      PYTHON_BIN_PATH: ${{ out('python') }}/bin/python
      CC_OPT_FLAGS: -march=${{ target_arch }} -Wno-sign-compare
      # ./configure prompts for whatever is not set.
      TF_ENABLE_XLA: 0
      TF_NEED_OPENCL_SYCL: 0
      TF_NEED_COMPUTECPP: 0
      TF_NEED_ROCM: 0
      TF_NEED_MPI: 0
      TF_NEED_CUDA: 0
      TF_NEED_TENSORRT: 0
      TF_DOWNLOAD_CLANG: 0
      TF_SET_ANDROID_WORKSPACE: 0
    bazel:
      configure: |
        PYTHON_LIB_PATH=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))') ./configure
      targets:
        - //tensorflow/tools/pip_package:build_pip_package
        - //tensorflow:libtensorflow_cc.so.${{ major }}
        - //tensorflow/core/kernels:ops_testutil
      flags:
        - [--config=opt, --config=noaws, --config=nohdfs, --config=nonccl, "--config=v${{ major }}"]
        - --repository_cache=~/.cache/bazel-downloads
        - ${{ '--config=mkl' if use_intel_tensorflow }}
        - ${{ '--cxxopt=-D_GLIBCXX_USE_CXX11_ABI=' ~ cxx11_abi if cxx11_abi != '' }}
        - ${{ '--subcommands' if verbose_build }}
        - ${{ flags }}
      after: |
        artifacts=$out/artifacts/tensorflow
        mkdir -p "$artifacts" "$out/tensorflow"
        bazel-bin/tensorflow/tools/pip_package/build_pip_package "$artifacts"
        cp -L bazel-bin/tensorflow/libtensorflow_{cc,framework}.so.${{ major }} "$artifacts"
        if ${{ use_intel_tensorflow }}; then cp -L bazel-src/external/mkl_linux/lib/lib{iomp5,mklml_intel}.so "$artifacts"; fi
        {
          find tensorflow bazel-bin/tensorflow -name '*.runfiles' -prune -o -name '*.h' -print0
          printf '%s\0' tensorflow/python third_party bazel-bin/tensorflow/core/kernels/libops_testutil.so
        } | xargs -0 cp -RLu --parents --no-preserve=mode -t "$out/tensorflow"
        ln -sr "$artifacts"/libtensorflow_* "$out/tensorflow/bazel-bin/tensorflow"
        ln -s bazel-bin "$out/tensorflow/bazel-genfiles"
