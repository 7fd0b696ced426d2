import numpy as np
import pytest

import moespec
from moespec.spec.constraints import world_size
from moespec.spec.counterexamples import example
from moespec.spec.registry import operators

GRID = {"group_ep": "ep", "group_tp": "tp", "ep_world_size": 4, "tp_world_size": 2}


@pytest.mark.parametrize("op", operators(), ids=lambda op: op.name)
def test_agrees_with_the_reference_whichever_size_is_unknown(op):
    inputs, attrs = example(
        op.name, op.dtypes[-1], attrs={"use_pad": 1} if "use_pad" in op.attributes else {}
    )
    golden = moespec.reference(op.name, [inputs] * world_size(op.name, attrs), attrs)[0]
    types = {name: (array.dtype.name, array.shape) for name, array in inputs.items()}
    assert moespec.infer(op.name, types, attrs) == {n: (a.dtype.name, a.shape) for n, a in golden.items()}

    for name, (dtype, shape) in types.items():
        for hidden in [None, *((*shape[:axis], None, *shape[axis + 1 :]) for axis in range(len(shape)))]:
            for output, (_, dims) in moespec.infer(op.name, types | {name: (dtype, hidden)}, attrs).items():
                assert all(dim in (None, size) for dim, size in zip(dims, golden[output].shape, strict=True))


def test_a_size_comes_from_whichever_input_knows_it():
    types = {"x": (np.float16, [None, 8]), "ids": ("int32", (5, 2))}
    assert moespec.infer("Dispatch", types, {"num_experts": 3})["rows"] == ("float16", (10, 8))


def test_a_named_size_is_kept():
    outputs = moespec.infer("TopKRouter", {"logits": ("bfloat16", ("tokens", None))}, {"k": 2})
    assert outputs == {"ids": ("int32", ("tokens", 2)), "weights": ("float32", ("tokens", 2))}


def test_rows_without_padding_depend_on_the_data():
    inputs, attrs = example("GateDispatchPartial")
    types = {name: (array.dtype, array.shape) for name, array in inputs.items()}
    assert moespec.infer("GateDispatchPartial", types, attrs)["y"] == ("float32", (None, 4))


def test_optional_outputs_follow_their_flags():
    types = {"x": ("float16", (8, None, 16)), "weight": ("float16", (None, 6, 32))}
    attrs = GRID | {"transpose_weight": 1, "act_type": 2, "output_y3_flag": 1}
    outputs = moespec.infer("AlltoAllAllGatherBatchMatMul", types, attrs)
    assert outputs == {"y1": ("float16", (2, None, 6)), "y3": ("float16", (2, None, 6))}


@pytest.mark.parametrize(
    ("x", "weight", "words"),
    [
        ((None, 1, 16), (33, 32, 6), "1 to 32 experts"),
        ((None, 1, None), (None, 65536, 6), "hidden width"),
        ((None, 0, None), (None, None, None), "a row for each expert"),
        ((None, -1, None), (None, None, None), "x has shape"),
        ((None, None), None, "x has shape"),
    ],
)
def test_an_unknown_size_skips_only_the_constraints_that_need_it(x, weight, words):
    with pytest.raises(moespec.ConstraintError, match=words):
        moespec.infer(
            "AlltoAllAllGatherBatchMatMul", {"x": ("float16", x), "weight": ("float16", weight)}, GRID
        )


@pytest.mark.parametrize(
    "entry", [(3, 4), "float32", ("float32", 3), ("float32", (1.5, 2)), (object(), (1, 2))]
)
def test_a_malformed_type_is_refused(entry):
    with pytest.raises(moespec.ConstraintError, match=r"a pair \(dtype, shape\)"):
        moespec.infer("TopKRouter", {"logits": entry}, {"k": 1})
