"""How far a model's positions reach, and rotary embeddings whose frequencies depend on the input."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from .errors import ExportError

Tensor = torch.Tensor
Settings = dict[str, Any]

# These stretch the trained length by `factor`, whether or not `max_position_embeddings` was raised to match.
_STRETCHING = ("yarn", "linear", "llama3", "longrope")
# The angles of `longrope` and `dynamic` are stored for every position.
_MAX_TABULATED = 1 << 21
_MAX_POSITIONS = 2**31 - 1


def position_limit(model: Any) -> int | None:
    """The length of the longest sequence; None if the model states none."""
    stated: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    ropes = [settings for _, by_layer_type in _rotary_modules(model) for settings in by_layer_type.values()]
    # Beyond the stated length, `dynamic` has new frequencies at every step, and no cache can be right.
    if stated is None or any("dynamic" in settings["rope_type"] for settings in ropes):
        return stated
    stretched = [
        int(settings["factor"] * (settings.get("original_max_position_embeddings") or stated))
        for settings in ropes
        if settings["rope_type"] in _STRETCHING and settings.get("factor")
    ]
    return max([stated, *stretched])


def short_contexts(model: torch.nn.Module) -> list[int]:
    """The lengths beyond which a sequence has other angles at every position, as with `longrope`."""
    lengths = {_short_context(each) for _, ropes in _rotary_modules(model) for each in ropes.values()}
    return sorted(filter(None, lengths))


def refuse_vast_positions(model: torch.nn.Module) -> None:
    ropes = [settings for _, by_layer_type in _rotary_modules(model) for settings in by_layer_type.values()]
    most = _MAX_TABULATED if any(map(_is_tabulated, ropes)) else _MAX_POSITIONS
    for length in (position_limit(model), *short_contexts(model)):
        if length is not None and not 0 < length <= most:
            raise ExportError(f"the model states {length:,} positions; an export takes from 1 to {most:,}")


def tabulate_rotary_embeddings(model: torch.nn.Module) -> None:
    """Replace those that a trace cannot follow by tables of the model's own cosines and sines."""
    limit = position_limit(model)
    for module, ropes in _rotary_modules(model):
        tabulated = {
            layer_type: _tabulated(module.forward, layer_type, _short_context(settings), limit)
            for layer_type, settings in ropes.items()
            if limit and _is_tabulated(settings)
        }
        if tabulated:
            module.forward = partial(_forward, module.forward, tabulated)


def _rotary_modules(model: torch.nn.Module) -> Iterator[tuple[Any, dict[str | None, Settings]]]:
    """Each with its settings by layer type, or under None if all layers share them."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        settings = getattr(getattr(module, "config", None), "rope_parameters", None)
        if settings and isinstance(kinds, str):
            yield module, {None: settings | {"rope_type": kinds}}
        elif settings and isinstance(kinds, dict):
            yield module, {key: settings[key] | {"rope_type": kind} for key, kind in kinds.items()}


def _short_context(settings: Settings) -> int | None:
    kind = settings["rope_type"]
    # PhiMoE also changes the size of its cosines and sines there, under any scaling.
    changes = kind == "longrope" or (kind != "default" and "long_mscale" in settings)
    return int(settings["original_max_position_embeddings"]) if changes else None


def _is_tabulated(settings: Settings) -> bool:
    return bool(_short_context(settings)) or "dynamic" in settings["rope_type"]


def _tabulated(
    own: Callable[..., Any], layer_type: str | None, short: int | None, limit: int
) -> Callable[[Tensor], Any]:
    def angles(length: int) -> Any:
        return own(torch.zeros(1), torch.arange(length)[None], *([] if layer_type is None else [layer_type]))

    angles(1)  # A `dynamic` module that has seen a longer input forgets it.
    parts = [angles(length) for length in (short, limit) if length]
    tables = tree_map(lambda *same: _as_real(torch.cat(same, dim=1)[0]), *parts)
    return partial(_look_up, tables, short)


def _forward(
    own: Callable[..., Any],
    tabulated: dict[str | None, Callable[[Tensor], Any]],
    x: Tensor,
    position_ids: Tensor,
    layer_type: str | None = None,
) -> Any:
    if layer_type not in tabulated:
        return own(x, position_ids, layer_type)
    # Models that also read images have a position on each of three axes. In text the three are equal.
    return tabulated[layer_type](position_ids[0] if position_ids.ndim == 3 else position_ids)


def _as_real(table: Tensor) -> Tensor:
    return torch.view_as_real(table) if table.is_complex() else table


def _look_up(tables: Any, short: int | None, position_ids: Tensor) -> Any:
    if short:
        # transformers decides for the whole batch, so that a row's logits depend on its neighbours.
        position_ids = position_ids + short * (position_ids.amax(1, keepdim=True) >= short)

    def rows(table: Tensor) -> Tensor:
        found = torch.nn.functional.embedding(position_ids, table.flatten(1))
        return found if table.ndim == 2 else torch.view_as_complex(found.unflatten(-1, (-1, 2)))

    return tree_map(rows, tables)
