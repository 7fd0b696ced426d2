"""What runs in place of parts of the model while torch traces it.

The model runs twice. In the rehearsal, on real numbers, each substitute compares the model's own code
with the operator that could replace it. In the trace, those that agreed leave a marker, and the rest
let the model's code be traced as it is.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from . import indexer, recurrence
from .cache import TensorCache
from .experts import expert_modules
from .markers import mark, mark_many

Tensor = torch.Tensor


def _noise(shape: torch.Size, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _same(ours: Tensor, theirs: Any) -> bool:
    return (
        isinstance(theirs, Tensor)
        and ours.shape == theirs.shape
        and bool((ours - theirs).norm() <= 1e-5 * theirs.norm())
    )


class Substitutes:
    def __init__(self, model: torch.nn.Module, fuse: bool) -> None:
        self.rehearsing = True
        self.cache: TensorCache | None = None
        self._model, self._fuse = model, fuse
        self._fusable_attention: dict[torch.nn.Module, bool] = {}
        self._rotary_layouts: dict[tuple[Any, ...], dict[str, int] | None] = {}
        self._norm_offsets: dict[torch.nn.Module, float | None] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Modules are the twin's own. Functions belong to the family's source file, so they are put back."""
        experts = {module: name for name, module in expert_modules(self._model).items()}
        modules: list[Any] = list(self._model.modules())
        for module in modules:
            if module in experts:
                module.forward = partial(self._experts, experts[module])
            elif type(module) is torch.nn.Linear:
                module.forward = partial(self._linear, module)  # type: ignore[method-assign]
            elif _norm_epsilon(module) is not None:
                module.forward = partial(self._rms_norm, module, module.forward)

        functions: dict[str, Callable[..., Any]] = {
            name: partial(self._when_tracing, name, substitute)
            for name, substitute in (recurrence.substitutes(self._fuse) | indexer.SUBSTITUTES).items()
        }
        if self._fuse:
            functions |= {"eager_attention_forward": self._attention, "apply_rotary_pos_emb": self._rotary}
        with ExitStack() as patches:
            for source in {sys.modules[type(module).__module__] for module in self._model.modules()}:
                for name in functions.keys() & vars(source).keys():
                    substitute = partial(functions[name], getattr(source, name))
                    patches.enter_context(mock.patch.object(source, name, substitute))
            yield

    def _when_tracing(
        self, name: str, substitute: Callable[..., Any], own: Callable[..., Any], /, *args: Any, **kw: Any
    ) -> Any:
        return recurrence.rehearse(name, own, *args, **kw) if self.rehearsing else substitute(*args, **kw)

    def _experts(
        self, name: str, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        if self.rehearsing:
            return hidden_states.clone()
        return mark("Experts", [hidden_states, top_k_index, top_k_weights], hidden_states.shape, layer=name)

    def _linear(self, module: torch.nn.Linear, x: Tensor) -> Tensor:
        if self.rehearsing:
            return torch.nn.functional.linear(x, module.weight, module.bias)
        operands = [x, module.weight] if module.bias is None else [x, module.weight, module.bias]
        return mark("Linear", operands, (*x.shape[:-1], module.weight.shape[0]))

    def _rms_norm(self, module: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return own(*args, **kwargs)
        x, epsilon = args[0], _norm_epsilon(module)
        if self.rehearsing:
            self._norm_offsets[module] = _norm_offset(module, own, x.shape)
        elif (offset := self._norm_offsets.get(module)) is not None:
            scale = module.weight + offset if offset else module.weight
            return mark("RMSNorm", [x, scale], x.shape, epsilon=epsilon)
        return own(x)

    def _rotary(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs or [getattr(arg, "ndim", None) for arg in args] != [4, 4, 3, 3]:
            return own(*args, **kwargs)
        query, key, cos, sin = args
        signature = (own, query.shape[-1], key.shape[-1], cos.shape[-1])
        if self.rehearsing:
            self._rotary_layouts[signature] = _rotary_layout(own, query.shape, key.shape, cos, sin)
        elif layout := self._rotary_layouts.get(signature):
            return tuple(mark("Rotary", [x, cos, sin], x.shape, **layout) for x in (query, key))
        return own(*args)

    def _attention(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) < 4 or self.cache is None:
            return own(*args, **kwargs)
        module, query, keys, values, *rest = args
        mask: Any = rest[0] if rest else kwargs.get("attention_mask")
        cached = self.cache.parts_of(keys, values)
        sinks = [] if kwargs.get("s_aux") is None else [kwargs["s_aux"]]
        if self.rehearsing:
            probe = [4 * _noise(x.shape, seed) for seed, x in enumerate((query, keys, values))]
            self._fusable_attention[module] = (
                self._fusable_attention.get(module, True)
                and cached is not None
                and _suits_fused_attention(query, keys, values, mask, kwargs)
                and _same(
                    _fused_attention(probe, mask, kwargs["scaling"], sinks),
                    own(module, *probe, *rest, **kwargs)[0],
                )
            )
        elif cached is not None and self._fusable_attention.get(module):
            layer, parts = cached
            batch, heads, length, width = query.shape
            shapes = [(batch, length, heads, width), keys.shape, values.shape]
            out, *present = mark_many(
                "Attention", [query, *parts, mask, *sinks], shapes, scale=float(kwargs["scaling"])
            )
            self.cache.tensors[f"{layer}.key"], self.cache.tensors[f"{layer}.value"] = present
            return out, None
        return own(*args, **kwargs)


def _norm_epsilon(module: torch.nn.Module) -> float | None:
    """The epsilon of a module that looks like a normalisation with one scale vector."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    vectors = [(name, parameter.ndim) for name, parameter in module.named_parameters()]
    return epsilon if isinstance(epsilon, float) and vectors == [("weight", 1)] else None


def _norm_offset(module: Any, own: Callable[..., Any], shape: torch.Size) -> float | None:
    """What an RMS normalisation adds to its weight before scaling; None if the module is something else."""
    if shape[-1] != len(module.weight):
        return None
    # The small probe tells where the epsilon goes.
    probes = [_noise(shape, 0), _noise(shape, 1) * 1e-3]
    for offset in (0.0, 1.0):
        scale, epsilon = module.weight + offset, _norm_epsilon(module)
        if all(_same(torch.rms_norm(x, shape[-1:], scale, epsilon), own(x)) for x in probes):
            return offset
    return None


def _rotary_layout(
    own: Callable[..., Any], query_shape: torch.Size, key_shape: torch.Size, cos: Tensor, sin: Tensor
) -> dict[str, int] | None:
    """How many pairs of channels turn, and whether the two of a pair are neighbours."""
    if cos.shape[:2] != (query_shape[0], query_shape[2]):
        return None
    probes = _noise(query_shape, 0), _noise(key_shape, 1)
    observed = own(*probes, cos, sin)
    for pairs in (cos.shape[-1] // 2, cos.shape[-1]):
        for interleaved in (0, 1):
            if 0 < 2 * pairs <= min(query_shape[-1], key_shape[-1]) and all(
                _same(_rotate(x, cos[:, None, :, :pairs], sin[:, None, :, :pairs], interleaved), theirs)
                for x, theirs in zip(probes, observed, strict=True)
            ):
                return {"pairs": pairs, "interleaved": interleaved}
    return None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """What com.microsoft.RotaryEmbedding computes."""
    pairs = cos.shape[-1]
    first = 2 * torch.arange(pairs) if interleaved else torch.arange(pairs)
    second = first + (1 if interleaved else pairs)
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def _suits_fused_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Any, options: Any) -> bool:
    """GroupQueryAttention's own limits, and no operand that it has no input for."""
    operands = [
        name for name, value in options.items() if isinstance(value, Tensor) and value.is_floating_point()
    ]
    return (
        isinstance(mask, Tensor)
        and mask.is_floating_point()
        and mask.shape[2:] == (query.shape[2], keys.shape[2])
        and keys.shape == values.shape
        and query.shape[-1] % 8 == 0
        and isinstance(options.get("scaling"), int | float)
        and set(operands) <= {"attention_mask", "s_aux"}
    )


def _fused_attention(operands: list[Tensor], mask: Tensor, scale: float, sinks: list[Tensor]) -> Tensor:
    """What com.microsoft.GroupQueryAttention computes with no past."""
    query, keys, values = operands
    keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    scores = query @ keys.mT * scale + mask
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    extra = [sink.reshape(-1, 1, 1).expand(*scores.shape[:-1], 1) for sink in sinks]
    weights = torch.cat([scores, *extra], dim=-1).softmax(dim=-1)[..., : keys.shape[2]]
    return (weights @ values).transpose(1, 2)
