"""What a kernel may assume of its ids, counts and weights, and a case's data may not grant.

A result keeps the assumptions that its call broke, so that failures can be sorted without drawing inputs.
"""

from functools import cache

from moespec.spec.call import call_with_arrays
from moespec.spec.constraints import check_expression
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs, Tensors
from .cases.conditions import can_be_said

_IDS = ("ids", "index", "expert_id", "expert_idx", "given_ids", "topk_idx", "expert_map")
_ASSUMPTIONS = (
    *(f"all({name} >= 0)" for name in _IDS),
    "all(ids < 0 or expert_start <= ids < expert_start + L)",
    "all(expert_start <= ids < expert_start + L)",
    "all(counts > 0)",
    "sum(counts) == R",
    "all(weights != 0)",
    "all(weights >= 0)",
)


@cache
def assumptions(op: str, opset: int | None = None) -> tuple[str, ...]:
    version = operator(op, opset) if opset else operator(op)
    return tuple(each for each in _ASSUMPTIONS if can_be_said(version, each))


def broken_assumptions(op: str, inputs: list[Tensors], attrs: Attrs) -> list[str]:
    calls = [call_with_arrays(operator(op), rank, attrs) for rank in inputs] if assumptions(op) else []
    # One on an absent input has no value, and is not broken.
    return [
        each
        for each in assumptions(op)
        if any(call.evaluate(check_expression(each, op)) == 0 for call in calls)
    ]
