"""From a twin to an ONNX graph of one decoding step, with markers and without matrices."""

import inspect
import io
from contextlib import redirect_stderr
from typing import Any

import onnx_ir as ir
import torch

from moespec.runtime.folder import PAST_PREFIX, present_name
from .cache import TensorCache, grows
from .errors import ExportError, first_line
from .positions import tabulate_rotary_embeddings
from .small_values import optimize
from .substitutes import Substitutes
from .twin import Twin

# The standard bodies of our operators are written in this opset, and a model has only one.
OPSET = 21

# All different and above 1, so that the trace neither confuses nor specialises them.
_BATCH, _LENGTH, _PAST = 2, 5, 7
_TOKEN_INPUTS = {
    "input_ids": ["batch_size", "sequence_length"],
    "attention_mask": ["batch_size", "total_sequence_length"],
    "position_ids": ["batch_size", "sequence_length"],
}

Tensor = torch.Tensor


class _Step(torch.nn.Module):
    def __init__(self, model: Any, substitutes: Substitutes) -> None:
        super().__init__()
        self.model = model
        self.state_names: list[str] = []
        self._substitutes = substitutes

    def run(
        self, ids: Tensor, mask: Tensor, positions: Tensor, past: list[Tensor]
    ) -> tuple[Tensor, TensorCache]:
        tensors = dict(zip(self.state_names, past, strict=True))
        cache = self._substitutes.cache = TensorCache(
            self.model.config, tensors, mask.shape[1] - ids.shape[1]
        )
        output = self.model(
            input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, return_dict=True,
            **{_cache_keyword(self.model): cache},
        )  # fmt: skip
        return output.logits, cache

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, past: list[Tensor]) -> list[Tensor]:
        logits, cache = self.run(ids, mask, positions, past)
        return [logits, *(cache.tensors[name] for name in self.state_names)]


def _cache_keyword(model: Any) -> str:
    """Code written for earlier releases of transformers has the older name."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def trace(twin: Twin, fuse: bool) -> tuple[ir.Model, dict[ir.Value, str]]:
    """The graph, and the inputs of it that stand for matrices, with their names. Uses up the twin."""
    substitutes = Substitutes(twin.model, fuse)
    step = _Step(twin.model, substitutes).eval()
    try:
        with substitutes.installed():
            tabulate_rotary_embeddings(twin.model)
            with twin.with_weights():
                logits, cache = step.run(*_token_inputs(past=0), [])
            state = dict(sorted(cache.tensors.items(), key=lambda item: int(item[0].split(".")[0])))
            step.state_names = list(state)
            substitutes.rehearsing = False
            model = _convert(_capture(step, state), list(state))
    except (ExportError, MemoryError):
        raise
    except Exception as error:  # the model's own code runs here, and can fail in any way
        raise ExportError(f"torch cannot trace {type(twin.model).__name__}: {first_line(error)}") from error

    matrices = _lift_matrices(model.graph, twin)
    _read_batch_size_from_ids(model.graph)
    optimize(model)
    _name_dimensions(model.graph, state, vocabulary=logits.shape[-1])
    return model, matrices


def _token_inputs(past: int) -> tuple[Tensor, Tensor, Tensor]:
    ids = torch.arange(_BATCH * _LENGTH).reshape(_BATCH, _LENGTH) % 3
    mask = torch.ones(_BATCH, past + _LENGTH, dtype=torch.int64)
    return ids, mask, torch.arange(past, past + _LENGTH).repeat(_BATCH, 1)


def _capture(step: _Step, state: dict[str, Tensor]) -> torch.export.ExportedProgram:
    free = torch.export.Dim.DYNAMIC
    past = [torch.zeros(_state_shape(name, tensor, _BATCH, _PAST)) for name, tensor in state.items()]
    past_axes = [{0: free, 2: free} if grows(name) else {0: free} for name in state]
    axes = (*({0: free, 1: free} for _ in _TOKEN_INPUTS), past_axes)
    # When torch fails, it prints the whole graph so far.
    with redirect_stderr(io.StringIO()):
        program = torch.export.export(step, (*_token_inputs(_PAST), past), dynamic_shapes=axes, strict=False)
    _refuse_size_limits(program, type(step.model).__name__)
    _unsqueeze_as_real(program.graph_module)
    return program


def _unsqueeze_as_real(module: torch.fx.GraphModule) -> None:
    """torch.onnx multiplies complex tensors, as some rotary embeddings do, but cannot add an axis to one."""
    aten, graph = torch.ops.aten, module.graph
    for node in graph.find_nodes(op="call_function", target=aten.unsqueeze.default):
        if node.meta["val"].is_complex():
            tensor, axis = node.args
            with graph.inserting_before(node):
                pairs = graph.call_function(aten.view_as_real.default, (tensor,))
                pairs = graph.call_function(aten.unsqueeze.default, (pairs, axis % node.meta["val"].ndim))
            node.target, node.args = aten.view_as_complex.default, (pairs,)
    module.recompile()


def _state_shape(name: str, example: Tensor, batch: Any, length: Any) -> list[Any]:
    shape = [batch, *example.shape[1:]]
    if grows(name):
        shape[2] = length
    return shape


def _refuse_size_limits(program: torch.export.ExportedProgram, model_name: str) -> None:
    """A trace follows one side of each branch on a size, and ONNX forgets that it did.

    The self-check finds such a branch among small inputs. This finds one that only a long input takes.
    """
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    sizes = [size for node in inputs for size in node.meta["val"].shape if isinstance(size, torch.SymInt)]
    large = {_BATCH: 37, _LENGTH: 70_001, _PAST: 90_007, _PAST + _LENGTH: 160_008}
    environment = sizes[0].node.shape_env
    values = {symbol: large.get(int(hint), hint) for symbol, hint in environment.backed_var_to_val.items()}
    for guard in environment.guards:
        if guard.expr.xreplace(values) == False:  # noqa: E712 (sympy's false, or an expression)
            raise ExportError(f"{model_name} computes long inputs by other code, which one trace cannot hold")


def _convert(program: torch.export.ExportedProgram, state_names: list[str]) -> ir.Model:
    past_names = [PAST_PREFIX + name for name in state_names]
    converted = torch.onnx.export(
        program,
        input_names=[*_TOKEN_INPUTS, *past_names],
        output_names=["logits", *map(present_name, past_names)],
        opset_version=OPSET,
        optimize=False,
        verbose=False,
    )
    assert converted is not None
    return converted.model


def _lift_matrices(graph: ir.Graph, twin: Twin) -> dict[ir.Value, str]:
    """Turn placeholders into inputs, so that the optimiser cannot read them."""
    lifted: dict[str, ir.Value] = {}
    for value in list(graph.initializers.values()):
        raw = getattr(value.const_value, "raw", None)
        if isinstance(raw, Tensor) and (name := twin.name_of(raw)):
            if name not in lifted:
                lifted[name] = ir.Value(name=f"matrix.{name}", type=value.type, shape=value.shape)
                graph.inputs.append(lifted[name])
            value.replace_all_uses_with(lifted[name])
            del graph.initializers[str(value.name)]
    return {value: name for name, value in lifted.items()}


def _read_batch_size_from_ids(graph: ir.Graph) -> None:
    """torch reads it off any input that has it, which would give a cache entry a second reader."""
    for value in graph.inputs:
        for node in value.consumers():
            axes = node.attributes.get_int("start", 0), node.attributes.get_int("end")
            if node.op_type == "Shape" and axes == (0, 1) and str(value.name).startswith(PAST_PREFIX):
                node.replace_input_with(0, graph.inputs[0])


def _name_dimensions(graph: ir.Graph, state: dict[str, Tensor], vocabulary: int) -> None:
    shapes: dict[str | None, list[Any]] = {"logits": ["batch_size", "kept_length", vocabulary]}
    shapes.update(_TOKEN_INPUTS)
    for name, example in state.items():
        past = PAST_PREFIX + name
        shapes[past] = _state_shape(name, example, "batch_size", "past_sequence_length")
        shapes[present_name(past)] = _state_shape(name, example, "batch_size", "present_sequence_length")
    for value in (*graph.inputs, *graph.outputs):
        if value.name in shapes:
            value.shape = ir.Shape(shapes[value.name])
