"""Naming an attached body, so that a later edit of it or of its node can be found.

An overload is ``SIGNATURE_SEAL``: a digest of what the body was written for, and one of the body. Any release
can check both without being able to write that body. Release 0.1.0 wrote the signature alone.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, numpy_helper

from moespec.spec.call import TensorInfo
from moespec.spec.opsets import attrs_in
from moespec.spec.registry import versions
from moespec.spec.tensors import Attrs
from .bodies import dtype_facts, has_body
from .graphs import scopes
from .model import DOMAINS, attribute_value


def signature(attrs: Attrs, inputs: Iterable[str]) -> str:
    """``attrs`` has the defaults and the facts about dtypes. ``inputs`` names those that are present."""
    return _digest((sorted(attrs.items()), list(inputs)))


def overload(signature: str, function: FunctionProto) -> str:
    return f"{signature}_{_digest(list(_computation(function)))}"


class AttachedBodies:
    """A model's functions for our operators."""

    def __init__(self, functions: Sequence[FunctionProto]) -> None:
        self._functions = [function for function in functions if function.domain in DOMAINS]

    def fault(self, node: NodeProto, attrs: Attrs, inputs: Mapping[str, TensorInfo]) -> str | None:
        """Why a runtime without our kernels may not compute what a valid node says."""
        overloads = {function.overload for function in self._functions if function.name == node.op_type}
        if node.overload not in overloads:
            # A runtime that ignores overloads would take another node's body.
            names_none = overloads and has_body(node.op_type, attrs)
            return "the node names none of the bodies that are attached" if names_none else None
        if not node.overload:
            return "the node's body was not written by moespec, and may compute anything"
        if node.overload.partition("_")[0] not in _signatures(node.op_type, attrs, inputs):
            return "the node's body was written for other attributes, inputs or types"
        return "the node's body has been edited" if (node.op_type, node.overload) in self._edited else None

    @cached_property
    def _edited(self) -> set[tuple[str, str]]:
        return {
            (function.name, function.overload)
            for function in self._functions
            if "_" in function.overload
            and function.overload != overload(function.overload.partition("_")[0], function)
        }


def _signatures(op: str, attrs: Attrs, inputs: Mapping[str, TensorInfo]) -> Iterator[str]:
    """The model may have imported an earlier opset when the body was attached. An unknown type may be any."""
    for version in versions(op):
        stated = version.with_defaults(attrs_in(version.since_version, op, attrs))
        for guess in version.dtypes:
            facts = dtype_facts(op, stated, inputs, lambda name: inputs[name].dtype or guess)  # noqa: B023
            yield signature({**stated, **facts}, inputs)


def _computation(function: FunctionProto) -> Iterator[object]:
    """Without the names, notes and declared types, which tools change freely."""
    numbers: dict[str, int] = defaultdict(count().__next__)

    def numbered(names: Iterable[str]) -> list[int]:
        return [numbers[name] for name in names]

    yield numbered(function.input), numbered(function.output)
    for scope in scopes(function):
        if isinstance(scope, GraphProto):
            parts = (scope.input, scope.initializer, scope.output)
            yield [numbered(value.name for value in part) for part in parts]
        for node in scope.node:
            attributes = {attribute.name: _content(attribute) for attribute in node.attribute}
            yield (
                node.domain,
                node.op_type,
                numbered(node.input),
                numbered(node.output),
                sorted(attributes.items()),
            )


def _content(attribute: AttributeProto) -> object:
    """`scopes` visits the graphs. A tensor's values may be stored in several ways."""
    if attribute.type == AttributeProto.TENSOR and attribute.t.data_location != TensorProto.EXTERNAL:
        with suppress(ValueError, TypeError, KeyError):
            array = numpy_helper.to_array(attribute.t)
            return attribute.t.data_type, array.shape, array.tobytes()
    if attribute.type in (AttributeProto.TENSOR, AttributeProto.GRAPH):
        return None
    return attribute_value(attribute)


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
