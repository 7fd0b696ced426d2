"""Holding a checkpoint's weights against those that its configuration calls for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from transformers import PreTrainedModel

from .errors import ExportError

_PREDICTION = "multi-token prediction"
# What a checkpoint may hold that reading text never uses, by a part of the weight's name.
_EXTRAS = {
    _PREDICTION: re.compile(r"(^|[._])(mtp|nextn)([._]|$)"),
    "images or audio": re.compile(r"(^|[._])(visual|vision|audio|multi_modal_projector|mm_projector)[._]"),
    "rotary frequencies, which are computed anew": re.compile(r"(^|[._])inv_freq$"),
}
# DeepSeek and others store multi-token prediction as one more layer. Only such a layer has this projection.
_PREDICTING_LAYER = re.compile(r"(.*\blayers\.\d+\.)eh_proj\.")


@contextmanager
def every_weight_accounted_for(source: str, notes: list[str]) -> Iterator[None]:
    """While a model loads: refuse one that differs from its checkpoint, and note the extras left out.

    transformers only warns of most differences, and its public report omits the weights that it knows of.
    """
    excuse, seen = PreTrainedModel._adjust_missing_and_unexpected_keys, []

    def watch(model: PreTrainedModel, found: Any) -> None:
        seen.append((found, set(found.unexpected_keys)))
        excuse(model, found)

    try:
        with mock.patch.object(PreTrainedModel, "_adjust_missing_and_unexpected_keys", watch):
            yield
    finally:
        # Where transformers raises too, its error points to a report in its log. Ours takes its place.
        for found, unused in seen:
            notes += _account(source, found, unused)
    assert seen, "this release of transformers loads weights by another path"


def _account(source: str, found: Any, unused: set[str]) -> list[str]:
    for name, trace in sorted(found.conversion_errors.items()):
        # It is a traceback, then the exception's message, then a summary.
        cause = "".join(trace.strip().splitlines()[-2:-1])
        raise ExportError(f"the weights of {source} that make up {name} do not fit together: {cause}")
    for name, stored, wanted in sorted(found.mismatched_keys):
        raise ExportError(
            f"{name} is {list(stored)} in {source}, and its config.json makes it {list(wanted)}"
        )
    if missing := found.missing_keys:
        raise ExportError(
            f"the checkpoint {source} lacks {len(missing)} of its weights, such as {min(missing)}"
        )

    layers = tuple(match[1] for name in unused if (match := _PREDICTING_LAYER.match(name)))
    extras: dict[str, list[str]] = {}
    for name in sorted(unused):
        kinds = [kind for kind, pattern in _EXTRAS.items() if pattern.search(name)]
        kinds += [_PREDICTION] * name.startswith(layers)
        kinds += ["parts that transformers knows it does not use"] * (name not in found.unexpected_keys)
        extras.setdefault(kinds[0] if kinds else "", []).append(name)
    if unknown := extras.get(""):
        raise ExportError(
            f"the checkpoint {source} has {len(unknown)} weights that the model of its config.json does not "
            f"use, such as {unknown[0]}; correct the configuration, or remove them"
        )
    return [
        f"Left out the weights of {kind}: {len(names)}, such as {names[0]}." for kind, names in extras.items()
    ]
