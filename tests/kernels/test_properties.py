"""Laws that hold for any call of the C++ kernels."""

from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moespec.conformance import assert_conforms
from moespec.distributed import split_layer
from moespec.spec.registry import operator, operators
from support.binding import run_kernel
from support.layers import SCHEMES, experts_call, ragged_call, width_for
from support.random_calls import sized_call, valid_calls
from support.ranks import run_on_ranks

# Small calls are too small for the judge's statistics; its bounds still apply.
pytestmark = pytest.mark.filterwarnings("ignore::moespec.conformance.judge.ConformanceWarning")

quick = settings(max_examples=30, derandomize=True, database=None, deadline=None)
randoms = st.integers(0, 2**32).map(np.random.default_rng)
dtypes = st.sampled_from(["float32", "float16", "bfloat16"])
threads = st.integers(1, 3)
PER_TOKEN = ("x", "ids", "weights", "logits", "index", "expert_idx", "probs", "x_active_mask")
PER_EXPERT = ("w1", "w2", "s1", "s2", "b1", "b2", "z1", "z2", "t1", "t2", "a1", "a2", "gamma")
QUANTIZED = [name for name, form in SCHEMES.items() if not isinstance(form, str)]


def choices(op, *names):
    return {name: st.sampled_from(operator(op).attributes[name].schema["enum"]) for name in names}


@st.composite
def layers(draw, ops=("Experts", "QuantizedExperts"), dtype=dtypes, norms=(0.0, 0.0, 0.01)):
    op = draw(st.sampled_from(ops))
    attrs = draw(st.fixed_dictionaries(choices(op, "activation", "gating", "weight_on_input")))
    if op == "QuantizedExperts":
        scheme, widths = draw(st.sampled_from(QUANTIZED)), st.sampled_from([32, 96, 160])
        if not SCHEMES[scheme].activation_bits:
            attrs |= draw(st.fixed_dictionaries(choices(op, "activation_scheme")))
        counts = draw(st.lists(st.integers(1, 12), min_size=2, max_size=4))
        hidden, inner = width_for(scheme, draw(widths)), width_for(scheme, draw(widths))
        return experts_call(scheme, counts, hidden, inner, dtype=draw(dtype), **attrs)
    attrs["norm_epsilon"] = draw(st.sampled_from(norms))
    sizes = {"T": draw(st.integers(1, 50)), "k": draw(st.integers(1, 4)), "L": draw(st.integers(2, 6))}
    sizes |= {"H": draw(st.integers(1, 96)), "N": 4 * draw(st.integers(1, 48))}
    return op, sized_call(draw(randoms), op, sizes, attrs, draw(dtype)), attrs


@st.composite
def calls_on_tokens(draw):
    """A call of any operator that treats each token by itself."""
    op = draw(st.sampled_from(["layer", "TopKRouter", "Combine", "DispatchFFNCombine"]))
    if op == "layer":
        return draw(layers())
    size, k = st.integers(4, 70), draw(st.integers(1, 4))
    sizes = {name: draw(size) for name in ("T", "H", "E", "R")} | {"k": k, "L": 3, "N": 2 * draw(size)}
    attrs = {
        "TopKRouter": {"k": k} | draw(st.fixed_dictionaries(choices("TopKRouter", "score", "normalize"))),
        "Combine": {},
        "DispatchFFNCombine": {"max_output_size": 1000, "transB": draw(st.integers(0, 1))},
    }[op]
    return op, sized_call(draw(randoms), op, sizes, attrs, draw(dtypes)), attrs


def reorder(tensors, names, order):
    return {name: array[order] if name in names else array for name, array in tensors.items()}


@pytest.mark.parametrize("op", [op.name for op in operators()])
@settings(quick, max_examples=2)
@given(random=randoms, threads=threads)
def test_a_kernel_agrees_with_the_reference(op, random, threads):
    for inputs, attrs in islice(valid_calls(random, op, most_elements=30_000), 4):
        assert_conforms(op, inputs, attrs, run_on_ranks(op, inputs, attrs, threads=threads))


@settings(quick, max_examples=60)
@given(calls_on_tokens(), randoms, threads)
def test_shuffled_tokens_give_the_same_bits_shuffled(call, random, threads):
    op, inputs, attrs = call
    order = random.permutation(len(inputs.get("index", next(iter(inputs.values())))))
    shuffled = run_kernel(op, reorder(inputs, PER_TOKEN, order), attrs, threads=threads)
    expected = reorder(run_kernel(op, inputs, attrs), ("out", "ids", "weights"), order)
    assert {name: each.tobytes() for name, each in shuffled.items()} == {
        name: each.tobytes() for name, each in expected.items()
    }


@quick
@given(layers(), randoms)
def test_relabelled_experts_give_a_result_of_the_original_call(call, random):
    op, inputs, attrs = call
    order = random.permutation(len(inputs["w1"]))
    new_label = np.append(np.argsort(order), -1).astype(np.int32)
    relabelled = reorder(inputs, PER_EXPERT, order) | {"ids": new_label[inputs["ids"]]}
    # Not the same bits: a token's slots are summed in the order of the labels.
    assert_conforms(op, inputs, attrs, run_kernel(op, relabelled, attrs))


@quick
@given(layers(), randoms)
def test_a_map_gives_the_bits_of_the_ids_that_it_maps_to(call, random):
    op, inputs, attrs = call
    held = len(inputs["w1"])
    expert_map = random.integers(-1, held, 2 * held, np.int32)
    ids = random.integers(-1, 2 * held, inputs["ids"].shape, np.int32)
    mapped = run_kernel(
        op, inputs | {"ids": ids, "expert_map": expert_map}, attrs | {"num_experts": 2 * held}
    )
    direct = run_kernel(op, inputs | {"ids": np.where(ids < 0, ids, expert_map[ids])}, attrs)
    assert mapped["out"].tobytes() == direct["out"].tobytes()


@quick
@given(
    st.sampled_from(QUANTIZED), st.lists(st.sampled_from([0, 1, 3, 13, 270]), min_size=1, max_size=3), threads
)
def test_padded_rows_give_the_bits_of_packed_ones_whatever_the_padding_holds(scheme, counts, threads):
    op, inputs, attrs = ragged_call(scheme, counts, width_for(scheme, 40), 21, padded=1)
    is_owned = np.arange(inputs["rows"].shape[1]) < inputs["counts"][:, np.newaxis]
    inputs["rows"][~is_owned] = np.nan
    out = run_kernel(op, inputs, attrs, threads=threads)["out"]
    packed = run_kernel(op, inputs | {"rows": inputs["rows"][is_owned]}, attrs | {"padded": 0})["out"]
    assert out[is_owned].tobytes() == packed.tobytes()
    assert not out[~is_owned].any()


@quick
@given(layers(dtype=st.just("float32")), st.data())
def test_runs_of_experts_sum_to_the_whole(call, data):
    op, inputs, attrs = call
    experts = len(inputs["w1"])
    cuts = sorted({0, experts} | data.draw(st.sets(st.integers(1, experts - 1), min_size=1)))
    total = 0
    for start, end in pairwise(cuts):
        shard = reorder(inputs, PER_EXPERT, slice(start, end))
        total += run_kernel(op, shard, attrs | {"expert_start": start, "num_experts": experts})["out"]
    assert_conforms(op, inputs, attrs, {"out": total})


@quick
@given(layers(ops=["Experts"], dtype=st.just("float32"), norms=[0.0]))
def test_halves_of_the_inner_width_sum_to_the_whole(call):
    op, inputs, attrs = call
    del inputs["b2"]
    total = 0
    for rank in range(2):
        own = split_layer(
            inputs["w1"], inputs["w2"], inputs["b1"], rank=rank, ep=1, tp=2, gating=attrs["gating"]
        )
        total += run_kernel(op, inputs | {"w1": own.w1, "w2": own.w2, "b1": own.b1}, attrs)["out"]
    assert_conforms(op, inputs, attrs, {"out": total})
