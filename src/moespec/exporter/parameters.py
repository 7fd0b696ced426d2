"""Giving a model on the meta device its checkpoint's weights: vectors at once, and matrices lazily."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from . import accounting
from .conversions import Conversions
from .errors import ExportError, first_line
from .experts import expert_modules
from .matrices import InMemory, Matrix
from .quantized import ZeroBias

_MAX_COMPUTED_BYTES = 1 << 28


@dataclass(frozen=True)
class Weighted:
    """A model, and the values of its matrices by name. The model's own may be on the meta device."""

    model: PreTrainedModel
    matrices: Mapping[str, Matrix]
    quantized_by: str | None = None
    """The `quant_method` of a quantised checkpoint."""

    @staticmethod
    def of_loaded(model: PreTrainedModel) -> "Weighted":
        return Weighted(model, {name: InMemory(p) for name, p in model.named_parameters() if _is_matrix(p)})


def bind(model: PreTrainedModel, tensors: Mapping[str, Matrix], source: str, notes: list[str]) -> Weighted:
    """`model` has its weights on the meta device and not yet tied. No value is rounded on its way in."""
    wanted = model.state_dict(keep_vars=True)
    found, unused = _arrange(model, wanted, tensors, source)
    accounting.refuse_misfits(source, found, wanted)
    _untie_what_differs(model, found, notes)
    missing = wanted.keys() - found.keys()
    ties = model.all_tied_weights_keys
    supplied = {ties.get(name, name) for name in found}
    notes += accounting.account(source, model, {n for n in missing if ties.get(n, n) not in supplied}, unused)

    lazy: dict[int, Matrix] = {}
    for name, outline in wanted.items():
        if name in found and _is_matrix(outline):
            lazy[id(outline)] = found[name]
            _mark_loaded(outline)
        elif name in found:
            values = found[name].read()
            wide = values.is_floating_point() and outline.is_floating_point()
            dtype = torch.promote_types(values.dtype, outline.dtype) if wide else outline.dtype
            _mark_loaded(_put(model, name, values.to(dtype, copy=True)))
        elif ties.get(name, name) in supplied:
            _mark_loaded(outline)
        else:
            _put(model, name, torch.empty_like(outline, device="cpu"))
    # What no checkpoint holds, such as rotary frequencies, the model computes now.
    computed = {
        name: each for name, each in model.named_buffers(remove_duplicate=False) if name not in wanted
    }
    if (size := sum(each.nbytes for each in computed.values())) > _MAX_COMPUTED_BYTES:
        raise ExportError(
            f"the config.json of {source} makes the model compute tables of {size:,} bytes, more than the "
            f"limit of {_MAX_COMPUTED_BYTES:,}"
        )
    for name, buffer in computed.items():
        _put(model, name, torch.empty_like(buffer, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    model.tie_weights(missing_keys=missing, recompute_mapping=False)

    matrices = {
        name: lazy[id(each)] if each.is_meta else InMemory(each)
        for name, each in model.named_parameters()
        if _is_matrix(each)
    }
    return Weighted(model.eval(), matrices)


def _is_matrix(tensor: torch.Tensor) -> bool:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return is_parameter and tensor.is_floating_point() and sum(size > 1 for size in tensor.shape) >= 2


def _arrange(
    model: PreTrainedModel, wanted: dict[str, torch.Tensor], tensors: Mapping[str, Matrix], source: str
) -> tuple[dict[str, Matrix], set[str]]:
    """The checkpoint's tensors under the model's names, and the names that the model has no use for."""
    mapping = get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    converters += _expert_by_expert(model)
    by_pattern = {pattern: each for each in reversed(converters) for pattern in each.source_patterns}

    arrivals: list[tuple[str, Matrix]] = []
    groups: dict[str, dict[str, list[Matrix]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(tensors, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, wanted)
        if target not in wanted and name in wanted:
            target, pattern = name, None
        if pattern is None or target not in wanted:
            arrivals.append((target, tensors[name]))
        else:
            groups[target][pattern].append(tensors[name])

    conversions = Conversions(model)
    for target, sources in groups.items():
        try:
            arrivals += conversions.convert(by_pattern[next(iter(sources))], target, sources).items()
        except Exception as error:  # transformers' steps fail in torch's many ways
            raise ExportError(
                f"the weights of {source} that make up {target} do not fit together: {first_line(error)}"
            ) from error

    found: dict[str, Matrix] = {}
    for name, matrix in arrivals:
        if name in wanted and not _equal(found.setdefault(name, matrix), matrix):
            raise ExportError(f"the checkpoint {source} has two different weights for {name}")
    return found, {name for name, each in arrivals if name not in wanted and not isinstance(each, ZeroBias)}


def _expert_by_expert(model: PreTrainedModel) -> list[WeightConverter]:
    """Quantisers save each expert as linear layers, even where transformers knows only stacks of them."""
    layers: Iterable[Any] = expert_modules(model).values()
    if not all(each.has_gate and each.is_concatenated and not each.is_transposed for each in layers):
        return []
    gate, up, down = (f".experts.*.{part}_proj.weight" for part in ("gate", "up", "down"))
    return [
        WeightConverter([gate, up], ".experts.gate_up_proj", [MergeModulelist(dim=0), Concatenate(dim=1)]),
        WeightConverter([down], ".experts.down_proj", [MergeModulelist(dim=0)]),
    ]


def _untie_what_differs(model: PreTrainedModel, found: dict[str, Matrix], notes: list[str]) -> None:
    """A checkpoint may hold both of two tied weights. If they are equal, the second is dropped."""
    for second, first in list(model.all_tied_weights_keys.items()):
        if first in found and second in found:
            if _equal(found[first], found[second]):
                del found[second]
            else:
                del model.all_tied_weights_keys[second]
                notes.append(
                    f"Warning while loading: config.json ties {second} to {first}, but the checkpoint has "
                    "different values for them, so both are kept."
                )


def _equal(one: Matrix, other: Matrix) -> bool:
    if one is other or one.shape != other.shape:
        return one is other
    pairs = zip(one.runs(), other.runs(), strict=True) if one.shape else [(one.read(), other.read())]
    return all(torch.equal(ours.double(), theirs.double()) for ours, theirs in pairs)


def _mark_loaded(tensor: Any) -> None:
    """`initialize_weights` passes over such a tensor."""
    tensor._is_hf_initialized = True


def _put(model: PreTrainedModel, name: str, values: torch.Tensor) -> torch.Tensor:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(getattr(module, leaf), torch.nn.Parameter):
        values = torch.nn.Parameter(values, requires_grad=False)
    setattr(module, leaf, values)
    return values
