"""One call of an operator: what is known of its inputs, and the sizes that follow."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from moespec.errors import ConstraintError
from .evaluation import evaluate
from .expressions import Expression
from .schema import Layout, Operator, Tensor
from .tensors import Array, Attrs

# A string is an unknown size with a name, as in ONNX.
Dim: TypeAlias = int | str | None

# All that an attribute's schema may ask. Without jsonschema, calls can be checked where there is only NumPy.
_KEYWORDS: dict[str, Callable[[Any, Any], bool]] = {
    "enum": lambda value, listed: value in listed,
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
}


@lru_cache(maxsize=64)
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy puts it together anew each time, in Python."""
    return dtype.name


@dataclass(frozen=True)
class TensorInfo:
    """What is known of a tensor. None means unknown."""

    dtype: str | None
    shape: tuple[Dim, ...] | None
    data: Array | None = None

    @staticmethod
    def of(array: Array) -> "TensorInfo":
        return TensorInfo(_name_of(array.dtype), array.shape, np.asarray(array))


UNKNOWN = TensorInfo(None, None)


class Call:
    """The scope of an operator's expressions. A wrong attribute or rank reads as unknown.

    ``inputs`` holds a ``TensorInfo`` for each tensor; any other value is kept for the error message.
    ``sizes`` presets sizes, for a caller who has no tensors yet.
    """

    def __init__(
        self,
        op: Operator,
        inputs: Mapping[str, object],
        attrs: Attrs | None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        self.op = op
        self.given = inputs
        self.inputs = {name: info for name, info in inputs.items() if isinstance(info, TensorInfo)}
        self.attrs = op.with_defaults(attrs)
        self._valid_attrs = {
            name: value
            for name, value in self.attrs.items()
            if name in op.attributes and attribute_is_valid(op, name, value)
        }
        # Inputs whose dtype or shape broke a constraint: nothing more is asked of their data.
        self.unreadable: set[str] = set()
        self._dims: dict[str, int] = dict(sizes or {})
        self._dim_names: dict[str, str] = {}
        for tensor in op.inputs.values():
            self._bind(tensor)

    def _bind(self, tensor: Tensor) -> None:
        layout = self.layout(tensor)
        if layout is None or self.rank(tensor.name) != len(layout.shape):
            return
        for expression, dim in zip(layout.shape, self.inputs[tensor.name].shape or (), strict=True):
            if expression.symbol in self.op.sizes:
                if isinstance(dim, str):
                    self._dim_names.setdefault(expression.text, dim)
                elif dim is not None and dim >= 0:
                    self._dims.setdefault(expression.text, dim)

    def signature(self) -> Hashable:
        """All that the constraints read apart from data. None if an input or an attribute is malformed."""
        if len(self.inputs) < len(self.given) or len(self._valid_attrs) < len(self.attrs):
            return None
        # As text, since equal numbers of two types need not be read alike.
        tensors = ((name, each.dtype, repr(each.shape)) for name, each in self.inputs.items())
        return self.op, tuple(tensors), tuple(self._valid_attrs.items()), tuple(self._dims.items())

    def evaluate(self, expression: Expression) -> Any:
        return evaluate(expression.tree, self)

    def layout(self, tensor: Tensor) -> Layout | None:
        return next((each for each in tensor.layouts if each.when is None or self.evaluate(each.when)), None)

    def shape(self, tensor: Tensor) -> tuple[Dim, ...] | None:
        """The shape that the signature gives the tensor in this call."""
        layout = self.layout(tensor)
        if layout is None:
            return None
        values = [self.evaluate(dim) for dim in layout.shape]
        return tuple(
            self._dim_names.get(dim.text) if value is None else value
            for dim, value in zip(layout.shape, values, strict=True)
        )

    def type(self, tensor: Tensor) -> str | None:
        """The dtype that the signature gives the tensor in this call."""
        if tensor.dtype:
            chosen: str | None = self.evaluate(tensor.dtype)
            return chosen
        if len(tensor.dtypes) == 1:
            return tensor.dtypes[0]
        siblings = (self.dtype(each.name) for each in self.op.inputs.values() if each.type == tensor.type)
        return next(filter(None, siblings), None)

    def value(self, name: str) -> int | float | str | None:
        size = self.op.sizes.get(name)
        if size is None:
            return self._valid_attrs.get(name)
        derived: int | None = None if size.value is None else self.evaluate(size.value)
        return self._dims.get(name) if derived is None else derived

    def present(self, tensor: str) -> bool:
        return tensor in self.inputs

    def dtype(self, tensor: str) -> str | None:
        dtype = self.inputs[tensor].dtype if tensor in self.inputs else None
        return dtype if dtype in self.op.inputs[tensor].dtypes else None

    def rank(self, tensor: str) -> int | None:
        shape = self.inputs[tensor].shape if tensor in self.inputs else None
        return None if shape is None else len(shape)

    def data(self, tensor: str) -> Array | None:
        readable = tensor in self.op.inputs and tensor in self.inputs and tensor not in self.unreadable
        return self.inputs[tensor].data if readable else None


def call_with_arrays(op: Operator, inputs: Mapping[str, Any], attrs: Attrs | None) -> Call:
    """An input that is None counts as left out."""
    require_dicts(op, inputs, attrs)
    known = {
        name: TensorInfo.of(value) if isinstance(value, np.ndarray) else value
        for name, value in inputs.items()
        if value is not None
    }
    return Call(op, known, attrs)


def require_dicts(op: Operator, inputs: object, attrs: object) -> None:
    for what, given in (("inputs", inputs), ("attributes", {} if attrs is None else attrs)):
        if not isinstance(given, Mapping):
            raise ConstraintError(
                op.constraints[0].id, f"{what} are a dict by name; got {type(given).__name__}"
            )


def attribute_is_valid(op: Operator, name: str, value: object) -> bool:
    default = op.attributes[name].default
    if default is not None and type(value) is type(default) and value == default:
        return True
    # JSON Schema takes 2.0 for an integer and knows neither NaN nor ONNX's 64 bits.
    match op.attributes[name].type, value:
        case _, bool():
            return False
        case "integer", int(number) if -(2**63) <= number < 2**63:
            pass
        case "number", float(real) if math.isfinite(real):
            pass
        case "string", str():
            pass
        case _:
            return False
    schema = op.attributes[name].schema
    return all(fits(value, schema[keyword]) for keyword, fits in _KEYWORDS.items() if keyword in schema)
