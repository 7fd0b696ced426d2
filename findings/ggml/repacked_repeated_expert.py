"""Needs a build that repacks Q4_0, such as one for AVX2. Give the path of its libggml-cpu.so."""

import ctypes as c
import sys
from typing import Any

import numpy as np

library = c.CDLL(sys.argv[1])


class Params(c.Structure):
    _fields_ = (("size", c.c_size_t), ("buffer", c.c_void_p), ("no_alloc", c.c_bool))


def ggml(name: str, *arguments: Any) -> c.c_void_p:
    function = getattr(library, f"ggml_{name}")
    function.restype = c.c_void_p
    return c.c_void_p(function(*(c.c_int64(each) if isinstance(each, int) else each for each in arguments)))


def product(memory: c.c_void_p) -> list[float]:
    """Every weight of expert e is e + 1, and one token of 32 values of 127 goes to experts 0, 0 and 1."""
    weights, context = (ggml("init", Params(1 << 20, None, True)) for _ in range(2))
    w, x = ggml("new_tensor_3d", weights, 2, 32, 8, 2), ggml("new_tensor_3d", context, 0, 32, 1, 1)
    out = ggml("mul_mat_id", context, w, x, ids := ggml("new_tensor_2d", context, 26, 3, 1))
    ggml("backend_alloc_ctx_tensors_from_buft", weights, memory)
    ggml("backend_buffer_clear", ggml("backend_alloc_ctx_tensors", context, cpu), 0)
    blocks = b"".join((np.float16(scale).tobytes() + b"\x99" * 16) * 8 for scale in (1, 2))
    for tensor, data in (
        (w, blocks),
        (x, np.float32(127).tobytes() * 32),
        (ids, np.array([0, 0, 1], "i4").tobytes()),
    ):
        ggml("backend_tensor_set", tensor, data, 0, len(data))
    ggml("build_forward_expand", graph := ggml("new_graph", context), out)
    ggml("backend_graph_compute", cpu, graph)
    ggml("backend_tensor_get", out, (result := np.empty((3, 8), "f4")).ctypes, 0, result.nbytes)
    return [float(row[0]) for row in result]


cpu = ggml("backend_cpu_init")
extra = ggml("backend_reg_get_proc_address", ggml("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
memories = c.CFUNCTYPE(c.POINTER(c.c_void_p), c.c_void_p)(extra.value or 0)(ggml("backend_get_device", cpu))
plain, repacked = product(ggml("backend_cpu_buffer_type")), product(c.c_void_p(memories[0]))
print(f"expected [4064.0, 4064.0, 8128.0]; plain weights give {plain}, and repacked ones {repacked}")
assert repacked == plain
