"""Choosing the next token from its logits."""

import math

import numpy as np

from moespec.errors import MoespecError
from moespec.spec.tensors import Array


class Sampler:
    """Greedy at temperature 0. Otherwise draws from the `top_k` likeliest tokens (0: all), cut
    further to the fewest whose probabilities add up to `top_p`."""

    def __init__(
        self, temperature: float = 0.0, top_k: int = 0, top_p: float = 1.0, seed: int | None = None
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise MoespecError(f"the temperature must be 0 or more, and finite; got {temperature}")
        if top_k < 0:
            raise MoespecError(f"top-k must be 0 or more; got {top_k}")
        if not 0 < top_p <= 1:
            raise MoespecError(f"top-p must be above 0 and at most 1; got {top_p}")
        if seed is not None and seed < 0:
            raise MoespecError(f"the seed must be 0 or more; got {seed}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise MoespecError("the model gave logits that are not finite")
        if self._temperature == 0:
            return best
        tokens = np.arange(logits.size)
        if 0 < self._top_k < logits.size:
            tokens = np.argpartition(-logits, self._top_k - 1)[: self._top_k]
        if self._top_p < 1:
            tokens = tokens[np.argsort(-logits[tokens])]
        with np.errstate(over="ignore"):
            mass = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self._temperature).cumsum()
        kept = mass[np.searchsorted(mass, self._top_p * mass[-1])]
        return int(tokens[np.searchsorted(mass, self._random.random() * kept, side="right")])
