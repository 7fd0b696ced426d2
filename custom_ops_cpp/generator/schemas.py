"""Each operator's schema as the tables of schema/schema.h."""

import ast
from collections.abc import Iterable, Sequence

from .signatures import groups, typed_call
from .specification import expressions, registry
from .translation import function, input_position, literal, string, witnesses

_DTYPES = {"bfloat16": "BFloat16", "uint8": "UInt8"}
_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}
_KEYWORDS = {"type", "default", "description", "enum", *_BOUNDS}


def schemas_source(operators: Sequence[registry.Operator]) -> str:
    definitions = "\n".join(f"{typed_call(op)}\n{_schema(op)}" for op in operators)
    return f"""#include "generated/signatures.h"
#include "schema/scope.h"

namespace moespec {{
namespace {{

{definitions}
}}  // namespace

const std::vector<Schema>& schemas() {{
  static const auto& all = *new std::vector<Schema>{_list(f"schema_of_{op.name}()" for op in operators)};
  return all;
}}

}}  // namespace moespec
"""


def _list(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _schema(op: registry.Operator) -> str:
    attributes = list(op.attributes)
    tables = {
        "attributes": map(_attribute, op.attributes.values()),
        "sizes": (_list([string(size.name), _expression(op, size.value)]) for size in op.sizes.values()),
        "inputs": (_tensor(op, tensor) for tensor in op.inputs.values()),
        "outputs": (_tensor(op, tensor) for tensor in op.outputs.values()),
        "constraints": (_constraint(op, constraint) for constraint in op.constraints),
        "groups": (_list(map(attributes.index, pair)) for pair in groups(op).items()),
    }
    lines = [
        f"Schema schema_of_{op.name}() {{",
        "  Schema schema;",
        f"  schema.name = {string(op.name)};",
        f"  schema.domain = {string(op.domain)};",
        f"  schema.since_version = {op.since_version};",
        *(f"  schema.{table}.push_back({row});" for table, rows in tables.items() for row in rows),
        f"  schema.make_kernel = make_any_kernel<{op.name}, as_{op.name}>;",
        "  return schema;",
        "}\n",
    ]
    return "\n".join(lines)


def _expression(op: registry.Operator, expression: expressions.Expression | None) -> str:
    return "nullptr" if expression is None else function(op, expression.tree)


def _attribute(attribute: registry.Attribute) -> str:
    schema = attribute.schema
    if unknown := set(schema) - _KEYWORDS:
        raise ValueError(f"{attribute.name}: no C++ check exists for the keywords {sorted(unknown)}")
    conditions = ["Value::of_integer(v.known())"]
    conditions += [f"v {sign} {literal(schema[key])}" for key, sign in _BOUNDS.items() if key in schema]
    if "enum" in schema:
        conditions.append(f"({' || '.join(f'v == {literal(choice)}' for choice in schema['enum'])})")
    return _list(
        [
            string(attribute.name),
            f"AttributeSchema::Type::k{attribute.type.title()}",
            "Value()" if attribute.required else literal(attribute.as_stored(attribute.default)),
            f"[](const Value& v) {{ return {' && '.join(conditions)}; }}",
        ]
    )


def _tensor(op: registry.Operator, tensor: registry.Tensor) -> str:
    def axis(extent: expressions.Expression) -> str:
        size = list(op.sizes).index(extent.text) if extent.symbol in op.sizes else -1
        return _list([_expression(op, extent), size])

    return _list(
        [
            string(tensor.name),
            string(tensor.type),
            _list(f"DType::k{_DTYPES.get(dtype, dtype.title())}" for dtype in tensor.dtypes),
            str(tensor.optional).lower(),
            _expression(op, tensor.when),
            _list(
                _list([_expression(op, each.when), _list(map(axis, each.shape))]) for each in tensor.layouts
            ),
        ]
    )


def _constraint(op: registry.Operator, constraint: registry.Constraint) -> str:
    subjects = {
        "attribute": list(op.attributes),
        "dtype": [tensor.type for tensor in op.inputs.values()],
        "shape": list(op.inputs),
    }.get(constraint.check)
    condition = constraint.expression if constraint.check in ("static", "data") else None
    shown = {ast.unparse(node): node for node in witnesses(condition.tree)} if condition else {}
    return _list(
        [
            string(constraint.id),
            string(constraint.text),
            f"Constraint::Check::k{constraint.check.title()}",
            subjects.index(constraint.of) if subjects else 0,
            _expression(op, condition),
            _list(_witness(op, name, node) for name, node in shown.items()),
            _list(f"std::string_view({string(name)})" for name in constraint.may_differ),
        ]
    )


def _witness(op: registry.Operator, name: str, node: ast.expr) -> str:
    position = input_position(op, node)
    return _list([string(name), function(op, node) if position is None else "nullptr", position or 0])
