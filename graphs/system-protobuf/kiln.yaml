# One protobuf, and TensorFlow built against it, so that a process that also loads PyTorch has only one copy.
cache: ../../cache
default: tensorflow-built

params:
  tf_version: {default: 2.9.3}
  protobuf_version: {default: 3.9.2}

vars:
  tf: ${{ tf_version | version(2) }}

include:
  - {file: ../recipes/tensorflow-src.yaml, params: {tf_ref: "v${{ tf_version }}"}}
  - file: ../recipes/tensorflow.yaml
    params:
      source: tensorflow-prepared
      enabled: true
      deps: protobuf
      flags:
        - --define=PROTOBUF_INCLUDE_PATH=${{ out('protobuf') }}/include
        - [--action_env=LIBRARY_PATH, --host_action_env=LIBRARY_PATH, --host_action_env=LD_LIBRARY_PATH]

nodes:
  protobuf-src:
    git: {url: "https://github.com/protocolbuffers/protobuf.git", ref: "v${{ protobuf_version }}", submodules: true}
  protobuf:
    source: protobuf-src
    cmake:
      dir: ${{ 'cmake' if protobuf_version | version < [3, 21] }}
      options: {protobuf_BUILD_TESTS: OFF, BUILD_SHARED_LIBS: ON}
    # Its `bin` joins a dependant's PATH anyway, which is where TensorFlow looks for protoc.
    exports:
      TF_SYSTEM_LIBS: com_google_protobuf
      # Later versions would look for other system libraries there too.
      INCLUDEDIR: ${{ self ~ '/include' if tf <= [2, 3] }}
      LIBRARY_PATH: ${{ self }}/lib
      LD_LIBRARY_PATH: ${{ self }}/lib

  tensorflow-prepared:
    description: The edits that TensorFlow's build files need before they can use a system protobuf
    source: tensorflow-src
    run: |
      if ${{ tf >= [2, 3] }}; then
        sed -i 's/protodeps + well_known_proto_libs()/protodeps/' tensorflow/core/platform/default/build_config.bzl
      fi
      if ${{ tf in [[2, 4], [2, 5]] }}; then
        printf 'def protobuf_deps():\n    pass\n' > third_party/systemlibs/protobuf_deps.bzl
        sed -i '/systemlibs:protobuf.bzl"/{p; s/protobuf\.bzl/protobuf_deps.bzl/g}' tensorflow/workspace*.bzl
      fi
      cp -RT . "$out"
