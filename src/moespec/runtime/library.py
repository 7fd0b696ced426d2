"""The compiled library, and the C functions that it offers beside the operators."""

import ctypes
import os
import sys
from functools import cache
from itertools import count, takewhile
from pathlib import Path

from moespec import __path__ as package_folders
from moespec.errors import MoespecError

_FILE_NAME = {"darwin": "libmoespec.dylib"}.get(sys.platform, "libmoespec.so")


def library_path() -> str:
    """The file to give to `SessionOptions.register_custom_ops_library`.

    It is the one installed with the package, unless the variable MOESPEC_LIBRARY names another build.
    """
    if chosen := os.environ.get("MOESPEC_LIBRARY"):
        if not os.path.isfile(chosen):
            raise MoespecError(f"MOESPEC_LIBRARY is {chosen!r}, which is not a file")
        return os.path.abspath(chosen)
    # An editable install spreads the package over the checkout and site-packages.
    for folder in package_folders:
        path = Path(folder, "lib", _FILE_NAME)
        if path.is_file():
            return str(path)
    raise MoespecError(f"{_FILE_NAME} is not built: install moespec with `pip install .`, which compiles it")


def library_name() -> str:
    """The name of the copy that a folder for onnxruntime-genai holds."""
    return _FILE_NAME


@cache
def c_library() -> ctypes.CDLL:
    """The functions of custom_ops_cpp/include/moespec.h."""
    return ctypes.CDLL(library_path())


def instruction_set() -> str:
    """The family of microkernels that the library chose for this processor."""
    function = c_library().MoespecInstructionSet
    function.restype = ctypes.c_char_p
    name: bytes | None = function()
    if name is None:
        wanted = os.environ.get("MOESPEC_ISA")
        raise MoespecError(f"MOESPEC_ISA is {wanted!r}, which is not an instruction set that runs here")
    return name.decode()


def library_operators() -> list[str]:
    """The operators for which the library has a kernel."""
    function = getattr(c_library(), "MoespecOperator", None)
    if function is None:
        raise MoespecError(f"{library_path()} is from an earlier release of moespec; build it again")
    function.argtypes, function.restype = [ctypes.c_size_t], ctypes.c_char_p
    return [name.decode() for name in takewhile(bool, map(function, count()))]
