import os

import ngraph_bridge

assert ngraph_bridge.__version__ and os.environ["NGRAPH_TF_TEST_MANIFEST"] == "tests_linux_cpu.txt"
