"""A caller's tensors as the specification types them, wherever that changes no value."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from moespec.spec.schema import Tensor
from moespec.spec.tensors import Array, dtype_of

# The specification holds all codes, and E8M0 scales, as bytes.
_CODES = ("float8_e4m3fn", "float8_e8m0fnu")
_HALVES = ("float16", "bfloat16")


def as_ranks(given: object, slots: Mapping[str, Tensor], widen: bool) -> list[Any]:
    """One dict a rank. Anything else is passed on as it is, for validation to name.

    A float is widened only if ``widen``, since an output's type is part of the result.
    """
    is_list = isinstance(given, list | tuple) and all(isinstance(rank, Mapping) for rank in given)
    return [
        {
            name: _typed(_as_array(each), slots.get(name), widen)
            for name, each in rank.items()
            if each is not None
        }
        if isinstance(rank, Mapping)
        else rank
        for rank in (given if is_list else [given])  # type: ignore[attr-defined]
    ]


def has_16_bits(ranks: list[Any], name: str) -> bool:
    tensors = (rank.get(name) for rank in ranks if isinstance(rank, Mapping))
    return any(isinstance(each, np.ndarray) and each.dtype.name in _HALVES for each in tensors)


def _as_array(tensor: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return np.asarray(tensor) if hasattr(tensor, "__array__") else tensor
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "bfloat16":
        return tensor.detach().view(torch.int16).numpy(force=True).view(dtype_of(name))
    if name.startswith(("float8", "float4")):
        codes = tensor.detach().view(torch.uint8).numpy(force=True)
        return codes if name.endswith("_x2") else codes.view(dtype_of(name))
    return tensor.numpy(force=True)


def _typed(array: Any, slot: Tensor | None, widen: bool) -> Any:
    if slot is None or not isinstance(array, np.ndarray) or array.dtype.name in slot.dtypes:
        return array
    name = array.dtype.name
    if name in _CODES and "uint8" in slot.dtypes:
        return array.view(np.uint8)
    if widen and name in _HALVES and slot.dtypes == ("float32",):
        return array.astype(np.float32)
    if array.dtype.kind in "iu" and slot.dtypes in (("int32",), ("int64",)):
        indices: Array = array.astype(slot.dtypes[0])
        return indices if np.array_equal(indices, array) else array
    return array
