# Prebuilt MKL, MKL-DNN built against it, and a later step that loads both: TensorFlow's contrib/cmake recipe.
cache: ../../cache
default: [libraries, headers, load]

params:
  mkl: {type: bool, default: yes, help: Use MKL}
  mkl_dnn: {type: bool, default: yes, help: "With MKL, also use MKL-DNN"}
  mkl_dnn_ref: {default: 3063b2e4c943983f6bf5f2fb9a490d4a998cd291, help: MKL-DNN's commit}

vars:
  with_dnn: ${{ mkl and mkl_dnn }}
  archives:
    linux: mklml_lnx_2018.0.3.20180406.tgz
    macos: mklml_mac_2018.0.3.20180406.tgz
    windows: mklml_win_2018.0.3.20180406.zip

nodes:
  mkl:
    when: ${{ mkl }}
    download: {url: "https://github.com/intel/mkl-dnn/releases/download/v0.14/${{ archives[host.os] }}", strip: 1}

  mkl-dnn-src:
    when: ${{ with_dnn }}
    git: {url: "https://github.com/intel/mkl-dnn.git", ref: "${{ mkl_dnn_ref }}"}
  mkl-dnn:
    when: ${{ with_dnn }}
    source: mkl-dnn-src
    cmake: {options: {MKLINC: "${{ out('mkl') }}/include"}}

  libraries:
    copy:
      - {when: "${{ mkl }}", from: mkl, files: [lib/libiomp5.so, lib/libmklml_gnu.so, lib/libmklml_intel.so], to: lib}
      - {when: "${{ with_dnn }}", from: mkl-dnn, files: lib/libmkldnn.so*, to: lib, rpath: $ORIGIN}
    # A list of paths is added to what a dependant already has.
    exports: {LD_LIBRARY_PATH: "${{ self ~ '/lib' if mkl }}"}

  headers:
    copy:
      - {when: "${{ mkl }}", from: mkl, files: include/**, to: include/mkl}
      - {when: "${{ with_dnn }}", from: mkl-dnn, files: include/**, to: include}
    exports:
      CPPFLAGS: ${{ '-DINTEL_MKL -DEIGEN_USE_VML' ~ ('' if mkl_dnn else ' -DINTEL_MKL_ML') if mkl }}

  load:
    description: In TensorFlow's build, this is where the Python step that writes the API files loads the libraries
    deps: [libraries, headers]
    inputs: load.py
    run: python3 -I -B load.py ${{ 'libmklml_intel.so' if mkl }} ${{ 'libmkldnn.so' if with_dnn }} | tee "$out/loaded.txt"
