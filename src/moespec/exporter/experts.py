"""Finding the experts of a model, and what they compute in the terms of the Experts operator."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from moespec.errors import ConstraintError
from moespec.spec.reference import reference
from .errors import ExportError

# transformers' `use_experts_implementation` sets these on every module of its common interface.
_LAYOUT_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
# Its cube is near the end of float32's range.
_FAR = 2.0**40
# Below any clamp in use.
_SMALL = 0.25

Gate = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class ExpertLayer:
    w1: torch.Tensor
    w2: torch.Tensor
    biases: tuple[torch.Tensor, ...]
    transposed: bool
    """The matrices are [experts, in, out]."""
    attrs: dict[str, Any]
    gamma: torch.Tensor | None = None
    """The gain of a norm after each expert."""
    sinks: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """For a few experts, inputs of w1 and of w2 on which rounding errors cost far more than on others."""


def expert_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    found = {
        name: module
        for name, module in model.named_modules()
        if all(hasattr(module, flag) for flag in _LAYOUT_FLAGS)
    }
    if found:
        return found
    own = next((m for m in model.modules() if "expert" in type(m).__name__.lower()), None)
    if own is not None:
        raise ExportError(f"{type(own).__name__} does not use transformers' common experts interface")
    raise ExportError(f"{type(model).__name__} is a dense model: it has no Mixture-of-Experts layer")


def describe(module: Any) -> ExpertLayer:
    """It runs parts of the module, so a twin must have its weights."""
    if getattr(module, "_is_expert_parallel", False):
        raise ExportError(f"{type(module).__name__} holds one rank's experts only; load the whole model")
    if not module.down_proj.numel():
        raise ExportError(f"the experts of {type(module).__name__} are empty: {list(module.down_proj.shape)}")
    first = "gate_up_proj" if module.has_gate else "up_proj"
    inner, hidden = module.down_proj.shape[1:] if module.is_transposed else module.down_proj.shape[:0:-1]
    attrs, gamma = _identify_gate(module, inner), None
    if getattr(module, "has_post_expert_norm", False):
        gamma, attrs["norm_epsilon"] = _identify_norm(module, len(module.down_proj), hidden)
    return ExpertLayer(
        w1=getattr(module, first),
        w2=module.down_proj,
        biases=(getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else (),
        transposed=module.is_transposed,
        attrs=attrs,
        gamma=gamma,
    )


def _identify_norm(module: Any, experts: int, width: int) -> tuple[torch.Tensor, float]:
    """The gain and the epsilon of the norm after each expert."""

    def norm(y: torch.Tensor) -> torch.Tensor:
        normed: torch.Tensor = module._apply_post_expert_norm(y.clone(), torch.arange(experts))
        return normed.double()

    # The epsilon vanishes beside a huge row, and a tiny row beside the epsilon.
    ones = torch.ones(experts, width)
    gamma = norm(ones * _FAR)
    epsilon = _tidy(float(gamma.norm() / norm(ones / _FAR).norm() / _FAR) ** 2)
    noise = torch.randn(experts, width, generator=torch.Generator().manual_seed(0))
    for y in (noise * 10.0**power for power in range(-10, 13, 2)):
        specified = y / (y.double().square().mean(1, keepdim=True) + epsilon).sqrt() * gamma
        if not (epsilon > 1e-22 and torch.allclose(norm(y), specified, rtol=1e-5, atol=0)):
            raise ExportError(
                f"the norm after each expert of {type(module).__name__} is not one that Experts can express"
            )
    return gamma.float(), epsilon


def _identify_gate(module: Any, width: int) -> dict[str, Any]:
    """The attributes under which the specification's reference agrees with the module's gate function."""
    gating = "none" if not module.has_gate else "concat" if module.is_concatenated else "interleaved"
    gate = _elementwise(module, gating, width)
    magnitudes = torch.cat(
        [torch.linspace(0.1, 12, 18), torch.logspace(-12, 12, 32), torch.tensor([50, _FAR])]
    )
    axis = torch.cat([-magnitudes, torch.zeros(1), magnitudes]).double()
    g, u = torch.cartesian_prod(axis, axis).T
    observed, ones = gate(g, u), torch.ones_like(g)
    # The second term allows for float32 cancellation, in an activation's negative tail and in up's offset.
    size_of_up = gate(ones, u).abs() + gate(ones, 0 * u).abs()
    allowed = 1e-5 * observed.abs() + 1e-6 * g.abs().clamp(max=1) * size_of_up
    for candidate in _candidates(gate, gated=module.has_gate):
        attrs = {"gating": gating, **candidate}
        if observed.isfinite().all() and ((_specified_gate(g, u, attrs) - observed).abs() <= allowed).all():
            return attrs
    activation = getattr(module, "act_fn", None)
    named = "" if activation is None else f" ({getattr(activation, '__name__', type(activation).__name__)})"
    raise ExportError(
        f"the gate function of {type(module).__name__}{named} is not one that Experts can express"
    )


def _elementwise(module: Any, gating: str, width: int) -> Gate:
    """The module's gate as a function of flat gate and up values. It is called at its own width."""

    def gate(g: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
        count = len(g)
        g, u = (torch.nn.functional.pad(x, (0, -count % width)).reshape(-1, width) for x in (g, u))
        if gating == "none":
            hidden = module.act_fn(g.clone())
        else:
            hidden = module._apply_gate(torch.stack([g, u], dim=1 if gating == "concat" else 2).flatten(1))
        flat: torch.Tensor = hidden.double().flatten()[:count]
        return flat

    return gate


def _candidates(gate: Gate, gated: bool) -> Iterator[dict[str, Any]]:
    """Read each constant off a point where it acts alone; the caller tests every combination."""

    def at(g: float, u: float) -> float:
        return float(gate(*torch.tensor([[g], [u]], dtype=torch.float64)))

    if not gated:
        yield from _activations(at(_SMALL, 0))
        return
    base = at(_SMALL, 0)
    rise, reach = at(_SMALL, _SMALL) - base, at(_SMALL, _FAR) - base
    if not 0 < rise <= reach < math.inf:
        return
    # From 0 to _SMALL, up has a slope of 1 under a clamp, and a little less under a soft cap.
    ways = [("limit", _SMALL * reach / rise)]
    if 1 / _FAR < _SMALL * rise / reach and rise < reach:
        ways.append(("up_softcap", _SMALL / math.atanh(rise / reach)))
    for name, bound in ways:
        activated = reach / bound
        up = {"up_offset": _tidy(base / activated), name: _tidy(bound) if bound < _FAR / 2 else 0.0}
        up = {key: value for key, value in up.items() if value}
        clamps = [{}, {"limit_after_activation": 1}] if "limit" in up else [{}]
        for activation, clamp in itertools.product(_activations(activated), clamps):
            yield {**activation, **up, **clamp}
        cap = at(_FAR, _SMALL) / (rise + base) * activated if rise + base else 0
        if 0 < cap < _FAR / 2:
            for activation in _activations(activated * _SMALL / (cap * math.tanh(_SMALL / cap))):
                yield {**activation, **up, "gate_softcap": _tidy(cap)}


def _activations(at_small: float) -> Iterator[dict[str, Any]]:
    """Every activation, and the silu that has this value at `_SMALL`."""
    yield from ({"activation": name} for name in _ACTIVATIONS)
    if _SMALL / 2 < at_small < _SMALL:
        yield {"activation": "silu", "alpha": _tidy(math.log(at_small / (_SMALL - at_small)) / _SMALL)}


def _tidy(value: float) -> float:
    return float(f"{value:.6g}")


def _specified_gate(g: torch.Tensor, u: torch.Tensor, attrs: dict[str, Any]) -> torch.Tensor:
    """One expert of inner width 1, whose matrices pass (g, u) straight to the gate and its result out.

    NaN if the attributes do not go together.
    """
    count, identity = len(g), np.eye(2, dtype=np.float32)[None]
    inputs = {
        "x": torch.stack([g, u], dim=1).float().numpy(),
        "ids": np.zeros((count, 1), np.int32),
        "weights": np.ones((count, 1), np.float32),
        "w1": identity[:, :1] if attrs["gating"] == "none" else identity,
        "w2": identity[:, :, :1],
    }
    try:
        return torch.from_numpy(reference("Experts", inputs, attrs)["out"][:, 0])
    except ConstraintError:
        return torch.full_like(g, math.nan)
