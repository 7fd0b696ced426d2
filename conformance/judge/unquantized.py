"""Whether a token's result is that of a kernel that does not quantise.

A single token has too few values for their direction to show it. But such a result lies within rounding of
the unquantised one, which a kernel that has only the codes cannot come near.
"""

import math
import random
from collections.abc import Callable

import numpy as np

from moespec.spec.activation_schemes import ActivationScheme
from moespec.spec.tensors import Array
from .arithmetic import Arithmetic
from .estimate import Estimate
from .evidence import Evidence
from .statistics import EXPONENT
from .verdict import Failure
from .witnesses import Witness

NEAR, NEAREST = 2.0**-2, 2.0**-6
"""Squared distances, as shares of the golden's. The second keeps a few lucky values from deciding."""
DRAWS, TOKENS_TRIED = 64, 3
_RIVALS = {"h": "h is not quantised", "xh": "neither x nor h is quantised"}
_MULTIPLIERS = np.array([random.Random(draw).getrandbits(64) | 1 for draw in range(DRAWS)], np.uint64)


def unquantized(evidence: Evidence, results: Callable[[Arithmetic, Array], Array]) -> Failure | None:
    """``results`` computes some tokens of the sample in an arithmetic."""
    golden, count = evidence.golden, len(evidence.got)
    for sites, cause in _RIVALS.items():
        rival = results(_Sparing(evidence.arithmetic, sites), np.arange(count))
        distance, of_golden = (np.vecdot(each - rival, each - rival) for each in (evidence.got, golden.value))
        shares = np.where(golden.variance.any(axis=1), distance / of_golden, np.inf)
        for token in np.argsort(shares)[:TOKENS_TRIED]:
            if not shares[token] < NEAR:
                break
            drawn = results(_Sparing(evidence.arithmetic, sites, redraws=True), np.full(DRAWS, token))
            moves = np.nan_to_num(drawn - rival[token])
            spectrum = np.maximum(np.linalg.eigvalsh(moves @ moves.T / DRAWS), 0)
            share = max(shares[token], distance[token] / spectrum.sum(), NEAREST)
            if _log_chance(share, spectrum / spectrum.sum()) < -EXPONENT - math.log(len(_RIVALS) * count):
                detail = f"a token lies this much nearer than the golden to the result in which {cause}"
                return evidence.failure("quantisation", detail, shares[token] ** -0.5, NEAR**-0.5)
    return None


def _log_chance(share: float, spectrum: Array) -> float:
    """Chernoff's bound on a normal vector with these variances falling in any ball of this squared radius."""
    rates = 2.0 ** np.arange(0, 16, 0.25)
    return float((rates * share - np.log1p(2 * np.outer(rates, spectrum)).sum(axis=1) / 2).min())


class _Sparing(Witness):
    """Exact, and does not quantise at these sites. If it ``redraws``, it moves each value there by what
    quantising would take, with signs of its own in each of DRAWS rows. Equal values move alike.
    """

    def __init__(self, like: Arithmetic, sites: str, *, redraws: bool = False) -> None:
        super().__init__(like, share=0)
        self._sites, self._redraws = sites, redraws

    def quantize(self, rows: Estimate, scheme: ActivationScheme, calibrated: Array, site: str) -> Estimate:
        if site not in self._sites:
            return super().quantize(rows, scheme, calibrated, site)
        if not self._redraws:
            return Estimate(rows.value)
        taken = rows.value - super().quantize(rows, scheme, calibrated, site).value
        bits = np.abs(rows.value).astype(np.float32).view(np.uint32).astype(np.uint64)
        heads = bits * np.resize(_MULTIPLIERS, len(bits))[:, np.newaxis] >> np.uint64(63)
        return Estimate(rows.value + np.where(heads, taken, -taken))
