"""Finds ggml's CPU library, and declares the part of its C interface that the adapter calls.

Tensors, graphs and buffers stay opaque pointers. The one struct is the argument of `ggml_init`.
"""

import ctypes
import os
import re
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from moespec.conformance import Unavailable

VARIABLE = "MOESPEC_GGML_LIBRARY"
_INSTALL = (
    "run `micromamba create -y -p ./ggml -c conda-forge --no-deps 'llama.cpp=9222=cpu*'`"
    f" and set {VARIABLE}=./ggml/lib/libggml-cpu.so"
)
# C cannot report a function's parameters, so only versions whose headers were compared are called.
_OLDEST, _FIRST_UNKNOWN = (0, 12), (2, 0)


class Type(NamedTuple):
    """One of ggml's element types. GGUF files store the numbers, which therefore never change."""

    number: int
    block: int
    block_bytes: int


TYPES = {
    "f32": Type(0, 1, 4),
    "f16": Type(1, 1, 2),
    "q4_0": Type(2, 32, 18),
    "q8_0": Type(8, 32, 34),
    "i32": Type(26, 1, 4),
    "bf16": Type(30, 1, 2),
    "mxfp4": Type(39, 32, 17),
    "nvfp4": Type(40, 64, 36),
}


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
# Name after "ggml_" -> the result's type, then those of the parameters.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "commit": (c_char_p,),
    "log_set": (None, _P, _P),
    "type_name": (c_char_p, c_int),
    "blck_size": (c_int64, c_int),
    "type_size": (c_size_t, c_int),
    "tensor_overhead": (c_size_t,),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "init": (_P, InitParams),
    "free": (None, _P),
    "nbytes": (c_size_t, _P),
    "new_tensor": (_P, _P, c_int, c_int, _P),
    "new_graph_custom": (_P, _P, c_size_t, c_bool),
    "build_forward_expand": (None, _P, _P),
    **dict.fromkeys(("silu", "gelu", "gelu_erf", "relu", "sqr", "cont"), (_P,) * 3),
    **dict.fromkeys(("swiglu_split", "geglu_split", "geglu_erf_split", "reglu_split"), (_P,) * 4),
    **dict.fromkeys(("add", "mul", "get_rows"), (_P,) * 4),
    **dict.fromkeys(("mul_mat_id", "add_id"), (_P,) * 5),
    "soft_max": (_P, _P, _P),
    "argsort_top_k": (_P, _P, _P, c_int),
    "reshape_2d": (_P, _P, _P, *[c_int64] * 2),
    "reshape_3d": (_P, _P, _P, *[c_int64] * 3),
    "swiglu_oai": (_P, _P, _P, _P, c_float, c_float),
    "clamp": (_P, _P, _P, c_float, c_float),
    "cast": (_P, _P, _P, c_int),
    "repeat_4d": (_P, _P, _P, *[c_int64] * 4),
    "view_2d": (_P, _P, _P, *[c_int64] * 2, *[c_size_t] * 2),
    "view_3d": (_P, _P, _P, *[c_int64] * 3, *[c_size_t] * 3),
    "set_input": (None, _P),
    "gallocr_new": (_P, _P),
    "gallocr_alloc_graph": (c_bool, _P, _P),
    "gallocr_free": (None, _P),
    "backend_cpu_init": (_P,),
    "backend_cpu_reg": (_P,),
    "backend_cpu_buffer_type": (_P,),
    "backend_cpu_set_n_threads": (None, _P, c_int),
    "backend_get_device": (_P, _P),
    "backend_dev_description": (c_char_p, _P),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_buft_name": (c_char_p, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_free": (None, _P),
    "backend_supports_op": (c_bool, _P, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
}
INSTRUCTION_SETS: tuple[str, ...] = (
    "sse3",
    "ssse3",
    "avx",
    "avx2",
    "avx_vnni",
    "avx512",
    "avx512_vnni",
    "avx512_bf16",
)
INSTRUCTION_SETS += ("neon", "dotprod", "matmul_int8", "sve")
SIGNATURES |= {f"cpu_has_{name}": (c_int,) for name in INSTRUCTION_SETS}


def library_path() -> Path:
    if named := os.environ.get(VARIABLE):
        return Path(named).absolute()
    if prefix := os.environ.get("CONDA_PREFIX"):
        return Path(prefix, "lib", "libggml-cpu.so")
    raise Unavailable(f"{VARIABLE} is not set, and no conda environment is active; {_INSTALL}")


def load(path: Path) -> SimpleNamespace:
    """The functions of `SIGNATURES`. Those of libggml-base are found through the CPU library."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"ggml's CPU library cannot be loaded ({error}); {_INSTALL}") from None
    ggml = SimpleNamespace()
    for name, (result, *parameters) in SIGNATURES.items():
        if (function := getattr(library, f"ggml_{name}", None)) is None:
            raise Unavailable(f"{path} has no ggml_{name}, so it is not a recent libggml-cpu; {_INSTALL}")
        function.restype, function.argtypes = result, parameters
        setattr(ggml, name, function)
    if doubt := _doubt(ggml):
        raise Unavailable(f"{path} {doubt}; {_INSTALL}")
    return ggml


def _doubt(ggml: SimpleNamespace) -> str | None:
    version = ggml.version().decode(errors="replace")
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_UNKNOWN:
        return f"is ggml {version}, and the adapter knows the interface of 0.12 to 1.x"
    for name, (number, *sizes) in TYPES.items():
        if (
            ggml.type_name(number) != name.encode()
            or [ggml.blck_size(number), ggml.type_size(number)] != sizes
        ):
            return f"does not have {name} as its type {number}, with {sizes[1]} bytes for {sizes[0]} elements"
    return None
