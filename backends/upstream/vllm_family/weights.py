"""A call's experts, laid out as the loaders of vLLM and SGLang leave them. No value changes."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch

from moespec.conformance import Attrs

Tensors = dict[str, torch.Tensor]
Method = Literal["float", "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16"]


@dataclass
class Weights:
    method: Method
    w1: torch.Tensor
    w2: torch.Tensor
    scales: Tensors = field(default_factory=dict)
    """With the zero points, under the names that both projects give them, such as `w1_scale`."""
    block_shape: list[int] | None = None
    by_row: bool = False
    """Each row of a matrix has one scale."""
    by_token: bool = False
    """Each row of activations is quantised with one scale."""


def lay_out(tensors: Tensors, attrs: Attrs, *, tokens_need_rows: bool) -> Weights:
    """`tokens_need_rows`: the kernel scales activations by token only if it scales weights by row."""
    if "s1" not in tensors:
        return Weights("float", tensors["w1"], tensors["w2"])
    if has_groups(tensors, attrs):
        return _in_groups(tensors, attrs)

    scheme = attrs["activation_scheme"]
    method: Method
    if attrs["weight_type"] == "e4m3":
        method = "fp8_w8a8"
        w1, w2 = (tensors[name].view(torch.float8_e4m3fn) for name in ("w1", "w2"))
    else:
        method = "int8_w8a8" if attrs["activation_bits"] else "int8_w8a16"
        w1, w2 = ((tensors[name] ^ 128).view(torch.int8) for name in ("w1", "w2"))
    s1, s2 = _in_float32(tensors["s1"]), _in_float32(tensors["s2"])
    if attrs["block_rows"] == 128:
        return Weights(method, w1, w2, {"w1_scale": s1, "w2_scale": s2}, [128, 128])

    by_token = method == "int8_w8a8" or scheme == "fp8_token"
    # The kernels have one tensor scale for w1, so those of gate and up go in as a scale for each row.
    by_row = (
        attrs["block_rows"] == 1
        or attrs["gating"] != "none"
        or method == "int8_w8a16"
        or (by_token and tokens_need_rows)
    )
    if by_row:
        s1, s2 = _for_each_row(s1, w1, attrs["gating"]), _for_each_row(s2, w2, "none")
    else:
        s1, s2 = s1.flatten(), s2.flatten()
    scales = {"w1_scale": s1, "w2_scale": s2}
    if scheme == "fp8_static":
        scales |= {"a1_scale": tensors["a1"], "a2_scale": tensors["a2"]}
    return Weights(method, w1, w2, scales, by_row=by_row, by_token=by_token)


def has_groups(tensors: Tensors, attrs: Attrs) -> bool:
    if attrs["weight_type"] != "int" or attrs["block_rows"] != 1:
        return False
    return attrs["block_size"] > 0 or attrs["bits"] == 4 or "z1" in tensors


def expert_map(tensors: Tensors, attrs: Attrs) -> torch.Tensor | None:
    """Each expert's local index or -1, which is how both describe a shard. None if all are here."""
    if "expert_map" in tensors:
        return tensors["expert_map"]
    start, local = attrs["expert_start"], len(tensors["w1"])
    experts = attrs["num_experts"] or start + local
    if experts == local:
        return None
    index = torch.arange(-start, experts - start, dtype=torch.int32, device=tensors["ids"].device)
    return index.masked_fill((index < 0) | (index >= local), -1)


def _in_groups(tensors: Tensors, attrs: Attrs) -> Weights:
    widths = {"1": tensors["x"].shape[1], "2": tensors["w2"].shape[2] * 8 // attrs["bits"]}
    # Both matrices have one size of group, so a whole row's scale is repeated, as vLLM's loader does it.
    size = attrs["block_size"] or math.gcd(128, *widths.values())
    scales = {}
    for n, width in widths.items():
        scales[f"w{n}_scale"] = tensors[f"s{n}"].expand(-1, -1, width // size).contiguous()
        if f"z{n}" in tensors:
            zeros = tensors[f"z{n}"].expand(-1, -1, width // size)
            packed = zeros[:, ::2] | zeros[:, 1::2] << 4 if attrs["bits"] == 4 else zeros
            scales[f"w{n}_zp"] = packed.contiguous()
    method: Method = "int4_w4a16" if attrs["bits"] == 4 else "int8_w8a16"
    return Weights(method, tensors["w1"], tensors["w2"], scales, [0, size])


def _in_float32(scales: torch.Tensor) -> torch.Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _for_each_row(scales: torch.Tensor, matrices: torch.Tensor, gating: str) -> torch.Tensor:
    rows = matrices.shape[1] // scales.shape[1]
    return scales.repeat(1, rows, 1) if gating == "interleaved" else scales.repeat_interleave(rows, 1)
