"""Finding the experts of a model, and what they compute in the terms of the Experts operator."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from moespec.spec.reference import reference
from .errors import ExportError

# transformers' `use_experts_implementation` sets these on every module of its common interface.
_LAYOUT_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
# Beyond any clamp in use, and still small enough for float32 products.
_FAR = 2.0**20

Gate = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class ExpertLayer:
    w1: torch.Tensor
    w2: torch.Tensor
    biases: tuple[torch.Tensor, ...]
    transposed: bool
    """The matrices are [experts, in, out]."""
    attrs: dict[str, Any]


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
    if getattr(module, "has_post_expert_norm", False):
        raise ExportError(
            f"{type(module).__name__} normalises each expert's output (has_post_expert_norm), "
            "which opset 1 cannot express"
        )
    if getattr(module, "_is_expert_parallel", False):
        raise ExportError(f"{type(module).__name__} holds one rank's experts only; load the whole model")
    first = "gate_up_proj" if module.has_gate else "up_proj"
    return ExpertLayer(
        w1=getattr(module, first),
        w2=module.down_proj,
        biases=(getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else (),
        transposed=module.is_transposed,
        attrs=_identify_gate(module, width=module.down_proj.shape[1 if module.is_transposed else 2]),
    )


def _identify_gate(module: Any, width: int) -> dict[str, Any]:
    """The attributes under which the specification's reference agrees with the module's gate function."""
    gating = "none" if not module.has_gate else "concat" if module.is_concatenated else "interleaved"
    gate = _elementwise(module, gating, width)
    magnitudes = torch.cat([torch.linspace(0.1, 12, 18), torch.tensor([20, 50, 300, 1e4])]).double()
    axis = torch.cat([-magnitudes, magnitudes])
    g, u = torch.cartesian_prod(axis, axis).T
    observed = gate(g, u).numpy()
    for candidate in _candidates(gate, gated=module.has_gate):
        attrs = {"gating": gating, **candidate}
        # The absolute term allows for float32 cancellation in an activation's negative tail.
        allowed = 1e-5 * np.abs(observed) + 1e-6 * (1 + u.abs().numpy())
        if (np.abs(_specified_gate(g, u, attrs) - observed) <= allowed).all():
            return attrs
    activation = getattr(module, "act_fn", None)
    named = "" if activation is None else f" ({getattr(activation, '__name__', type(activation).__name__)})"
    raise ExportError(
        f"the gate function of {type(module).__name__}{named} is not one that opset 1 can express"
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

    small = 0.25
    activated, shared = at(small, 0), {}
    if gated:
        base, activated = activated, (at(small, small) - activated) / small
        if not 0 < activated < math.inf:
            return
        limit = (at(small, _FAR) - base) / activated
        shared = {"up_offset": _tidy(base / activated), "limit": _tidy(limit) if limit < _FAR / 2 else 0.0}
    activations: list[dict[str, Any]] = [{"activation": name} for name in _ACTIVATIONS]
    if small / 2 < activated < small:
        alpha = math.log(activated / (small - activated)) / small
        activations.append({"activation": "silu", "alpha": _tidy(alpha)})
    clamps = [{}, {"limit_after_activation": 1}] if shared.get("limit") else [{}]
    for activation, clamp in itertools.product(activations, clamps):
        yield {**activation, **{name: value for name, value in shared.items() if value}, **clamp}


def _tidy(value: float) -> float:
    return float(f"{value:.6g}")


def _specified_gate(g: torch.Tensor, u: torch.Tensor, attrs: dict[str, Any]) -> Any:
    """One expert of inner width 1, whose matrices pass (g, u) straight to the gate and its result out."""
    count, identity = len(g), np.eye(2, dtype=np.float32)[None]
    inputs = {
        "x": torch.stack([g, u], dim=1).float().numpy(),
        "ids": np.zeros((count, 1), np.int32),
        "weights": np.ones((count, 1), np.float32),
        "w1": identity[:, :1] if attrs["gating"] == "none" else identity,
        "w2": identity[:, :, :1],
    }
    return reference("Experts", inputs, attrs)["out"][:, 0]
