"""Walking the nodes of a model, and bringing those of some domains out of its local functions."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, checker, inliner

from moespec.errors import MoespecError

Scope: TypeAlias = GraphProto | FunctionProto


def subgraphs(scope: Scope) -> Iterator[GraphProto]:
    """Those of the scope's own nodes."""
    for attribute in (attribute for node in scope.node for attribute in node.attribute):
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def scopes(*roots: Scope) -> Iterator[Scope]:
    """Each root, after every subgraph under it, inner ones first."""
    for root in roots:
        yield from scopes(*subgraphs(root))
        yield root


def nodes(*roots: Scope) -> Iterator[NodeProto]:
    return (node for scope in scopes(*roots) for node in scope.node)


def remove(entries: Any, unwanted: Callable[[Any], bool]) -> None:
    """Filter a repeated field in place."""
    for index in reversed(range(len(entries))):
        if unwanted(entries[index]):
            del entries[index]


def inline_callers_of(model: ModelProto, domains: Collection[str]) -> ModelProto:
    """Inline each local function that reaches a node of these domains. The argument is used up."""
    pending = _reaching(model, domains)
    if not pending:
        return model
    # The inliner serialises the model, which fails above 2 GB, and needs only the weights' names.
    weights = list(model.graph.initializer)
    del model.graph.initializer[:]
    model.graph.initializer.extend(TensorProto(name=tensor.name) for tensor in weights)
    while pending:
        # Outermost first, so that each call's attributes are known when its turn comes.
        inner = {(node.domain, node.op_type) for node in nodes(*model.functions)}
        outer = [key for key in pending if key not in inner]
        if not outer:
            raise MoespecError(f"the local function {pending[0][1]} is recursive, which ONNX forbids")
        model = _inline(model, outer)
        pending = [key for key in pending if key not in outer]
    del model.graph.initializer[:]
    model.graph.initializer.extend(weights)
    return model


def _reaching(model: ModelProto, domains: Collection[str]) -> list[tuple[str, str]]:
    found: set[tuple[str, str]] = set()
    while more := {
        (function.domain, function.name)
        for function in model.functions
        if any(node.domain in domains or (node.domain, node.op_type) in found for node in nodes(function))
    }.difference(found):
        found |= more
    return sorted(found)


def _inline(model: ModelProto, names: list[tuple[str, str]]) -> ModelProto:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions if (f.domain, f.name) in names}
    # The inliner forgets a function's default attributes, and the opsets that only the function imports.
    for node in nodes(model.graph):
        if function := functions.get((node.domain, node.op_type, node.overload)):
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(each for each in function.attribute_proto if each.name not in given)
    for entry in (entry for function in functions.values() for entry in function.opset_import):
        known = next((each for each in model.opset_import if each.domain == entry.domain), None)
        if known is None:
            model.opset_import.append(entry)
        else:
            # In a valid model both versions give the function's nodes the same meaning.
            entry.version = known.version
    try:
        return inliner.inline_selected_functions(model, names)
    except (RuntimeError, ValueError, checker.ValidationError) as error:
        raise MoespecError(f"the model's local functions cannot be inlined: {error}") from None
