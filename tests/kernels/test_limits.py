"""Input just past each limit of docs/limits.md on an operator or a model is refused."""

import math
import mmap

import numpy as np
import pytest

import moespec
from moespec.spec.call import Call, TensorInfo
from moespec.spec.registry import operator
from moespec.spec.tensors import dtype_of
from support.binding import run_kernel

FFN, FIRST, SECOND = "DispatchFFNCombine", "AlltoAllAllGatherBatchMatMul", "BatchMatMulReduceScatterAlltoAll"
PADDED = {"use_pad": 1, "expert_start_index": 0, "expert_end_index": 1}

# The operator, the size or attribute, its last valid value, the step to the next, the constraint
# which that breaks, and other changes to the schema's example.
LIMITS = [
    ("TopKRouter", "E", 2**20, 1, "C15", {}),
    ("TopKRouter", "T", 2**30 - 1, 1, "C15", {"k": 2}),
    ("RandomRouting", "k", 2**20, 1, "C7", {}),
    ("RandomRouting", "T", 2**30 - 1, 1, "C7", {"k": 2}),
    ("GateDispatchPartial", "num_experts", 2**20, 1, "C4", {}),
    ("GateDispatchPartial", "H", 2**24, 1, "C18", {}),
    ("GateDispatchPartial", "T", 2**30 - 1, 1, "C19", {"k": 2}),
    ("GateDispatchPartial", "capacity", 2**31 - 1, 1, "C19", PADDED),
    ("GateDispatchPartial", "capacity", 2**24, 1, "C20", PADDED | {"H": 2**10}),
    ("Dispatch", "num_experts", 2**20, 1, "C2", {}),
    ("Dispatch", "H", 2**24, 1, "C7", {}),
    ("Dispatch", "k", 2**20, 1, "C8", {}),
    ("Dispatch", "T", 2**30 - 1, 1, "C8", {"k": 2}),
    ("Dispatch", "T", 2**14, 1, "C9", {"k": 2**10, "H": 2**10}),
    ("RaggedMatMul", "E", 2**20, 1, "C9", {}),
    ("RaggedMatMul", "R", 2**31 - 1, 1, "C11", {}),
    ("RaggedMatMul", "R", 2**17, 1, "C11", {"N": 2**17}),
    ("RaggedMatMul", "R", 2**21 - 1, 1, "C11", {"padded": 1, "E": 2**10}),
    ("QuantizedRaggedMatMul", "E", 2**20, 1, "C26", {"A": 1}),
    ("QuantizedRaggedMatMul", "R", 2**31 - 1, 1, "C28", {}),
    ("QuantizedRaggedMatMul", "R", 2**17, 1, "C28", {"N": 2**17}),
    ("Combine", "H", 2**24, 1, "C8", {}),
    ("Combine", "k", 2**20, 1, "C9", {}),
    ("Combine", "T", 2**30 - 1, 1, "C9", {"k": 2}),
    ("Combine", "T", 2**17, 1, "C10", {"H": 2**17}),
    ("Experts", "k", 2**20, 1, "C27", {}),
    ("Experts", "T", 2**30 - 1, 1, "C27", {"k": 2}),
    ("Experts", "L", 2**20, 1, "C29", {}),
    ("QuantizedExperts", "k", 2**20, 1, "C31", {}),
    ("QuantizedExperts", "T", 2**30 - 1, 1, "C31", {"k": 2}),
    ("QuantizedExperts", "L", 2**20, 1, "C33", {}),
    ("ExpertChoiceMoE", "E", 2**20, 1, "C11", {}),
    ("ExpertChoiceMoE", "B", 2**27 - 1, 1, "C13", {"S": 16}),
    ("ExpertChoiceMoE", "B", 2**11 - 1, 1, "C13", {"S": 16, "E": 2**20}),
    (FFN, "L", 2**20, 1, "C21", {}),
    (FFN, "k", 2**20, 1, "C22", {}),
    (FFN, "T", 2**29 - 1, 1, "C22", {"k": 2, "world_size": 2, "group": "ep"}),
    (FFN, "H", 2**17, 1, "C24", {}),
    (FFN, "N", 2**18, 2, "C24", {}),
    (FIRST, "E", 64, 2, "C21", {}),
    (FIRST, "E", 512, 32, "C21", {"ep_world_size": 32}),
    (FIRST, "h", 65535, 1, "C22", {"x_shard_type": 1}),
    (FIRST, "m", 65535, 1, "C23", {}),
    (FIRST, "c", 2**17, 1, "C25", {"m": 2**15}),
    (SECOND, "L", 32, 1, "C16", {}),
    (SECOND, "L", 16, 1, "C16", {"ep_world_size": 32, "R": 32}),
    (SECOND, "H", 65534, 2, "C17", {}),
    (SECOND, "m", 65535, 1, "C18", {}),
    (SECOND, "R", 2**18, 2, "C21", {"H": 2**15}),
]


def signature(op, changes):
    schema = operator(op)
    settings = schema.example["sizes"] | schema.example["attrs"] | changes
    attrs = {name: value for name, value in settings.items() if name in schema.attributes}
    dtypes = {
        name: each.dtypes[0]
        for name, each in schema.inputs.items()
        if name not in schema.example.get("absent", ())
    }
    call = Call(schema, {name: TensorInfo(dtype, ()) for name, dtype in dtypes.items()}, attrs, settings)
    return {name: (dtype, call.shape(schema.inputs[name])) for name, dtype in dtypes.items()}, attrs


def zeros(dtype, shape):
    """They take no memory, however many."""
    size = math.prod(shape) * dtype_of(dtype).itemsize
    return np.ndarray(shape, dtype_of(dtype), mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ))


@pytest.mark.parametrize(("op", "name", "last", "step", "constraint", "changes"), LIMITS)
def test_the_first_value_past_a_limit_is_refused(op, name, last, step, constraint, changes):
    moespec.infer(op, *signature(op, changes | {name: last}))
    types, attrs = signature(op, changes | {name: last + step})
    inputs = {key: zeros(*each) for key, each in types.items()}
    for refuse in (moespec.validate, run_kernel):
        with pytest.raises(moespec.ConstraintError) as caught:
            refuse(op, inputs, attrs)
        assert caught.value.constraint == f"{op}.{constraint}"


def test_a_manifest_too_large_to_be_an_exports_is_refused(tmp_path):
    (tmp_path / "moespec.json").write_text(f'{{"files": [{"0," * 2**19}0]}}')
    with pytest.raises(moespec.MoespecError, match=r"moespec\.json .* limit of 1,048,576"):
        moespec.session(tmp_path / "model.onnx")


def test_a_file_too_large_to_be_a_model_is_refused(tmp_path):
    with (tmp_path / "model.onnx.data").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(moespec.MoespecError, match="less than 2 GiB"):
        moespec.session(tmp_path / "model.onnx.data")
