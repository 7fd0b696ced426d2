"""What fuzz/onnx_files.py found, and its neighbours."""

import onnx
import pytest
from onnx import helper

import moespec
from moespec.spec.counterexamples import example
from moespec.spec.onnx.check import check_model
from moespec.spec.onnx.files import load_model, rewrite

each_reader = pytest.mark.parametrize("read", [check_model, moespec.lower, moespec.attach_functions])


def router():
    return moespec.make_model("TopKRouter", *example("TopKRouter"), constants=["bias"])


def nested(levels, calls):
    """Each local function calls the one before it so many times."""
    model = router()
    model.opset_import.add(domain="my", version=1)
    inputs, outputs = ["logits", "bias"], ["ids", "weights"]
    for level in range(levels):
        name = f"F{level}"
        model.functions.append(
            helper.make_function("my", name, inputs, outputs, model.graph.node, model.opset_import)
        )
        del model.graph.node[:]
        for call in range(calls):
            model.graph.node.append(
                helper.make_node(name, inputs, [each + "_" * call for each in outputs], domain="my")
            )
    return model


@each_reader
def test_a_name_that_is_not_utf8(read):
    data = router().SerializeToString().replace(b"logits", b"log\xffts")
    with pytest.raises(moespec.MoespecError, match="is not UTF-8"):
        read(onnx.load_from_string(data))


@each_reader
def test_prose_need_not_be_utf8(read):
    model = router()
    model.doc_string = "cafe"
    assert read(onnx.load_from_string(model.SerializeToString().replace(b"cafe", b"caf\xe9")))


@each_reader
@pytest.mark.parametrize(("levels", "calls", "words"), [(60, 2, "expand to more"), (101, 1, "100 deep")])
def test_calls_that_would_take_too_long(read, levels, calls, words):
    with pytest.raises(moespec.MoespecError, match=words):
        read(nested(levels, calls))


@each_reader
@pytest.mark.parametrize(("field", "words"), [("node", "nodes"), ("value_info", "entries of value_info")])
def test_too_many_entries(read, field, words):
    model = router()
    model.graph.MergeFromString(onnx.GraphProto(**{field: [{}]}).SerializeToString() * (10**6 + 1))
    with pytest.raises(moespec.MoespecError, match=f"more than 1,000,000 {words}"):
        read(model)


@each_reader
def test_a_recursive_function(read):
    model = nested(2, 1)
    model.functions[1].node[0].op_type = "F1"
    with pytest.raises(moespec.MoespecError, match="F1 is recursive"):
        read(model)


def test_a_call_that_does_not_fit_its_function():
    model = nested(1, 1)
    model.graph.node[0].input.append("logits")
    for read in (moespec.lower, check_model):
        with pytest.raises(moespec.MoespecError, match="cannot be inlined"):
            read(model)


def test_a_reference_to_an_attribute_outside_any_function():
    model = router()
    next(each for each in model.graph.node[0].attribute if each.name == "k").ref_attr_name = "k"
    with pytest.raises(moespec.ConstraintError, match=r"TopKRouter\.C2"):
        moespec.lower(model)
    assert [error.constraint for error in check_model(model)[0].errors] == ["TopKRouter.C2"]


@pytest.mark.parametrize(
    ("key", "value"), [("location", "a\0b"), ("location", "loop"), ("offset", "9" * 5000)]
)
def test_external_data_that_cannot_be_found(tmp_path, key, value):
    model = router()
    (tmp_path / "data").write_bytes(bytes(64))
    (tmp_path / "loop").symlink_to("loop")
    [bias] = model.graph.initializer
    bias.data_location = onnx.TensorProto.EXTERNAL
    for entry in ({"location": "data"} | {key: value}).items():
        bias.external_data.add(key=entry[0], value=entry[1])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(moespec.MoespecError, match="tensor 'bias'"):
        rewrite(tmp_path / "model.onnx", tmp_path / "out.onnx", moespec.lower)


def test_a_file_of_weights_is_refused_unread(tmp_path):
    with (tmp_path / "model.onnx.data").open("wb") as sparse:
        sparse.truncate(2**36)
    with pytest.raises(moespec.MoespecError, match="less than 2 GiB"):
        load_model(tmp_path / "model.onnx.data")


def test_a_model_that_was_never_fetched(tmp_path):
    with pytest.raises(moespec.MoespecError, match=r"model\.onnx does not exist"):
        load_model(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 1234\n"
    )
    with pytest.raises(moespec.MoespecError, match="git lfs pull"):
        load_model(tmp_path / "model.onnx")
