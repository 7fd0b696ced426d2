"""Damaged files are noticed, and a folder in a download cache is a folder like any other."""

import hashlib

import numpy as np
import onnxruntime
import pytest

from moespec import MoespecError, session
from moespec.generation import Decoder, TextModel
from moespec.runtime import integrity
from moespec.runtime.folder import read_manifest
from moespec.runtime.integrity import digest


def overwrite(path, start, data):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(data)


def test_the_manifest_has_the_digest_of_every_file(exported, command):
    others = [path for path in exported.iterdir() if path.name != "moespec.json"]
    assert {name: (each.size, each.sha256) for name, each in read_manifest(exported).digests.items()} == {
        path.name: (path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest()) for path in others
    }
    assert command("check", exported) == (0, "moespec nodes: 2, problems: 0\n", "")


def test_the_weights_are_spot_checked_once(exported, monkeypatch):
    checked, spot_sha256 = [], integrity.spot_sha256
    monkeypatch.setattr(integrity, "spot_sha256", lambda path: checked.append(path) or spot_sha256(path))
    TextModel(exported).decoder()
    assert checked == [exported / "model.onnx.data"]


def test_weights_that_are_half_zeros_are_refused(copy, command, tmp_path):
    half = (path := copy / "model.onnx.data").stat().st_size // 2
    overwrite(path, half, bytes(half))
    with pytest.raises(MoespecError, match=r"model.onnx.data is damaged"):
        TextModel(copy)
    with pytest.raises(MoespecError, match=r"model.onnx.data is damaged"):
        session(copy / "model.onnx")
    for arguments, expected in ((["check", copy], 1), (["lower", copy, tmp_path / "plain.onnx"], 2)):
        code, out, err = command(*arguments)
        assert code == expected
        assert "model.onnx.data is damaged" in out + err


def test_the_spots_see_any_255th_that_is_lost(tmp_path):
    size, path = 5_000_000, tmp_path / "weights"
    path.write_bytes(b"\1" * size)
    whole = digest(path).spot_sha256
    for start in (0, 1_234_567, size - size // 255):
        overwrite(path, start, bytes(size // 255))
        assert digest(path).spot_sha256 != whole
        overwrite(path, start, b"\1" * (size // 255))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("libmoespec.so", lambda path: overwrite(path, 5000, b"changed"), "is damaged"),
        ("tokenizer.json", lambda path: path.write_text("{}"), "has 2 bytes"),
        ("genai.onnx", lambda path: path.unlink(), "is missing"),
    ],
)
def test_check_names_each_file_that_differs(copy, command, name, damage, words):
    damage(copy / name)
    (copy / "README.md").write_text("A model card")
    code, out, _ = command("check", copy / "model.onnx")
    assert (code, out.splitlines()[1:]) == (1, ["moespec nodes: 2, problems: 1"])
    assert out.startswith(f"{copy / name} {words}")


def in_hub_cache(folder, cache, shared):
    """huggingface_hub's layout. A file of `shared` is in the store that all the cache's models share."""
    snapshot = cache / "models--someone--model" / "snapshots" / ("0" * 40)
    blobs = snapshot.parents[1] / "blobs"
    for path in (snapshot, blobs):
        path.mkdir(parents=True)
    for path in folder.iterdir():
        name = hashlib.sha256(data := path.read_bytes()).hexdigest()
        if path.name in shared:
            (cache / "blobs" / name[:2]).mkdir(parents=True, exist_ok=True)
            (blobs / name).symlink_to(f"../../blobs/{name[:2]}/{name}")
        (blobs / name).write_bytes(data)
        (snapshot / path.name).symlink_to(f"../../blobs/{name}")
    return snapshot


@pytest.mark.parametrize("shared", [[], ["model.onnx.data"], ["model.onnx", "model.onnx.data"]])
def test_an_export_in_the_hubs_cache_is_checked_run_and_lowered(exported, command, tmp_path, shared):
    snapshot, expected = (
        in_hub_cache(exported, tmp_path / "hub", shared),
        TextModel(exported).decoder().step([[5]]),
    )
    assert command("check", snapshot)[0] == 0
    np.testing.assert_array_equal(TextModel(snapshot).decoder().step([[5]]), expected)
    for target in (tmp_path / "plain.onnx", snapshot / "plain.onnx"):
        assert command("lower", snapshot, target)[::2] == (0, "")
        np.testing.assert_allclose(
            Decoder(onnxruntime.InferenceSession(target)).step([[5]]), expected, atol=1e-4
        )


def test_a_link_out_of_the_hubs_cache_is_still_refused(exported, command, tmp_path):
    snapshot = in_hub_cache(exported, tmp_path / "hub", [])
    (snapshot / "model.onnx.data").unlink()
    (snapshot / "model.onnx.data").symlink_to(exported / "model.onnx.data")
    assert "outside the model's folder" in command("lower", snapshot, tmp_path / "plain.onnx")[2]
