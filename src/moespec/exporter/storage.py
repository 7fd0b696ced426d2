"""How the matrices are to be stored, and how they were."""

from dataclasses import dataclass, field
from typing import Any

import torch

from .matrices import Matrix
from .quantize import Quantizer
from .twin import Rounding


@dataclass(frozen=True)
class Storage:
    """Experts are stored as `dtype`, or else every large matrix is quantised by `quantizer`."""

    dtype: torch.dtype
    quantizer: Quantizer | None
    int8_activations: bool = True
    """Whether quantised products may round their activations."""
    keep_codes: bool = False
    """In place of both: every matrix stays as the checkpoint has it, if an operator takes it so."""


@dataclass
class Lowered:
    expert_layers: int = 0
    routers: int = 0
    roundings: dict[str, Rounding | Matrix] = field(default_factory=dict)
    """What storing did to each matrix that it changed."""
    expert_formats: list[dict[str, Any]] = field(default_factory=list)
    """The attributes of each node's format, if it is quantised."""
    expert_dtypes: set[torch.dtype] = field(default_factory=set)
    """The types of the other nodes' matrices."""
    decoded: list[str] = field(default_factory=list)
    """The quantised matrices and experts that are stored in float32, although codes were to be kept."""
