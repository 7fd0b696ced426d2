"""Each operator's schema as the constant tables of schema/schema.h."""

import ast
from collections.abc import Iterable, Sequence

from moespec.spec import expressions
from moespec.spec.registry import versions
from moespec.spec.schema import Attribute, Constraint, Layout, Operator, Tensor
from .signatures import adapter
from .translation import input_position, literal, string, translate, witnesses

_DTYPES = {"bfloat16": "BFloat16", "uint8": "UInt8", "float8_e4m3fn": "Float8E4M3"}
_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}
_KEYWORDS = {"type", "default", "description", "enum", *_BOUNDS}


def schemas_source(operators: Sequence[Operator]) -> str:
    source = _Source()
    everything = source.table("Schema", [_schema(source, op) for op in operators])
    return f"""#include "generated/signatures.h"
#include "schema/scope.h"

namespace moespec {{
namespace {{

{"".join(map(adapter, operators))}
{source}
}}  // namespace

Table<Schema> schemas() {{ return {everything}; }}

}}  // namespace moespec
"""


class _Source:
    """Named definitions in the order of their first use. Equal ones are written once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def _define(self, before_name: str, after_name: str) -> str:
        return self._names.setdefault((before_name, after_name), f"d{len(self._names)}")

    def function(self, parameter: str, result: str) -> str:
        return self._define("Value", f"([[maybe_unused]] {parameter}) {{ return {result}; }}")

    def expression(self, op: Operator, tree: ast.expr | expressions.Expression | None) -> str:
        if isinstance(tree, expressions.Expression):
            tree = tree.tree
        return "nullptr" if tree is None else self.function("const Scope& s", translate(op, tree))

    def table(self, element: str, rows: Iterable[str]) -> str:
        body = "".join(f"\n    {row}," for row in rows)
        return self._define(f"constexpr {element}", f"[] = {{{body}\n}};") if body else "{}"

    def __str__(self) -> str:
        return "".join(f"{before} {name}{after}\n" for (before, after), name in self._names.items())


def _row(*members: object) -> str:
    return f"{{{', '.join(map(str, members))}}}"


def _schema(source: _Source, op: Operator) -> str:
    sizes = (_row(string(size.name), source.expression(op, size.value)) for size in op.sizes.values())
    positions = (_row(*map(list(op.attributes).index, pair)) for pair in op.groups.items())
    return _row(
        string(op.name),
        string(op.domain),
        versions(op.name)[0].since_version,
        source.table("AttributeSchema", (_attribute(source, each) for each in op.attributes.values())),
        source.table("SizeSchema", sizes),
        source.table("TensorSchema", (_tensor(source, op, each) for each in op.inputs.values())),
        source.table("TensorSchema", (_tensor(source, op, each) for each in op.outputs.values())),
        source.table("Constraint", (_constraint(source, op, each) for each in op.constraints)),
        source.table("GroupSchema", positions),
        f"compute_{op.name}",
    )


def _attribute(source: _Source, attribute: Attribute) -> str:
    schema = attribute.schema
    if unknown := set(schema) - _KEYWORDS:
        raise ValueError(f"{attribute.name}: no C++ check exists for the keywords {sorted(unknown)}")
    conditions = ["Value::of_integer(v.known())"]
    conditions += [f"v {sign} {literal(schema[key])}" for key, sign in _BOUNDS.items() if key in schema]
    if "enum" in schema:
        conditions.append(f"({' || '.join(f'v == {literal(choice)}' for choice in schema['enum'])})")
    return _row(
        string(attribute.name),
        f"AttributeSchema::Type::k{attribute.type.title()}",
        "Value()" if attribute.required else literal(attribute.as_stored(attribute.default)),
        source.function("const Value& v", " && ".join(conditions)),
    )


def _tensor(source: _Source, op: Operator, tensor: Tensor) -> str:
    def axis(extent: expressions.Expression) -> str:
        size = list(op.sizes).index(extent.text) if extent.symbol in op.sizes else -1
        return _row(source.expression(op, extent), size)

    def layout(each: Layout) -> str:
        return _row(source.expression(op, each.when), source.table("Layout::Axis", map(axis, each.shape)))

    return _row(
        string(tensor.name),
        string(tensor.type),
        source.table("DType", (f"DType::k{_DTYPES.get(dtype, dtype.title())}" for dtype in tensor.dtypes)),
        source.expression(op, tensor.dtype),
        str(tensor.optional).lower(),
        source.expression(op, tensor.when),
        source.table("Layout", map(layout, tensor.layouts)),
    )


def _constraint(source: _Source, op: Operator, constraint: Constraint) -> str:
    def witness(name: str, node: ast.expr) -> str:
        position = input_position(op, node)
        return _row(string(name), source.expression(op, node if position is None else None), position or 0)

    subjects = {
        "attribute": list(op.attributes),
        "dtype": [tensor.type for tensor in op.inputs.values()],
        "shape": list(op.inputs),
    }.get(constraint.check)
    condition = constraint.expression if constraint.check in ("static", "data") else None
    shown = {ast.unparse(node): node for node in witnesses(condition.tree)} if condition else {}
    return _row(
        string(constraint.id),
        string(constraint.text),
        f"Constraint::Check::k{constraint.check.title()}",
        subjects.index(constraint.of) if subjects else 0,
        source.expression(op, condition),
        source.table("Constraint::Witness", map(witness, shown, shown.values())),
        source.table("std::string_view", map(string, constraint.may_differ)),
    )
