# Wheels that stand for a package index.
vars:
  versions: {psutil: 5, six: 1.16, numpy: 1.18, wheel: 0.40, setuptools: 60, mock: 4, termcolor: 2, yapf: 0.26.0,
             keras_applications: 1.0.8, keras_preprocessing: 1.1.2, pytest: 7}

nodes:
  module:
    matrix: {name: "${{ versions | list }}"}
    template: {file: module.py.in, to: "${{ name }}.py"}
  small:
    matrix: {name: "${{ versions | list }}"}
    source: module
    wheel: {name: "${{ name }}", version: "${{ versions[name] }}"}

  package:
    matrix: &names {name: [tensorflow, intel-tensorflow]}
    source: ../tensorflow
    run: |
      mkdir "$out/tensorflow"; cp -R VERSION tensorflow/{__init__.py,python} "$out/tensorflow"
      echo '#define EXTRA " from ${{ name }}"' > tensorflow/generated.h
      c++ -shared -fPIC -I. -D{NO_AWS,NO_HDFS,NO_NCCL,API_V2,_GLIBCXX_USE_CXX11_ABI=0} tensorflow/framework.cc \
        -Wl,-soname,libtensorflow_framework.so.2 -o "$out/tensorflow/libtensorflow_framework.so.2"
  large:
    matrix: *names
    source: package
    wheel: {name: "${{ name }}", version: 2.2.0}
