"""split_layer."""

import numpy as np
import pytest

import moespec
from moespec.distributed import split_layer
from support.binding import experts_call


@pytest.mark.parametrize("gating", ["concat", "interleaved"])
def test_the_shards_of_a_gated_layer_sum_to_the_whole(gating):
    inputs = experts_call() | {"b1": np.random.default_rng(1).normal(size=(4, 32)).astype(np.float32)}
    total = 0
    for rank in range(8):
        shard = split_layer(inputs["w1"], inputs["w2"], inputs["b1"], rank=rank, ep=2, tp=4, gating=gating)
        own = inputs | {"w1": shard.w1, "w2": shard.w2, "b1": shard.b1}
        attrs = {"gating": gating, "expert_start": shard.experts.start, "num_experts": 4}
        total += moespec.reference("Experts", own, attrs)["out"]
    np.testing.assert_allclose(
        total, moespec.reference("Experts", inputs, {"gating": gating})["out"], atol=1e-5
    )


def test_only_the_ranks_own_part_is_read():
    class Lazy:
        def __init__(self, array):
            self.array, self.shape, self.elements_read = array, array.shape, 0

        def __getitem__(self, index):
            self.elements_read += self.array[index].size
            return self.array[index]

    inputs = experts_call()
    w1, w2 = Lazy(inputs["w1"]), Lazy(inputs["w2"])
    assert split_layer(w1, w2, rank=3, ep=2, tp=2).experts == range(2, 4)
    assert (w1.elements_read, w2.elements_read) == (w1.array.size // 4, w2.array.size // 4)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"ep": 3}, "4 experts do not divide among 3 ranks"),
        ({"tp": 3}, "16 inner columns do not divide"),
        ({"rank": 2}, "has no rank 2"),
        ({"gating": "none"}, r"w1 has shape \[4, 32, 24\].* needs \[4, 16, 24\]"),
        ({"gating": "glu"}, "gating must be"),
        ({"shard_type": 2}, "shard_type must be"),
    ],
)
def test_an_impossible_split_is_explained(arguments, words):
    inputs = experts_call()
    with pytest.raises(moespec.MoespecError, match=words):
        split_layer(inputs["w1"], inputs["w2"], **{"rank": 0, "ep": 2} | arguments)
