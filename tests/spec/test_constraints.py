import pickle

import numpy as np
import pytest

import moespec
from moespec.spec.constraints import violations, world_size
from moespec.spec.counterexamples import counterexamples, example
from moespec.spec.registry import operators

each_operator = pytest.mark.parametrize("op", operators(), ids=lambda op: op.name)


def refusal(op, inputs, attrs):
    with pytest.raises(moespec.ConstraintError) as caught:
        moespec.validate(op, inputs, attrs)
    return caught.value


@each_operator
def test_the_example_is_valid_in_every_dtype(op):
    for dtype in op.dtypes:
        inputs, attrs = example(op.name, dtype)
        assert next(iter(inputs.values())).dtype.name == dtype
        assert violations(op.name, [inputs] * world_size(op.name, attrs), attrs) == []


@each_operator
def test_every_constraint_can_be_broken_alone(op):
    found = counterexamples(op.name)
    assert {each.constraint for each in found} == {each.id for each in op.constraints}
    for each in found:
        assert [error.constraint for error in violations(op.name, each.inputs, each.attrs)] == [
            each.constraint
        ]
        with pytest.raises(moespec.ConstraintError, match=f"^{each.constraint}: .+; .+"):
            moespec.reference(op.name, each.inputs, each.attrs)


@pytest.mark.parametrize(
    ("changes", "ending"),
    [
        ({"last": {"ids": 4}}, "got ids[2, 1] = 4, E = 4"),
        ({"attrs": {"activation": "swish"}}, "got activation = 'swish'"),
        ({"attrs": {"alpha": float("nan")}}, "got alpha = nan"),
        ({"attrs": {"alpha": 1e39}}, "got alpha = inf"),
        ({"attrs": {"expert_start": 1.0}}, "got expert_start = 1.0"),
        ({"attrs": {"limit": None}}, "got limit = None"),
        ({"attrs": {"actvation": "relu"}}, "'actvation' is not an attribute"),
        ({"types": {"F": "float64"}}, "got x float64"),
    ],
)
def test_the_message_has_the_offending_values(changes, ending):
    assert str(refusal("Experts", *example("Experts", **changes))).endswith(ending)


def test_a_wrong_shape_is_shown_beside_the_right_one():
    inputs, attrs = example("Experts")
    error = refusal("Experts", inputs | {"w2": inputs["w2"].swapaxes(1, 2)}, attrs)
    assert str(error) == "Experts.C22: w2 has shape [L, H, I]; expected [4, 5, 6], got [4, 6, 5]"
    assert pickle.loads(pickle.dumps(error)).constraint == "Experts.C22"


def test_all_faults_are_listed_and_none_twice():
    inputs, attrs = example("Experts", attrs={"gating": "split"}, last={"ids": 9})
    inputs["weights"] = inputs["weights"].astype(np.float64)
    found = [error.constraint for error in violations("Experts", inputs, attrs)]
    assert found == ["Experts.C3", "Experts.C16", "Experts.C30"]


@pytest.mark.parametrize(
    ("inputs", "attrs", "words"),
    [
        ({"logits": [[1.0, 2.0]]}, {"k": 1}, "logits is a list, not a NumPy array"),
        ({"scores": np.ones((1, 2), np.float32)}, {"k": 1}, "'scores' is not an input, logits is missing"),
        (np.ones((1, 2)), {"k": 1}, "got ndarray"),
        ({}, [1], "got list"),
        ([], {"k": 1}, "runs on one rank"),
    ],
)
def test_arguments_of_the_wrong_kind(inputs, attrs, words):
    error = refusal("TopKRouter", inputs, attrs)
    assert error.constraint == "TopKRouter.C1"
    assert words in str(error)


def test_attributes_may_be_spelled_as_numpy_and_onnx_give_them():
    inputs = {"logits": np.zeros((1, 4), np.float32), "bias": None}
    attrs = {"k": np.int64(2), "normalize": True, "scale": 3, "score": b"sigmoid"}
    assert moespec.reference("TopKRouter", inputs, attrs)["weights"].tolist() == [[1.5, 1.5]]


def test_a_capacity_of_terabytes_is_refused_only_where_it_is_allocated():
    inputs, attrs = example("GateDispatchPartial", attrs={"capacity": 2**62}, last={"expert_id": 1})
    assert moespec.reference("GateDispatchPartial", inputs, attrs)["y"].shape == (1, 4)
    assert "capacity = 4611686018427387904" in str(
        refusal("GateDispatchPartial", inputs, attrs | {"use_pad": 1})
    )


def test_ranks_may_differ_in_tokens_and_mask_only():
    op, group = "DispatchFFNCombine", {"world_size": 2, "group": "ep"}
    first, attrs = example(op, attrs=group)
    second, _ = example(op, sizes={"T": 0})
    del second["x_active_mask"]
    assert violations(op, [first, second], attrs) == []
    assert "x is float32 on rank 0 and float16 on rank 1" in str(
        refusal(op, [first, example(op, "float16")[0]], attrs)
    )
    assert str(refusal(op, [first, example(op, last={"expert_idx": 8})[0]], attrs)).endswith("(rank 1)")
    with pytest.raises(moespec.ConstraintError, match="inputs of 2 ranks, got 1"):
        moespec.reference(op, first, attrs)


def test_a_valid_call_vouches_for_no_other():
    inputs, attrs = example("Experts", attrs={"num_experts": 4})
    for _ in range(2):
        assert violations("Experts", inputs, attrs) == []
        assert refusal("Experts", inputs | {"ids": inputs["ids"] + 4}, attrs).constraint == "Experts.C30"
        assert refusal("Experts", inputs, {"num_experts": 4.0}).constraint == "Experts.C10"
        assert refusal("Experts", inputs, {"num_experts": 3}).constraint == "Experts.C29"
        assert refusal("Experts", inputs | {"w2": inputs["w2"][1:]}, attrs).constraint == "Experts.C22"
        assert refusal("Experts", inputs | {"gamma": [1]}, attrs).constraint == "Experts.C1"


@each_operator
def test_only_a_constraint_on_data_reads_data(op):
    # The others are checked once for each signature.
    conditions = [each.expression for each in op.constraints if each.check == "static"]
    conditions += [each.value for each in op.sizes.values() if each.value]
    conditions += [dim for each in op.inputs.values() for layout in each.layouts for dim in layout.shape]
    assert [str(each) for each in conditions if "all(" in str(each) or "sum(" in str(each)] == []


def test_an_unknown_operator_gets_a_suggestion():
    with pytest.raises(moespec.MoespecError, match="did you mean TopKRouter"):
        moespec.validate("topk_router", {}, {})


@pytest.mark.parametrize("function", [moespec.validate, moespec.reference, moespec.infer, moespec.make_model])
@pytest.mark.parametrize(("inputs", "attrs"), [([1], {}), (None, {}), ({}, [2])])
def test_inputs_and_attributes_are_dicts(function, inputs, attrs):
    with pytest.raises(moespec.ConstraintError, match=r"Combine\.C1: \w+ are a dict by name"):
        function("Combine", inputs, attrs)
