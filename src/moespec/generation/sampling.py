"""Choosing the next token from its logits."""

import math
from collections.abc import Callable

import numpy as np

from moespec.errors import MoespecError
from moespec.spec.tensors import Array
from .settings import check_settings


class Sampler:
    """Greedy at temperature 0. Otherwise draws from the `top_k` likeliest tokens (0: all), cut
    further to the fewest whose probabilities add up to `top_p`, and then by each other setting in turn.
    They mean what they mean in transformers."""

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        *,
        min_p: float = 0.0,
        typical_p: float = 1.0,
        epsilon_cutoff: float = 0.0,
        eta_cutoff: float = 0.0,
    ) -> None:
        cuts = {
            "top_p": top_p,
            "min_p": min_p,
            "typical_p": typical_p,
            "epsilon_cutoff": epsilon_cutoff,
            "eta_cutoff": eta_cutoff,
        }
        check_settings(temperature=temperature, top_k=top_k, **cuts)
        if seed is not None and seed < 0:
            raise MoespecError(f"the seed must be 0 or more; got {seed}")
        self._temperature, self._top_k = temperature, top_k
        self._cuts = [(cut, cuts[name]) for name, (idle, cut) in _CUTS.items() if cuts[name] != idle]
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise MoespecError("the model gave logits that are not finite")
        if self._temperature == 0:
            return best
        tokens, weights = self.candidates(logits)
        mass = weights.cumsum()
        return int(tokens[np.searchsorted(mass, self._random.random() * mass[-1], side="right")])

    def candidates(self, logits: Array) -> tuple[Array, Array]:
        """The tokens that may be drawn, and weights in proportion to their probabilities."""
        tokens = np.arange(logits.size)
        if 0 < self._top_k < logits.size:
            tokens = np.argpartition(-logits, self._top_k - 1)[: self._top_k]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self._temperature)
        tokens, weights = tokens[weights > 0], weights[weights > 0]
        for cut, value in self._cuts:
            kept = cut(weights / weights.sum(), value)
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights


def _first_to_hold(mass: float, probabilities: Array, order: Array) -> Array:
    return order[: np.searchsorted(probabilities[order].cumsum(), mass) + 1]


def _at_least(floor: float, probabilities: Array) -> Array:
    kept: Array = probabilities >= min(floor, probabilities.max())
    return kept


def _surprise(probabilities: Array) -> Array:
    surprise: Array = -np.log(probabilities.clip(min=np.finfo(np.float64).tiny))
    return surprise


def _entropy(probabilities: Array) -> float:
    return float(probabilities @ _surprise(probabilities))


# In transformers' order: the value at which a setting does nothing, and which probabilities it keeps.
_CUTS: dict[str, tuple[float, Callable[[Array, float], Array]]] = {
    "top_p": (1, lambda p, mass: _first_to_hold(mass, p, np.argsort(-p))),
    "min_p": (0, lambda p, share: _at_least(share * p.max(), p)),
    "typical_p": (1, lambda p, mass: _first_to_hold(mass, p, np.argsort(abs(_surprise(p) - _entropy(p))))),
    "epsilon_cutoff": (0, lambda p, floor: _at_least(floor, p)),
    "eta_cutoff": (0, lambda p, eta: _at_least(min(eta, math.sqrt(eta) * math.exp(-_entropy(p))), p)),
}
