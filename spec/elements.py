"""The types of codes and of scales: spec/quantization.md. No kernel uses this module, so each checks it."""

from functools import cache

import ml_dtypes
import numpy as np

from .tensors import Array, binade


@cache
def bits_of(element: str) -> int:
    return int((ml_dtypes.finfo if "float" in element else ml_dtypes.iinfo)(element).bits)


def middle(element: str) -> int:
    """The zero point that the type has unless one is stored."""
    return 0 if "float" in element else 1 << bits_of(element) - 1


@cache
def top(element: str) -> float:
    """The largest level."""
    return float(ml_dtypes.finfo(element).max) if "float" in element else middle(element) - 1.0


def nearest(values: Array, element: str) -> Array:
    """The nearest levels to float64 values, with ties to even. Values out of range saturate."""
    clipped = np.clip(values, -top(element), top(element))
    step = spacing(clipped, element)
    return np.asarray(np.rint(clipped / step) * step)


def spacing(values: Array, element: str) -> Array:
    """The distance between the two levels that each value lies between."""
    if "float" not in element:
        return np.ones_like(values)
    info = ml_dtypes.finfo(element)
    return np.asarray(np.maximum(binade(values), float(info.smallest_normal)) * float(info.eps))


def encode(levels: Array, element: str) -> Array:
    """The bytes of levels that the type holds. Codes lie along the last axis, the first one lowest."""
    if "float" in element:
        codes = levels.astype(element).view(np.uint8)
    else:
        codes = levels.astype(np.int8, copy=False).view(np.uint8) + np.uint8(middle(element))
    return codes if bits_of(element) == 8 else codes[..., 0::2] | codes[..., 1::2] << 4


def decode(packed: Array, element: str) -> Array:
    """The float32 levels of bytes."""
    by_byte = _levels_by_byte(element)
    return by_byte.take(packed, axis=0).reshape(*packed.shape[:-1], packed.shape[-1] * by_byte.shape[1])


def scale_values(scales: Array) -> Array:
    """Stored scales in float32, which holds every one. uint8 stands for E8M0."""
    typed = scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales
    return typed.astype(np.float32, copy=False)


def stored_scales(values: Array, dtype: str) -> Array:
    """The nearest scales of a type. uint8 stands for E8M0."""
    if dtype == "uint8":
        return values.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8)
    return values.astype(np.float32, copy=False).astype(dtype, copy=False)


def in_blocks(rows: Array, block: int) -> Array:
    """[..., width] as [..., blocks, block]. 0 is a whole row, and zeros fill a smaller last block."""
    block = block or rows.shape[-1]
    if missing := -rows.shape[-1] % block:
        rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, missing)])
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // block, block)


def in_rows(blocks: Array, width: int) -> Array:
    """Undoes `in_blocks`."""
    return blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1])[..., :width]


@cache
def _levels_by_byte(element: str) -> Array:
    """[256, codes in a byte]"""
    bits = bits_of(element)
    codes = np.arange(256, dtype=np.uint8)[:, np.newaxis] >> np.arange(0, 8, bits, dtype=np.uint8)
    values: Array = (codes & np.uint8(2**bits - 1)).view(element).astype(np.float32)
    return values - middle(element)
