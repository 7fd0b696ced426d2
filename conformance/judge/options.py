"""What conforms only if the backend declares it."""

from collections.abc import Callable, Iterable

from moespec.errors import MoespecError
from .verdict import Verdict

OPTIONS = {
    "tf32": "the operands of a dot product may be rounded or cut to 10 mantissa bits",
    "fp8_accumulator": "products of E4M3 activations may be summed in 14 bits until a scale changes",
    "early_weight": "the routing weight may multiply h before h is quantised",
    "float16_scales": "the scales of int8 activations may be stored in float16",
    "stepwise_silu": "the sigmoid inside silu, and its argument, may round to the type of the weights",
    "coarse_sigmoid": "a router's sigmoid may be off by 2^-22, however small it is",
    "any_tie": "an exact tie may go to any of the tied experts, groups or tokens",
    "any_order": "a router may list a token's experts in any order",
    "rounded_weights": "a router may round its finished weights to 16 bits",
}


class UnknownOptionError(MoespecError, ValueError):
    """The name is not that of an option in the specification."""


def checked_options(options: Iterable[str]) -> frozenset[str]:
    names = frozenset([options] if isinstance(options, str) else options)
    if unknown := names - OPTIONS.keys():
        raise UnknownOptionError(
            f"no option is called {min(map(repr, unknown))}; there are {', '.join(OPTIONS)}"
        )
    return names


def with_cure(
    verdict: Verdict, undeclared: frozenset[str], passes_with: Callable[[frozenset[str]], bool]
) -> Verdict:
    """If some of the options would cure a failing verdict, its first failure names them, and no more."""
    if verdict.passed or not (undeclared and passes_with(undeclared)):
        return verdict
    # These two admit the errors of other options, which are the likelier cause where either would do.
    for name in sorted(undeclared, key=lambda name: (name not in ("tf32", "rounded_weights"), name)):
        if (others := undeclared - {name}) and passes_with(others):
            undeclared = others
    return verdict.cured_by(undeclared)
