"""What the three operators compute across ranks."""

import numpy as np
import pytest

from moespec.conformance import assert_conforms
from moespec.distributed import split_layer
from moespec.spec.tensors import BFLOAT16
from support.ranks import HEADER_BYTES, OPENING_BYTES, Grid, int8_layer, spread

FFN, FIRST, SECOND = "DispatchFFNCombine", "AlltoAllAllGatherBatchMatMul", "BatchMatMulReduceScatterAlltoAll"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_the_same_tokens_give_the_same_bits_on_any_number_of_ranks(dtype):
    layer = int8_layer(dtype=dtype)
    results = []
    for ranks in (1, 2, 4, 8):
        with Grid(ranks) as grid:
            outputs = grid.run(FFN, spread(layer, ranks), {"max_output_size": 1000})
        results.append({name: b"".join(each[name].tobytes() for each in outputs) for name in outputs[0]})
    assert results[1:] == results[:1] * 3


@pytest.mark.filterwarnings("ignore:.*has no specified element")  # Rank 0 has no tokens.
@pytest.mark.parametrize("max_output_size", [0, 1, 13, 2**63 - 1])
def test_ranks_may_be_idle_uneven_or_full(max_output_size):
    layer = int8_layer()
    layer["expert_idx"][layer["expert_idx"] // 2 == 1] = 7  # Rank 1 receives nothing.
    inputs = spread(layer, 4, token_cuts=[0, 30, 31])
    del inputs[2]["x_active_mask"]
    attrs = {"max_output_size": max_output_size, "swiglu_limit": 0.5}
    with Grid(4) as grid:
        assert_conforms(FFN, inputs, grid.attrs(FFN) | attrs, grid.run(FFN, inputs, attrs))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_call_of_several_rounds_is_cut_as_one_and_gives_what_its_parts_give(ranks):
    tokens, room = 1000, 2500  # A round takes 818 such tokens from a rank.
    layer = int8_layer(tokens=tokens, width=4096, inner=2, k=8, dtype=np.float32)
    with Grid(ranks) as grid:
        outputs = grid.run(FFN, spread(layer, ranks, [990][: ranks - 1]), {"max_output_size": room})
    ids = np.where(layer.pop("x_active_mask")[:, np.newaxis], layer["expert_idx"], -1).ravel()
    counts = np.bincount(ids[ids >= 0])
    by_expert = np.argsort(ids, kind="stable")
    for local in np.split(np.arange(8), ranks):
        cut = by_expert[np.isin(ids[by_expert], local)][room:]
        assert len(cut) > 0
        ids[cut] = -1
    layer["expert_idx"] = ids.reshape(tokens, -1)
    with Grid(1) as grid:
        parts = [
            grid.run(
                FFN,
                [layer | {name: layer[name][rows] for name in ("x", "expert_idx", "probs")}],
                {"max_output_size": 8 * tokens},
            )
            for rows in (slice(300), slice(300, None))
        ]
    assert b"".join(each["out"].tobytes() for each in outputs) == b"".join(
        part[0]["out"].tobytes() for part in parts
    )
    assert np.array_equal(np.concatenate([each["expert_token_nums"] for each in outputs]), counts)


def test_a_token_travels_once_and_only_where_it_is_needed():
    width, tokens = 1024, 10
    layer = int8_layer(tokens=4 * tokens, width=width, inner=2, k=2)
    del layer["x_active_mask"]
    layer["expert_idx"][:] = [0, 1]
    with Grid(4) as grid:
        grid.run(FFN, spread(layer, 4), {"max_output_size": 1000})
        sent = [group.bytes_sent for group in grid.ep_groups]
    greetings = 3 * (OPENING_BYTES + 3 * HEADER_BYTES)
    assert sent[1:] == [greetings + tokens * (width + 4 + 2 * 8)] * 3
    assert sent[0] == greetings + 3 * tokens * 2 * width * 2


@pytest.mark.parametrize(("ep", "tp"), [(2, 2), (4, 2), (2, 4)])
@pytest.mark.parametrize("shard_type", [0, 1])
def test_the_second_half_after_the_first_is_a_dense_expert_network(ep, tp, shard_type):
    experts, capacity, width, inner = 8, 12, 20, 28
    random = np.random.default_rng(0)
    x, w1, w2, b1, b2 = (
        (random.normal(size=shape) / 4).astype(np.float16)
        for shape in (
            (ep, experts, capacity, width),
            (experts, inner, width),
            (experts, width, inner),
            (experts, inner),
            (experts, width),
        )
    )

    def shards(whole):
        return [part for source in whole for part in np.split(source, tp, axis=2 - shard_type)]

    weights = [
        split_layer(w1, w2, b1, b2, rank=rank, ep=ep, tp=tp, gating="none", shard_type=shard_type)
        for rank in range(ep * tp)
    ]
    with Grid(ep, tp) as grid:
        inputs = [
            {"x": part, "weight": own.w1, "bias": own.b1}
            for part, own in zip(shards(x), weights, strict=True)
        ]
        attrs = {"x_shard_type": shard_type, "act_type": 3, "transpose_weight": 1, "output_y3_flag": 1}
        hidden = grid.run(FIRST, inputs, attrs)
        assert_conforms(FIRST, inputs, grid.attrs(FIRST) | attrs, hidden)
        inputs = [
            {"x": each["y1"], "weight": own.w2, "bias": own.b2}
            for each, own in zip(hidden, weights, strict=True)
        ]
        attrs = {"y_shard_type": shard_type, "transpose_weight": 1}
        outputs = grid.run(SECOND, inputs, attrs)
        assert_conforms(SECOND, inputs, grid.attrs(SECOND) | attrs, outputs)

    h = np.maximum(x.astype(np.float64) @ w1.swapaxes(1, 2) + b1[:, None], 0)
    dense = h @ w2.swapaxes(1, 2) + b2[:, None]
    # h, each partial sum and the result are rounded to float16 once.
    bound = 3 * 2.0**-11 * (h @ np.abs(w2.swapaxes(1, 2)) + np.abs(b2[:, None])) + 1e-5
    for output, expected, allowed in zip(outputs, shards(dense), shards(bound), strict=True):
        assert np.all(np.abs(output["y"] - expected) <= allowed)
