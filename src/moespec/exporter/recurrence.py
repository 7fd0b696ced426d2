"""Linear attention and state-space layers, as one ONNX Scan over the tokens.

transformers writes them with Python loops, which a trace would unroll for one length. All are cases of

    state = decay * state;  state += key (x) value;  out = query . state

where the delta rule first replaces value by beta * (value - key . state). The keys of SUBSTITUTES are
the names that every family gives these functions. The self-check compares the result with the original.
"""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch.nn.functional import silu, softplus

from .builder import Builder
from .markers import mark_many

Tensor = torch.Tensor


def _scan(state: Tensor, *sequences: Tensor) -> tuple[Tensor, Tensor]:
    """`state` is [batch, heads, K, V]. `sequences` are query and key [batch, length, heads, K], value
    [..., V], decay [..., K or 1, V or 1] and, for the delta rule, beta [batch, length, heads]."""
    final, out = mark_many("Recurrence", [state, *sequences], [state.shape, sequences[2].shape])
    return out, final


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], dim=2)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    query, key = (_for_each_head(x, value.shape[2]) for x in (query / math.sqrt(query.shape[-1]), key))
    decay = g.exp()[..., None, None] if g.ndim == 3 else g.exp()[..., None]
    return _scan(initial_state, query, key, value, decay, beta)


def _mamba2(module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: Any, **_: Any) -> Tensor:
    step = softplus(dt + module.dt_bias).clamp(*module.time_step_limit)
    x = x.unflatten(-1, (module.num_heads, -1))
    query, key = (_for_each_head(y.unflatten(-1, (module.n_groups, -1)), module.num_heads) for y in (c, b))
    decay = (-module.A_log.exp() * step).exp()[..., None, None]
    out, state = _scan(cache.get_recurrent_state(module.layer_idx).mT, query, key, x * step[..., None], decay)
    cache.update_recurrent_state(state.mT, module.layer_idx)
    return torch.flatten(out + x * module.D[:, None], 2)


def _mamba(
    module: Any, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, gate: Tensor, cache: Any, **_: Any
) -> Tensor:
    """One head, whose decay differs for every element of the state. x, dt and gate have the length last."""
    x, step = x.mT, softplus(dt.mT + module.dt_proj.bias)
    decay = (-module.A_log.exp().T * step[:, :, None]).exp()
    past = cache.get_recurrent_state(module.layer_idx).mT[:, None]
    out, state = _scan(past, *(y[:, :, None] for y in (c, b, x * step, decay)))
    cache.update_recurrent_state(state[:, 0].mT, module.layer_idx)
    return torch.mul((out[:, :, 0] + x * module.D).mT, silu(gate))


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2,
    "mamba_scan_forward": _mamba,
}


def lower(build: Builder, state: ir.Value, *sequences: ir.Value) -> list[ir.Value]:
    count = len(sequences)
    body = _step(delta_rule=count == 5)
    attrs: dict[str, Any] = {
        "num_scan_inputs": count,
        "scan_input_axes": [1] * count,
        "scan_output_axes": [1],
    }
    return build.many("Scan", [state, *sequences], 2, body=body, **attrs)


def _step(delta_rule: bool) -> ir.Graph:
    names = ["state", "query", "key", "value", "decay", *(["beta"] if delta_rule else [])]
    inputs = [ir.val(f"step_{name}", ir.DataType.FLOAT) for name in names]
    graph = ir.Graph(inputs, [], nodes=[], name="step")
    op = Builder(graph, prefix="step")
    state, query, key, value, decay = inputs[:5]

    def row(vector: ir.Value) -> ir.Value:
        return op("Unsqueeze", vector, op.integers(2))

    state, update = op("Mul", state, decay), row(value)
    if delta_rule:
        beta = op("Unsqueeze", inputs[5], op.integers(2, 3))
        update = op("Mul", op("Sub", update, op("MatMul", row(key), state)), beta)
    state = op("Add", state, op("Mul", op("Unsqueeze", key, op.integers(3)), update))
    out = op("Squeeze", op("MatMul", row(query), state), op.integers(2))
    graph.outputs.extend([state, out])
    state.dtype = out.dtype = ir.DataType.FLOAT
    return graph
