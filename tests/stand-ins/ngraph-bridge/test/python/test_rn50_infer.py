import sys

import ngraph_bridge

assert sys.argv[1] == "--input-graph" and sys.argv[3:] == ["--batch-size", "128", "--num-images", "1280"]
print(open(sys.argv[2]).read(), ngraph_bridge.__version__)
