"""The dtypes of the values that our nodes read. Few bodies need one, so they are inferred on demand."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial

from onnx import GraphProto, ModelProto, NodeProto, checker, helper, shape_inference

from .graphs import nodes, subgraphs
from .model import DOMAINS, declared_types
from .schemas import infer_past_errors


def our_nodes_with_dtypes(model: ModelProto) -> list[tuple[NodeProto, Callable[[str], str | None]]]:
    """In the order of `nodes`, each with a function from the name of one of its inputs to the dtype."""

    @cache
    def inferred() -> list[dict[str, str]]:
        typed = _without_weights(model)
        with suppress(shape_inference.InferenceError, checker.ValidationError, RuntimeError, ValueError):
            typed = infer_past_errors(typed)
        return list(_visible_dtypes(typed.graph, {}))

    def dtype(position: int, name: str) -> str | None:
        return inferred()[position].get(name)

    numbered = enumerate(nodes(model.graph))
    return [(node, partial(dtype, position)) for position, node in numbered if node.domain in DOMAINS]


def _without_weights(model: ModelProto) -> ModelProto:
    """Inference serialises the model, which fails above 2 GB."""
    graph = model.graph
    named = {value.name for value in graph.input}
    weights = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if tensor.name not in named
    ]
    bare = helper.make_graph(
        graph.node, "", [*graph.input, *weights], graph.output, value_info=graph.value_info
    )
    functions = [function for function in model.functions if function.domain not in DOMAINS]
    return ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, graph=bare, functions=functions
    )


def _visible_dtypes(graph: GraphProto, outer: dict[str, str]) -> Iterator[dict[str, str]]:
    """For each node, in the order of `nodes`."""
    known = outer | {name: info.dtype for name, info in declared_types(graph).items() if info.dtype}
    for subgraph in subgraphs(graph):
        yield from _visible_dtypes(subgraph, known)
    yield from [known] * len(graph.node)
