"""What the suite cannot see of the kernel of ExpertParallelExperts: its bits, its traffic and its rounds."""

import numpy as np
import pytest

from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.tensors import BFLOAT16
from support.binding import experts_call, run_kernel
from support.quantized import FORMATS, quantized_layer
from support.ranks import HEADER_BYTES, OPENING_BYTES, Grid, dealt

OP = "ExpertParallelExperts"
FP8_SCHEMES = ["fp8_token", "fp8_block", "fp8_block_pow2"]


def joined(outputs):
    assert not [each for each in outputs if isinstance(each, Exception)]
    return np.concatenate([each["out"] for each in outputs])


@pytest.mark.parametrize(
    ("name", "scheme", "on_input"),
    [
        *((name, "none", 0) for name in FORMATS),
        *(("fp8_block", scheme, on_input) for scheme in FP8_SCHEMES for on_input in (0, 1)),
        ("nvfp4", "nvfp4", 0),
    ],
)
def test_experts_on_another_rank_give_the_bits_that_they_give_at_home(name, scheme, on_input):
    layer, attrs = quantized_layer(name, scheme, "bfloat16", 9, 160, 32, 3, weight_on_input=on_input)
    inputs = [each | {"placement": np.ones(3, np.int32)} for each in dealt(layer, [1, 1, 1], [9, 0])]
    with Grid(2) as grid:
        out = joined(grid.run(OP, inputs, attrs | {"num_experts": 3}))
    assert out.tobytes() == run_kernel("QuantizedExperts", layer, attrs)["out"].tobytes()


@pytest.mark.parametrize("scheme", FP8_SCHEMES)
def test_every_level_and_every_tie_of_fp8_arrives_as_the_scheme_rounds_it(scheme):
    positive = np.arange(0x43E1, dtype=np.uint16).view(BFLOAT16)[0x3800:]  # From far below the levels to 448.
    x = np.resize(positive.astype(np.float32), (24, 131))
    x[:, [0, 128]] = 448  # The scale is 1, so that ties are exact.
    x = np.concatenate([x, -x, np.zeros((1, 131), np.float32)])
    # relu(x) - relu(-x)
    both = np.concatenate([np.eye(131), -np.eye(131)]).astype(np.float32)
    slots = {"ids": np.zeros((49, 1), np.int32), "weights": np.ones((49, 1), np.float32)}
    inputs = {"x": x, "w1": both[None], "w2": both.T[None].copy()} | slots
    out = run_kernel(OP, inputs, {"gating": "none", "activation": "relu", "transport_scheme": scheme})["out"]
    np.testing.assert_array_equal(out, SCHEMES[scheme].coarsened(x.astype(np.float64)))
    assert len(np.unique(out)) == 253


def test_sums_of_ranks_are_added_in_their_order_whatever_the_threads():
    layer = experts_call(tokens=700, width=200, experts=7, k=4)
    expected = np.zeros_like(layer["x"])
    for start, end in ((0, 3), (3, 5), (5, 7)):
        share = layer | {name: layer[name][start:end] for name in ("w1", "w2")}
        expected += run_kernel("Experts", share, {"num_experts": 7, "expert_start": start})["out"]
    inputs = dealt(layer, [0, 0, 0, 1, 1, 2, 2], [500, 0, 200])
    with Grid(3) as grid:
        for threads in (1, 3):
            out = joined(grid.run(OP, inputs, {"num_experts": 7}, threads=threads))
            assert out.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("ranks", "tokens", "width", "scheme", "collectives"),
    [
        (2, 1, 1024, "none", 2),
        (8, 1, 7168, "fp8_block", 2),
        (9, 1, 64, "none", 3),
        (2, 8, 1024, "none", 3),
        (2, 64, 1024, "none", 5),
    ],
)
def test_few_tokens_take_few_collectives(ranks, tokens, width, scheme, collectives):
    layer = experts_call(tokens=tokens, width=width, inner=1, experts=ranks, k=8)
    with Grid(ranks) as grid:
        joined(
            grid.run(
                OP, dealt(layer, range(ranks), [tokens] + [0] * (ranks - 1)), {"transport_scheme": scheme}
            )
        )
        assert [len(engine.received) for engine in grid.ep_engines] == [collectives] * ranks


@pytest.mark.parametrize(("scheme", "row_bytes"), [("none", 2048), ("fp8_block", 1024 + 4 * 8)])
def test_a_token_goes_once_and_only_where_it_is_needed_and_one_sum_returns(scheme, row_bytes):
    layer = experts_call(tokens=10, width=1024, inner=2, experts=6, k=3, dtype=np.float16)
    layer["ids"][:] = [2, 3, 0]
    with Grid(3) as grid:
        joined(grid.run(OP, dealt(layer, [0, 0, 1, 1, 2, 2], [10, 0, 0]), {"transport_scheme": scheme}))
        sent = [group.bytes_sent - 2 * (OPENING_BYTES + 2 * HEADER_BYTES) for group in grid.ep_groups]
    assert sent == [10 * (row_bytes + 3 * 8), 10 * 4 * 1024, 0]


def test_a_hot_expert_gets_its_tokens_in_rounds():
    # A token and its reply take 96 KiB, so a parcel is full at 170 tokens.
    layer = experts_call(tokens=1, width=2**14, inner=1, experts=8, k=1, dtype=np.float16)
    layer["x"] = (layer["x"].astype(np.float32) * np.linspace(-1, 1, 220, dtype=np.float32)[:, None]).astype(
        np.float16
    )
    layer |= {"ids": np.ones((220, 1), np.int32), "weights": np.ones((220, 1), np.float32)}
    layer["ids"][::50] = 5
    with Grid(8) as grid:
        out = joined(grid.run(OP, dealt(layer, range(8), [10, 0, 0, 210, 0, 0, 0, 0]), {}))
        arrivals = [size // (2**15 + 8) for size in grid.ep_engines[1].received if size > 2**20]
    assert arrivals == [9 + 170, 36]
    # An expert's few and many rows take different kernels.
    np.testing.assert_allclose(out, run_kernel("Experts", layer)["out"], rtol=2e-3, atol=1e-3)
