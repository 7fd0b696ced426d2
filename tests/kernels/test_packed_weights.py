"""The packed copy of constant weights: when it is made, and that it changes nothing but the speed."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import moespec
from support.binding import run_kernel
from support.layers import (
    SCHEMES,
    WEIGHT_INPUTS,
    corner_calls,
    experts_call,
    ragged_call,
    wide_call,
    width_for,
)

INTEGER_SCHEMES = [
    name for name, form in SCHEMES.items() if getattr(form, "activation_bits", 0) and "fp8" not in name
]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages a file holds")


def same_bits_when_packed(op, inputs, attrs):
    packed = run_kernel(op, inputs, attrs, threads=3, constants=WEIGHT_INPUTS & inputs.keys())
    return packed["out"].tobytes() == run_kernel(op, inputs, attrs)["out"].tobytes()


@pytest.mark.parametrize("scheme", INTEGER_SCHEMES)
def test_packed_weights_give_the_same_bits(scheme):
    assert same_bits_when_packed(*wide_call(scheme))
    width = width_for(scheme, 70)
    assert same_bits_when_packed(*experts_call(scheme, [1, 2, 4, 5, 14], width, width, gating="interleaved"))


def test_packed_weights_give_the_same_bits_for_every_scale_and_layout():
    for name, call in corner_calls():
        if name.startswith(("codes-", "scales-", "given-int8", "across-int8")):
            assert same_bits_when_packed(*call), name


@pytest.mark.parametrize("scheme", INTEGER_SCHEMES)
def test_a_row_of_codes_has_the_same_bits_beside_any_other_rows(scheme):
    op, inputs, attrs = ragged_call(scheme, [20], width_for(scheme, 1100), 40)
    together = run_kernel(op, inputs, attrs)["out"]
    for rows in (1, 4, 7):
        fewer = run_kernel(op, inputs | {"counts": np.array([rows])}, attrs)["out"]
        assert fewer[:rows].tobytes() == together[:rows].tobytes()


class SavedProduct:
    """A model whose weights lie in a file of their own."""

    def __init__(self, folder, constants=("weights", "scales")):
        op, self.inputs, attrs = ragged_call("int8", [3], 1024, 512)
        self.feeds = {name: array for name, array in self.inputs.items() if name not in constants}
        self.path, self.data = folder / "model.onnx", folder / "weights.bin"
        model = moespec.make_model(op, self.inputs, attrs, constants)
        onnx.save(model, self.path, save_as_external_data=True, location=self.data.name)

    def session(self, setting=None, options=None):
        options = options or onnxruntime.SessionOptions()
        if setting:
            options.add_session_config_entry("moespec.pack_weights", setting)
        return moespec.session(self.path, options, threads=1)

    def still_reads_the_file(self, session):
        before = moespec.run(session, self.feeds)["out"]
        with self.data.open("r+b") as file:
            file.write(bytes(1024))
        return not np.array_equal(moespec.run(session, self.feeds)["out"], before)


@on_linux
@pytest.mark.parametrize(("setting", "is_copied"), [(None, True), ("auto", True), ("never", False)])
def test_mapped_weights_are_copied_unless_the_session_says_never(tmp_path, setting, is_copied):
    saved = SavedProduct(tmp_path)
    assert saved.still_reads_the_file(saved.session(setting)) != is_copied


@on_linux
@pytest.mark.parametrize(("setting", "is_copied"), [(None, False), ("auto", True)])
def test_the_variable_counts_where_the_session_is_silent(tmp_path, monkeypatch, setting, is_copied):
    monkeypatch.setenv("MOESPEC_PACK_WEIGHTS", "never")
    saved = SavedProduct(tmp_path)
    assert saved.still_reads_the_file(saved.session(setting)) != is_copied


def test_weights_are_not_copied_if_their_scales_may_change(tmp_path):
    saved = SavedProduct(tmp_path, constants=["weights"])
    session = saved.session("always")
    first = moespec.run(session, saved.feeds)["out"]
    doubled = moespec.run(session, saved.feeds | {"scales": 2 * saved.feeds["scales"]})["out"]
    assert np.array_equal(doubled, 2 * first)


def test_weights_are_not_copied_if_a_feed_may_override_them():
    op, inputs, attrs = ragged_call("int8", [3], 128, 32)
    model, options = moespec.make_model(op, inputs, attrs), onnxruntime.SessionOptions()
    defaults = {name: inputs.pop(name) for name in ("weights", "scales")}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in defaults.items()
    )
    options.log_severity_level = 3
    options.add_session_config_entry("moespec.pack_weights", "always")
    session = moespec.session(model, options, threads=1)
    for feeds in ({}, {"weights": 255 - defaults["weights"]}, {"scales": 2 * defaults["scales"]}, {}):
        expected = run_kernel(op, inputs | defaults | feeds, attrs)["out"]
        assert np.array_equal(moespec.run(session, inputs | feeds)["out"], expected)


@pytest.mark.parametrize(("setting", "is_copied"), [(None, False), ("always", True)])
def test_weights_that_no_file_holds_are_copied_only_on_request(tmp_path, setting, is_copied):
    saved, options = SavedProduct(tmp_path), onnxruntime.SessionOptions()
    weights = saved.inputs["weights"].copy()
    options.add_initializer("weights", held := onnxruntime.OrtValue.ortvalue_from_numpy(weights))
    session = saved.session(setting, options)
    before = moespec.run(session, saved.feeds)["out"]
    assert np.array_equal(held.numpy(), saved.inputs["weights"])
    weights[0, 0] = 0
    assert np.array_equal(moespec.run(session, saved.feeds)["out"], before) == is_copied


def test_two_shapes_of_the_same_memory_each_get_their_own_copy():
    op, inputs, attrs = experts_call("int8-block32", [1, 1], 64, 32, gating="none")
    for first, second in (("w1", "w2"), ("s1", "s2")):
        inputs[second] = inputs[first].reshape(inputs[second].shape)
    held = {name: onnxruntime.OrtValue.ortvalue_from_numpy(inputs[name]) for name in ("w1", "w2", "s1", "s2")}
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("moespec.pack_weights", "always")
    for name, value in held.items():
        options.add_initializer(name, value)
    session = moespec.session(moespec.make_model(op, inputs, attrs, held), options, threads=1)
    got = moespec.run(session, {name: inputs[name] for name in inputs.keys() - held})
    assert got["out"].tobytes() == run_kernel(op, inputs, attrs)["out"].tobytes()


@on_linux
def test_what_a_program_wrote_over_mapped_weights_is_not_lost(tmp_path):
    saved, options = SavedProduct(tmp_path), onnxruntime.SessionOptions()
    weights = np.memmap(saved.data, mode="c", shape=saved.inputs["weights"].shape)
    weights[0, 100:200] = 7
    options.add_initializer("weights", held := onnxruntime.OrtValue.ortvalue_from_numpy(weights))
    moespec.run(saved.session(options=options), saved.feeds)
    assert (held.numpy()[0, 100:200] == 7).all()


UNDER_A_LIMIT = """
import pathlib, resource, sys
sys.path[:0] = sys.argv[2:]
from test_packed_weights import SavedProduct
saved = SavedProduct(pathlib.Path(sys.argv[1]))
session = saved.session()
used = int(pathlib.Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (64 << 20),) * 2)
print(saved.still_reads_the_file(session))
"""


@on_linux
def test_weights_stay_in_their_file_when_memory_is_short(tmp_path, request):
    folders = request.path.parent, request.path.parent.parent
    result = subprocess.run(
        [sys.executable, "-c", UNDER_A_LIMIT, tmp_path, *folders], capture_output=True, text=True
    )
    assert result.stdout == "True\n", result.stderr


def test_an_unknown_setting_is_refused_by_name(tmp_path):
    with pytest.raises(
        moespec.MoespecError, match=r"^moespec\.pack_weights is 'yes', but must be auto, always or never"
    ):
        SavedProduct(tmp_path).session("yes")


def test_the_data_of_a_call_is_checked_although_its_shapes_are_known():
    op, inputs, attrs = experts_call("int8", [1, 1], 128, 128)
    session = moespec.session(moespec.make_model(op, inputs, attrs), threads=1)
    moespec.run(session, inputs)
    with pytest.raises(moespec.ConstraintError, match="every expert id"):
        moespec.run(session, inputs | {"ids": inputs["ids"] + 1})
