"""Loads each named library through the search path that the node's dependencies export."""

import ctypes
import os
import sys

for name in sys.argv[1:]:
    ctypes.CDLL(name)
    print("loaded", name)
print("compile with:", os.environ.get("CPPFLAGS", "no MKL"))
