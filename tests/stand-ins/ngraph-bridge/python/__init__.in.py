import ctypes
import pathlib

import tensorflow

_here = pathlib.Path(__file__).parent
assert (_here / "plugins.xml").exists()
_library = ctypes.CDLL(str(_here / "libngraph_bridge.so"))
_library.bridge_flavour.restype = ctypes.c_char_p
__version__ = _library.bridge_flavour().decode()
assert __version__.count(f"abi{tensorflow.__cxx11_abi_flag__}") == 2, "the three were built with different ABIs"


def is_grappler_enabled():
    return "@NGRAPH_TF_USE_GRAPPLER_OPTIMIZER@" == "YES"
