import os
import sys

from tensorflow.python.framework import test_util

options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert os.path.isdir(options["--tensorflow_path"] + "/tensorflow/python") and os.path.exists(options["--run_tests_from_file"])
assert os.environ["NGRAPH_TF_DISABLE_DEASSIGN_CLUSTERS"] == "1" and int(os.environ["OMP_NUM_THREADS"]) > 0
open(options["--xml_report"], "w").write(test_util.BASE_CLASS_USES)
