"""Claims for tests, and the cases inside them."""

from functools import cache

from moespec.conformance.cases import SUITE_VERSION
from moespec.conformance.claims import Claims
from moespec.spec.registry import operator, versions

SWIGLU = (
    "activation == 'silu' and gating == 'concat' and alpha == 1 and up_offset == 0 and limit == 0",
    "weight_on_input == 0 and not present(b1) and not present(b2) and expert_start == 0 and num_experts == 0",
)


def claims_on(op, *limits, dtypes=None, **others):
    supports = {op: list(dtypes or operator(op).dtypes)}
    others.setdefault("opset", versions(op)[0].since_version)
    return Claims.declared(
        {"name": "mine", "supports": supports, "limits": {op: list(limits)}, **others}, "claims"
    )


@cache
def inside(op, *limits, dtypes=None, tier="full", seed=0, **others):
    claims = claims_on(op, *limits, dtypes=dtypes, **others)
    return [case for case in claims.suite(tier, seed, [op], SUITE_VERSION) if not claims.excludes(case)]


def values(case, *names):
    return tuple(case.calls()[0].value(name) for name in names)
