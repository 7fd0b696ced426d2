"""Finding the tensors of each quantised weight among those of a checkpoint."""

import re
from collections.abc import Callable, Iterator, Mapping

import torch

from moespec.checkpoint_formats import Scheme
from moespec.exporter.errors import ExportError
from moespec.exporter.matrices import InMemory, Matrix, Stacked
from . import layouts
from .settings import Quantization
from .tensors import MisfitError, Stored

_LAYOUTS: dict[str, layouts.Layout] = {"awq": layouts.awq, "gptq": layouts.gptq, "mxfp4": layouts.gpt_oss}
_CODE_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.uint8, torch.int8)
# For each role, the ends of the names that it goes by.
_ROLES = {
    "weight_packed": ["weight_packed"],
    "weight_scale": ["weight_scale", "weight_scale_inv", "scale", "qscale_weight"],
    "weight_scale_2": ["weight_scale_2"],
    "weight_global_scale": ["weight_global_scale"],
    "weight_zero_point": ["weight_zero_point"],
    "weight_shape": ["weight_shape"],
    "g_idx": ["g_idx", "weight_g_idx"],
    **{role: [role] for role in ("qweight", "qzeros", "scales", "blocks")},
}
_CODES = re.compile(r"(.*?)(?:\.qweight|\.weight_packed|_weight_packed|_packed|_blocks)")
_SCALES = re.compile(r".*[._](scales?|scale_inv|qscale_weight|zero_point)")
# They say how to round activations and the cache, which an export does not do.
_CALIBRATION = re.compile(
    r".*[._]((input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point)|input_scale_ub|qscale_act)"
    r"|.*\.[kv]_proj\.[kv]_bias"
)


class ZeroBias(InMemory):
    """AutoGPTQ gives every layer a bias. A model that has none there may pass it over."""


def as_matrices(
    tensors: Mapping[str, Matrix],
    quantization: Quantization,
    is_extra: Callable[[str], bool],
    notes: list[str],
) -> dict[str, Matrix]:
    """Each quantised weight's tensors become one matrix. What `is_extra` never runs, so it may misfit."""
    result, calibration = dict(tensors), [name for name in tensors if _CALIBRATION.fullmatch(name)]
    for name in calibration:
        del result[name]
    weights = dict(_quantised_weights(result))
    candidates = quantization.schemes_for([weight.removesuffix(".weight") for weight in weights])
    for (weight, names), schemes in zip(weights.items(), candidates, strict=True):
        stored = Stored({role: tensors[name] for role, name in names.items()}, names)
        try:
            matrix = _read(stored, schemes, quantization)
        except MisfitError as error:
            if is_extra(weight):
                continue
            raise ExportError(
                f"the checkpoint's quantization_config does not explain {weight}: {error}"
            ) from None
        for name in names.values():
            del result[name]
        result[weight] = matrix
        bias = weight.removesuffix("weight") + "bias"
        if "qweight" in names and bias in result and not (values := result[bias].read()).any():
            result[bias] = ZeroBias(values)

    if calibration or any(scheme.activations for scheme in quantization.schemes):
        left_out = (
            f" Left out their scales: {len(calibration)}, such as {min(calibration)}." if calibration else ""
        )
        notes.append(
            f"The checkpoint's own quantisation of activations or the cache is not applied.{left_out}"
        )
    return result


def _quantised_weights(tensors: Mapping[str, Matrix]) -> Iterator[tuple[str, dict[str, str]]]:
    """The name that each would have in floats, and the names of its tensors by their role."""
    for name, tensor in tensors.items():
        if (match := _CODES.fullmatch(name)) and not tensor.dtype.is_floating_point:
            weight = match[1] + ".weight" * (name[len(match[1])] == ".")
        elif tensor.dtype in _CODE_TYPES and tensor.ndim > 1 and not _SCALES.fullmatch(name):
            weight = name
        else:
            continue
        names = {"weight": weight} if weight in tensors else {}
        for role, endings in _ROLES.items():
            # A linear layer has `X.weight_scale`. A stack of experts has `X_weight_scale` or `X_scale`.
            if weight.endswith(".weight"):
                spellings = [weight.removesuffix("weight") + ending for ending in endings]
            else:
                spellings = [
                    f"{weight}_{end}" for each in endings for end in (each, each.removeprefix("weight_"))
                ]
            # Of two for one role the second stays behind, and is refused as a weight that nothing uses.
            if found := next(filter(tensors.__contains__, spellings), None):
                names[role] = found
        yield weight, names


def _read(stored: Stored, schemes: list[Scheme] | None, quantization: Quantization) -> Matrix:
    if schemes is None:
        raise MisfitError("it lists that layer as one that is not quantised")
    misfits = []
    for scheme in schemes:
        try:
            return _read_as(stored, scheme, quantization)
        except MisfitError as error:
            misfits.append(f"for {scheme}, {error}")
    raise MisfitError("; ".join(dict.fromkeys(misfits)) or "it has no quantised weights")


def _read_as(stored: Stored, scheme: Scheme, quantization: Quantization) -> Matrix:
    def one(own: Stored) -> Matrix:
        matrix = _LAYOUTS.get(quantization.method, layouts.in_rows)(own, scheme, quantization.settings)
        if own.unused:
            raise MisfitError(f"{own.names[min(own.unused)]} has no meaning")
        return matrix

    role = next(each for each in ("blocks", "qweight", "weight_packed", "weight") if each in stored)
    codes = stored.tensors[role]
    if codes.ndim == (4 if role == "blocks" else 3) and 0 not in codes.shape:
        return Stacked([one(stored.of_expert(expert, len(codes))) for expert in range(len(codes))])
    return one(Stored(stored.tensors, stored.names))
