"""Holding a checkpoint's weights against those that its configuration calls for."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from transformers import PreTrainedModel

from .errors import ExportError
from .matrices import Matrix

_PREDICTION = "multi-token prediction"
# What a checkpoint may hold that reading text never uses, by a part of the weight's name.
_EXTRAS = {
    _PREDICTION: re.compile(r"(^|[._])(mtp|nextn)([._]|$)"),
    "images or audio": re.compile(r"(^|[._])(visual|vision|audio|multi_modal_projector|mm_projector)[._]"),
    "rotary frequencies, which are computed anew": re.compile(r"(^|[._])inv_freq$"),
}
# DeepSeek and others store multi-token prediction as one more layer. Only such a layer has this projection.
_PREDICTING_LAYER = re.compile(r"(.*\blayers\.\d+\.)eh_proj\.")


def refuse_misfits(source: str, found: Mapping[str, Matrix], wanted: Mapping[str, torch.Tensor]) -> None:
    for name, matrix in sorted(found.items()):
        if matrix.shape != wanted[name].shape:
            raise ExportError(
                f"{name} is {list(matrix.shape)} in {source}, and its config.json makes it "
                f"{list(wanted[name].shape)}"
            )
        holds_codes = matrix.dtype.itemsize == 1 if matrix.dtype.is_floating_point else matrix.ndim > 1
        if (holds_codes or matrix.dtype.is_complex) and wanted[name].is_floating_point():
            raise ExportError(
                f"{name} is {str(matrix.dtype).removeprefix('torch.')} in {source}, and its config.json has "
                "no quantization_config that explains this"
            )


def account(
    source: str, model: PreTrainedModel, absent: Collection[str], unused: Collection[str]
) -> list[str]:
    """Refuse a model that differs from its checkpoint, and give a line for each kind of extra left out."""
    if missing := [name for name in absent if not _matches(name, model._keys_to_ignore_on_load_missing)]:
        raise ExportError(
            f"the checkpoint {source} lacks {len(missing)} of its weights, such as {min(missing)}"
        )

    layers = tuple(match[1] for name in unused if (match := _PREDICTING_LAYER.match(name)))
    known = [*(model._keys_to_ignore_on_load_unexpected or ()), r"(^|\.)position_ids$"]
    extras: dict[str, list[str]] = {}
    for name in sorted(unused):
        kinds = [kind for kind, pattern in _EXTRAS.items() if pattern.search(name)]
        kinds += [_PREDICTION] * name.startswith(layers)
        kinds += ["parts that transformers knows it does not use"] * _matches(name, known)
        extras.setdefault(kinds[0] if kinds else "", []).append(name)
    if unknown := extras.get(""):
        raise ExportError(
            f"the checkpoint {source} has {len(unknown)} weights that the model of its config.json does not "
            f"use, such as {unknown[0]}; correct the configuration, or remove them"
        )
    return [
        f"Left out the weights of {kind}: {len(names)}, such as {names[0]}." for kind, names in extras.items()
    ]


def extras_among(names: Iterable[str]) -> Callable[[str], bool]:
    """Tells whether a name belongs to a part that reading text never uses."""
    layers = tuple(match[1] for name in names if (match := _PREDICTING_LAYER.match(name)))
    return lambda name: name.startswith(layers) or any(each.search(name) for each in _EXTRAS.values())


def _matches(name: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
