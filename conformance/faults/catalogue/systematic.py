"""The same few mutations, made to every operator that they fit."""

from collections.abc import Iterator

import numpy as np

from moespec.conformance.faults.defects import (
    TRUNCATING_CASTS,
    TRUNCATING_STORE,
    lost_tail,
    narrow_accumulator,
    replaced,
    rounded,
    spoiled_input,
    staged_in_float16,
    stale_attribute,
    stale_input,
)
from moespec.conformance.faults.fault import Fault, after, assuming, ignoring, output
from moespec.conformance.stepwise import KERNELS, Kernel
from moespec.spec.registry import operator
from moespec.spec.schema import Operator

# Nothing else would keep the shapes that the inputs have, or change any output.
_STRUCTURAL = {"transB", "transpose_weight", "gating", "padded", "num_experts", "num_groups"}
_STRUCTURAL |= {"block_size", "block_rows", "activation_bits", "out_type", "row_scales"}
_STRUCTURAL |= {"bits", "s1", "s2", "placement"}
_STRUCTURAL |= {"world_size", "group", "x_shard_type", "y_shard_type", "output_y2_flag", "output_y3_flag"}
# Where an attribute says what is stored, it can be ignored only while the shapes stay.
_ONLY_IF = {"activation_scheme": "dtype({}) != 'uint8'"}
_MOVERS = ("RandomRouting", "GateDispatchPartial", "Dispatch")
_WEIGHTS = ("w1", "weight1", "weight", "weights", "bmm0")


def _of_any_operator(kernel: type[Kernel]) -> Iterator[Fault]:
    op = operator(kernel.op)
    first = next(iter(op.inputs))
    result = "weights" if "weights" in op.outputs else next(iter(op.outputs))
    for name, attribute in op.attributes.items():
        if not attribute.required and name not in _STRUCTURAL:
            change = assuming(**{name: attribute.default})
            room = _ONLY_IF.get(name, "").format(first)
            when = " and ".join(filter(None, (f"{name} != {attribute.default!r}", room)))
            yield Fault(f"ignores-{name}", f"The attribute {name} is ignored.", kernel, change, when)
            what = f"Compiled kernels are cached under a key without {name}."
            yield Fault(f"caches-without-{name}", what, kernel, stale_attribute(name), room, varies=name)
    for name, tensor in op.inputs.items():
        if tensor.optional and name not in _STRUCTURAL:
            yield Fault(
                f"ignores-{name}", f"The input {name} is ignored.", kernel, ignoring(name), f"present({name})"
            )
    yield Fault(
        "modifies-input",
        f"The last element of {first} is overwritten.",
        kernel,
        spoiled_input(first, lambda k, array: replaced(array.ravel(), np.s_[-1:], 7).reshape(array.shape)),
    )
    kept = next((name for name in _WEIGHTS if name in op.inputs), first)
    yield Fault(
        f"caches-{kept}", f"{kept} is kept from an earlier call of the same shape.", kernel, stale_input(kept)
    )
    lose_last = output(result, lambda k, array: replaced(array.ravel(), np.s_[-1:], 0).reshape(array.shape))
    for dtype in op.dtypes:
        what = f"In {dtype}, the last element of {result} is not written."
        yield Fault(f"last-element-{dtype}", what, kernel, lose_last, when=f"dtype({first}) == '{dtype}'")
    for size, threshold in _thresholds(kernel).items():
        what = f"With {size} above {threshold}, the last element of {result} is not written."
        yield Fault(f"last-element-large-{size}", what, kernel, lose_last, when=f"{size} > {threshold}")


def _thresholds(kernel: type[Kernel]) -> dict[str, int]:
    op = operator(kernel.op)
    if "ep_world_size" in op.attributes:
        return {"H": 4096, "L": 16}
    usual = {"T": 65536, "S": 4096, "H": 4096, "I": 4096, "K": 4096, "N": 4096, "E": 256, "L": 256, "k": 32}
    named = {*op.sizes, *op.attributes}
    return {size: threshold for size, threshold in usual.items() if size in named}


def _result_type(op: Operator) -> str:
    """In the constraint language: the float type of the first input, or of the result if that holds codes."""
    chosen = next(iter(op.outputs.values())).dtype
    return f"({chosen})" if chosen else f"dtype({next(iter(op.inputs))})"


def _result_types(op: Operator) -> list[str]:
    return [dtype for dtype in op.dtypes if dtype != "uint8"]


def _of_arithmetic(kernel: type[Kernel]) -> Iterator[Fault]:
    op = operator(kernel.op)
    result = _result_type(op)
    step = "scale" if op.name == "TopKRouter" else "store"
    for dtype in _result_types(op):
        only = f"{result} == '{dtype}'"
        error, words = {"float32": (1e-4, "0.01%"), "float16": (2e-3, "0.2%"), "bfloat16": (1e-2, "1%")}[
            dtype
        ]
        if op.name == "DispatchFFNCombine" and dtype == "float32":
            error, words = 1e-2, "1%"  # it may work in float16
        scaled = after(step, lambda k, out, error=error: (k.load(out) * (1 + error)).astype(out.dtype))
        yield Fault(
            f"scale-error-{dtype}", f"In {dtype}, results are {words} too large.", kernel, scaled, only
        )
        if step == "store" and dtype != "float32":
            yield Fault(
                f"truncating-casts-{dtype}",
                f"Every cast to {dtype} truncates.",
                kernel,
                TRUNCATING_CASTS,
                only,
            )
    if step == "store":
        narrow = f"{result} != 'float32'"
        yield Fault("truncating-store", "The last cast alone truncates.", kernel, TRUNCATING_STORE, narrow)
    if "float32" in op.dtypes and op.name != "DispatchFFNCombine":
        halved = after("load", lambda k, values: rounded(values, "float16"))
        only = f"{result} == 'float32'"
        yield Fault(
            "float32-through-float16", "float32 inputs keep 11 bits, as in TF32.", kernel, halved, only
        )


def _wide_operands(kernel: type[Kernel]) -> list[str]:
    """The inputs of the products, whose range is that of bfloat16 when x is."""
    inputs = operator(kernel.op).inputs
    floats = [name for name, each in inputs.items() if "float32" in each.dtypes or "bfloat16" in each.dtypes]
    # Routing weights and gains multiply no matrix, and the fused layer's scales lead to float16 anyway.
    routing = {"weights", "gamma"} if "ids" in inputs else {"gate", "probs", "scale1", "scale2"}
    return [name for name in floats if name not in routing]


def _of_products(kernel: type[Kernel]) -> Iterator[Fault]:
    op = operator(kernel.op)
    result = _result_type(op)
    for name in _wide_operands(kernel):
        when = f"{result} == 'bfloat16' and present({name}) and dtype({name}) in ('float32', 'bfloat16')"
        yield Fault(
            f"{name}-through-float16",
            f"{name} passes through float16.",
            kernel,
            staged_in_float16(name),
            when,
        )
    depths = [size for size in "HIKm" if size in op.sizes]
    for tile in (16, 1024):
        when = " or ".join(f"{size} > {tile} and {size} % {tile} != 0" for size in depths)
        what = f"Dot products stop at their last whole {tile}."
        yield Fault(f"lost-tail-{tile}", what, kernel, lost_tail(tile), when)
    for dtype in ("float16", "bfloat16"):
        what = f"In {dtype}, dot products are rounded to it after each 32 terms."
        yield Fault(f"accumulator-{dtype}", what, kernel, narrow_accumulator(), f"{result} == '{dtype}'")


FAULTS = [
    *(fault for kernel in KERNELS.values() for fault in _of_any_operator(kernel)),
    *(fault for op, kernel in KERNELS.items() if op not in _MOVERS for fault in _of_arithmetic(kernel)),
    *(
        fault
        for op, kernel in KERNELS.items()
        if op not in (*_MOVERS, "TopKRouter", "Combine")
        for fault in _of_products(kernel)
    ),
]
