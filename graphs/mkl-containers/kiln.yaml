# TensorFlow development images with MKL, for each platform and Python. The variables are build-dev-container.sh's.
cache: ../../cache
default: tag

x-switch: &switch {type: bool, default: no}
params:
  ref: {default: master, env: TF_DOCKER_BUILD_DEVEL_BRANCH, help: "TensorFlow's branch, tag or commit, or a pull request's number"}
  avx: {<<: *switch, env: BUILD_AVX_CONTAINERS, help: Build for sandybridge}
  avx2: {<<: *switch, env: BUILD_AVX2_CONTAINERS, help: Build for haswell}
  skx: {<<: *switch, env: BUILD_SKX_CONTAINERS, help: Build for skylake}
  clx: {<<: *switch, env: BUILD_CLX_CONTAINERS, help: Build for icelake}
  py2: {<<: *switch, env: BUILD_PY2_CONTAINERS, help: Build for Python 2 too}
  v2: {type: bool, default: yes, env: BUILD_TF_V2_CONTAINERS}
  bfloat16: {<<: *switch, env: BUILD_TF_BFLOAT16_CONTAINERS}
  secure: {<<: *switch, env: ENABLE_SECURE_BUILD}
  dnnl1: {<<: *switch, env: ENABLE_DNNL1}
  nightly: {<<: *switch, env: IS_NIGHTLY}
  horovod: {<<: *switch, env: ENABLE_HOROVOD}
  horovod_version: {default: "", env: HOROVOD_VERSION}
  openmpi_version: {default: "", env: OPENMPI_VERSION}
  openmpi_url: {default: "", env: OPENMPI_DOWNLOAD_URL}
  bazel_version: {default: "", env: BAZEL_VERSION}
  root_container: {default: tensorflow/tensorflow, env: ROOT_CONTAINER}
  root_container_tag: {default: devel, env: ROOT_CONTAINER_TAG}
  image_name: {default: intel-mkl/tensorflow, env: TF_DOCKER_BUILD_IMAGE_NAME}
  image_version: {default: nightly, env: TF_DOCKER_BUILD_VERSION}

vars:
  platforms: ["${{ 'sandybridge' if avx }}", "${{ 'haswell' if avx2 }}", "${{ 'skylake' if skx }}", "${{ 'icelake' if clx }}"]
  suffixes: {sandybridge: "", haswell: -avx2, skylake: -avx512, icelake: -avx512-VNNI}
  interpreter: ${{ 'python3' if python == 'py3' else 'python' }}

checks:
  - require: ${{ platforms | length > 0 }}
    message: no platform is chosen; set one of BUILD_AVX_CONTAINERS, BUILD_AVX2_CONTAINERS, BUILD_SKX_CONTAINERS or BUILD_CLX_CONTAINERS to yes

include: {file: ../recipes/tensorflow-src.yaml, params: {tf_ref: "${{ ref }}", tf_history: "${{ true }}"}}

x-each: &each
  platform: ${{ platforms }}
  python: [py3, "${{ 'py2' if py2 }}"]

nodes:
  context:
    copy:
      - {from: tensorflow-src, to: tensorflow}
      - {from: tensorflow-src, files: tensorflow/tools/ci_build/linux/mkl/*}

  image:
    matrix: *each
    source: context
    network: true
    image:
      file: Dockerfile.devel-mkl
      args:
        ROOT_CONTAINER: ${{ root_container }}
        ROOT_CONTAINER_TAG: ${{ root_container_tag }}
        TARGET_PLATFORM: ${{ platform }}
        PYTHON: ${{ interpreter }}
        PIP: ${{ 'pip3' if python == 'py3' }}
        WHL_DIR: ${{ '/tmp/pip3' if python == 'py3' }}
        CONFIG_V2_DISABLE: ${{ '--disable-v2' if not v2 }}
        CONFIG_BFLOAT16_BUILD: ${{ '--enable-bfloat16' if bfloat16 }}
        ENABLE_SECURE_BUILD: ${{ '--secure-build' if secure }}
        ENABLE_DNNL1: ${{ '--enable-dnnl1' if dnnl1 }}
        TF_NIGHTLY_FLAG: ${{ '--nightly_flag' if nightly }}
        BAZEL_VERSION: ${{ bazel_version or none }}
        ENABLE_HOROVOD: ${{ 'yes' if horovod }}
        HOROVOD_VERSION: ${{ horovod_version if horovod }}
        OPENMPI_VERSION: ${{ openmpi_version if horovod }}
        OPENMPI_DOWNLOAD_URL: ${{ openmpi_url if horovod }}

  test:
    matrix: *each
    container: image
    run: |
      ask() { ${{ interpreter }} -c "from tensorflow.python import $1 as module; print(module.IsMklEnabled())"; }
      [ "$(ask _pywrap_util_port || ask pywrap_tensorflow)" = True ] || { echo "error: MKL is not enabled in this image"; exit 1; }
      if ${{ horovod }}; then ${{ interpreter }} -c 'import horovod.tensorflow'; fi

  tag:
    matrix: *each
    deps: [image, test]
    cache: false
    # Upstream gives both Pythons one tag, so the second replaces the first.
    env: {TAG: "${{ image_name }}:${{ image_version }}${{ suffixes[platform] }}-devel-mkl${{ '-py2' if python == 'py2' }}"}
    run: |
      "$KILN_CONTAINER_ENGINE" tag "$(<${{ out('image') }}/id)" "$TAG"
      echo "$TAG" | tee "$out/tag"
