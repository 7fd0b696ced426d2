"""Nodes that stand for a whole step while torch traces, until `lowering` spells them out."""

from collections.abc import Sequence
from typing import Any

import torch

DOMAIN = "moespec.markers"


def mark(name: str, inputs: Sequence[torch.Tensor], shape: Sequence[int], **attrs: Any) -> torch.Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{name}", inputs, attrs, dtype=torch.float32, shape=shape, version=1
    )


def mark_many(
    name: str, inputs: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]], **attrs: Any
) -> Sequence[torch.Tensor]:
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{name}", inputs, attrs, dtypes=[torch.float32] * len(shapes), shapes=shapes, version=1
    )
