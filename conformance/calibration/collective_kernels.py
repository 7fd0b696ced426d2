"""The operators on several ranks, computed in one process in a given style."""

from collections.abc import Callable

import numpy as np

from moespec.spec.tensors import Array, Attrs, Tensors
from .kernels import by_expert, linear, weighted
from .styles import Style, cut_to_ten_bits

_HALF = np.dtype("float16")
_GRID_ACTIVATIONS = {1: ("gelu_tanh", 1.0), 2: ("silu", 1.0), 3: ("relu", 1.0), 4: ("silu", 1.702)}


def dispatch_ffn_combine(style: Style, ranks: list[Tensors], attrs: Attrs) -> list[Tensors]:
    x, probs, ids = (np.concatenate([rank[name] for rank in ranks]) for name in ("x", "probs", "expert_idx"))
    ids[~np.concatenate([rank.get("x_active_mask", np.ones(len(rank["x"]), bool)) for rank in ranks])] = -1
    local, limit = len(ranks[0]["weight1"]), attrs["swiglu_limit"] or np.inf

    def layer(number: int, rows: Array, expert: int) -> Array:
        weight, scale = (
            ranks[expert // local][f"{name}{number}"][expert % local] for name in ("weight", "scale")
        )
        codes, token_scale = style.quantize(rows)
        sums = codes.astype(np.float64) @ (weight.T if attrs["transB"] else weight).astype(np.float64)
        scaled = sums.astype(rows.dtype) * style.read(cut_to_ten_bits(scale) if style.cuts_scales else scale)
        result: Array = style.cast(scaled, _HALF, f"c{number}") * token_scale
        return result

    terms = np.zeros((*ids.shape, x.shape[1]), style.working_type)
    counts = np.zeros((len(ranks), local), np.int32)
    for expert, (token, slot) in by_expert(ids, counts.size):
        room = max(0, attrs["max_output_size"] - int(counts[expert // local].sum()))
        counts.flat[expert], at = len(token), (token[:room], slot[:room])
        gate, up = np.split(layer(1, style.read(x[at[0]]), expert), 2, axis=1)
        h = style.activate(np.minimum(gate, limit), "silu") * np.clip(up, -limit, limit)
        terms[at] = weighted(style, style.cast(layer(2, h, expert), x.dtype, "y"), probs[at], x.dtype)
    out = style.store(style.total(terms.swapaxes(0, 1), x.dtype), x.dtype)
    outs = np.split(out, np.cumsum([len(rank["x"]) for rank in ranks])[:-1])
    return [{"out": each, "expert_token_nums": count} for each, count in zip(outs, counts, strict=True)]


def all_gather_batch_mat_mul(style: Style, ranks: list[Tensors], attrs: Attrs) -> list[Tensors]:
    ep, tp, dtype = attrs["ep_world_size"], attrs["tp_world_size"], ranks[0]["x"].dtype
    local, hidden = len(ranks[0]["weight"]), _matrices(style, ranks[0], attrs).shape[2]
    sent = np.stack([rank["x"] for rank in ranks]).reshape(ep, tp, ep, local, *ranks[0]["x"].shape[1:])
    axes = (2, 3, 0, 1, 4, 5) if attrs["x_shard_type"] else (2, 3, 0, 4, 1, 5)
    gathered = sent.transpose(axes).reshape(ep, local, -1, hidden)
    outputs = []
    for number, rank in enumerate(ranks):
        y2, biases = gathered[number // tp], rank.get("bias", [None] * local)
        operands = zip(style.read(y2), _matrices(style, rank, attrs), biases, strict=True)
        y3 = np.stack([linear(style, rows, matrix, bias, dtype) for rows, matrix, bias in operands])
        y1 = _activate(style, style.cast(y3, dtype, "z"), attrs["act_type"], dtype == _HALF)
        outputs.append({"y1": style.store(y1, dtype)})
        outputs[-1] |= {"y2": y2} if attrs["output_y2_flag"] else {}
        outputs[-1] |= {"y3": style.store(y3, dtype)} if attrs["output_y3_flag"] else {}
    return outputs


def batch_mat_mul_reduce_scatter(style: Style, ranks: list[Tensors], attrs: Attrs) -> list[Tensors]:
    ep, tp, dtype = attrs["ep_world_size"], attrs["tp_world_size"], ranks[0]["x"].dtype
    products = []
    for rank in ranks:
        operands = zip(style.read(rank["x"]), _matrices(style, rank, attrs), strict=True)
        products.append(
            style.cast(np.stack([style.dot(*pair, dtype) for pair in operands]), dtype, "product")
        )
    sums = np.stack([style.total(products[e * tp : (e + 1) * tp], dtype) for e in range(ep)])
    _, local, _, hidden = sums.shape
    if attrs["y_shard_type"]:
        shards = sums.reshape(ep, local, ep, tp, -1, hidden).transpose(2, 3, 0, 1, 4, 5)
    else:
        shards = sums.reshape(ep, local, ep, -1, tp, hidden // tp).transpose(2, 4, 0, 1, 3, 5)
    if "bias" in ranks[0]:
        biases = style.read(np.stack([rank["bias"] for rank in ranks])).reshape(ep, tp, local, 1, -1)
        shards = shards + biases.swapaxes(0, 1)
    return [{"y": y} for y in style.store(shards, dtype).reshape(ep * tp, ep * local, *shards.shape[4:])]


def _matrices(style: Style, rank: Tensors, attrs: Attrs) -> Array:
    return style.read(rank["weight"] if attrs["transpose_weight"] else rank["weight"].swapaxes(1, 2))


def _activate(style: Style, z: Array, code: int, is_half: bool) -> Array:
    if not code:
        return z
    if not (is_half and code in (1, 4) and "activation" in style.roundings):
        return style.activate(z, *_GRID_ACTIVATIONS[code])
    z = z.astype(_HALF)
    argument = 1.702 * z if code == 4 else 1.5957691216057308 * (z + 0.044715 * z * z * z)
    return style.read(z / (1 + np.exp(-argument)))


COLLECTIVE_KERNELS: dict[str, Callable[[Style, list[Tensors], Attrs], list[Tensors]]] = {
    "DispatchFFNCombine": dispatch_ffn_combine,
    "AlltoAllAllGatherBatchMatMul": all_gather_batch_mat_mul,
    "BatchMatMulReduceScatterAlltoAll": batch_mat_mul_reduce_scatter,
}
