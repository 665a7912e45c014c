# The bridge's test suites: `kiln build tests`. Each one's result is its report.
params:
  backend: {}
  has_cpp: {type: bool}
  use_grappler_optimizer: {type: bool}

env:
  NGRAPH_TF_BACKEND: ${{ backend }}
  NGRAPH_TF_TEST_MANIFEST: tests_linux_${{ backend | lower }}.txt

nodes:
  test-cpp:
    when: ${{ has_cpp }}
    deps: [installed, tensorflow]
    timeout: 1h
    env:
      LD_LIBRARY_PATH: ${{ out('package') }}/ngraph_bridge:${{ out('tensorflow') }}/artifacts/tensorflow
      GTEST_OUTPUT: xml:${{ self }}/gtest.xml
    run: cp -R ${{ out('bridge') }}/test "$KILN_WORK"; cd "$KILN_WORK/test"; ./gtest_ngtf

  test-python:
    deps: installed
    timeout: 1h
    run: cp -R ${{ out('bridge') }}/test "$KILN_WORK"; cd "$KILN_WORK/test/python"; python -m pytest --junitxml="$out/pytest.xml"

  test-tensorflow:
    description: TensorFlow's own tests, on a private copy of it whose base test class imports the bridge
    source: bridge-patched
    deps: installed
    timeout: 1h
    env: {NGRAPH_TF_DISABLE_DEASSIGN_CLUSTERS: 1}
    run: |
      cd test/python/tensorflow
      cp -R "$(python -c 'import tensorflow as tf; print(tf.sysconfig.get_lib())')" "$HOME/tensorflow"
      patch -d "$HOME/tensorflow/python/framework" < tf_unittest_ngraph${{ '_with_grappler' if use_grappler_optimizer }}.patch
      PYTHONPATH=$HOME OMP_NUM_THREADS=$KILN_JOBS python tf_unittest_runner.py --tensorflow_path ${{ out('tensorflow-patched') }} \
        --run_tests_from_file "$NGRAPH_TF_TEST_MANIFEST" --xml_report "$out/tensorflow.xml"

  resnet50:
    when: ${{ backend != 'MYRIAD' }}
    download: https://zenodo.org/record/2535873/files/resnet50_v1.pb
  test-resnet50:
    when: ${{ backend != 'MYRIAD' }}
    deps: installed
    timeout: 1h
    run: |
      OMP_NUM_THREADS=$KILN_JOBS python ${{ out('bridge') }}/test/python/test_rn50_infer.py \
        --input-graph ${{ out('resnet50') }}/resnet50_v1.pb --batch-size 128 --num-images 1280 | tee "$out/resnet50.txt"

  tests:
    copy:
      - {from: test-cpp, when: "${{ has_cpp }}"}
      - test-python
      - test-tensorflow
      - {from: test-resnet50, when: "${{ backend != 'MYRIAD' }}"}
