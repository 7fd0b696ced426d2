"""Running an old node and its replacement side by side, on the model's own weights."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, helper

from moespec.runtime import run
from moespec.runtime.sessions import session_of_checked
from moespec.runtime.sources import rewritten_source
from moespec.spec.onnx.model import IR_VERSION, STANDARD_OPSET, element_type
from moespec.spec.registry import OPSET_VERSION
from moespec.spec.schema import DOMAIN as OUR_DOMAIN
from moespec.spec.tensors import Array, Tensors, dtype_of
from moespec.text import shorten
from .contrib import DOMAIN, Contrib, Unconvertible
from .translation import Translation, translate
from .weights import may_use_int8

TIMED_TOKENS = (1, 128)

# Of a token's result. Rounding stays well below these, and a wrong expert or weight is of the order of 1.
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# Of all tokens' results, where both sides round their activations to int8.
_INT8_TOLERANCE = 0.1
# The larger tokens reach the clamps.
_MAGNITUDES = (0.25, 1, 4, 16)
_FEWEST_TOKENS, _MOST_ELEMENTS = 32, 1 << 24
_FEWEST_ROUNDS, _MOST_ROUNDS, _TIMING_SECONDS = 5, 41, 1.0

Layer: TypeAlias = Callable[[Tensors], Array]
Times: TypeAlias = dict[int, tuple[float, float]]
"""For each number of tokens, the seconds before and after."""


@dataclass
class Trials:
    threads: int | None
    _times: dict[str, Times] = field(default_factory=dict)
    """One layer is timed for all that have its attributes and shapes."""

    def compare(self, old: Contrib, new: Translation, prefix: str) -> tuple[float, Times]:
        """The relative difference, and the times. Raises `Unconvertible` unless the two agree."""
        feeds = _probes(old, new)
        # QMoE rounds NVFP4's scales to bfloat16, whatever the model's type.
        tolerance = _TOLERANCES["bfloat16" if old.attrs["quant_type"] == "nvfp4" else old.dtype]
        if is_rounded := may_use_int8(old):
            # The noise of int8 would hide a small mistake, so both are first compared without it.
            exact = self._after(old, translate(old, prefix, STANDARD_OPSET, exact=True))
            _difference(self._before(old, exact=True)(feeds), exact(feeds), tolerance, axis=1)
        before, after = self._before(old), self._after(old, new)
        tolerance, axis = (_INT8_TOLERANCE, None) if is_rounded else (tolerance, 1)
        difference = _difference(before(feeds), after(feeds), tolerance, axis)
        kind = repr((old.node.op_type, old.attrs, [old.info(formal) for formal in old.weights]))
        if kind not in self._times:
            self._times[kind] = {tokens: _time(old, new, (before, after), tokens) for tokens in TIMED_TOKENS}
        return difference, self._times[kind]

    def _before(self, old: Contrib, *, exact: bool = False) -> Layer:
        options = self._options()
        if exact:
            # QMoE's int8 kernels take only the weights that it packed when it loaded the model.
            options.add_session_config_entry("session.disable_prepacking", "1")
        failure = "onnxruntime cannot run it on the CPU, so there is nothing to compare; see --no-verify"
        return _layer(old, [old.node], [], options, failure)

    def _after(self, old: Contrib, new: Translation) -> Layer:
        return _layer(old, new.nodes, new.views, self._options(), "its replacement does not run")

    def _options(self) -> onnxruntime.SessionOptions:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # every error is also raised
        options.intra_op_num_threads = self.threads or 0
        # Or the idle session's threads would take the cores from the one that is being timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options


def _layer(
    old: Contrib,
    nodes: list[NodeProto],
    views: list[TensorProto],
    options: onnxruntime.SessionOptions,
    failure: str,
) -> Layer:
    def attempt(action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:  # onnxruntime's errors have no common base
            # Its last words are the cause, and the first are a place in its source.
            cause = " ".join(str(error).split()).rpartition("&) ")[2].rpartition("Status Message: ")[2]
            raise Unconvertible(f"{failure} ({shorten(cause, 200)})") from None

    source = rewritten_source(_model(old, nodes, views), old.model_path, options)
    loaded = attempt(session_of_checked, source, options)
    return lambda feeds: attempt(run, loaded, feeds)[old.node.output[0]]


def _model(old: Contrib, nodes: list[NodeProto], views: list[TensorProto]) -> ModelProto:
    def declared(name: str) -> Any:
        return helper.make_tensor_value_info(name, element_type(old.dtype), [None, None])

    feeds = [declared(name) for name in dict.fromkeys(old.feeds.values())]
    opsets = {"": STANDARD_OPSET, DOMAIN: 1, OUR_DOMAIN: OPSET_VERSION}
    model = helper.make_model(
        helper.make_graph(nodes, "trial", feeds, [declared(old.node.output[0])], views),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        ir_version=IR_VERSION,
    )
    read = {name for node in nodes for name in node.input}
    for name, formal in {name: formal for formal, name in old.names.items() if name in read}.items():
        model.graph.initializer.append(old.weights[formal])
        model.graph.initializer[-1].name = name
    return model


def _feeds(new: Translation, tokens: int, random: np.random.Generator) -> Tensors:
    """In float64, and under the inputs' formal names."""
    return {
        "x": random.normal(size=(tokens, new.hidden)),
        "router_weights": random.uniform(-0.1, 1, (tokens, new.experts)),
        "logits": random.normal(size=(tokens, new.experts)),
    }


def _named(old: Contrib, feeds: Tensors) -> Tensors:
    return {
        old.feeds[name]: array.astype(dtype_of(old.dtype))
        for name, array in feeds.items()
        if name in old.feeds
    }


def _probes(old: Contrib, new: Translation) -> Tensors:
    """Tokens that reach every expert, and then tokens whose logits tie."""
    k = old.attrs["k"]
    covering = min(-(-new.experts // k), _MOST_ELEMENTS // max(new.experts, new.hidden))
    feeds = _feeds(new, covering + _FEWEST_TOKENS, np.random.default_rng(0))
    feeds["x"] *= np.resize(_MAGNITUDES, (len(feeds["x"]), 1))
    # Two logits are either equal or far enough apart for any rounding to keep their order.
    logits = feeds["logits"] = np.round(feeds["logits"].clip(-2, 2) * 2) / 4
    slots = np.arange(covering * k)
    logits[slots // k, slots % new.experts] += 2.5
    logits[-1] = 0
    return _named(old, feeds)


def _difference(before: Array, after: Array, tolerance: float, axis: int | None) -> float:
    """The largest relative L2 distance: of a token with `axis` 1, and of the whole with None."""
    before, after = before.astype(np.float64), after.astype(np.float64)
    finite = np.isfinite(before).all(axis=1)  # the largest tokens may overflow float16
    if finite.mean() < 0.5:
        raise Unconvertible("its own results are not finite, so there is nothing to compare")
    distance = np.linalg.norm(after[finite] - before[finite], axis=axis)
    size = np.linalg.norm(before[finite], axis=axis)
    worst = float(np.max(distance / np.maximum(size, np.finfo(np.float32).tiny)))
    if not worst <= tolerance:
        raise Unconvertible(f"its replacement differs from it by more than {tolerance:g} of the result")
    return worst


def _time(old: Contrib, new: Translation, layers: Sequence[Layer], tokens: int) -> tuple[float, float]:
    """The two take turns, and each call goes to other experts."""
    random, rounds = np.random.default_rng(0), list[list[float]]()
    deadline = time.perf_counter() + _TIMING_SECONDS
    while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < deadline else _FEWEST_ROUNDS):
        rounds.append([])
        for layer in layers:
            feeds = _named(old, _feeds(new, tokens, random))
            start = time.perf_counter()
            layer(feeds)
            rounds[-1].append(time.perf_counter() - start)
    before, after = map(statistics.median, zip(*rounds, strict=True))
    return before, after
