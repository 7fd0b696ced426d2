"""Faults of state and memory, which no single call on fresh, dense arrays shows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from moespec.conformance.companions import token_count
from moespec.conformance.faults.defects import crash, reading, replaced, spoiled_input
from moespec.conformance.faults.fault import Change, Fault, Step, after, around, instead, output
from moespec.conformance.memory import dense_strides, memory_of
from moespec.conformance.stepwise import KERNELS, Kernel
from moespec.conformance.stepwise.kernels.dispatch import Combine, Dispatch, PartialDispatch, RandomRouting
from moespec.conformance.stepwise.kernels.distributed import FusedLayer
from moespec.conformance.stepwise.kernels.experts import Experts, RaggedMatMul
from moespec.conformance.stepwise.kernels.quantized import QuantizedExperts, QuantizedRaggedMatMul
from moespec.conformance.stepwise.kernels.router import Router
from moespec.spec.constraints import sizes
from moespec.spec.registry import operator
from moespec.spec.tensors import Array, Tensors

# The batches for which a server captures graphs.
_CAPTURED_TOKENS = 8
_GROW_WITH_TOKENS = ("T", "R", "S", "C", "c")


def _only_if(strikes: Callable[[Kernel], bool], change: Change) -> Change:
    """``strikes`` is asked once a call, and may keep notes in the kernel's memory."""

    def plant(kernel: type[Kernel]) -> type[Kernel]:
        faulty = change(kernel)

        def run(self: Kernel, correct: Step) -> Any:
            if strikes(self):
                return faulty(self.ranks, self.attrs, self.style, self.memory).run_ranks()
            return correct()

        return around("run_ranks", run)(kernel)

    return plant


def _signature(kernel: Kernel) -> str:
    return repr(([(name, each.dtype, each.shape) for name, each in kernel.inputs.items()], kernel.attrs))


def _count(kernel: Kernel, *key: object) -> int:
    """Which call with this key it is, from 1."""
    kernel.memory[key] = kernel.memory.get(key, 0) + 1
    return int(kernel.memory[key])


def _on_call(change: Change, of: Step = lambda k: None, number: int = 1) -> Change:
    """On one call of the process, or on one for each value that ``of`` has."""
    return _only_if(lambda k: _count(k, "calls", of(k)) == number, change)


def _last_rank_unwritten(kernel: Kernel, ranks: list[Tensors]) -> list[Tensors]:
    return [*ranks[:-1], {name: np.zeros_like(array) for name, array in ranks[-1].items()}]


def _moved_workspace(
    change: Change, *, shared: bool = False, reserved: int = 0, warm_ups: int = 0, least: int = 1
) -> Change:
    """A workspace for each layer, or one ``shared`` by all, which grows past the ``reserved`` tokens.

    A graph holds the address that the workspace had when it was captured.
    """

    def strikes(kernel: Kernel) -> bool:
        tokens = token_count(kernel.op, [{name: each.shape for name, each in kernel.inputs.items()}])
        named = sizes(kernel.op, kernel.inputs, kernel.attrs)
        widths = {name: size for name, size in named.items() if name not in _GROW_WITH_TOKENS}
        owner = "shared" if shared else repr((widths, kernel.dtype, kernel.attrs))
        need = tokens * (math.prod(named.get(name, 1) for name in "kH") if shared else 1)
        # The size only grows, so it stands for the address.
        address = kernel.memory[owner] = max(kernel.memory.get(owner, reserved), need)
        if not least <= tokens <= _CAPTURED_TOKENS * len(kernel.ranks):
            return False
        graph = _signature(kernel)
        return _count(kernel, graph) > warm_ups and kernel.memory.setdefault(graph, address) != address

    return _only_if(strikes, change)


def _beside(array: Array, *, before: bool = False) -> Array:
    """The element just past the array, or just before it. Where it has no margins, a 0."""
    flat, offset, strides = memory_of(array)
    if not offset or not array.size:
        return np.zeros(1, array.dtype)
    last = sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
    return flat[offset - 1 if before else offset + last + 1 :][:1]


def _overread(name: str, *, before: bool = False, times: int = 0) -> Change:
    """The neighbour joins the element at that end. A mask by multiplication hides any finite one."""

    def read(kernel: Kernel, array: Array) -> Array:
        values = np.array(array, order="C")
        end = values.reshape(-1)[slice(1) if before else slice(-1, None)]
        end += _beside(array, before=before) * array.dtype.type(times)
        return values

    return reading(name, read)


def _overwrite(name: str, *, before: bool) -> Change:
    def write(kernel: Kernel, array: Array) -> Array:
        _beside(array, before=before)[:] = 0
        return array

    return reading(name, write)


def _shift_by_a_longer_row(kernel: Router, correct: Step, logits: Array) -> Array:
    overflows = np.isposinf(_beside(kernel.inputs["logits"])[0])
    return replaced(correct(logits), np.s_[-1:], np.nan) if overflows else np.asarray(correct(logits))


def _count_one_more(kernel: Kernel, counts: Array) -> Array:
    return np.asarray(counts + (np.arange(len(counts)) == _beside(kernel.inputs["ids"])))


def _row_out_of_range(kernel: Kernel) -> bool:
    return bool(_beside(kernel.inputs["index"])[0] > len(kernel.inputs["rows"]) + 2**20)


def _with_strides(name: str, assume: Step) -> Change:
    """``assume(kernel, shape, strides)`` gives the strides that the input is read with."""

    def read(kernel: Kernel, array: Array) -> Array:
        flat, offset, strides = memory_of(array)
        assumed = tuple(assume(kernel, array.shape, strides))
        if assumed == strides or not array.size:
            return array
        places = offset + np.tensordot(assumed, np.indices(array.shape), 1)
        return np.asarray(flat.take(places, mode="clip"))

    return reading(name, read)


def _ignoring_strides(name: str) -> Change:
    return _with_strides(name, lambda k, shape, strides: dense_strides(shape))


_UNWRITTEN = after("run_ranks", _last_rank_unwritten)
_CRASH = instead("run_ranks", crash)


def _of_any_operator(kernel: type[Kernel]) -> Iterator[Fault]:
    inputs = operator(kernel.op).inputs
    first = next(iter(inputs))
    matrix = next(name for name, each in inputs.items() if len(each.layouts[0].shape) > 1)
    yield Fault("first-call-unwritten", "The first call of a process writes no output.",
                kernel, _on_call(_UNWRITTEN))  # fmt: skip
    yield Fault("moved-workspace", "A larger call moves a layer's workspace, which a graph still uses.",
                kernel, _moved_workspace(_UNWRITTEN))  # fmt: skip
    yield Fault(f"ignores-stride-of-{matrix}", f"The rows of {matrix} are taken to be contiguous.",
                kernel, _ignoring_strides(matrix))  # fmt: skip
    # A mover does no arithmetic in which NaN could spread.
    if kernel not in (Dispatch, PartialDispatch, RandomRouting):
        yield Fault(f"reads-past-{first}", f"The last tile reads past {first}, and masks it by multiplying.",
                    kernel, _overread(first), f"dtype({first}) != 'uint8'")  # fmt: skip


_FAULTS = [
    *(fault for kernel in KERNELS.values() for fault in _of_any_operator(kernel)),

    Fault("first-call-raises", "The first call of a process raises, and the second works.",
          Experts, _on_call(_CRASH)),
    Fault("first-call-overwrites-x", "Tuning on the first call uses x as scratch space.",
          Experts, _on_call(spoiled_input("x", lambda k, x: x + 1))),
    Fault("first-call-of-a-dtype", "The first call of each dtype runs before its kernel is loaded.",
          QuantizedExperts, _on_call(_UNWRITTEN, of=lambda k: k.dtype)),
    Fault("first-call-of-a-shape", "Tuning adds to the output twice on the first call of each shape.",
          RaggedMatMul, _on_call(output("out", lambda k, out: out + out), of=_signature)),
    Fault("first-call-on-ranks", "The first exchange does not wait for the last rank's buffers.",
          FusedLayer, _on_call(_UNWRITTEN), when="world_size > 1"),
    Fault("captured-and-not-run", "The second call of a shape is captured as a graph, and never run.",
          Experts, _on_call(_UNWRITTEN, of=_signature, number=2)),

    Fault("moved-shared-workspace", "All layers share the workspace that a larger call moves.",
          Experts, _moved_workspace(_UNWRITTEN, shared=True)),
    Fault("moved-workspace-after-warm-up", "The graph whose workspace moves is captured on a second call.",
          Experts, _moved_workspace(_UNWRITTEN, warm_ups=1)),
    Fault("moved-workspace-past-one-token", "One token needs no workspace; the graphs of a few lose theirs.",
          Experts, _moved_workspace(_UNWRITTEN, least=2)),
    Fault("moved-reserved-workspace", "The workspace moves past 512 tokens, and its graph then crashes.",
          QuantizedExperts, _moved_workspace(_CRASH, reserved=512)),

    Fault("reads-past-s1", "The last tile reads past the scales, and masks it by multiplying.",
          QuantizedExperts, _overread("s1"), "dtype(s1) != 'uint8'"),
    Fault("reads-before-s2", "The first tile reads before the scales, and masks it by multiplying.",
          QuantizedExperts, _overread("s2", before=True), "dtype(s2) != 'uint8'"),
    Fault("reads-past-e8m0-scales", "The last tile adds a byte from past the scales.",
          QuantizedExperts, _overread("s2", times=1), "dtype(s2) == 'uint8'"),
    Fault("reads-past-row-scales", "The last tile reads past the rows' scales, and masks it by multiplying.",
          QuantizedRaggedMatMul, _overread("row_scales"),
          "present(row_scales) and dtype(row_scales) != 'uint8'"),
    Fault("reads-past-calibrated-scale", "The one calibrated scale is read as one of many, and masked.",
          QuantizedExperts, _overread("a1"), "present(a1)"),
    Fault("reads-past-weight1", "The last tile adds a code from past the weights.",
          FusedLayer, _overread("weight1", times=1)),
    Fault("reads-row-minus-1", "The index -1 reads before the rows, and gets the weight 0.",
          Combine, _overread("rows", before=True)),
    Fault("maximum-reads-past-logits", "The shift of the softmax is a maximum, blind to NaN, over too much.",
          Router, around("softmax", _shift_by_a_longer_row), when="score == 'softmax'"),
    Fault("counts-past-ids", "An id from past the end is counted, if it names an expert.",
          Dispatch, output("counts", _count_one_more)),
    Fault("prefetches-past-index", "An index from past the end is used as an address.",
          Combine, _only_if(_row_out_of_range, _CRASH)),
    Fault("writes-past-ids", "The ids are padded in place to a whole tile.",
          Experts, _overwrite("ids", before=False)),
    Fault("writes-before-counts", "A prefix sum stores its leading 0 before the counts.",
          RaggedMatMul, _overwrite("counts", before=True)),

    Fault("ignores-stride-of-experts", "The experts of w1 are taken to follow each other without a gap.",
          Experts, _with_strides("w1", lambda k, shape, strides: (shape[1] * strides[1], *strides[1:]))),
    Fault("ignores-stride-of-s1", "The scales are taken to be contiguous.",
          QuantizedExperts, _ignoring_strides("s1")),
    Fault("stride-of-ids-for-weights", "The weights are read with the stride of the ids.",
          Experts, _with_strides("weights", lambda k, shape, strides: memory_of(k.inputs["ids"]).strides)),
    Fault("caches-stride", "The stride of the logits is kept from an earlier call of the same shape.",
          Router, _with_strides("logits", lambda k, shape, strides: k.memory.setdefault(shape, strides))),
]  # fmt: skip

FAULTS = [replace(fault, of_state=True) for fault in _FAULTS]
