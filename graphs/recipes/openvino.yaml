# OpenVINO from source, as `openvino-built`.
params:
  enabled: {type: bool, default: true}
  patches: {default: [], help: "Patch files, or folders of them"}
  abi: {help: "The C++ ABI, 0 or 1"}
  openvino_url: {default: "https://github.com/openvinotoolkit/openvino", help: OpenVINO's repository}
  openvino_ref: {default: releases/2021/2, help: "Its branch, tag or commit"}
  target_arch: {default: native, help: The value for -march}
  debug_build: {type: bool, default: false, help: Build with debug information}
  verbose_build: {type: bool, default: false, help: Log every compiler command}

nodes:
  openvino-src:
    when: ${{ enabled }}
    git: {url: "${{ openvino_url }}", ref: "${{ openvino_ref }}", submodules: true}
  openvino-patched:
    when: ${{ enabled }}
    source: openvino-src
    patch: ${{ patches }}
  openvino-built:
    when: ${{ enabled }}
    source: openvino-patched
    # Its configure step downloads TBB, OpenCV and firmware.
    network: true
    env: {VERBOSE: "${{ 1 if verbose_build }}"}
    cmake:
      options:
        ENABLE_V10_SERIALIZE: ON
        ENABLE_VPU: ON
        ENABLE_TESTS: OFF
        ENABLE_SAMPLES: OFF
        ENABLE_FUNCTIONAL_TESTS: OFF
        ENABLE_GNA: OFF
        ENABLE_CPPLINT: OFF
        ENABLE_SPEECH_DEMO: FALSE
        NGRAPH_ONNX_IMPORT_ENABLE: OFF
        NGRAPH_TEST_UTIL_ENABLE: OFF
        NGRAPH_COMPONENT_PREFIX: deployment_tools/ngraph/
        NGRAPH_USE_CXX_ABI: ${{ abi }}
        CMAKE_CXX_FLAGS: -D_GLIBCXX_USE_CXX11_ABI=${{ abi }} -march=${{ target_arch }}
        CMAKE_INSTALL_RPATH: $ORIGIN
        CMAKE_BUILD_TYPE: ${{ 'Debug' if debug_build }}
