"""How the matrices are to be stored, and how they were."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .matrices import Matrix
from .policy import Quantizer


@dataclass(frozen=True)
class Storage:
    """Experts are stored as `dtype`, or else every large matrix is quantised by `quantizer`."""

    dtype: torch.dtype
    quantizer: Quantizer | None
    int8_activations: bool = True
    """Whether quantised products may round their activations."""
    keep_codes: bool = False
    """In place of both: every matrix stays as the checkpoint has it, if an operator takes it so."""
    all_float32: bool = False
    """Whether the other matrices are float32 even where 16 bits would hold their values."""

    @property
    def is_exact(self) -> bool:
        """Whether a quantised checkpoint's values stay as they are."""
        return self.keep_codes or (self.quantizer is None and self.dtype == torch.float32)


@dataclass
class Lowered:
    expert_layers: int = 0
    routers: int = 0
    stored: dict[str, Matrix] = field(default_factory=dict)
    """The values of each matrix that storing changed."""
    expert_formats: list[dict[str, Any]] = field(default_factory=list)
    """The attributes of each node's format, if it is quantised."""
    expert_dtypes: set[torch.dtype] = field(default_factory=set)
    """The types of the other nodes' matrices."""
    decoded: list[str] = field(default_factory=list)
    """The quantised matrices and experts that are stored in float32, although codes were to be kept."""
    rounds_activations: bool = False

    @property
    def block_size(self) -> int | None:
        """That of the quantised experts, if they agree."""
        sizes = {form["block_size"] for form in self.expert_formats}
        return sizes.pop() if len(sizes) == 1 else None


def notes_on(method: str | None, storage: Storage, lowered: Lowered) -> Iterator[str]:
    """What became of a checkpoint that `method` had quantised."""
    if method is None:
        return
    if storage.keep_codes:
        yield f"Kept the checkpoint's own codes and scales ({method})."
    elif not storage.is_exact:
        yield (
            f"The checkpoint was quantised already ({method}), so this rounds its "
            f"{'weights' if storage.quantizer else 'experts'} twice. The original weights of the self-check "
            "are the checkpoint's."
        )
    else:
        yield f"Decoded the checkpoint's codes ({method}) into float32."
    if decoded := lowered.decoded:
        yield (
            "Decoded into float32 the routers, embeddings and other matrices that no operator "
            f"takes as they are: {len(decoded)}, such as {decoded[0]}."
        )
