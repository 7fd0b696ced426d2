"""Codes and scales to float32, and the quantisation of activations, in plain torch.

Bytes are looked up in tables, so a device needs no arithmetic on float8.
"""

import torch
from torch import Tensor
from torch.nn import functional

from moespec.kernels.formats import LEAST_PEAK, TOP, Scheme, codes_per_byte, weight_element
from moespec.spec.tensors import Attrs

_BYTES = torch.arange(256, dtype=torch.uint8, device="cpu")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cpu")
_LEVELS = {
    "int8": _BYTES.float() - 128,
    "int4": _BYTES[:16].float() - 8,
    "e4m3": _BYTES.view(torch.float8_e4m3fn).float(),
    "e2m1": torch.cat([_E2M1, -_E2M1]),
    "e8m0": _BYTES.view(torch.float8_e8m0fnu).float(),
}
_E4M3_NAN = 0x7F
# The bits of the mantissa, and the smallest normal level.
_PRECISION = {"e4m3": (3, 2.0**-6), "e2m1": (1, 1.0)}


def nan_unless_finite(values: Tensor) -> Tensor:
    """Ahead of a step that would make an infinity finite."""
    return torch.where(values.isfinite(), values, torch.nan)


def _levels(codes: Tensor, element: str) -> Tensor:
    if codes_per_byte(element) == 2:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
    table = _LEVELS[element].to(codes.device)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def _scale_values(scales: Tensor) -> Tensor:
    if scales.element_size() > 1:
        return scales.float()
    return _levels(scales.view(torch.uint8), "e8m0" if scales.dtype == torch.uint8 else "e4m3")


def _spread(by_block: Tensor, axis: int, block: int, size: int) -> Tensor:
    """Give each of `size` places its block's value. A block of 0 is the whole axis, which broadcasts."""
    return by_block.repeat_interleave(block, axis).narrow(axis, 0, size) if block else by_block


def decode_matrix(codes: Tensor, scales: Tensor, zeros: Tensor | None, attrs: Attrs) -> Tensor:
    """One matrix, before any tensor scale."""
    levels = _levels(codes, weight_element(attrs))
    rows, columns = levels.shape

    def spread(by_block: Tensor) -> Tensor:
        return _spread(_spread(by_block, 0, attrs["block_rows"], rows), 1, attrs["block_size"], columns)

    if zeros is not None:
        levels -= spread(zeros.float() - 2 ** (attrs["bits"] - 1))
    return levels * spread(_scale_values(scales))


def decode_rows(codes: Tensor, scales: Tensor | None, scheme: Scheme, calibrated: Tensor | float) -> Tensor:
    levels = _levels(codes, scheme.element)
    if scales is None:
        return levels * calibrated
    return levels * _spread(_scale_values(scales) * calibrated, 1, scheme.block, levels.shape[1])


def _nearest(values: Tensor, element: str) -> Tensor:
    """The nearest levels, with ties to even. Values out of range saturate."""
    mantissa_bits, least_normal = _PRECISION[element]
    values = values.clamp(-TOP[element], TOP[element])
    step = _power_of_two(values.abs().clamp(min=least_normal), up=False) / (1 << mantissa_bits)
    return (values / step).round() * step


def _power_of_two(positive: Tensor, *, up: bool) -> Tensor:
    return ((positive.view(torch.int32) + up * 0x7FFFFF) & 0x7F800000).view(torch.float32)


def coarsen(rows: Tensor, scheme: Scheme, calibrated: Tensor | float) -> Tensor:
    """What float32 rows stand for once the scheme has quantised them."""
    levels, scales = _quantize(rows, scheme, calibrated)
    return (levels * scales).flatten(1)[:, : rows.shape[1]]


def encode_rows(rows: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The E4M3 codes of float32 rows, and their float32 scales, as `decode_rows` takes them."""
    levels, scales = _quantize(rows, scheme, 1.0)
    levels = levels.flatten(1)[:, : rows.shape[1]]
    magnitudes = torch.bucketize(levels.abs(), _LEVELS["e4m3"][:_E4M3_NAN].to(rows.device))
    codes = torch.where(levels.isnan(), _E4M3_NAN, magnitudes + 128 * (levels < 0))
    return codes.to(torch.uint8), scales.flatten(1)


def _quantize(rows: Tensor, scheme: Scheme, calibrated: Tensor | float) -> tuple[Tensor, Tensor]:
    """Levels by row, block and column, and each block's scale. Zeros fill up the last block."""
    width = rows.shape[1]
    block = scheme.block or width
    blocks = torch.unflatten(functional.pad(nan_unless_finite(rows), (0, -width % block)), 1, (-1, block))
    peak = blocks.abs().amax(dim=2, keepdim=True) / calibrated
    scale = peak.clamp(min=LEAST_PEAK) / TOP[scheme.element]
    match scheme.rule:
        case "one":
            scale = torch.ones_like(scale)
        case "up":
            scale = _power_of_two(scale, up=True)
        case "e4m3":
            scale = _nearest(scale, "e4m3")
    scale = scale * calibrated
    return _nearest(blocks / torch.where(scale == 0, 1, scale), scheme.element), scale
