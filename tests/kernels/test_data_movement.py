"""The routers, the dispatches and Combine, at sizes where they use several threads and each path."""

import numpy as np
import pytest

from moespec.conformance import assert_conforms
from moespec.spec.tensors import BFLOAT16
from support.binding import run_kernel


def check(op, inputs, attrs):
    outputs = run_kernel(op, inputs, attrs, threads=2)
    assert_conforms(op, inputs, attrs, outputs)
    return outputs


@pytest.mark.parametrize("k", [1, 3, 16, 17, 300])
@pytest.mark.parametrize("order", ["random", "rising", "falling", "equal", "one-lane-low"])
def test_the_router_sorts_stably_whatever_the_order(k, order):
    expert = np.arange(300, dtype=np.float32)
    logits = {
        "random": np.random.default_rng(k).integers(-9, 9, (40, 300)).astype(np.float32),
        "rising": expert[None] / 32,
        "falling": -expert[None] / 32,
        "equal": np.where(expert[None] % 2, np.float32(0.0), np.float32(-0.0)),
        "one-lane-low": np.where(expert[None] % k, expert / 32, np.float32(-np.inf if k > 1 else 0)),
    }[order]
    ids = check("TopKRouter", {"logits": logits}, {"k": k})["ids"]
    np.testing.assert_array_equal(ids, np.argsort(-logits, axis=1, kind="stable")[:, :k])


@pytest.mark.filterwarnings("ignore:.*tokens are unspecified")
@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_the_router_picks_distinct_experts_from_any_row(poison, score):
    random = np.random.default_rng(0)
    logits = random.normal(size=(3, 32)).astype(np.float32)
    logits[0], logits[1, ::3] = poison, poison
    attrs = {"k": 6, "score": score, "num_groups": 8, "top_groups": 2, "group_score": "top2_sum"}
    ids = check("TopKRouter", {"logits": logits, "bias": random.random(32, np.float32)}, attrs)["ids"]
    assert all(len(set(row) & set(range(32))) == 6 for row in ids.tolist())


def test_random_routing_keeps_ids_across_blocks():
    random = np.random.default_rng(0)
    inputs = {
        "prob": random.random(20_000).astype(np.float16),
        "topk_value": random.random((20_000, 3)).astype(np.float16),
        "topk_idx": random.integers(-(2**62), 2**62, (20_000, 3)),
    }
    check("RandomRouting", inputs, {})


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_dispatch_then_combine_returns_each_token(dtype):
    random = np.random.default_rng(0)
    x = random.normal(size=(70, 4100)).astype(dtype)
    ids = np.stack([random.integers(0, 5, 70), np.full(70, -1), random.integers(0, 5, 70)], axis=1)
    sorted_rows = check("Dispatch", {"x": x, "ids": ids.astype(np.int32)}, {"num_experts": 5})
    assert not sorted_rows["rows"][140:].any()
    weights = np.full((70, 3), [0.5, np.nan, 0.5], np.float32)
    out = check(
        "Combine", {"rows": sorted_rows["rows"], "weights": weights, "index": sorted_rows["index"]}, {}
    )
    np.testing.assert_array_equal(out["out"], x)


@pytest.mark.parametrize(("use_pad", "reverse"), [(0, 0), (0, 1), (1, 0)])
def test_partial_dispatch_cuts_long_queues(use_pad, reverse):
    random = np.random.default_rng(0)
    inputs = {
        "x": random.normal(size=(500, 300)),
        "combine_weights": random.normal(size=(500, 3)).astype(np.float32),
        "expert_id": random.integers(-1, 8, (500, 3), np.int32),
    }
    attrs = {"k": 3, "capacity": 165, "num_experts": 8, "expert_start_index": 2, "expert_end_index": 7}
    check("GateDispatchPartial", inputs, attrs | {"use_pad": use_pad, "reverse_token_drop": reverse})
