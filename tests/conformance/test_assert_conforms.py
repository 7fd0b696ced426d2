"""`assert_conforms` as a user meets it."""

import re
import warnings

import numpy as np
import pytest

import moespec
from moespec.conformance import assert_conforms
from moespec.conformance.judge import ConformanceWarning
from support.calls import make_call


def experts(dtype="bfloat16", **keywords):
    (inputs,), attrs = make_call("Experts", dtype, **keywords)
    return inputs, attrs, moespec.reference("Experts", inputs, attrs)


def test_ordinary_data_passes_without_a_warning():
    inputs, _, outputs = experts()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert assert_conforms("Experts", inputs | {"b1": None}, None, outputs).variance_ratio < 1


def test_a_failure_names_the_element_and_the_rule():
    inputs, attrs, outputs = experts()
    outputs["out"][3, 5] = 100
    message = r"conform:\n  out\[3, 5\]: expected \S+, got 100, bound \S+\. Rule 'hard bound': 1 of"
    with pytest.raises(AssertionError, match=message):
        assert_conforms("Experts", inputs, attrs, outputs)


def test_a_failure_on_several_ranks_names_the_rank():
    op = "BatchMatMulReduceScatterAlltoAll"
    ranks, attrs = make_call(op, "float16")
    outputs = moespec.reference(op, ranks, attrs)
    assert_conforms(op, ranks, attrs, outputs)
    with pytest.raises(AssertionError, match="rank 2, y"):
        assert_conforms(op, ranks, attrs, [*outputs[:2], outputs[3], outputs[3]])
    with pytest.raises(AssertionError, match="outputs of 4 ranks, got 1"):
        assert_conforms(op, ranks, attrs, outputs[0])


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"T": 1, "H": 4, "I": 4}, "too small"),
        ({"x": "constant", "w": "constant"}, "too degenerate"),
        ({"dtype": "float16", "x": "faint"}, "zeros might pass"),
        ({"T": 0}, "no specified element"),
    ],
)
def test_data_that_no_test_can_grip_is_reported(keywords, words):
    with pytest.warns(ConformanceWarning, match=words):
        assert_conforms("Experts", *experts(**keywords))


def test_all_zero_data_is_reported():
    inputs, attrs, outputs = experts()
    inputs["x"][:], outputs["out"][:] = 0, 0
    with pytest.warns(ConformanceWarning, match="too small or repetitive"):
        assert_conforms("Experts", inputs, attrs, outputs)


def test_degenerate_data_still_gets_the_hard_bound():
    inputs, attrs, outputs = experts(x="constant", w="constant")
    with pytest.raises(AssertionError, match="hard bound"):
        assert_conforms("Experts", inputs, attrs, {"out": outputs["out"] + outputs["out"]})


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda out: out, "expected a dict with out, got ndarray"),
        (lambda out: None, "got NoneType"),
        (lambda out: {}, "the output is missing"),
        (lambda out: {"out": out, "extra": out}, "only outputs are out"),
        (lambda out: {"out": out.tolist()}, "expected a NumPy array, got list"),
        (lambda out: {"out": out.astype(np.float32)}, "expected bfloat16[32, 64], got float32[32, 64]"),
        (lambda out: {"out": out.T}, "got bfloat16[64, 32]"),
    ],
)
def test_malformed_outputs_fail_plainly(spoil, words):
    inputs, attrs, outputs = experts()
    with pytest.raises(AssertionError, match=re.escape(words)):
        assert_conforms("Experts", inputs, attrs, spoil(outputs["out"]))


def test_the_callers_own_mistakes_are_not_assertion_errors():
    inputs, attrs, outputs = experts()
    with pytest.raises(moespec.ConstraintError, match="ids"):
        assert_conforms("Experts", inputs | {"ids": inputs["ids"] + 9}, attrs, outputs)
    with pytest.raises(ValueError, match="no option is called 'fp8'"):
        assert_conforms("Experts", inputs, attrs, outputs, options=["fp8"])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_eager_torch_code_conforms_on_its_own_tensors(dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x, w1, w2 = (
        torch.randn(shape).to(getattr(torch, dtype)) for shape in ((40, 64), (4, 96, 64), (4, 48, 64))
    )
    w1, w2 = (w1 / 8).requires_grad_(), (w2 / 7).transpose(1, 2)
    weights, ids = torch.randn(40, 4).softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for expert in range(4):
        token, slot = torch.where(ids == expert)
        gate, up = (x[token] @ w1[expert].T).chunk(2, dim=-1)
        y = (torch.nn.functional.silu(gate) * up) @ w2[expert].T
        out = out.index_add(0, token, y * weights[token, slot, None].to(x.dtype))
    inputs = {"x": x, "ids": ids, "weights": weights.to(x.dtype), "w1": w1, "w2": w2}
    assert_conforms("Experts", inputs, {}, {"out": out})
    with pytest.raises(AssertionError):
        assert_conforms("Experts", inputs, {}, {"out": out * 1.01})


class Foreign:
    """As a JAX array is: no NumPy array, but one that NumPy can read."""

    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array


def test_arrays_of_another_library_and_ids_of_another_width_are_taken_as_they_come():
    inputs, attrs = {"logits": experts()[0]["x"]}, {"k": 3}
    ids, weights = moespec.reference("TopKRouter", inputs, attrs).values()
    inputs = {name: Foreign(array) for name, array in inputs.items()}
    assert_conforms("TopKRouter", inputs, attrs, {"ids": Foreign(ids.astype(np.int64)), "weights": weights})
    with pytest.raises(AssertionError, match="got int64"):
        assert_conforms("TopKRouter", inputs, attrs, {"ids": ids + np.int64(2**32), "weights": weights})


def test_codes_and_scales_are_taken_in_torchs_own_types():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    rows, codes = torch.randn(40, 64), torch.randn(1, 48, 64).to(torch.float8_e4m3fn)
    scales = torch.full((1, 48, 1), 0.25).to(torch.float8_e8m0fnu)
    inputs = {
        "rows": rows,
        "weights": codes,
        "scales": scales,
        "counts": torch.tensor([40], dtype=torch.int32),
    }
    attrs, out = {"bits": 8, "weight_type": "e4m3"}, rows @ codes[0].float().T / 4
    assert_conforms("QuantizedRaggedMatMul", inputs, attrs, {"out": out})
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms("QuantizedRaggedMatMul", inputs, attrs, {"out": out * 2})
