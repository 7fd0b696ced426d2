"""Linear attention and state-space layers, and the short convolution that comes before them.

transformers writes them with Python loops, which a trace would unroll for one length. All are cases of

    state = decay * state;  state += key (x) value;  out = query . state

where the delta rule first replaces value by beta * (value - key . state). They run token by token, so no
decay is ever divided out again and none can overflow. The keys of `substitutes` are the names that every
family gives these functions. The self-check compares the result with the original.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch.nn.functional import conv2d, silu, softplus
from transformers.activations import ACT2FN

from moespec.runtime.recurrence import SELECTIVE_STEP
from .builder import MICROSOFT, Builder
from .markers import mark, mark_many

Tensor = torch.Tensor
Recurrence = Callable[..., tuple[Tensor, Tensor]]


def substitutes(fuse: bool) -> dict[str, Callable[..., Any]]:
    recur = _linear_attention if fuse else _scan_by_head
    return {
        "causal_conv1d_forward": _convolution,
        "torch_chunk_gated_delta_rule": partial(_delta_rule, recur),
        "chunk_kimi_delta_attention": partial(_delta_rule, recur),
        "mamba2_scan_forward": partial(_mamba2, recur),
        "mamba_scan_forward": _mamba,
    }


def rehearse(name: str, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The graph's cache gets the shapes that the model's own code leaves in the rehearsal. But a Mamba state
    is [V, K] there, and transposing it to and fro would take longer than the rest of a decoding step."""
    out = own(*args, **kwargs)
    if name in ("mamba2_scan_forward", "mamba_scan_forward"):
        layer, cache = args[0].layer_idx, args[-1]
        cache.update_recurrent_state(cache.get_recurrent_state(layer).mT, layer)
    return out


def _convolution(
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **_: Any,
) -> Tensor:
    """As that of an image one row high with its channels last, for which onnxruntime has a vectorised
    kernel. In one dimension it multiplies a matrix for each channel. The transposes cancel the caller's."""
    name, weight = f"{layer_idx}.conv{state_idx}", conv1d.weight
    joined = torch.cat([cache.tensors[name].mT, hidden_states.mT], dim=1)
    cache.tensors[name] = joined[:, -weight.shape[-1] :].mT
    image = conv2d(joined[:, None].permute(0, 3, 1, 2), weight[:, :, None], conv1d.bias, groups=len(weight))
    # The spare position is cut last, because an image 512 or 1,024 wide thrashes the CPU's cache.
    out = image.permute(0, 2, 3, 1).flatten(1, 2)[:, 1:]
    return (ACT2FN[activation](out) if activation else out).mT


def _delta_rule(
    recur: Recurrence,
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
    scale = 1 / math.sqrt(query.shape[-1])
    if use_qk_l2norm_in_kernel:
        query, key = _of_length(query, scale), _of_length(key, 1)
    else:
        query = query * scale
    return recur(initial_state, query, key, value, g, beta)


def _of_length(x: Tensor, length: float) -> Tensor:
    """length * x / sqrt(sum(x^2) + 1e-6), as an RMS normalisation, which takes one pass."""
    width = x.shape[-1]
    return mark("RMSNorm", [x, torch.full([width], length / math.sqrt(width))], x.shape, epsilon=1e-6 / width)


def _mamba2(
    recur: Recurrence, module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: Any, **_: Any
) -> Tensor:
    step = softplus(dt + module.dt_bias).clamp(*module.time_step_limit)
    x = x.unflatten(-1, (module.num_heads, -1))
    query, key = (y.unflatten(-1, (module.n_groups, -1)) for y in (c, b))
    past = cache.get_recurrent_state(module.layer_idx)
    out, state = recur(past, query, key, x * step[..., None], -module.A_log.exp() * step)
    cache.update_recurrent_state(state, module.layer_idx)
    return torch.flatten(out + x * module.D[:, None], 2)


def _mamba(
    module: Any, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, gate: Tensor, cache: Any, **_: Any
) -> Tensor:
    """One head, whose decay differs for every element of the state. x, dt and gate have the length last."""
    x, step = x.mT, _softplus(dt.mT + module.dt_proj.bias)
    past = cache.get_recurrent_state(module.layer_idx)
    rows = (y.unsqueeze(2) for y in (x * step, step))
    out, state = _scan(past, -module.A_log.exp().T, c.unsqueeze(2), b.unsqueeze(3), *rows)
    cache.update_recurrent_state(state, module.layer_idx)
    return torch.mul(out.squeeze(2) + x * module.D, silu(gate.mT)).mT


def _softplus(x: Tensor) -> Tensor:
    """onnxruntime's own is not vectorised. The last term is what rounding took from `total`."""
    small = (-x.abs()).exp()
    total = 1 + small
    return x.relu() + total.log() + (small - (total - 1))


def _linear_attention(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, *beta: Tensor
) -> tuple[Tensor, Tensor]:
    """`state` is [batch, heads, K, V], query and key [batch, length, groups of heads, K], value [batch,
    length, heads, V], log_decay [batch, length, heads] or [..., K], and beta [batch, length, heads]."""
    inputs = [query.flatten(2), key.flatten(2), value.flatten(2), state, log_decay.flatten(2), *beta]
    attrs: dict[str, Any] = {
        "update_rule": "gated_delta" if beta else "gated",
        "q_num_heads": query.shape[2],
        "kv_num_heads": value.shape[2],
        "scale": 1.0,
    }
    out, final = torch.onnx.ops.symbolic_multi_out(
        f"{MICROSOFT}::LinearAttention",
        inputs,
        attrs,
        dtypes=[torch.float32] * 2,
        shapes=[inputs[2].shape, state.shape],
        version=1,
    )
    return out.unflatten(2, value.shape[2:]), final


def _scan_by_head(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, *beta: Tensor
) -> tuple[Tensor, Tensor]:
    """`_linear_attention` in standard operators."""
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
    columns = (x.reshape(*x.shape[:3], -1, 1) for x in (log_decay, *beta))
    out, final = _scan(
        state, torch.ones(()), query.unsqueeze(3), key.unsqueeze(4), value.unsqueeze(3), *columns
    )
    return out.squeeze(3), final


def _scan(state: Tensor, rates: Tensor, *sequences: Tensor) -> tuple[Tensor, Tensor]:
    """`state` is [..., K, V], and `sequences` are [batch, length, ...]. For one token, they are the query as
    a row, the key as a column, the value as a row, a step and any beta. The decay is exp(rates * step)."""
    final, out = mark_many("Recurrence", [state, rates, *sequences], [state.shape, sequences[2].shape])
    return out, final


def lower(build: Builder, state: ir.Value, rates: ir.Value, *sequences: ir.Value) -> list[ir.Value]:
    count = len(sequences)
    attrs: dict[str, Any] = {
        "num_scan_inputs": count,
        "scan_input_axes": [1] * count,
        "scan_output_axes": [1],
    }
    body = _step(rates, delta_rule=count == 5)
    if len(state.shape or ()) == 3:
        body.name = SELECTIVE_STEP
    return build.many("Scan", [state, *sequences], 2, body=body, **attrs)


def _step(rates: ir.Value, delta_rule: bool) -> ir.Graph:
    names = ["state", "query", "key", "value", "step", *(["beta"] if delta_rule else [])]
    inputs = [ir.val(f"step_{name}", ir.DataType.FLOAT) for name in names]
    graph = ir.Graph(inputs, [], nodes=[], name="step")
    op = Builder(graph, prefix="step")
    state, query, key, value, step = inputs[:5]
    # Mamba's decays for a whole prompt would be 512 KB a token, so they are made here.
    state = op("Mul", state, op("Exp", op("Mul", rates, step)))
    if delta_rule:
        recalled = op("MatMul", op("Transpose", key, perm=(0, 1, 3, 2)), state)
        value = op("Mul", op("Sub", value, recalled), inputs[5])
    state = op("Add", state, op("MatMul", key, value))
    out = op("MatMul", query, state)
    graph.outputs.extend([state, out])
    state.dtype = out.dtype = ir.DataType.FLOAT
    return graph
