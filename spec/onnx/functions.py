"""Gives a model's moespec nodes their bodies in standard ONNX, as local functions or in place."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, helper

from moespec.errors import ConstraintError, MoespecError
from moespec.spec.call import UNKNOWN, Call
from moespec.spec.constraints import broken_constraints
from moespec.spec.registry import OPSET_VERSION, operator
from moespec.spec.schema import Operator
from .bodies import OLDEST_OPSET, body, dtype_facts, has_body
from .bodies.builder import Builder, Value
from .dtypes import our_nodes_with_dtypes
from .graphs import inline_callers_of, nodes, remove, scopes
from .model import DOMAINS, STANDARD_OPSET, element_type, imported_opsets, node_attrs
from .overloads import overload, signature
from .soundness import require_sound
from .staleness import failing_when_stale, store_floats_as_floats

_IR_WITH_OVERLOADS = 10


class NoBodyError(MoespecError, ValueError):
    """A node cannot be written in standard ONNX, or not in this model."""


def attach_functions(model: ModelProto) -> ModelProto:
    """A copy of the model with a local function for each of our nodes that has a body.

    A runtime without our kernels calls the functions, and one with them ignores the functions. Nodes that
    span several ranks have no body and stay as they are. External data need not be loaded.
    """
    result = _prepared(model)
    opsets = imported_opsets(model)
    attached: dict[Operator, dict[str, str]] = defaultdict(dict)
    for node, dtype in our_nodes_with_dtypes(result):
        call = _Node.of(node, opsets, dtype)
        node.ClearField("overload")
        if has_body(node.op_type, call.attrs):
            store_floats_as_floats(node, call.op)
            overloads, purpose = attached[call.op], signature(call.attrs, call.inputs)
            if purpose not in overloads:
                function = call.function(_ensure_standard_opset(result))
                function.overload = overloads[purpose] = overload(purpose, function)
                result.functions.append(function)
                result.ir_version = max(result.ir_version, _IR_WITH_OVERLOADS)
            node.overload = overloads[purpose]
    for op, overloads in attached.items():
        if len(overloads) > 1:
            result.functions.append(_tripwire(op, _ensure_standard_opset(result)))
    return result


def lower(model: ModelProto) -> ModelProto:
    """A copy of the model with each of our nodes replaced by its body, and nothing of ours left."""
    result = _prepared(model)
    opsets, prefixes = imported_opsets(model), unused_prefixes(result.graph)
    calls = iter([_Node.of(node, opsets, dtype) for node, dtype in our_nodes_with_dtypes(result)])

    def expand(node: NodeProto) -> list[NodeProto]:
        if node.domain not in DOMAINS:
            return [node]
        call = next(calls)
        if not has_body(node.op_type, call.attrs):
            why = "communicates between ranks, which standard ONNX cannot do"
            raise NoBodyError(f"{_describe(node)} {why if call.op.is_distributed else 'has no body'}")
        opset = _ensure_standard_opset(result)
        return body(node.op_type, call.attrs, call.inputs, list(node.output), next(prefixes), opset)

    for scope in scopes(result.graph):
        expanded = [new for node in scope.node for new in expand(node)]
        del scope.node[:]
        scope.node.extend(expanded)
    for imports in _opset_imports(result):
        remove(imports, lambda entry: entry.domain in DOMAINS)
    return result


@dataclass(frozen=True)
class _Node:
    """All that a body depends on."""

    op: Operator  # the version that the model imports
    attrs: dict[str, Any]  # with the defaults, and the facts about dtypes
    inputs: dict[str, str]  # from formal to actual name, without the absent ones

    @classmethod
    def of(cls, node: NodeProto, opsets: dict[str, int], dtype: Callable[[str], str | None]) -> "_Node":
        """Raises if the node is wrong whatever its inputs' types and shapes may be."""
        op = operator(node.op_type, opsets.get(node.domain, OPSET_VERSION))
        if node.domain != op.domain:
            raise NoBodyError(f"{_describe(node)} has the domain {node.domain}, not {op.domain}")
        if len(node.input) > len(op.inputs) or len(node.output) > len(op.outputs):
            detail = f"{_describe(node)} has {len(node.input)} inputs and {len(node.output)} outputs"
            raise ConstraintError(op.constraints[0].id, f"{detail}, more than the operator")
        inputs = {formal: actual for formal, actual in zip(op.inputs, node.input, strict=False) if actual}
        attrs = op.with_defaults(node_attrs(node))
        for error in broken_constraints(Call(op, dict.fromkeys(inputs, UNKNOWN), attrs)):
            raise ConstraintError(error.constraint, f"{error.detail} in {_describe(node)}")

        def known_dtype(formal: str) -> str:
            if found := dtype(inputs[formal]):
                return found
            raise NoBodyError(
                f"the body of {_describe(node)} depends on the type of {inputs[formal]!r}, which cannot be "
                "inferred: declare it in the graph's value_info"
            )

        return cls(op, {**attrs, **dtype_facts(op.name, attrs, inputs, known_dtype)}, inputs)

    def function(self, opset: int) -> FunctionProto:
        steps = body(
            self.op.name, self.attrs, {name: name for name in self.inputs}, list(self.op.outputs), "_", opset
        )
        return _function(
            self.op, "", failing_when_stale(steps, self.op, self.attrs, self.inputs, opset), opset
        )


def _tripwire(op: Operator, opset: int) -> FunctionProto:
    """A function that no node names, and that always fails.

    A runtime that ignores overloads runs an operator's last function for all its nodes. This one makes that
    an error, where another node's body would give wrong values.
    """
    g = Builder("_", opset)
    never = Value(g, next(iter(op.inputs)))[[2**62]]
    g.nodes[-1].name = "this runtime ignores function overloads: upgrade it, or use moespec.lower"
    for name, output in op.outputs.items():
        typed = never if output.type in op.types else never.to(element_type(output.type))
        g.nodes.append(helper.make_node("Identity", [typed.name], [name]))
    return _function(op, "tripwire", g.nodes, opset)


def _function(op: Operator, overload: str, steps: list[NodeProto], opset: int) -> FunctionProto:
    return helper.make_function(
        op.domain,
        op.name,
        list(op.inputs),
        list(op.outputs),
        steps,
        [helper.make_opsetid("", opset)],
        attributes=[name for name, attribute in op.attributes.items() if attribute.required],
        attribute_protos=[helper.make_attribute(*default) for default in op.with_defaults({}).items()],
        overload=overload,
    )


def _prepared(model: ModelProto) -> ModelProto:
    """A copy without our functions, and with none of our nodes inside the model's own.

    There a node's attributes and optional inputs could differ from call to call, and onnxruntime would lose
    its overload.
    """
    if not isinstance(model, ModelProto):
        raise TypeError(f"expected an onnx.ModelProto, not {type(model).__name__}")
    require_sound(model)
    result = ModelProto()
    result.CopyFrom(model)
    remove(result.functions, lambda function: function.domain in DOMAINS)
    return inline_callers_of(result, DOMAINS)


def _opset_imports(model: ModelProto) -> list[Iterable[OperatorSetIdProto]]:
    return [model.opset_import, *(function.opset_import for function in model.functions)]


def _ensure_standard_opset(model: ModelProto) -> int:
    """The model's version of the standard domain, which is added if the model has none."""
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            if entry.version < OLDEST_OPSET:
                raise NoBodyError(
                    f"the bodies need ONNX opset {OLDEST_OPSET} or later, and the model has "
                    f"{entry.version}: export it again, or raise it with onnx.version_converter"
                )
            return int(entry.version)
    model.opset_import.add(domain="", version=STANDARD_OPSET)
    return STANDARD_OPSET


def _describe(node: NodeProto) -> str:
    return f"{node.op_type} node {node.name!r}" if node.name else f"a node of type {node.op_type}"


def unused_prefixes(graph: GraphProto) -> Iterator[str]:
    """Prefixes that begin no name in the graph, which may hold the bodies of an earlier lowering."""
    names = {name for node in nodes(graph) for name in (node.name, *node.input, *node.output)}
    for scope in scopes(graph):
        if isinstance(scope, GraphProto):
            names.update(value.name for value in (*scope.input, *scope.value_info))
            names.update(tensor.name for tensor in scope.initializer)
    taken = {name.partition("/")[0] for name in names}
    return (f"moespec{number}/" for number in count() if f"moespec{number}" not in taken)
