"""DispatchFFNCombine: spec/operators/DispatchFFNCombine.md. The steps fix their own types."""

import numpy as np

from moespec.spec.tensors import Array, Tensors, round_to
from .unspecified import finish, overflows


def dispatch_ffn_combine(
    ranks: list[Tensors],
    *,
    max_output_size: int,
    world_size: int,
    group: str,  # Only names the communicator.
    transB: int,
    swiglu_limit: float,
) -> list[Tensors]:
    # With the ranks' tokens end to end, the order of slots is (source rank, token, slot).
    x, probs = (np.concatenate([rank[name] for rank in ranks]) for name in ("x", "probs"))
    ids = np.concatenate([_active_ids(rank) for rank in ranks])
    codes, scales = quantize_tokens(x.astype(np.float32))

    y = np.zeros((*ids.shape, x.shape[1]), x.dtype)
    served = np.zeros(ids.shape, bool)
    unspecified = np.zeros(len(x), bool)
    local_experts = len(ranks[0]["weight1"])
    counts = np.bincount(ids[ids >= 0], minlength=world_size * local_experts).reshape(world_size, -1)
    for number, rank in enumerate(ranks):
        room = max_output_size
        for local in np.flatnonzero(counts[number]):
            token, slot = (each[:room] for each in np.nonzero(ids == number * local_experts + local))
            room -= len(token)
            w1, w2 = (rank[name][local].T if transB else rank[name][local] for name in ("weight1", "weight2"))

            c1 = _scaled_product(codes[token], w1, rank["scale1"][local])
            h = _swiglu(c1.astype(np.float16).astype(np.float32) * scales[token], swiglu_limit)
            hidden_codes, hidden_scales = quantize_hidden(h)
            c2 = _scaled_product(hidden_codes, w2, rank["scale2"][local])
            y[token, slot] = round_to(c2.astype(np.float16).astype(np.float32) * hidden_scales, x.dtype)

            served[token, slot] = True
            unspecified[token[overflows(np.float16, c1, c2)]] = True

    total = np.zeros(x.shape, np.float32)
    for j in np.flatnonzero(served.any(axis=0)):
        tokens = served[:, j]
        total[tokens] += y[tokens, j].astype(np.float32) * probs[tokens, j, np.newaxis]
    outs = np.split(finish(total, x.dtype, unspecified), np.cumsum([len(rank["x"]) for rank in ranks])[:-1])
    return [
        {"out": out, "expert_token_nums": count.astype(np.int32)}
        for out, count in zip(outs, counts, strict=True)
    ]


def quantize_tokens(x: Array) -> tuple[Array, Array]:
    """Codes and a scale for each float32 row: divide by the scale, and round ties away from zero."""
    scales = np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
    quotient = np.where(scales == 0, 0, x / scales).astype(np.float64)
    # A subnormal scale is coarse enough to push the quotient past 127.
    return np.sign(quotient) * np.minimum(np.floor(np.abs(quotient) + 0.5), 127), scales


def quantize_hidden(h: Array) -> tuple[Array, Array]:
    """Codes and a scale for each float32 row: multiply by a reciprocal, and round ties to even."""
    peak = np.abs(h).max(axis=1, keepdims=True)
    reciprocal = np.float32(127) / peak
    quotient = np.where(np.isinf(reciprocal), h.astype(np.float64) / peak * 127, h * reciprocal)
    return np.rint(np.where(peak == 0, 0, quotient)), peak / np.float32(127)


def _active_ids(rank: Tensors) -> Array:
    mask = rank.get("x_active_mask")
    return rank["expert_idx"] if mask is None else np.where(mask[:, np.newaxis], rank["expert_idx"], -1)


def _scaled_product(codes: Array, weight: Array, scale: Array) -> Array:
    # float64 holds these integer sums exactly.
    return np.asarray((codes @ weight.astype(np.float64)).astype(np.float32) * scale)


def _swiglu(z: Array, limit: float) -> Array:
    gate, up = np.split(z, 2, axis=1)
    if limit:
        gate, up = np.minimum(gate, np.float32(limit)), np.clip(up, -np.float32(limit), np.float32(limit))
    # NumPy's float32 exp differs between processors; a rounded float64 one does not.
    power = np.exp(-gate.astype(np.float64)).astype(np.float32)
    return np.asarray(gate / (1 + power) * up)
