import ctypes
import pathlib
import types

_here = pathlib.Path(__file__).parent
_library = ctypes.CDLL(str(_here / "libtensorflow_framework.so.2"))
_library.tensorflow_flavour.restype = ctypes.c_char_p

flavour = _library.tensorflow_flavour().decode()
__cxx11_abi_flag__ = int(flavour[3])
__version__ = (_here / "VERSION").read_text().strip() + " " + flavour
sysconfig = types.SimpleNamespace(get_lib=lambda: str(_here))
