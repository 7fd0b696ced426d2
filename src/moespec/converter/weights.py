"""A node's weights as our operators take them.

The matrices keep their bytes. Scales and zero points that need another layout get it from standard nodes,
which a runtime computes once, when it loads the model. So no file of weights changes.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto

from moespec.checkpoint_formats import INTEGER_BLOCKS
from moespec.spec.call import TensorInfo
from moespec.spec.onnx.bodies.builder import Builder, Value
from .contrib import Contrib, Unconvertible

_INT8_ACCURACY_LEVEL = 4
_PACKED_FOR_CUDA = "its weights are packed for CUDA; build the model for the CPU"


@dataclass
class Weights:
    names: dict[str, str]
    infos: dict[str, TensorInfo]
    attrs: dict[str, Any] = field(default_factory=dict)
    views: list[TensorProto] = field(default_factory=list)
    """New initializers, which give stored bytes another type or shape."""

    def put(self, formal: str, name: str, dtype: str | None, *shape: int) -> None:
        self.names[formal], self.infos[formal] = name, TensorInfo(dtype, shape)


def may_use_int8(old: Contrib) -> bool:
    """Whether onnxruntime may round the activations to int8."""
    return bool(old.attrs["expert_weight_bits"] == 8 or old.attrs["accuracy_level"] == _INT8_ACCURACY_LEVEL)


def translate_weights(g: Builder, old: Contrib, gated: bool, prefix: str) -> Weights:
    new = Weights(dict(old.names), {formal: old.info(formal) for formal in old.weights})
    if any(len(old.shape(formal)) != 3 for formal in ("w1", "w2")):
        raise Unconvertible("its matrices do not have three axes")
    if not old.is_quantized:
        _widths(old, gated, 1)
        return new
    if not old.is_fp4 and old.attrs["quant_type"] != "int":
        raise Unconvertible(f"its weights are {old.attrs['quant_type']}, which only GPUs run")
    widths = {old.attrs[f"fc{n}_expert_weight_bits"] or old.attrs["expert_weight_bits"] for n in (1, 2)}
    if widths not in ({4}, {8}):
        found = " and ".join(map(str, sorted(widths)))
        raise Unconvertible(f"its codes have {found} bits, and QuantizedExperts takes either 4 or 8")
    if not {"s1", "s2"} <= old.weights.keys():
        raise Unconvertible("it has no scales")
    new.attrs["bits"] = widths.pop()
    if old.is_fp4:
        _fp4(g, old, new, gated, prefix)
    else:
        _integers(g, old, new, gated)
    return new


def _widths(old: Contrib, gated: bool, per_element: int) -> tuple[int, int]:
    """H and I. The layout for CUDA has the axes [E, in, out], and the CPU reads it as garbage."""
    (_, rows, first), (_, hidden, second) = old.shape("w1"), old.shape("w2")
    inner, declared = rows // (1 + gated), (old.x.shape or (None,))[-1]
    if (first * per_element, second * per_element) != (hidden, inner) or (
        isinstance(declared, int) and declared != hidden
    ):
        shapes = f"its matrices have the shapes {list(old.shape('w1'))} and {list(old.shape('w2'))}"
        raise Unconvertible(f"{shapes}, which are not [experts, out, in]: they may be packed for CUDA")
    return hidden, inner


def _integers(g: Builder, old: Contrib, new: Weights, gated: bool) -> None:
    if old.attrs["weights_prepacked"] == 1:
        raise Unconvertible(_PACKED_FOR_CUDA)
    bits, stated = new.attrs["bits"], old.attrs["block_size"]
    widths = dict(zip("12", _widths(old, gated, 8 // bits), strict=True))
    counts = {n: _blocks_in_a_row(old, n, width) for n, width in widths.items()}
    block = _common_block(stated, list(widths.values())) if max(counts.values()) > 1 else 0
    new.attrs["block_size"] = block
    in_whole_blocks = stated in INTEGER_BLOCKS and all(
        len(old.shape(f"s{n}")) == 3 and width % stated == 0 for n, width in widths.items()
    )
    if in_whole_blocks and may_use_int8(old):
        new.attrs["activation_bits"] = 8

    for n, width in widths.items():
        grid = [*old.shape(f"w{n}")[:2], counts[n]]
        scales = Value(g, old.names[f"s{n}"])
        parts = {f"s{n}": scales if len(old.shape(f"s{n}")) == 3 else g.Reshape(scales, grid)}
        if {"z1", "z2"} & old.weights.keys():
            parts[f"z{n}"] = _zero_points(g, old, f"z{n}", grid, bits)
        # For each of our blocks, the old one that it lies in.
        sources = [start // stated if counts[n] > 1 else 0 for start in range(0, width, block or width)]
        for formal, part in parts.items():
            value = part if len(sources) == counts[n] else g.Gather(part, sources, axis=2)
            dtype = old.info(formal).dtype if formal in old.weights else "uint8"
            new.put(formal, value.name, dtype, *grid[:2], len(sources))


def _blocks_in_a_row(old: Contrib, n: str, width: int) -> int:
    rows, shape, block = old.shape(f"w{n}")[:2], old.shape(f"s{n}"), old.attrs["block_size"]
    count = -(-width // block) if block > 0 and len(shape) == 3 else 1
    if shape not in (rows, (*rows, count)):
        raise Unconvertible(f"its scales have the shape {list(shape)}, which does not fit its matrices")
    return count


def _common_block(stated: int, widths: list[int]) -> int:
    """QMoE's last block may be short, and ours is not. Smaller blocks can repeat its scales."""
    for block in reversed(INTEGER_BLOCKS):
        if all(size % block == 0 for size in (stated, *widths)):
            return block
    raise Unconvertible(
        f"QuantizedExperts needs its block size ({stated}) and widths ({widths[0]} and {widths[1]}) "
        "to be multiples of 32"
    )


def _zero_points(g: Builder, old: Contrib, formal: str, grid: list[int], bits: int) -> Value:
    """A byte each. QMoE packs them like codes along their last axis, which for whole rows is the rows'."""
    if formal not in old.weights:
        return g.full(grid, np.uint8(2 ** (bits - 1)))
    *outer, count = old.shape(f"s{formal[1]}")
    if old.shape(formal) != (*outer, -(-count * bits // 8)):
        raise Unconvertible(f"its zero points have the shape {list(old.shape(formal))}, unlike its scales")
    zeros = Value(g, old.names[formal])
    if bits == 4:
        pairs, four = zeros.column(), np.uint8(4)
        shifted = g.Concat(g.BitShift(pairs, four, direction="LEFT"), pairs, axis=-1)
        halves = g.Reshape(g.BitShift(shifted, four, direction="RIGHT"), [*outer, -1])
        zeros = g.Slice(halves, [0], [count], [-1])
    return g.Reshape(zeros, grid)


def _fp4(g: Builder, old: Contrib, new: Weights, gated: bool, prefix: str) -> None:
    # Here 1 means rows of codes, whatever the tensor's shape says, and the default means columns.
    if old.attrs["weights_prepacked"] != 1:
        raise Unconvertible(_PACKED_FOR_CUDA)
    block = 16 if old.attrs["quant_type"] == "nvfp4" else 32
    new.attrs |= {"weight_type": "e2m1", "block_size": block}

    def view(formal: str, *shape: int) -> None:
        tensor = TensorProto()
        tensor.CopyFrom(old.weights[formal])
        tensor.name, tensor.data_type, tensor.dims[:] = prefix + formal, TensorProto.UINT8, shape
        new.views.append(tensor)
        new.put(formal, tensor.name, "uint8", *shape)

    for n in "12":
        grid, codes = old.shape(f"s{n}"), old.info(f"w{n}")
        if len(grid) != 3 or f"t{n}" not in old.weights or old.shape(f"t{n}") != grid[:1]:
            raise Unconvertible("its scales are not those of FP4")
        experts, rows, columns = grid[0], grid[1], grid[2] * block
        if codes == TensorInfo("uint8", (experts, columns, rows // 2)):
            view(f"w{n}", experts, rows, columns // 2)
        if old.info(f"s{n}").dtype == "float8_e8m0fnu":
            view(f"s{n}", *grid)
        if block == 32:
            if (old.values(f"t{n}") != 1).any():
                raise Unconvertible("its global scales are not 1, and MXFP4 has none in QuantizedExperts")
            del new.names[f"t{n}"], new.infos[f"t{n}"]
    if block == 16:
        both = g.Expand(Value(g, old.names["t1"]).column(), [1, 1 + gated])
        new.put("t1", both.name, old.info("t1").dtype, *old.shape("t1"), 1 + gated)
