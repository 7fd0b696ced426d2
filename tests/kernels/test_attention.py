"""CachedAttention, the operator outside the standard that runs an export's attention."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from support.attention import HIDDEN, INPUTS, assert_right, call, corner_calls, decoded, run, session


@pytest.mark.parametrize(
    "settings", list(corner_calls()), ids=lambda settings: " ".join(map(str, settings.values()))
)
def test_every_feature_at_every_corner(settings):
    inputs, attrs = call(**settings)
    assert_right(inputs, attrs, run(inputs, attrs, threads=3))


@pytest.mark.parametrize(("new", "past"), [(1, 2000), (70, 300)])
def test_threads_and_a_shared_buffer_change_no_bit(new, past):
    inputs, attrs = call(2, new, past, coded=True, spare=new, sinks=True, mask="padding")
    expected = run(inputs, attrs)
    threaded = session(inputs, attrs, threads=4)
    binding, values = threaded.io_binding(), {}
    for name, array in inputs.items():
        values[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array)
        binding.bind_ortvalue_input(name, values[name])
    binding.bind_output("out")
    for kind in ("key", "value"):
        binding.bind_ortvalue_output(f"present_{kind}", values[f"past_{kind}"])
    threaded.run_with_iobinding(binding)
    got = binding.get_outputs()[0].numpy(), inputs["past_key"], inputs["past_value"]
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("new", [1, 40])
def test_it_agrees_with_torch(new):
    torch = pytest.importorskip("torch")
    inputs, attrs = call(2, new, 600, mask="by head")
    out, *cache = map(torch.tensor, run(inputs, attrs))
    query = torch.tensor(inputs["query"]).unflatten(2, (4, 16)).transpose(1, 2)
    mask = torch.tensor(inputs["mask"]) + torch.full((new, 600 + new), -torch.inf).triu(601)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, *cache, mask, scale=attrs["scale"], enable_gqa=True
    )
    torch.testing.assert_close(out, expected.transpose(1, 2).reshape(out.shape))


@pytest.mark.parametrize("coded", [False, True])
@pytest.mark.parametrize(("new", "past"), [(1, 0), (1, 600), (30, 0)])
@pytest.mark.parametrize(
    ("name", "bad"),
    [("query", np.nan), ("key", np.nan), ("value", np.inf), ("mask", np.nan), ("sinks", np.nan)],
)
def test_what_is_not_finite_stays_so(name, bad, new, past, coded):
    inputs, attrs = call(1, new, past, coded=coded, sinks=True)
    inputs[name][(0,) * inputs[name].ndim] = bad
    assert not np.isfinite(run(inputs, attrs)[0][0, 0])


@pytest.mark.parametrize("new", [2, 30])
def test_a_hidden_key_counts_for_nothing_and_a_token_that_sees_none_gives_zero(new):
    inputs, attrs = call(1, new)
    inputs["mask"][..., 0] = HIDDEN
    expected = run(inputs, attrs)[0]
    inputs["key"][0, 0] = np.nan
    np.testing.assert_array_equal(run(inputs, attrs)[0], expected)
    assert not expected[0].any()


@pytest.mark.parametrize("peak", [0, 1e-30, 1, 65520, 3e38])
def test_a_coded_row_has_the_range_of_float32(peak):
    inputs, attrs = call(cache_heads=1, coded=True)
    inputs["value"] = value = np.linspace(-peak, peak / 2, 16).astype(np.float32)[None, None]
    out, _, cache = run(inputs, attrs)
    for got in (out[0, :16], decoded(cache)[0, 0, 0]):
        np.testing.assert_allclose(got, value[0, 0], rtol=0, atol=1.6e-5 * peak)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def both(cache):
    return {"past_key": cache, "past_value": cache}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (both(zeros(2, 2, 70, 16, dtype=np.float16)), "past_key must be float32 or uint8"),
        (both(zeros(2, 70, 16)), "with four axes"),
        ({"past_value": zeros(2, 2, 69, 16)}, "past_value must have the type and shape"),
        (both(zeros(2, 2, 70, 35, dtype=np.uint8)), "even number of bytes"),
        (both(zeros(2, 2, 70, 12)), "multiple of 8"),
        (both(zeros(2, 2, 0, 2**40)), "multiple of 8, from 8 to 65536"),
        (both(zeros(2, 0, 70, 16)), "must divide num_heads"),
        (both(zeros(2**40, 2, 0, 16)), "query must be"),
        (both(zeros(2, 2, 69, 16)), "cache is shorter"),
        ({"query": zeros(2, 3, 63)}, "query must be"),
        ({"query": zeros(7, 64)}, "query must be"),
        ({"key": None, "value": None}, "query must be"),
        ({"value": None}, "key and value must be"),
        ({"key": zeros(2, 3, 32, dtype=np.float64)}, "key and value must be"),
        ({"mask": None}, "mask must be float32"),
        ({"mask": zeros(1, 1, 0, 73)}, "not empty"),
        ({"mask": zeros(1, 2, 3, 73)}, "mask must be .batch or 1"),
        ({"mask": zeros(3, 1, 3, 73)}, "mask must be .batch or 1"),
        ({"mask": zeros(1, 1, 3, 2)}, "mask must be .batch or 1"),
        ({"sinks": zeros(3)}, "sinks must be"),
        ({"rows": None}, "rows must be int64"),
        ({"rows": np.full((2, 3), 7)}, "rows must name"),
        ({"rows": np.full((2, 3), -1)}, "rows must name"),
        ({"sin": zeros(6, 4)}, "cos and sin must be"),
        ({"cos": zeros(7, 9), "sin": zeros(7, 9)}, "cos and sin must be"),
        ({"num_heads": 3}, "must divide num_heads"),
        ({"num_heads": 2**62}, "num_heads must be an integer from 1"),
        ({"window": -1}, "window must be"),
        ({"scale": np.inf}, "scale must be finite"),
        ({"ring": 1, "window": 4}, "a ring must hold"),
        ({"ring": 1, "window": 63} | both(zeros(2, 2, 64, 16)), "a ring must hold"),
    ],
)
def test_a_bad_call_is_refused(changes, words):
    inputs, attrs = call(2, 3, 70, pairs=4)
    attrs |= {name: value for name, value in changes.items() if name in attrs}
    inputs = {
        name: value for name, value in (inputs | changes).items() if name in INPUTS and value is not None
    }
    with pytest.raises(Fail, match=words):
        run(inputs, attrs)
