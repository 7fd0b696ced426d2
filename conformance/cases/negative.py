"""Negative cases: for each numbered constraint, calls that break it alone."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import groupby

from ...spec.counterexamples import Counterexample, counterexamples
from ...spec.registry import Operator
from ...spec.tensors import Tensors
from .case import Case, Signature


def negative_cases(op: Operator, tier: str, seed: int) -> Iterator[Case]:
    """Every way of breaking a constraint on data, and one way of breaking each other, with dtypes in turn.

    The quick tier has the first case of each constraint on data, and of the last static one.
    """
    checks = {constraint.id: constraint.check for constraint in op.constraints}
    last_static = [name for name, check in checks.items() if check not in ("data", "ranks")][-1]
    for position, (name, check) in enumerate(checks.items()):
        if tier == "quick" and check != "data" and name != last_static:
            continue
        first_dtype = op.dtypes[position % len(op.dtypes)]
        ways = len(_by_constraint(op.name, first_dtype)[name])
        for way in range(ways if check == "data" and tier != "quick" else 1):
            dtype = op.dtypes[(position + way) % len(op.dtypes)]
            examples = _by_constraint(op.name, dtype)[name]
            yield _case(op, dtype, examples[way if check == "data" else position % len(examples)], seed)


@cache
def _by_constraint(op: str, dtype: str) -> dict[str, list[Counterexample]]:
    found = groupby(counterexamples(op, dtype), key=lambda example: example.constraint)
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
    )


def _signatures(ranks: list[Tensors]) -> list[Signature]:
    return [{name: (array.dtype.name, array.shape) for name, array in rank.items()} for rank in ranks]


def _copies(ranks: list[Tensors]) -> list[Tensors]:
    return [{name: array.copy() for name, array in rank.items()} for rank in ranks]
