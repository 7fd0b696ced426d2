"""Negative cases: for each numbered constraint, calls that break it alone."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import groupby

from moespec.spec.constraints import violations
from moespec.spec.counterexamples import Counterexample, counterexamples
from moespec.spec.registry import operator
from moespec.spec.schema import Operator
from moespec.spec.tensors import Tensors
from .case import Case, Signature


def negative_cases(
    op: Operator, tier: str, seed: int, left_out: Sequence[str], latest: int
) -> Iterator[Case]:
    """Every way of breaking a constraint on data, and one way of breaking each other, with dtypes in turn.

    The quick tier has one case for each constraint on data, and one for the last of the static ones.
    A call that a later opset, up to ``latest``, makes valid need no longer be refused.
    """
    constraints = [each for each in op.constraints if each.id.partition(".")[2] not in left_out]
    last_static = [each for each in constraints if each.check not in ("data", "ranks")][-1]
    for position, constraint in enumerate(constraints):
        is_quick = constraint.check == "data" or constraint is last_static
        if tier == "quick" and not is_quick:
            continue
        # Finding an operator's counterexamples takes a while, so the quick tier asks for one dtype only.
        turn = 0 if is_quick else position
        ways = len(_by_constraint(op, op.dtypes[0])[constraint.id])
        for way in range(turn, turn + (ways if constraint.check == "data" and tier != "quick" else 1)):
            dtype = op.dtypes[way % len(op.dtypes)]
            examples = _by_constraint(op, dtype)[constraint.id]
            example = examples[way % len(examples)]
            if operator(op.name, latest) is op or violations(op.name, example.inputs, example.attrs, latest):
                yield _case(op, dtype, example, seed)


@cache
def _by_constraint(op: Operator, dtype: str) -> dict[str, list[Counterexample]]:
    found = groupby(counterexamples(op.name, dtype, op.since_version), key=lambda example: example.constraint)
    return {constraint: list(examples) for constraint, examples in found}


def _case(op: Operator, dtype: str, example: Counterexample, seed: int) -> Case:
    ranks = example.inputs if isinstance(example.inputs, list) else [example.inputs]
    label = example.label.replace("-", "_")
    return Case(
        id=f"{op.name}/negative/{dtype}/{example.constraint.partition('.')[2]}-{label}",
        op=op.name,
        kind="negative",
        dtype=dtype,
        attrs=example.attrs,
        recipe={"seed": seed, "breaks": example.constraint, "way": example.label},
        ranks=len(ranks),
        breaks=example.constraint,
        signatures=partial(_signatures, ranks),
        inputs=partial(_copies, ranks),
        opset=op.since_version,
    )


def _signatures(ranks: list[Tensors]) -> list[Signature]:
    return [{name: (array.dtype.name, array.shape) for name, array in rank.items()} for rank in ranks]


def _copies(ranks: list[Tensors]) -> list[Tensors]:
    return [{name: array.copy() for name, array in rank.items()} for rank in ranks]
