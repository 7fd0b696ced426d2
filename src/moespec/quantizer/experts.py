"""`quantize_experts`: float experts in any weight format of the standard."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from moespec.checkpoint_formats import INTEGER_BLOCKS
from moespec.errors import MoespecError
from moespec.spec import elements
from moespec.spec.weight_formats import FORMAT_ATTRS, WeightFormat, parts_of_rows, weight_format
from .integers import DEFAULT_BLOCK_SIZES, expert_codes, fitting_block

Tensor = torch.Tensor

_GATINGS = ("concat", "interleaved", "none")


def quantize_experts(
    w1: Tensor, w2: Tensor, format: str = "int4", *, block_size: int | None = None, gating: str = "concat"
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the attributes, by name, with which `quantized_experts` stands for these matrices.

    Args:
        w1: [experts, N, hidden], as `experts` takes it. The results are on its device.
        w2: [experts, hidden, inner].
        format: a weight format of the standard, such as int4, int8, fp8_block, mxfp4 or nvfp4.
        block_size: weights that share a scale in int4 and int8, or 0 for a row. By default 64 in int4 and
            128 in int8, or less so as to divide both widths.
        gating: how `w1` joins gate and up.
    """
    _check_matrices(w1, w2, gating)
    attrs = _attributes(format, block_size, w2.shape[1:])
    tensors = {}
    for number, stack in ((1, w1), (2, w2)):
        read, joined = partial(_finite, f"w{number}", stack.detach()), gating if number == 1 else None
        each: Iterable[tuple[Tensor, ...]]
        if format in ("int4", "int8"):
            each = expert_codes(read, len(stack), attrs["bits"], attrs["block_size"], joined)
        else:
            form = weight_format(attrs)
            each = (_nearest_codes(form, joined or "none", read(expert)) for expert in range(len(stack)))
        for letter, parts in zip("wst", zip(*each, strict=True), strict=False):
            tensors[f"{letter}{number}"] = torch.stack(parts).to(w1.device)
    if "t2" in tensors:
        tensors["t2"] = tensors["t2"].flatten()
    return tensors, attrs | {"gating": gating}


def _check_matrices(w1: Tensor, w2: Tensor, gating: str) -> None:
    if gating not in _GATINGS:
        raise MoespecError(f"gating must be one of {', '.join(_GATINGS)}; got {gating!r}")
    for name, stack in (("w1", w1), ("w2", w2)):
        if not (
            isinstance(stack, Tensor) and stack.is_floating_point() and stack.ndim == 3 and stack.numel()
        ):
            raise MoespecError(f"{name} must be a float torch tensor with three axes, none of them empty")
    experts, hidden, inner = w2.shape
    if w1.shape != (expected := (experts, inner if gating == "none" else 2 * inner, hidden)):
        raise MoespecError(
            f"with gating={gating!r} and a w2 of {list(w2.shape)}, w1 must be {list(expected)}; "
            f"got {list(w1.shape)}"
        )


def _attributes(format: str, block_size: int | None, widths: torch.Size) -> dict[str, Any]:
    if format not in FORMAT_ATTRS:
        raise MoespecError(f"format must be one of {', '.join(FORMAT_ATTRS)}; got {format!r}")
    attrs = dict(FORMAT_ATTRS[format])
    if format in ("int4", "int8"):
        if block_size not in (None, 0, *INTEGER_BLOCKS):
            raise MoespecError(f"block_size must be one of {(0, *INTEGER_BLOCKS)}; got {block_size!r}")
        default = fitting_block(DEFAULT_BLOCK_SIZES[attrs["bits"]], *widths)
        attrs["block_size"] = default if block_size is None else int(block_size)
    elif block_size is not None:
        raise MoespecError(f"{format} has blocks of its own, and takes no block_size")
    form = weight_format(attrs)
    unit = (form.block_rows == 1 and form.block_columns) or 8 // form.bits
    if any(width % unit for width in widths):
        raise MoespecError(f"{format} needs widths that {unit} divides, and these are {list(widths)}")
    return attrs


def _finite(name: str, stack: Tensor, expert: int) -> Tensor:
    matrix = stack[expert].to("cpu", torch.float32)
    if not matrix.isfinite().all():
        raise MoespecError(f"{name} has values that are not finite, so it cannot be quantised")
    return matrix


def _nearest_codes(form: WeightFormat, gating: str, matrix: Tensor) -> tuple[Tensor, ...]:
    """Codes, block scales and any tensor scales. Each block's peak goes to the largest level, or near it."""
    values, dtype = matrix.numpy().astype(np.float64), form.scales[0]
    rows, top = len(values), elements.top(form.element)
    wanted = np.abs(elements.in_blocks(values, form.block_columns)).max(-1) / top

    tensor_scales = []
    if form.tensor_scale:
        part = parts_of_rows(rows, gating)[0]
        peaks = np.array([wanted[part == each].max() for each in np.unique(part)])
        tensor_scales.append((peaks / elements.top(dtype)).clip(min=2.0**-126).astype(np.float32))
        of_row = tensor_scales[0][part, np.newaxis]
        values, wanted = values / of_row, wanted / of_row

    of_block = np.zeros(form.stored_shapes(values.shape, gating)[1])
    np.maximum.at(of_block, form.scale_rows(rows, gating), wanted)
    if dtype == "uint8":
        of_block = np.exp2(np.ceil(np.log2(of_block.clip(min=2.0**-127))))
    scales = elements.stored_scales(of_block, dtype)
    steps = form.spread(elements.scale_values(scales), values.shape, gating)
    codes = form.encode(elements.nearest(values / np.where(steps > 0, steps, 1), form.element))
    stored = torch.from_numpy(scales.view(np.uint8)).view(getattr(torch, dtype))
    return torch.from_numpy(codes).contiguous(), stored, *map(torch.from_numpy, tensor_scales)
