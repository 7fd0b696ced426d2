"""The reference against the rulings of the text, and against identities that tie the operators together."""

import math

import numpy as np
import pytest

from moespec import reference
from moespec.spec.constraints import world_size
from moespec.spec.counterexamples import example
from moespec.spec.reference.dispatch_ffn_combine import quantize_hidden, quantize_tokens
from moespec.spec.reference.functions import activate
from moespec.spec.registry import operators
from moespec.spec.tensors import BFLOAT16, round_to

F32 = np.float32


def drawn(op, seed=0, dtype=None, **changes):
    """The schema's example with random values."""
    rng = np.random.default_rng(seed)
    inputs, attrs = example(op, dtype, **changes)
    for name, array in inputs.items():
        if array.dtype.kind in "iu":
            inputs[name] = rng.integers(0, 3 if array.itemsize > 1 else 100, array.shape).astype(array.dtype)
        elif array.dtype.kind != "b":
            inputs[name] = rng.uniform(-1, 1, array.shape).astype(array.dtype)
    return inputs, attrs


def route(logits, bias=None, **attrs):
    outputs = reference("TopKRouter", {"logits": F32([logits]), "bias": bias and F32(bias)}, attrs)
    return outputs["ids"][0].tolist(), outputs["weights"][0].tolist()


@pytest.mark.parametrize(
    ("name", "at_one"),
    [("silu", 0.7310585786300049), ("gelu", 0.8413447460685429), ("gelu_tanh", 0.8411919906082768)],
)
def test_activation(name, at_one):
    assert activate(name, np.array([1.0, -1.0])) == pytest.approx([at_one, at_one - 1], rel=1e-14)


def test_bfloat16_is_rounded_once():
    just_above_a_tie = np.array([1 + 2**-8 + 2**-40, 1 + 2**-8, 2**-134 + 2**-160, np.inf, 1e39])
    assert round_to(just_above_a_tie, BFLOAT16).tolist() == [1 + 2**-7, 1, 2**-133, np.inf, np.inf]


def test_router_never_leaves_the_kept_groups():
    assert route([0, 0, 0, 0], [-3, -2, -9, -9], k=2, num_groups=2)[0] == [1, 0]


def test_router_ranks_groups_as_asked():
    logits = [math.log(p / (1 - p)) for p in (0.9, 0.1, 0.6, 0.6)]
    attrs = {"k": 1, "score": "sigmoid", "num_groups": 2}
    assert route(logits, **attrs)[0] == [0]
    assert route(logits, **attrs, group_score="top2_sum")[0] == [2]


def test_router_on_extreme_rows():
    assert route([-np.inf, 0, -np.inf], k=3) == ([1, 0, 2], [1, 0, 0])
    assert route([40, 50, 45], k=2, score="sigmoid")[0] == [1, 2]
    assert route([-50] * 4, k=2, score="sigmoid", normalize=1) == ([0, 1], [0.5, 0.5])
    assert route([-1000] * 4, k=2, score="sigmoid", normalize=1) == ([0, 1], [0, 0])
    for row in ([0, np.nan, 1], [0, 1, np.inf], [-np.inf] * 3):
        assert route(row, k=2) == ([0, 1], [0, 0])


def test_random_routing_doubles_in_its_own_type():
    inputs = {
        "prob": np.float16([np.inf]),
        "topk_value": np.float16([[0, 40000]]),
        "topk_idx": np.int64([[7, 8]]),
    }
    assert reference("RandomRouting", inputs)["out"].tolist() == [[7, 8]]


@pytest.mark.parametrize(
    ("attrs", "tokens", "counts"),
    [
        ({}, [1, 2], [2, 0]),
        ({"reverse_token_drop": 1}, [0, 2], [2, 0]),
        ({"use_pad": 1}, [1, 2], [3, 0]),
        ({"use_pad": 1, "capacity": 4}, [0, 1, 2, 3], [3, 0]),
        ({"capacity": 0}, [], [0, 0]),
    ],
)
def test_partial_dispatch_cuts_slot_by_slot(attrs, tokens, counts):
    sizes = {"num_experts": 2, "expert_start_index": 0, "expert_end_index": 1}
    inputs, attrs = example("GateDispatchPartial", attrs=sizes | attrs)
    inputs["expert_id"] = np.int32([[1, 0], [0, -1], [0, 1]])
    outputs = reference("GateDispatchPartial", inputs, attrs)
    assert outputs["scatter_index_rev"].tolist() == tokens
    assert outputs["expert_nums_local"].tolist() == counts
    assert outputs["expert_offset"].tolist() == [3, 2]


@pytest.mark.parametrize("capacity", [0, 6])
def test_combine_takes_partial_dispatch_as_it_is(capacity):
    inputs, attrs = drawn("GateDispatchPartial", attrs={"capacity": capacity, "expert_start_index": 0})
    sent = reference("GateDispatchPartial", inputs, attrs)
    back = {"rows": sent["y"], "weights": sent["combine_weights_out"], "index": sent["scatter_index"].T}
    expected = inputs["x"] * inputs["combine_weights"].sum(axis=1, keepdims=True) * (capacity > 0)
    np.testing.assert_allclose(reference("Combine", back)["out"], expected, atol=1e-6)


def test_experts_is_dispatch_two_products_and_combine():
    given, _ = drawn("Experts", sizes={"T": 9})
    given["ids"][0, 0] = -1
    sent = reference("Dispatch", {"x": given["x"], "ids": given["ids"]}, {"num_experts": 4})

    def product(rows, weights, bias):
        inputs = {"rows": rows, "weights": given[weights], "counts": sent["counts"], "bias": given[bias]}
        return reference("RaggedMatMul", inputs, {"transB": 1})["out"]

    z = product(sent["rows"], "w1", "b1")
    gate, up = np.minimum(z[:, 0::2], 0.5), np.clip(z[:, 1::2], -0.5, 0.5)
    y = product(gate / (1 + np.exp(-1.5 * gate)) * (up + 1), "w2", "b2")
    expected = reference("Combine", {"rows": y, "weights": given["weights"], "index": sent["index"]})["out"]
    attrs = {"gating": "interleaved", "alpha": 1.5, "limit": 0.5, "up_offset": 1}
    np.testing.assert_allclose(reference("Experts", given, attrs)["out"], expected, atol=1e-6)


def test_weight_on_input_and_limit_after_activation():
    inputs, _ = example("Experts", sizes={"T": 1, "H": 1, "k": 1, "L": 1, "N": 2})
    inputs["weights"][:] = 2
    attrs = {"activation": "relu2", "weight_on_input": 1, "limit": 4}
    assert reference("Experts", inputs, attrs)["out"].item() == 9 * 3 + 1
    assert reference("Experts", inputs, attrs | {"limit_after_activation": 1})["out"].item() == 4 * 3 + 1


def test_shards_add_up_to_the_whole():
    inputs, _ = drawn("Experts", sizes={"T": 9})

    def shard(start):
        own = {name: inputs[name][start : start + 2] for name in ("w1", "w2", "b1", "b2")}
        return reference("Experts", inputs | own, {"expert_start": start, "num_experts": 4})["out"]

    np.testing.assert_allclose(shard(0) + shard(2), reference("Experts", inputs)["out"], atol=1e-6)


@pytest.mark.parametrize("op", ["Experts", "QuantizedExperts", "ExpertChoiceMoE", "DispatchFFNCombine"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_poisoned_token_is_zero_and_spoils_no_other(op, poison):
    inputs, attrs = drawn(op)
    clean = reference(op, inputs, attrs)["out"]
    inputs["x"][1].flat[0] = poison
    out = reference(op, inputs, attrs)["out"]
    assert clean[1].any()
    clean[1] = 0
    np.testing.assert_array_equal(out, clean)


def test_an_intermediate_that_overflows_the_weights_type_is_unspecified():
    inputs, attrs = example("Experts", types={"W": "float16"})
    inputs["x"][0] = 1e5
    assert reference("Experts", inputs, attrs | {"limit": 1})["out"].any(axis=1).tolist() == [
        False,
        True,
        True,
    ]


def test_the_two_quantisations_break_ties_differently():
    row = F32([[127, 0.5, 1.5, 2.5, -2.5], [0] * 5, [2e-38, 0, 0, 0, 0]])
    with np.errstate(all="ignore"):
        assert quantize_tokens(row)[0].tolist() == [[127, 1, 2, 3, -3], [0] * 5, [127, 0, 0, 0, 0]]
        assert quantize_hidden(row)[0].tolist() == [[127, 0, 2, 2, -2], [0] * 5, [127, 0, 0, 0, 0]]


def test_two_ranks_give_what_one_gives():
    op = "DispatchFFNCombine"
    whole, attrs = drawn(op, sizes={"T": 7}, attrs={"max_output_size": 14})

    def part(tokens, experts):
        return {n: a[experts if n.startswith(("weight", "scale")) else tokens] for n, a in whole.items()}

    ranks = [part(slice(0, 2), slice(0, 2)), part(slice(2, 7), slice(2, 4))]
    outputs = reference(op, ranks, attrs | {"world_size": 2, "group": "ep"})
    for name, expected in reference(op, whole, attrs).items():
        np.testing.assert_array_equal(np.concatenate([rank[name] for rank in outputs]), expected)


@pytest.mark.parametrize("shard", [0, 1])
@pytest.mark.parametrize(("ep", "tp"), [(2, 4), (4, 2)])
def test_the_two_halves_make_a_dense_expert_network(ep, tp, shard):
    rng = np.random.default_rng(0)
    x, w1, w2, b2 = (
        rng.integers(-2, 3, s).astype(np.float16) for s in [(ep, 8, 4, 8), (8, 8, 12), (8, 12, 8), (8, 1, 8)]
    )
    grid = {"group_ep": "ep", "group_tp": "tp", "ep_world_size": ep, "tp_world_size": tp}
    places = [(e, t) for e in range(ep) for t in range(tp)]

    def own(weights, axis, e, t):
        experts = np.split(weights, ep)[e]
        return experts if axis is None else np.split(experts, tp, axis)[t]

    first = [{"x": np.split(x[e], tp, 2 - shard)[t], "weight": own(w1, 2, e, t)} for e, t in places]
    hidden = reference("AlltoAllAllGatherBatchMatMul", first, grid | {"x_shard_type": shard, "act_type": 3})
    second = [
        {"x": rank["y1"], "weight": own(w2, 1, *place), "bias": own(b2, None if shard else 2, *place)}
        for rank, place in zip(hidden, places, strict=True)
    ]
    outputs = reference("BatchMatMulReduceScatterAlltoAll", second, grid | {"y_shard_type": shard})
    dense = np.maximum(x @ w1, 0) @ w2 + b2
    for rank, (e, t) in zip(outputs, places, strict=True):
        np.testing.assert_array_equal(rank["y"], np.split(dense[e], tp, 2 - shard)[t])


@pytest.mark.parametrize("op", operators(), ids=lambda op: op.name)
def test_inputs_are_neither_written_nor_returned(op):
    inputs, attrs = example(op.name)
    for array in inputs.values():
        array.flags.writeable = False
    for rank in reference(op.name, [inputs] * world_size(op.name, attrs), attrs):
        assert not any(np.shares_memory(out, given) for out in rank.values() for given in inputs.values())


@pytest.mark.parametrize("op", [*operators()[:10], *operators()[12:]], ids=lambda op: op.name)
def test_no_tokens(op):
    inputs, attrs = example(op.name, sizes={"T": 0, "R": 0, "S": 0})
    assert next(iter(reference(op.name, inputs, attrs).values())).size == 0
