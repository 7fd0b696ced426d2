"""Bodies of the operators that are a whole feed-forward layer. Each loops over the experts that have rows."""

from moespec.spec.tensors import Attrs
from .activations import activate, hidden
from .builder import FLOAT, FLOAT_MATRIX, INT64, Builder, Value
from .layers import Layer, float_layer, quantized_layer
from .routing import scores_of, top_k
from .schemes import SCHEMES, calibrated_scale
from .slots import Take, over_runs, sort_slots, weighted_sum


def experts(g: Builder, attrs: Attrs, **inputs: Value) -> list[Value]:
    first, second = (float_layer(g, inputs[f"w{n}"], inputs.get(f"b{n}"), transposed=1) for n in (1, 2))
    return _routed(g, attrs, inputs, first, second)


def quantized_experts(g: Builder, attrs: Attrs, **inputs: Value) -> list[Value]:
    def layer(n: int, gating: str) -> Layer:
        zeros, tensor_scales, bias, calibrated = (inputs.get(f"{letter}{n}") for letter in "ztba")
        product = quantized_layer(
            g, attrs, inputs[f"w{n}"], inputs[f"s{n}"], zeros, tensor_scales, bias, gating
        )
        if attrs["activation_scheme"] == "none":
            return product
        scheme = SCHEMES[attrs["activation_scheme"]]
        return lambda rows, e: product(scheme.coarsened(g, rows, calibrated_scale(g, calibrated, e)), e)

    return _routed(g, attrs, inputs, layer(1, attrs["gating"]), layer(2, "none"))


def expert_parallel_experts(g: Builder, attrs: Attrs, **inputs: Value) -> list[Value]:
    """On one rank, which holds every expert."""
    x = inputs["x"]
    if attrs["transport_scheme"] != "none":
        inputs["x"] = SCHEMES[attrs["transport_scheme"]].coarsened(g, x.to(FLOAT), None)
    if "placement" in inputs:
        # It is all zeros, and is read only so that its guard runs.
        inputs["ids"] += g.ReduceSum(inputs["placement"])
    (out,) = (quantized_experts if attrs["bits"] else experts)(g, {**attrs, "expert_start": 0}, **inputs)
    return [g.CastLike(out, x)]


def _routed(g: Builder, attrs: Attrs, inputs: dict[str, Value], first: Layer, second: Layer) -> list[Value]:
    x, ids, weights, held = inputs["x"], inputs["ids"].to(INT64), inputs["weights"], inputs["w1"].size(0)
    if "expert_map" in inputs:
        local = g.Where(ids >= 0, inputs["expert_map"][ids].to(INT64), -1)
    else:
        local = ids - attrs["expert_start"]
    live = (local >= 0) & (local < held)
    slots = sort_slots(g, local, live, held)
    tokens, wide = slots.order / ids.size(1), x.to(FLOAT)
    input_weights = weights.flat()[slots.order].column() if attrs["weight_on_input"] else None

    def compute(expert: Value, take: Take) -> Value:
        rows = wide[take(tokens)]
        if input_weights is not None:
            rows = rows * take(input_weights)
        y = second(hidden(g, attrs, first(rows, expert)), expert)
        return _normed(g, y, attrs["norm_epsilon"]) * inputs["gamma"][expert] if "gamma" in inputs else y

    rows = over_runs(g, slots.counts, x.size(1), compute)
    out = weighted_sum(g, rows, slots.position, weights if input_weights is None else 1.0, live)
    return [g.CastLike(out, x)]


def _normed(g: Builder, y: Value, epsilon: float) -> Value:
    mean = g.ReduceSum(y * y, [1]) / y.size(1).to(FLOAT)
    return y / (g.Sqrt(mean + epsilon) + mean.taint())


def expert_choice_moe(
    g: Builder, attrs: Attrs, x: Value, gate: Value, bmm0: Value, bias0: Value, bmm1: Value, bias1: Value
) -> list[Value]:
    batch, length, num_experts = gate.size(0), gate.size(1), gate.size(2)
    capacity = length / 16 if attrs["capacity"] == -1 else g.Min(length, attrs["capacity"])
    by_expert = g.Transpose(scores_of(g, gate, "softmax").to(FLOAT), perm=[2, 0, 1])
    probs, chosen = top_k(g, by_expert, capacity)
    picks = batch * capacity
    tokens = (chosen + (g.arange(batch) * length).column()).reshape(num_experts, picks)
    probs = probs.reshape(num_experts, picks, [1])
    rows = x.reshape(batch * length, x.size(2)).to(FLOAT)
    first, second = float_layer(g, bmm0, bias0, transposed=0), float_layer(g, bmm1, bias1, transposed=0)

    def step(expert: Value, total: Value) -> Value:
        mine = tokens[expert]
        result = second(activate(g, first(rows[mine], expert), attrs["act_type"]), expert)
        return g.ScatterND(total, mine.column(), result * probs[expert], reduction="add")

    total = g.loop(g.Where(picks >= 1, num_experts, 0), rows, FLOAT_MATRIX, step)
    # One token's gate bears on the choices of its whole sequence.
    spoiled = g.ReduceSum(gate.to(FLOAT).taint(), [1, 2])
    return [g.CastLike(g.Reshape(total, g.Shape(x), allowzero=1) + spoiled, x)]
