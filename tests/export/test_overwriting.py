"""An export replaces an earlier one whole, and nothing else."""

import dataclasses
import errno
import shutil

import pytest

import moespec
from moespec.runtime.folder import read_manifest, write_manifest
from moespec.runtime.integrity import digest
from support.pages import ROOT

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from moespec.exporter import pipeline, staging

TEMPLATE = "additional_chat_templates/rag.jinja"


def contents(folder):
    return {name: (folder / name).read_bytes() for name in staging.file_names(folder)}


def add(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("mine")


def replace_by_two_files(folder):
    with staging.staged(folder, overwrite=True) as stage:
        for name in ("model.onnx", "moespec.json"):
            (stage / name).write_text("new")
    return {"model.onnx": b"new", "moespec.json": b"new"}


def assert_refused_and_unchanged(checkpoint, folder, match, overwrite=True):
    before = contents(folder)
    with pytest.raises(moespec.MoespecError, match=match):
        moespec.export(checkpoint, folder, overwrite=overwrite)
    assert contents(folder) == before


def test_an_export_is_not_overwritten_unasked(checkpoint, exported):
    assert_refused_and_unchanged(checkpoint, exported, "pass --overwrite", overwrite=False)
    assert_refused_and_unchanged(checkpoint, checkpoint, "the checkpoint itself")


@pytest.mark.parametrize("overwrite", [True, False])
def test_another_checkpoint_is_never_overwritten(checkpoint, tmp_path, overwrite):
    other = shutil.copytree(checkpoint, tmp_path / "other")
    assert_refused_and_unchanged(checkpoint, other, "config.json is not part of an export", overwrite)


@pytest.mark.parametrize("name", ["model.onnx", "tokenizer.json", "chat_template.jinja", TEMPLATE])
def test_a_file_that_would_pass_for_the_exports_own_is_in_the_way(checkpoint, tmp_path, name):
    add(tmp_path, name)
    assert_refused_and_unchanged(checkpoint, tmp_path, f"{name} is not part of an export")


def test_a_checkpoint_saved_over_an_export_is_not_overwritten(checkpoint, copy):
    shutil.copytree(checkpoint, copy, dirs_exist_ok=True)
    assert_refused_and_unchanged(checkpoint, copy, "model.safetensors is not part of an export")


def test_a_graph_that_shares_the_old_weights_is_not_left_with_new_ones(checkpoint, copy, command):
    command("lower", copy, copy / "plain.onnx")
    assert_refused_and_unchanged(checkpoint, copy, "plain.onnx reads model.onnx.data")


def test_overwriting_removes_all_of_the_earlier_export_and_nothing_else(copy):
    add(copy, TEMPLATE)
    digests = {name: digest(copy / name) for name in staging.file_names(copy) if name != "moespec.json"}
    write_manifest(copy, dataclasses.replace(read_manifest(copy), files=list(digests), digests=digests))
    add(copy, "notes.txt")
    assert replace_by_two_files(copy) | {"notes.txt": b"mine"} == contents(copy)


def test_an_export_of_format_1_is_replaced_whole(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "frozen" / "exports" / "0.1.0.zip", tmp_path)
    add(folder := tmp_path / "bfloat16-no-fuse", TEMPLATE)
    assert replace_by_two_files(folder) == contents(folder)


def test_a_readme_that_was_edited_is_kept(copy):
    assert not staging.has_foreign_readme(copy)
    add(copy, "README.md")
    assert staging.has_foreign_readme(copy)
    assert replace_by_two_files(copy) | {"README.md": b"mine"} == contents(copy)


def test_a_manifest_cannot_delete_through_a_link(checkpoint, copy, edit, tmp_path):
    add(tmp_path, "elsewhere/precious")
    (copy / "link").symlink_to(tmp_path / "elsewhere")
    edit(copy / "moespec.json", files=[*read_manifest(copy).files, "link/precious"])
    assert_refused_and_unchanged(checkpoint, copy, "symbolic link")
    assert (tmp_path / "elsewhere" / "precious").exists()


def test_a_full_disk_leaves_the_earlier_export_whole(checkpoint, copy, tmp_path, monkeypatch):
    def fill_the_disk(model, stage, *_):
        (stage / "model.onnx.data").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pipeline, "_write_graph", fill_the_disk)
    assert_refused_and_unchanged(checkpoint, copy, "cannot write .*No space left")
    assert_refused_and_unchanged(checkpoint, tmp_path / "new" / "out", "No space left")
    assert not (tmp_path / "new").exists()


def test_what_a_killed_export_left_is_removed_but_not_a_running_one(checkpoint, tmp_path):
    (tmp_path / ".unfinished-killed").mkdir()
    with staging.staged(tmp_path, overwrite=False) as stage:
        with pytest.raises(moespec.MoespecError, match="another run of moespec is writing"):
            moespec.export(checkpoint, tmp_path)
        assert list(tmp_path.iterdir()) == [stage]
        for name in ("model.onnx", "moespec.json"):
            (stage / name).touch()
