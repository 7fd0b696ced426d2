"""Building one of transformers' model classes without the model around it."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from torch import nn


def build(names: Sequence[str], turn: int, config: Mapping[str, Any], **arguments: Any) -> nn.Module:
    """One of the classes, each named as "folder.Class". They take turns by the sizes of the layer.

    A real configuration would check the sizes against those of attention, and give a default for a field
    that has been renamed.
    """
    folder, name = names[turn % len(names)].split(".")
    model_class = getattr(import_module(f"transformers.models.{folder}.modeling_{folder}"), name)
    module: nn.Module = model_class(SimpleNamespace(**config), **arguments)
    return module.eval()
