"""The operators, read from ``schemas/operators``. Standard library only: the C++ build uses it too."""

import difflib
import json
import math
import numbers
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from .errors import UnknownOperatorError
from .expressions import Expression, Kind, parse

DOMAIN = "ai.moespec"
DISTRIBUTED_DOMAIN = "ai.moespec.dist"

SCHEMAS = Path(__file__).parent.parent / "schemas"


@dataclass(frozen=True)
class Layout:
    """A symbolic shape, which applies if ``when`` is absent or holds."""

    when: Expression | None
    shape: tuple[Expression, ...]

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Tensor:
    """An input or output. ``type`` is a type variable or a dtype; ``when`` says if an output exists."""

    name: str
    type: str
    dtypes: tuple[str, ...]
    layouts: tuple[Layout, ...]
    optional: bool
    when: Expression | None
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
        signs = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<="}
        bounds = " and ".join(
            f"{sign} {self.schema[key]}" for key, sign in signs.items() if key in self.schema
        )
        return f"{noun} {bounds}".strip()

    def as_stored(self, value: Any) -> Any:
        """The value as ONNX would store it. One that ONNX could not is returned as it is."""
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

    ``of`` names the attribute, type or input that a structural check is about. ``expression`` is the
    condition of a static or data check, and the number of ranks for a check of ranks.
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


@cache
def operators() -> tuple[Operator, ...]:
    documents = [json.loads(path.read_text("utf-8")) for path in (SCHEMAS / "operators").glob("*.json")]
    return tuple(sorted(map(read_operator, documents), key=lambda op: op.number))


def operator(name: str) -> Operator:
    for op in operators():
        if op.name == name:
            return op
    names = {op.name.lower(): op.name for op in operators()}
    close = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f"did you mean {names[close[0]]}?" if close else f"there are {', '.join(names.values())}"
    raise UnknownOperatorError(f"no operator is called {name!r}; {hint}")


def one_of(words: list[str] | tuple[str, ...]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"


def read_operator(document: Mapping[str, Any]) -> Operator:
    """Build an operator from JSON that conforms to ``schemas/operator.schema.json``."""
    attributes = {
        name: Attribute(name, schema["type"], schema.get("default"), schema, schema["description"])
        for name, schema in document["attributes"]["properties"].items()
    }
    scope: dict[str, Kind] = dict.fromkeys(document["sizes"], "number")
    scope |= {name: "string" if each.type == "string" else "number" for name, each in attributes.items()}
    scope |= {entry["name"]: "tensor" for entry in document["inputs"]}
    types = {name: tuple(dtypes) for name, dtypes in document["types"].items()}

    def expression(text: str | None) -> Expression | None:
        return None if text is None else parse(text, scope)

    def tensor(entry: Mapping[str, Any]) -> Tensor:
        layouts = tuple(
            Layout(expression(layout.get("when")), tuple(parse(dim, scope) for dim in layout["shape"]))
            for layout in entry.get("shapes") or [{"shape": entry["shape"]}]
        )
        dtypes = types.get(entry["type"], (entry["type"],))
        optional, when = entry.get("optional", False), expression(entry.get("when"))
        return Tensor(entry["name"], entry["type"], dtypes, layouts, optional, when, entry["doc"])

    inputs = {entry["name"]: tensor(entry) for entry in document["inputs"]}
    constraints = tuple(
        Constraint(
            id=f"{document['name']}.{entry['id']}",
            check=entry["check"],
            text=entry.get("text") or _wording(entry, inputs, attributes),
            of=entry.get("of", ""),
            expression=expression(entry.get("holds") or entry.get("count")),
            may_differ=tuple(entry.get("may_differ", ())),
            counterexample=entry.get("counterexample", {}),
        )
        for entry in document["constraints"]
    )
    return Operator(
        **{key: document[key] for key in ("name", "domain", "since_version", "number", "summary", "example")},
        types=types,
        sizes={
            name: Size(name, expression(size.get("value")), size["doc"])
            for name, size in document["sizes"].items()
        },
        inputs=inputs,
        outputs={entry["name"]: tensor(entry) for entry in document["outputs"]},
        attributes=attributes,
        constraints=constraints,
        scope=scope,
    )


def _wording(entry: Mapping[str, Any], inputs: Mapping[str, Tensor], attrs: Mapping[str, Attribute]) -> str:
    """The text of a structural constraint, which the signature determines."""
    match entry["check"]:
        case "attribute":
            return f"{entry['of']} is {attrs[entry['of']].domain}"
        case "dtype":
            tensors = [tensor for tensor in inputs.values() if tensor.type == entry["of"]]
            *others, last = [tensor.name for tensor in tensors]
            dtypes = one_of(tensors[0].dtypes)
            if not others:
                return f"{last} is {dtypes}"
            verb = "are" if len(tensors[0].dtypes) == 1 else "have one type:"
            return f"{', '.join(others)} and {last} {verb} {dtypes}"
        case "shape":
            *conditional, last_layout = inputs[entry["of"]].layouts
            cases = [f"{layout} if {layout.when}, else " for layout in conditional]
            return f"{entry['of']} has shape {''.join(cases)}{last_layout}"
        case "ranks":
            free = f", apart from {' and '.join(entry['may_differ'])}" if entry["may_differ"] else ""
            return f"{entry['count']} ranks call together, with the same attributes, dtypes and shapes{free}"
        case _:
            return "every required input is given, and every input and attribute is one of the operator's"


def _to_float32(value: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except (OverflowError, struct.error):
        return math.inf if value > 0 else -math.inf


OPSET_VERSION = max(op.since_version for op in operators())
