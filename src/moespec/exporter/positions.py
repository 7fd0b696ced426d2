"""Rotary embeddings whose frequencies depend on the input, which a trace cannot follow."""

from functools import partial
from typing import Any

import torch

Tables = list[torch.Tensor]


def tabulate_rotary_embeddings(model: torch.nn.Module) -> None:
    """Replace them by tables of the model's own cosines and sines, up to its last position.

    `dynamic` scaling changes nothing until then. `longrope` has one table for short inputs and one for long.
    """
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        if isinstance(rope_type, str) and (rope_type == "longrope" or "dynamic" in rope_type):
            module.forward = _tabulated(module)


def _tabulated(module: Any) -> Any:
    lengths = [module.config.max_position_embeddings]
    if module.rope_type == "longrope":
        lengths.insert(0, module.config.rope_parameters["original_max_position_embeddings"])
    parts = [module(torch.zeros(1), torch.arange(length)[None]) for length in lengths]
    tables = [torch.cat(same, dim=1)[0] for same in zip(*parts, strict=True)]
    return partial(_look_up, tables, lengths[0] if len(lengths) > 1 else 0)


def _look_up(tables: Tables, short_rows: int, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[Any, ...]:
    if short_rows:
        position_ids = position_ids + short_rows * (position_ids.max() >= short_rows)
    return tuple(torch.nn.functional.embedding(position_ids, table) for table in tables)
