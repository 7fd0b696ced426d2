"""Bringing quantised matrices into one of the standard's formats, without changing a value.

A node takes one format, and a checkpoint may give each matrix its own. So a scale is repeated over smaller
blocks, or widened, 4-bit integers take a byte, and symmetric ones get zero points, as far as is needed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

import torch

from moespec.checkpoint_formats import INTEGER_BLOCKS, Scheme
from moespec.spec.weight_formats import weight_format
from .codes import block_of, has_nan, scale_values, unpacked, weight_type
from .errors import ExportError
from .matrices import Coded, Coding, Matrix

Tensor = torch.Tensor
Gated = tuple[Matrix, str]
"""A single matrix, and how it joins gate and up."""

# The largest blocks first.
_BLOCKS = {
    "int": [(0, 0), (128, 128), (1, 0), *((1, size) for size in reversed(INTEGER_BLOCKS))],
    "e4m3": [(0, 0), (128, 128), (1, 0), (1, 32)],
    "e2m1": [(1, 32), (1, 16)],
}


def common_coding(matrices: Sequence[Gated], blocks: Sequence[tuple[int, int]] = ()) -> Coding | None:
    """The smallest format that holds them all, if there is one. `blocks` narrows the choice."""
    codings = [part.coding for matrix, _ in matrices for part in matrix.parts if part.coding]
    kinds = set(map(weight_type, codings))
    if len(codings) < sum(len(matrix.parts) for matrix, _ in matrices) or len(kinds) > 1:
        return None
    kind, bits = kinds.pop(), max(coding.attrs["bits"] for coding in codings)
    has_zeros = any(coding.has_zeros for coding in codings)
    dtype, *others = {coding.scale_dtype for coding in codings}
    if others and torch.float8_e4m3fn in (dtype, *others):
        return None
    dtype = torch.float32 if others else dtype
    if dtype == torch.float8_e4m3fn and not all(map(_has_a_part_for_each_tensor_scale, matrices)):
        return None
    layouts = {(_layout(matrix), matrix.shape[1], gating) for matrix, gating in matrices}
    for block in blocks or _BLOCKS.get(kind, ()):
        coding = Coding(_attrs(kind, bits, *block), dtype, has_zeros)
        if _is_admitted(coding) and all(_sources(*each, block) is not None for each in layouts):
            return coding
    return None


def recoded(matrix: Matrix, gating: str, target: Coding) -> Coded:
    """`target` comes from `common_coding`. Its tensor scales are gate's and up's, or the only one."""
    sources = _sources(_layout(matrix), matrix.shape[1], gating, block_of(target))
    assert sources is not None
    rows, columns = sources
    parts = list(_widened(matrix.parts, columns, target))
    tensor_scales = [part.tensor_scales for part in parts if part.tensor_scales is not None]
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return Coded(
        torch.cat([part.codes for part in parts]),
        torch.cat([part.scales for part in parts])[rows].view(target.scale_dtype),
        torch.cat(zeros)[rows] if zeros else None,
        torch.cat(tensor_scales).expand(1 if gating == "none" else 2) if tensor_scales else None,
    )


def present(name: str, coded: Coded, coding: Coding) -> dict[str, Tensor]:
    """The tensors that it has. A broken one is refused, since the self-check does not reach every expert."""
    scales = [scale_values(each) for each in (coded.scales, coded.tensor_scales) if each is not None]
    if not all(each.isfinite().all() for each in scales) or (
        weight_type(coding) == "e4m3" and has_nan(coded.codes)
    ):
        raise ExportError(f"{name} has scales or codes that are not finite")
    if coded.scales.dtype == torch.float8_e4m3fn and scales[0].signbit().any():
        raise ExportError(f"{name} has negative block scales, which NVFP4 does not define")
    return {part: tensor for part, tensor in vars(coded).items() if tensor is not None}


def _widened(parts: Sequence[Matrix], columns: Sequence[Tensor], target: Coding) -> Iterator[Coded]:
    """With the target's codes, and its blocks along each row. The scales are integers of the same bits."""
    for part, across in zip(parts, columns, strict=True):
        coded, coding = part.coded(), part.coding
        assert coded is not None
        assert coding is not None
        codes, scales, zeros, bits = coded.codes, coded.scales, coded.zeros, coding.attrs["bits"]
        if zeros is None and target.has_zeros:
            zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
        if bits != target.attrs["bits"]:
            codes = unpacked(codes, bits) + (0 if target.has_zeros else 128 - 8)
        if scales.dtype != target.scale_dtype:
            scales = scale_values(scales)
        # torch cannot index every type.
        plain = scales.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[scales.dtype.itemsize])
        yield Coded(codes, plain[:, across], None if zeros is None else zeros[:, across], coded.tensor_scales)


def _has_a_part_for_each_tensor_scale(gated: Gated) -> bool:
    matrix, gating = gated
    sizes = [len(part) for part in matrix.parts]
    return len(sizes) == 1 or (gating == "concat" and sizes == [len(matrix) // 2] * 2)


def _attrs(kind: str, bits: int, rows: int, columns: int) -> dict[str, int | str]:
    """Opset 2's attributes are left out at their defaults, so that the node may stay in opset 1."""
    attrs: dict[str, int | str] = {"bits": bits, "block_size": columns}
    return (
        attrs | ({} if kind == "int" else {"weight_type": kind}) | ({} if rows == 1 else {"block_rows": rows})
    )


def _is_admitted(coding: Coding) -> bool:
    scheme = Scheme(
        weight_type(coding), coding.attrs["bits"], *block_of(coding), zero_points=coding.has_zeros
    )
    scales = str(coding.scale_dtype).removeprefix("torch.")
    return scheme.is_standard and scales in weight_format(coding.attrs).scales


_Layout = tuple[tuple[int, int, int], ...]


def _layout(matrix: Matrix) -> _Layout:
    """The rows of each part, and its block."""
    return tuple((len(part), *block_of(part.coding)) for part in matrix.parts if part.coding)


@lru_cache(maxsize=64)
def _sources(
    layout: _Layout, width: int, gating: str, block: tuple[int, int]
) -> tuple[Tensor, list[Tensor]] | None:
    """For each row of the new scales, its row among those of all parts; and for each part, likewise, columns.

    None if a new block would span several old ones.
    """
    down, across = block
    if down == 1 and across and width % across:
        return None
    of_part = [torch.arange(rows) // (height or rows) for rows, height, _ in layout]
    firsts = accumulate((int(each[-1]) + 1 for each in of_part), initial=0)
    old_rows = torch.cat([each + first for each, first in zip(of_part, firsts, strict=False)])
    form = replace(weight_format({"bits": 8}), block_rows=down)
    rows = _within(torch.from_numpy(form.scale_rows(len(old_rows), gating)), old_rows)
    index = torch.arange(width)
    columns = [_within(index // (across or width), index // (size or width)) for *_, size in layout]
    found = [each for each in columns if each is not None]
    return None if rows is None or len(found) < len(columns) else (rows, found)


def _within(new: Tensor, old: Tensor) -> Tensor | None:
    """Given both blocks of each row or column, the old block in which each new one lies."""
    sources = torch.zeros(int(new.max()) + 1, dtype=torch.int64).scatter_(0, new, old)
    return sources if torch.equal(sources[new], old) else None
