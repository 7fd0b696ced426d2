"""Output dtypes and shapes from those of the inputs."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from moespec.errors import ConstraintError
from .call import Call, Dim, TensorInfo, require_dicts
from .constraints import broken_constraints
from .registry import operator
from .schema import Operator
from .tensors import Attrs, dtype_of

TensorType: TypeAlias = tuple[str | None, tuple[Dim, ...] | None]


def infer(
    op: str, inputs: Mapping[str, tuple[Any, Sequence[Dim] | None] | None], attrs: Attrs | None = None
) -> dict[str, TensorType]:
    """Map ``{name: (dtype, shape)}`` of the inputs to the same for the outputs.

    None is an unknown size, shape or dtype; a string is an unknown size with a name, which outputs keep.
    Raises ``ConstraintError`` for the first constraint that is known to be broken.
    """
    schema = operator(op)
    require_dicts(schema, inputs, attrs)
    known = {name: _read(schema, name, entry) for name, entry in inputs.items() if entry is not None}
    call = Call(schema, known, attrs)
    for error in broken_constraints(call):
        raise error
    return output_types(call)


def output_types(call: Call) -> dict[str, TensorType]:
    """The outputs that a call has, as far as their types are known. Nothing is checked."""
    return {
        name: (call.type(tensor), call.shape(tensor))
        for name, tensor in call.op.outputs.items()
        if tensor.when is None or call.evaluate(tensor.when)
    }


def _read(op: Operator, name: str, entry: Any) -> TensorInfo:
    try:
        dtype, shape = entry
        dims = None if shape is None else tuple(_read_dim(dim) for dim in shape)
        return TensorInfo(dtype if isinstance(dtype, str | None) else dtype_of(dtype).name, dims)
    except (TypeError, ValueError):
        detail = f"an input's type is a pair (dtype, shape); got {name} = {entry!r}"
        raise ConstraintError(op.constraints[0].id, detail) from None


def _read_dim(dim: object) -> Dim:
    if isinstance(dim, Integral):
        return int(dim)
    if isinstance(dim, str | None):
        return dim
    raise TypeError(dim)
