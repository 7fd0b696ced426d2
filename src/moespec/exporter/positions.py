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


def short_context(model: torch.nn.Module) -> int | None:
    """The longest input for which `longrope` takes its first table; None for any other scaling."""
    modules: list[Any] = [m for m in model.modules() if getattr(m, "rope_type", None) == "longrope"]
    return int(modules[0].config.rope_parameters["original_max_position_embeddings"]) if modules else None


def _tabulated(module: Any) -> Any:
    short, longest = short_context(module), module.config.max_position_embeddings
    lengths = [longest] if short is None else [short, longest]
    parts = [module(torch.zeros(1), torch.arange(length)[None]) for length in lengths]
    tables = [torch.cat(same, dim=1)[0] for same in zip(*parts, strict=True)]
    return partial(_look_up, tables, short)


def _look_up(
    tables: Tables, short_rows: int | None, x: torch.Tensor, position_ids: torch.Tensor
) -> tuple[Any, ...]:
    if short_rows:
        position_ids = position_ids + short_rows * (position_ids.max() >= short_rows)
    return tuple(torch.nn.functional.embedding(position_ids, table) for table in tables)
