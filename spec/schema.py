"""One version of an operator: its signature and constraints."""

import json
import math
import numbers
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from moespec.text import one_of
from .expressions import Expression, Kind

DOMAIN = "ai.moespec"
DISTRIBUTED_DOMAIN = "ai.moespec.dist"
_STORED_AS_GIVEN = {"integer": int, "string": str}


@dataclass(frozen=True)
class Layout:
    """A symbolic shape, which applies if ``when`` is absent or holds."""

    when: Expression | None
    shape: tuple[Expression, ...]

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Tensor:
    """An input or output. ``type`` is a type variable or a dtype.

    ``when`` says if an output exists, and ``dtype`` which of ``dtypes`` it has, where no input tells.
    """

    name: str
    type: str
    dtypes: tuple[str, ...]
    layouts: tuple[Layout, ...]
    optional: bool
    when: Expression | None
    dtype: Expression | None
    doc: str


@dataclass(frozen=True)
class Size:
    name: str
    value: Expression | None
    doc: str


@dataclass(frozen=True)
class Attribute:
    """``schema`` is its JSON Schema. ``default`` is None for a required attribute."""

    name: str
    type: Literal["integer", "number", "string"]
    default: int | float | str | None
    schema: Mapping[str, Any]
    doc: str

    @property
    def required(self) -> bool:
        return self.default is None

    @property
    def domain(self) -> str:
        """The values that it may take, in words."""
        if "enum" in self.schema:
            return one_of([json.dumps(value) for value in self.schema["enum"]])
        noun = {"integer": "an integer", "number": "a finite float", "string": "a string"}[self.type]
        return f"{noun} {' and '.join(self.bounds)}".strip()

    @property
    def bounds(self) -> list[str]:
        """Each as a comparison without its left side."""
        signs = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<="}
        return [f"{sign} {self.schema[key]}" for key, sign in signs.items() if key in self.schema]

    def as_stored(self, value: Any) -> Any:
        """The value as ONNX would store it. One that ONNX could not is returned as it is."""
        if type(value) is _STORED_AS_GIVEN.get(self.type):
            return value
        if getattr(value, "shape", None) == ():
            value = value.item()
        if self.type == "string":
            return value.decode(errors="replace") if isinstance(value, bytes) else value
        if self.type == "integer":
            return int(value) if isinstance(value, numbers.Integral) else value
        return _to_float32(value) if isinstance(value, int | float) else value


@dataclass(frozen=True)
class Constraint:
    """A numbered rule. ``id`` is its full label, such as ``Experts.C4``.

    ``of`` names the attribute, type or input that a structural check is about, or the input by which ranks
    divide the experts. ``expression`` is the condition of a static or data check, and the number of ranks for
    a check that they agree. ``counterexample`` changes the operator's example so that it breaks the rule. For
    a structural check it only brings in the input that the rule is about.
    """

    id: str
    check: Literal["names", "attribute", "dtype", "shape", "static", "data", "ranks"]
    text: str
    of: str
    expression: Expression | None
    may_differ: tuple[str, ...]
    counterexample: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    domain: str = field(repr=False)
    since_version: int = field(repr=False)
    number: int = field(repr=False)
    summary: str = field(repr=False)
    types: Mapping[str, tuple[str, ...]] = field(repr=False)
    sizes: Mapping[str, Size] = field(repr=False)
    inputs: Mapping[str, Tensor] = field(repr=False)
    outputs: Mapping[str, Tensor] = field(repr=False)
    attributes: Mapping[str, Attribute] = field(repr=False)
    groups: Mapping[str, str] = field(repr=False)
    """From each attribute that names a group of ranks to the one that gives its size, innermost first."""
    constraints: tuple[Constraint, ...] = field(repr=False)
    example: Mapping[str, Any] = field(repr=False)
    scope: Mapping[str, Kind] = field(repr=False)

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Those of the first input, by which a backend states its claims."""
        return next(iter(self.inputs.values())).dtypes

    @property
    def is_distributed(self) -> bool:
        return self.domain == DISTRIBUTED_DOMAIN

    def with_defaults(self, attrs: Mapping[str, Any] | None) -> dict[str, Any]:
        """The attributes as a kernel gets them: defaults filled in, flags 0 or 1, floats float32."""
        filled = {name: each.default for name, each in self.attributes.items() if not each.required}
        for name, value in (attrs or {}).items():
            filled[name] = self.attributes[name].as_stored(value) if name in self.attributes else value
        return filled


def _to_float32(value: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except (OverflowError, struct.error):
        return math.inf if value > 0 else -math.inf
