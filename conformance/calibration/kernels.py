"""The operators on one device, written as a kernel would compute them, in a given style."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from moespec.spec.reference import reference
from moespec.spec.tensors import Array, Attrs, Tensors
from .styles import Style

GARBAGE = np.nan
"""What these kernels leave where nothing is specified."""


def top_k_router(style: Style, inputs: Tensors, attrs: Attrs) -> Tensors:
    logits, groups = style.read(inputs["logits"]), attrs["num_groups"]
    scores = np.nan_to_num(style.softmax(logits) if attrs["score"] == "softmax" else style.sigmoid(logits))
    selection = np.nan_to_num(scores + style.read(inputs["bias"])) if "bias" in inputs else scores
    if groups > 1:
        grouped = selection.reshape(len(logits), groups, logits.shape[1] // groups).copy()
        merit = np.sort(grouped, axis=2)[:, :, -2 if attrs["group_score"] == "top2_sum" else -1 :].sum(axis=2)
        losers = np.argsort(-merit, axis=1, kind="stable")[:, attrs["top_groups"] :]
        grouped[np.arange(len(logits))[:, None], losers] = -np.inf
        selection = grouped.reshape(logits.shape)
    ids = np.argsort(-selection, axis=1, kind="stable")[:, : attrs["k"]]
    weights = np.take_along_axis(scores, ids, axis=1)
    if attrs["normalize"]:
        total = weights.sum(axis=1, keepdims=True)
        weights = weights / (np.maximum(total, 1e-12) if style.functions == "libm" else total + 1e-20)
    return {
        "ids": ids.astype(np.int32),
        "weights": style.store(weights * attrs["scale"], np.dtype("float32")),
    }


def dispatch(style: Style, inputs: Tensors, attrs: Attrs) -> Tensors:
    outputs = reference("Dispatch", inputs, attrs)
    outputs["rows"][outputs["counts"].sum() :] = GARBAGE
    return outputs


def ragged_mat_mul(style: Style, inputs: Tensors, attrs: Attrs) -> Tensors:
    rows, counts = inputs["rows"], inputs["counts"]
    weights = inputs["weights"] if attrs["transB"] else inputs["weights"].swapaxes(1, 2)
    out, ends = np.full((len(rows), weights.shape[1]), GARBAGE, rows.dtype), np.cumsum(counts)
    for expert in np.flatnonzero(counts):
        run = slice(ends[expert] - counts[expert], ends[expert])
        bias = inputs["bias"][expert] if "bias" in inputs else None
        result = linear(style, style.read(rows[run]), style.read(weights[expert]), bias, rows.dtype)
        out[run] = style.store(result, rows.dtype)
    return {"out": out}


def combine(style: Style, inputs: Tensors, attrs: Attrs) -> Tensors:
    rows, weights, index = inputs["rows"], inputs["weights"], inputs["index"]
    if not index.size:
        return {"out": np.zeros((len(index), rows.shape[1]), rows.dtype)}
    terms, active = slot_terms(style, index, rows), (index != -1) & (weights != 0)
    terms[active] = weighted(style, style.read(rows[index[active]]), weights[active], rows.dtype)
    return {"out": style.store(style.total(terms.swapaxes(0, 1), rows.dtype), rows.dtype)}


def experts(style: Style, inputs: Tensors, attrs: Attrs) -> Tensors:
    x, ids, weights = inputs["x"], inputs["ids"], inputs["weights"]
    dtype = x.dtype if "bits" in attrs else inputs["w1"].dtype

    def layer(number: int, rows: Array, expert: int) -> Array:
        if "bits" in attrs:
            matrix = _dequantize(
                style, inputs[f"w{number}"][expert], inputs[f"s{number}"][expert], attrs, dtype
            )
            rows = _coarsen(style, rows, attrs)
        else:
            matrix = style.read(inputs[f"w{number}"][expert])
        return linear(
            style, rows, matrix, inputs[f"b{number}"][expert] if f"b{number}" in inputs else None, dtype
        )

    terms = slot_terms(style, ids, x)
    for expert, at in by_expert(ids.astype(np.int64) - attrs["expert_start"], len(inputs["w1"])):
        rows = style.cast(style.read(x[at[0]]), dtype, "x")
        if attrs["weight_on_input"]:
            rows = weighted(style, rows, weights[at], dtype)
        h = _hidden(style, style.cast(layer(1, rows, expert), dtype, "z"), attrs, dtype)
        y = style.cast(layer(2, h, expert), dtype, "y")
        terms[at] = y if attrs["weight_on_input"] else weighted(style, y, weights[at], dtype)
    return {"out": style.store(style.total(terms.swapaxes(0, 1), dtype), x.dtype)}


def expert_choice_moe(style: Style, inputs: Tensors, attrs: Attrs) -> Tensors:
    x, dtype = inputs["x"], inputs["x"].dtype
    capacity = x.shape[1] // 16 if attrs["capacity"] == -1 else attrs["capacity"]
    scores = style.softmax(style.read(inputs["gate"]), epsilon=1e-6 * ("rank" in style.roundings))
    chosen = np.argsort(-style.cast(scores, dtype, "rank"), axis=1, kind="stable")[:, :capacity]
    terms = [style.read(x)]
    for expert in range(scores.shape[2] if chosen.size else 0):
        at = (np.repeat(np.arange(len(x)), capacity), chosen[:, :, expert].ravel())
        first, second = (style.read(inputs[name][expert].T) for name in ("bmm0", "bmm1"))
        z = style.cast(linear(style, terms[0][at], first, inputs["bias0"][expert], dtype), dtype, "z")
        h = style.cast(style.activate(z, attrs["act_type"]), dtype, "h")
        y = style.cast(linear(style, h, second, inputs["bias1"][expert], dtype), dtype, "y")
        terms.append(np.zeros_like(terms[0]))
        terms[-1][at] = weighted(style, y, scores[(*at, expert)], dtype)
    return {"out": style.store(style.total(terms, dtype), dtype)}


def linear(style: Style, rows: Array, matrix: Array, bias: Array | None, dtype: np.dtype[Any]) -> Array:
    product = style.dot(rows, matrix, dtype)
    return product if bias is None else style.cast(product, dtype, "product") + style.read(bias)


def weighted(style: Style, rows: Array, weights: Array, dtype: np.dtype[Any]) -> Array:
    return style.cast(rows * style.cast(style.read(weights), dtype, "weight")[:, None], dtype, "term")


def slot_terms(style: Style, ids: Array, rows: Array) -> Array:
    return np.zeros((*ids.shape, rows.shape[1]), style.working_type)


def by_expert(ids: Array, count: int) -> Iterator[tuple[int, tuple[Array, ...]]]:
    """Each expert in [0, count) that has slots, with their (token, slot) indices in order."""
    for expert in np.unique(ids[(ids >= 0) & (ids < count)]):
        yield int(expert), np.nonzero(ids == expert)


def _hidden(style: Style, z: Array, attrs: Attrs, dtype: np.dtype[Any]) -> Array:
    if attrs["gating"] == "none":
        return style.cast(style.activate(z, attrs["activation"], attrs["alpha"]), dtype, "h")
    gate, up = np.split(z, 2, axis=1) if attrs["gating"] == "concat" else (z[:, 0::2], z[:, 1::2])
    limit = style.cast(np.array([attrs["limit"] or np.inf], z.dtype), dtype, "z")
    before, after = (np.inf, limit) if attrs["limit_after_activation"] else (limit, np.inf)
    activated = style.activate(np.minimum(gate, before), attrs["activation"], attrs["alpha"])
    up = np.clip(up, -limit, limit)
    if attrs["up_offset"]:
        up = style.cast(up + attrs["up_offset"], dtype, "offset")
    return style.cast(np.minimum(style.cast(activated, dtype, "activation"), after) * up, dtype, "h")


def _dequantize(style: Style, packed: Array, scales: Array, attrs: Attrs, dtype: np.dtype[Any]) -> Array:
    codes = packed if attrs["bits"] == 8 else np.stack([packed % 16, packed // 16], axis=-1)
    signed = codes.reshape(*scales.shape, -1).astype(style.working_type) - 2 ** (attrs["bits"] - 1)
    weights = signed * style.cast(style.read(scales), dtype, "scale")[..., None]
    return style.cast(weights, dtype, "dequantised").reshape(len(packed), -1)


def _coarsen(style: Style, rows: Array, attrs: Attrs) -> Array:
    if style.int8_block is None or not attrs["activation_bits"]:
        return rows
    block = attrs["block_size"] or rows.shape[1]
    if style.int8_block and block % style.int8_block == 0:
        block = style.int8_block
    codes, scales = style.quantize(rows.reshape(len(rows), -1, block))
    return np.reshape(codes * scales, rows.shape)


KERNELS: dict[str, Callable[[Style, Tensors, Attrs], Tensors]] = {
    "TopKRouter": top_k_router,
    "Dispatch": dispatch,
    "RaggedMatMul": ragged_mat_mul,
    "Combine": combine,
    "Experts": experts,
    "QuantizedExperts": experts,
    "ExpertChoiceMoE": expert_choice_moe,
}
