"""Replacing the MoE and QMoE nodes of one model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from moespec.errors import MoespecError
from moespec.progress import showing
from moespec.spec.call import TensorInfo
from moespec.spec.onnx.bodies import OLDEST_OPSET
from moespec.spec.onnx.functions import attach_functions, unused_prefixes
from moespec.spec.onnx.graphs import inline_callers_of, nodes, remove, scopes, subgraphs
from moespec.spec.onnx.model import STANDARD_OPSET, declared_types
from moespec.spec.schema import DOMAIN as OUR_DOMAIN
from .contrib import DOMAIN, Contrib, Unconvertible, is_moe
from .report import ConvertReport
from .translation import Translation, translate
from .trial import Trials

# Before this version, every initializer must also be an input.
_IR_WITH_CONSTANTS = 4
_MOST_NODES = 4096


@dataclass(frozen=True)
class _Site:
    graph: GraphProto
    node: NodeProto
    constants: Mapping[str, TensorProto]
    types: Mapping[str, TensorInfo]


def has_moe(model: ModelProto) -> bool:
    return any(map(is_moe, nodes(model.graph, *model.functions)))


def convert_model(
    model: ModelProto, path: Path, report: ConvertReport, trials: Trials | None, label: str = ""
) -> ModelProto | None:
    """The converted model, or None if no node was. The argument is used up. `label` precedes nodes' names."""
    if any(map(is_moe, nodes(*model.functions))):
        model = inline_callers_of(model, [DOMAIN])
    sites = list(islice(_sites(model.graph, {}, {}), _MOST_NODES + 1))
    if len(sites) > _MOST_NODES:
        raise MoespecError(f"{path} has more than {_MOST_NODES:,} MoE and QMoE nodes")
    imports = {entry.domain or "ai.onnx": entry for entry in model.opset_import}
    opset = imports["ai.onnx"].version if "ai.onnx" in imports else STANDARD_OPSET
    needed, viewed = imports[OUR_DOMAIN].version if OUR_DOMAIN in imports else 0, set[str]()
    converted_before = len(report.converted)

    with showing("Converting nodes", len(sites)) as advance:
        for site, prefix in zip(sites, unused_prefixes(model.graph), strict=False):
            name = _name(site.node, label, report)
            try:
                if opset < OLDEST_OPSET or model.ir_version < _IR_WITH_CONSTANTS:
                    raise Unconvertible(
                        f"the model is older than ONNX opset {OLDEST_OPSET}; upgrade it first"
                    )
                old = Contrib.read(site.node, site.constants, site.types, path)
                new = translate(old, prefix, opset)
                if trials:
                    report.add_trial(*trials.compare(old, new, prefix))
            except Unconvertible as reason:
                report.left[name] = str(reason)
            else:
                report.converted.append(name)
                report.notes += [note for note in new.notes if note not in report.notes]
                needed = max(needed, new.opset)
                viewed.update(old.names.values())
                _replace(site, new)
            advance(1)
    if len(report.converted) == converted_before:
        return None
    _drop_unread(model.graph, viewed)
    remove(model.opset_import, lambda entry: entry.domain == OUR_DOMAIN)
    model.opset_import.add(domain=OUR_DOMAIN, version=needed)
    return attach_functions(model)


def _sites(
    graph: GraphProto, outer: Mapping[str, TensorProto], outer_types: Mapping[str, TensorInfo]
) -> Iterator[_Site]:
    own = {tensor.name: tensor for tensor in graph.initializer} | {
        node.output[0]: attribute.t
        for node in graph.node
        if node.op_type == "Constant" and node.output
        for attribute in node.attribute
        if attribute.name == "value"
    }
    inputs = {value.name for value in graph.input}
    constants = {name: tensor for name, tensor in outer.items() if name not in inputs} | own
    types = {**outer_types, **declared_types(graph)}
    yield from (_Site(graph, node, constants, types) for node in graph.node if is_moe(node))
    for subgraph in subgraphs(graph):
        yield from _sites(subgraph, constants, types)


def _name(node: NodeProto, label: str, report: ConvertReport) -> str:
    """Nodes need no name, and those of two subgraphs may share one."""
    name = label + (node.name or f"{node.op_type} that gives {', '.join(node.output)}")
    return f"{name} ({len(report.left) + 1})" if name in report.left else name


def _replace(site: _Site, new: Translation) -> None:
    """In place, since other sites refer to this graph's nodes and tensors."""
    outputs = list(site.node.output)
    place = next(
        index for index, node in enumerate(site.graph.node) if is_moe(node) and node.output == outputs
    )
    del site.graph.node[place]
    for offset, node in enumerate(new.nodes):
        site.graph.node.insert(place + offset, node)
    site.graph.initializer.extend(new.views)


def _drop_unread(graph: GraphProto, candidates: set[str]) -> None:
    """A tensor that is now read under another name would be stored twice, and one that is unread warns."""
    graphs = [scope for scope in scopes(graph) if isinstance(scope, GraphProto)]
    unread = candidates - {name for node in nodes(graph) for name in node.input}
    unread -= {value.name for each in graphs for value in (*each.input, *each.output)}
    for each in graphs:
        remove(each.initializer, lambda tensor: tensor.name in unread)
        remove(each.value_info, lambda value: value.name in unread)
        remove(each.node, lambda node: node.op_type == "Constant" and unread.issuperset(node.output))
