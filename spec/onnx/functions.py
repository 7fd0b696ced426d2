"""Gives a model's moespec nodes their bodies in standard ONNX, as local functions or in place."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper, inliner

from ..errors import ConstraintError, MoespecError
from ..inference import infer
from ..registry import Operator, operator
from .bodies import OLDEST_OPSET, body, has_body
from .model import DOMAINS, STANDARD_OPSET, node_attrs

Scope: TypeAlias = GraphProto | FunctionProto

_STANDARD_DOMAINS = ("", "ai.onnx")
_IR_WITH_OVERLOADS = 10


class NoBodyError(MoespecError, ValueError):
    """A node cannot be written in standard ONNX, or not in this model."""


def attach_functions(model: ModelProto) -> ModelProto:
    """A copy of the model with a local function for each of our nodes that has a body.

    A runtime without our kernels calls the functions, and one with them ignores the functions. Nodes that
    span several ranks have no body and stay as they are. External data need not be loaded.
    """
    result = _prepared(model)
    functions: dict[tuple[str, str], FunctionProto] = {}
    for node in _our_nodes([result.graph, *result.functions]):
        call = _Call.of(node)
        if has_body(node.op_type, call.attrs):
            node.overload = call.overload()
            if (node.op_type, node.overload) not in functions:
                functions[node.op_type, node.overload] = call.function(_standard_opset(result))
    if functions:
        # A function must come before those that call it.
        callers = list(result.functions)
        del result.functions[:]
        result.functions.extend([*functions.values(), *callers])
        result.ir_version = max(result.ir_version, _IR_WITH_OVERLOADS)
    return result


def lower(model: ModelProto) -> ModelProto:
    """A copy of the model with each of our nodes replaced by its body, and nothing of ours left."""
    result = _prepared(model)
    prefixes = _unused_prefixes(result)

    def expand(node: NodeProto) -> list[NodeProto]:
        call = _Call.of(node)
        if not has_body(node.op_type, call.attrs):
            raise NoBodyError(
                f"{_describe(node)} communicates between ranks, which standard ONNX cannot express"
            )
        return body(node.op_type, call.attrs, call.inputs, list(node.output), next(prefixes))

    for owner in (result, *result.functions):
        root = owner.graph if isinstance(owner, ModelProto) else owner
        if any(_our_nodes([root])):
            version = _standard_opset(result)
            if not any(entry.domain in _STANDARD_DOMAINS for entry in owner.opset_import):
                owner.opset_import.add(domain="", version=version)
            _replace_nodes(root, expand)
        _remove(owner.opset_import, lambda entry: entry.domain in DOMAINS)
    return result


@dataclass(frozen=True)
class _Call:
    """All that a body depends on."""

    op: Operator
    attrs: dict[str, Any]
    inputs: dict[str, str]  # from formal to actual name, without the absent ones

    @classmethod
    def of(cls, node: NodeProto) -> "_Call":
        """Raises if the node is wrong whatever its inputs' types and shapes may be."""
        op = operator(node.op_type)
        if node.domain != op.domain:
            raise NoBodyError(f"{_describe(node)} has the domain {node.domain}, not {op.domain}")
        if len(node.input) > len(op.inputs) or len(node.output) > len(op.outputs):
            detail = f"{_describe(node)} has {len(node.input)} inputs and {len(node.output)} outputs"
            raise ConstraintError(op.constraints[0].id, f"{detail}, more than the operator")
        inputs = {formal: actual for formal, actual in zip(op.inputs, node.input, strict=False) if actual}
        attrs = node_attrs(node)
        try:
            infer(op.name, dict.fromkeys(inputs, (None, None)), attrs)
        except ConstraintError as error:
            raise ConstraintError(error.constraint, f"{error.detail} in {_describe(node)}") from None
        return cls(op, op.with_defaults(attrs), inputs)

    def overload(self) -> str:
        return hashlib.sha256(repr((sorted(self.attrs.items()), list(self.inputs))).encode()).hexdigest()[:16]

    def function(self, opset: int) -> FunctionProto:
        outputs = list(self.op.outputs)
        return helper.make_function(
            self.op.domain,
            self.op.name,
            list(self.op.inputs),
            outputs,
            body(self.op.name, self.attrs, {name: name for name in self.inputs}, outputs, "_"),
            [helper.make_opsetid("", opset)],
            attributes=list(self.op.attributes),
            overload=self.overload(),
        )


def _prepared(model: ModelProto) -> ModelProto:
    """A copy without our functions, in which each of our nodes has definite attributes and inputs."""
    if not isinstance(model, ModelProto):
        raise TypeError(f"expected an onnx.ModelProto, not {type(model).__name__}")
    result = ModelProto()
    result.CopyFrom(model)
    _remove(result.functions, lambda function: function.domain in DOMAINS)
    for node in _our_nodes([result.graph, *result.functions]):
        node.ClearField("overload")
    while open_ended := [(f.domain, f.name) for f in result.functions if _depends_on_caller(f)]:
        result = inliner.inline_selected_functions(result, open_ended)
        _remove(result.functions, lambda function: (function.domain, function.name) in open_ended)
    return result


def _depends_on_caller(function: FunctionProto) -> bool:
    """Whether each call may give one of our nodes other attributes, or leave out an optional input."""
    for node in _our_nodes([function]):
        given = zip(operator(node.op_type).inputs.values(), node.input, strict=False)
        if any(formal.optional and actual in function.input for formal, actual in given):
            return True
        if any(attribute.ref_attr_name for attribute in node.attribute):
            return True
    return False


def _standard_opset(model: ModelProto) -> int:
    """The model's version of the standard domain, which is added if the model has none."""
    imports = [*model.opset_import, *(entry for f in model.functions for entry in f.opset_import)]
    version: int = next((e.version for e in imports if e.domain in _STANDARD_DOMAINS), STANDARD_OPSET)
    if version < OLDEST_OPSET:
        raise NoBodyError(
            f"the bodies need ONNX opset {OLDEST_OPSET} or later (for ScatterND's reduction), and the "
            f"model has {version}: export it again, or raise it with onnx.version_converter"
        )
    if not any(entry.domain in _STANDARD_DOMAINS for entry in model.opset_import):
        model.opset_import.add(domain="", version=version)
    return version


def _describe(node: NodeProto) -> str:
    return f"{node.op_type} node {node.name!r}" if node.name else f"a {node.op_type} node"


def scopes(root: Scope) -> Iterator[Scope]:
    """Every subgraph under ``root``, inner ones first, and then ``root``."""
    for node in root.node:
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from scopes(graph)
    yield root


def _our_nodes(roots: Iterable[Scope]) -> Iterator[NodeProto]:
    return (node for root in roots for scope in scopes(root) for node in scope.node if node.domain in DOMAINS)


def _replace_nodes(root: Scope, expand: Callable[[NodeProto], list[NodeProto]]) -> None:
    for scope in scopes(root):
        nodes = [new for node in scope.node for new in (expand(node) if node.domain in DOMAINS else [node])]
        del scope.node[:]
        scope.node.extend(nodes)


def _unused_prefixes(model: ModelProto) -> Iterator[str]:
    """Prefixes that begin no name in the model, which may hold the bodies of an earlier lowering."""
    names: set[str] = set()
    for scope in (scope for root in (model.graph, *model.functions) for scope in scopes(root)):
        names.update(name for node in scope.node for name in (node.name, *node.input, *node.output))
        names.update(value.name for value in scope.value_info)
        if isinstance(scope, GraphProto):
            names.update(value.name for value in (*scope.input, *scope.initializer))
            names.update(sparse.values.name for sparse in scope.sparse_initializer)
        else:
            names.update(scope.input)
    taken = {name.partition("/")[0] for name in names}
    return (f"moespec{number}/" for number in count() if f"moespec{number}" not in taken)


def _remove(entries: Any, unwanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(entries))):
        if unwanted(entries[index]):
            del entries[index]
