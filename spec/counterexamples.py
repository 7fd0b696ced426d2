"""For each numbered constraint, calls that break it and no other, made from the schema's example."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .call import Call, TensorInfo
from .constraints import violations, world_size
from .registry import OPSET_VERSION, operator
from .schema import Attribute, Constraint, Operator
from .tensors import Tensors, dtype_of

_Variant = tuple[str, Tensors, dict[str, Any]]


@dataclass(frozen=True)
class Counterexample:
    """``inputs`` are one rank's, except for a constraint on ranks, where they are a list."""

    constraint: str
    label: str
    inputs: Tensors | list[Tensors]
    attrs: dict[str, Any]


def example(
    op: str, dtype: str | None = None, opset: int = OPSET_VERSION, **changes: Any
) -> tuple[Tensors, dict[str, Any]]:
    """The schema's small call, in which floats are 1 and integers 0.

    ``dtype`` is the first input's. ``changes`` are ``sizes``, ``attrs``, ``types``, ``absent``, ``present``
    and ``last``, as in a schema's counterexample.
    """
    schema = operator(op, opset)
    attrs, sizes, chosen = (
        {**schema.example.get(part, {}), **changes.get(part, {})} for part in ("attrs", "sizes", "types")
    )
    types = _types(schema, dtype or schema.dtypes[0]) | chosen
    absent = {*schema.example.get("absent", ()), *changes.get("absent", ())} - {*changes.get("present", ())}
    dtypes = {
        name: types.get(each.type, each.type) for name, each in schema.inputs.items() if name not in absent
    }
    # A rank of 0 selects the last layout of a tensor that may have several ranks.
    call = Call(schema, {name: TensorInfo(each, ()) for name, each in dtypes.items()}, attrs, sizes)
    inputs = {}
    for name, element in dtypes.items():
        shape = [int(dim or 0) for dim in call.shape(schema.inputs[name]) or ()]
        inputs[name] = np.full(shape, "int" not in element, dtype_of(element))
    for name, value in changes.get("last", {}).items():
        inputs[name].flat[-1] = value
    return inputs, attrs


def counterexamples(op: str, dtype: str | None = None, opset: int = OPSET_VERSION) -> list[Counterexample]:
    """In the order of the constraints. The first input is of ``dtype`` unless its type is the fault."""
    schema = operator(op, opset)
    found: list[Counterexample] = []
    for constraint in schema.constraints:
        if constraint.check == "ranks":
            found += (_misplaced_experts if constraint.of else _disagreeing_ranks)(schema, constraint, dtype)
            continue
        for label, inputs, attrs in _candidates(schema, constraint, dtype):
            if [error.constraint for error in violations(op, inputs, attrs, opset)] == [constraint.id]:
                found.append(Counterexample(constraint.id, label, inputs, attrs))
    return found


def _types(op: Operator, dtype: str) -> dict[str, str]:
    """Each type variable follows the first input where it can, and is otherwise its widest."""
    return {name: dtype if dtype in dtypes else dtypes[-1] for name, dtypes in op.types.items()}


def _candidates(op: Operator, constraint: Constraint, dtype: str | None) -> Iterator[_Variant]:
    inputs, attrs = example(op.name, dtype, op.since_version, **constraint.counterexample)
    subject = constraint.of
    match constraint.check:
        case "names":
            last = [name for name, tensor in op.inputs.items() if not tensor.optional][-1]
            yield f"no-{last}", {name: each for name, each in inputs.items() if name != last}, attrs
        case "attribute":
            if op.attributes[subject].required:
                yield "missing", inputs, {name: each for name, each in attrs.items() if name != subject}
            for label, value in _wrong_values(op.attributes[subject]):
                yield label, inputs, attrs | {subject: value}
        case "dtype":
            names = [name for name in inputs if op.inputs[name].type == subject]
            allowed = op.inputs[names[0]].dtypes
            wrong = next(each for each in ("float64", "int64", "int32") if each not in allowed)
            if inputs[names[0]].dtype.kind in "iub":
                wrong = "int32" if "int64" in allowed else "int64"
            yield wrong, inputs | {name: inputs[name].astype(dtype_of(wrong)) for name in names}, attrs
            others = [each for each in allowed if each != inputs[names[-1]].dtype.name]
            if others and len(names) > 1:
                yield "mixed", inputs | {names[-1]: inputs[names[-1]].astype(dtype_of(others[0]))}, attrs
        case "shape":
            array = inputs[subject]
            yield "rank", inputs | {subject: array[np.newaxis]}, attrs
            for axis in range(array.ndim):
                shorter = np.delete(array, -1, axis)
                yield f"axis{axis}", inputs | {subject: shorter}, attrs
        case _:
            yield "value", inputs, attrs
            for name in constraint.counterexample["last"] if constraint.check == "data" else ():
                for label, value in _extremes(inputs[name].dtype):
                    changed = inputs[name].copy()
                    changed.flat[-1] = value
                    yield label, inputs | {name: changed}, attrs


def _extremes(dtype: np.dtype[Any]) -> list[tuple[str, float]]:
    if dtype.kind == "f":
        return [("minus2", -2), ("nan", math.nan), ("infinite", math.inf)]
    return [("minus2", -2), ("lowest", np.iinfo(dtype).min), ("highest", np.iinfo(dtype).max)]


def _wrong_values(attribute: Attribute) -> Iterator[tuple[str, object]]:
    schema = attribute.schema
    number = float if attribute.type == "number" else int
    if "enum" in schema:
        yield "unlisted", "other" if attribute.type == "string" else max(schema["enum"]) + 1
    if "minimum" in schema:
        yield "low", number(schema["minimum"] - 1)
    if "exclusiveMinimum" in schema:
        yield "low", number(schema["exclusiveMinimum"])
    if "maximum" in schema:
        yield "high", number(schema["maximum"] + 1)
    if attribute.type == "number":
        yield "infinite", math.inf
    elif attribute.type == "string" and "enum" not in schema:
        yield "number", 1


def _disagreeing_ranks(op: Operator, constraint: Constraint, dtype: str | None) -> Iterator[Counterexample]:
    group = constraint.counterexample.get("attrs", {})
    inputs, attrs = example(op.name, dtype, op.since_version, attrs=group)
    odd, _ = example(op.name, dtype, op.since_version, **constraint.counterexample)
    yield Counterexample(constraint.id, "sizes", [inputs] * (world_size(op.name, attrs) - 1) + [odd], attrs)


def _misplaced_experts(op: Operator, constraint: Constraint, dtype: str | None) -> Iterator[Counterexample]:
    attrs = {**constraint.counterexample["attrs"], "num_experts": 3}
    one, two = (example(op.name, dtype, op.since_version, attrs=attrs, sizes={"L": L})[0] for L in (1, 2))

    def placed(inputs: Tensors, *ranks: int) -> Tensors:
        return inputs | {constraint.of: np.array(ranks, np.int32)}

    yield Counterexample(constraint.id, "range", [one, two], attrs)
    yield Counterexample(constraint.id, "share", [placed(two, 1, 0, 1), placed(one, 1, 0, 1)], attrs)
    yield Counterexample(constraint.id, "differs", [placed(two, 0, 1, 0), placed(one, 0, 0, 1)], attrs)
