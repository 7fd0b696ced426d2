"""The layer as llama.cpp runs it: one ggml graph around `ggml_mul_mat_id`, on repacked weights."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from moespec.backends.upstream.ggml.blocks import Stored, in_blocks
from moespec.backends.upstream.ggml.graph import Cpu, Graph
from moespec.backends.upstream.ggml.library import VARIABLE, library_path, load
from moespec.backends.upstream.ggml.operators import gated_halves, sum_of_slots
from moespec.runtime.library import instruction_set
from moespec.spec.registry import operator
from moespec.spec.tensors import Array
from .layer import Layer, Precision, Projection
from .machine import Machine
from .onnx_contenders import Contender, PeerUnavailable

_BLOCK = 32
_WARNING = 3


def _log(level: int, text: bytes, _: int) -> None:
    """By default ggml prints a line for each matrix that it repacks."""
    if level >= _WARNING:
        print(text.decode(errors="replace"), end="", file=sys.stderr)


_LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(_log)


@cache
def _cpu(threads: int) -> Cpu:
    if not os.environ.get(VARIABLE):
        raise PeerUnavailable(f"{VARIABLE} does not name llama.cpp's libggml-cpu, built for this processor")
    cpu = Cpu(load(library_path()), threads)
    if instruction_set() != "portable" and not {"avx2", "dotprod"} & set(cpu.instruction_sets()):
        raise PeerUnavailable(f"{library_path()} was not built for this processor (GGML_NATIVE=ON)")
    cpu.ggml.log_set(_LOG, None)
    return cpu


def mul_mat_id(layer: Layer, folder: Path, machine: Machine) -> Contender:
    cpu, (hidden, inner, experts, slots) = _cpu(machine.threads), layer.shape
    swiglu = operator("Experts").with_defaults({})
    owner = Graph(cpu, 0)
    first, second = (owner.matrices(_stored(each, layer.format)) for each in (layer.first, layer.second))
    owner.upload()

    @cache
    def for_count(tokens: int) -> Callable[..., Array]:
        graph = owner.enter_context(Graph(cpu, 32 + 2 * slots))
        x, logits = graph.parameter(tokens, 1, hidden), graph.parameter(tokens, experts)
        ids = graph.op("argsort_top_k", logits, slots)
        best = graph.op("get_rows", graph.op("reshape_3d", logits, 1, experts, tokens), ids)
        shares = graph.op("soft_max", graph.op("reshape_2d", best, slots, tokens))
        h = gated_halves(graph, graph.op("mul_mat_id", first, x, ids), inner, slots, tokens, swiglu)
        y = graph.op("mul_mat_id", second, h, ids)
        y = graph.op("mul", y, graph.op("reshape_3d", shares, 1, slots, tokens))
        return graph.function((x, logits), sum_of_slots(graph, y, hidden, slots, tokens), (tokens, hidden))

    def run(x: Array, logits: Array) -> Array:
        return for_count(len(x))(x, logits)

    weakref.finalize(run, owner.close)
    return run


def _stored(projection: Projection, form: Precision) -> Stored:
    """Q8_0 and Q4_0 have a float16 scale for 32 codes, so a larger block's is rounded and repeated."""
    attrs, scales = {"weight_type": "int"} | form.attrs | {"block_size": _BLOCK}, projection.scales
    if form.block:
        scales = scales.astype(np.float16).repeat(form.block // _BLOCK, axis=1)
    rows = in_blocks(projection.stored, scales, attrs)
    data = projection.stacked(rows.data)
    return Stored(rows.type, (*data.shape[:2], rows.shape[1]), data)
