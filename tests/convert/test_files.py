"""`moespec convert` on folders and files: what it writes, and what it never does."""

import errno
import fcntl
import json
import os
import shutil
from pathlib import Path

import onnx
import pytest

import moespec
from moespec.cli.main import main
from support.contrib import feeds_for, layer, model_of, save

CONFIG = {"model": {"decoder": {"filename": "model.onnx", "session_options": {"provider_options": []}}}}


@pytest.fixture
def convert(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["moespec", "convert", "--threads", "1", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return call


@pytest.fixture
def old(tmp_path):
    folder = save(model_of(layer()), tmp_path / "old" / "model.onnx").parent
    (folder / "genai_config.json").write_text(json.dumps(CONFIG), "utf-8-sig")
    (folder / "templates").mkdir()
    (folder / "templates" / "chat.jinja").write_text("{{ messages }}")
    return folder


@pytest.fixture
def refused(convert, tmp_path):
    def call(words, *arguments):
        before = contents(tmp_path)
        code, message = convert(*arguments)
        assert (code, contents(tmp_path)) == (2, before)
        assert words in message

    return call


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def assert_runs(path):
    assert moespec.run(moespec.session(path), feeds_for(model_of(layer())))["layer.out"].any()


def configure(folder, **options):
    decoder = CONFIG["model"]["decoder"] | {"session_options": options}
    (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": decoder}}))


def test_a_folder_keeps_its_files_and_gains_the_library(old, convert, tmp_path):
    (old / "libmoespec.so").write_text("a stranger's")
    (old / ".git").mkdir()
    before, new = contents(old), tmp_path / "deep" / "new"
    code, message = convert(old, new)
    assert code == 0
    assert "Converted 1 of 1 nodes" in message
    assert message.count("times the speed") == 2
    assert contents(old) == before
    changed = {name for name, data in before.items() if contents(new).get(name, 0) != data}
    assert changed == {"model.onnx", "genai_config.json", "libmoespec.so", ".git"}
    assert contents(new).keys() == before.keys() - {".git"}
    assert (new / "libmoespec.so").read_bytes() == Path(moespec.library_path()).read_bytes()
    options = json.loads((new / "genai_config.json").read_text())["model"]["decoder"]["session_options"]
    assert options == {"provider_options": [], "custom_ops_library": "libmoespec.so"}
    assert_runs(new / "model.onnx")


def test_every_model_that_the_configuration_names(old, tmp_path):
    save(model_of(layer()), old / "draft" / "mtp.onnx")
    parts = CONFIG["model"] | {"mtp": {"filename": "./draft/mtp.onnx", "session_options": {}}}
    (old / "genai_config.json").write_text(json.dumps({"model": parts}))
    report = moespec.convert(old, new := tmp_path / "new", threads=1)
    assert report.converted == ["draft/mtp.onnx: layer", "model.onnx: layer"]
    assert (new / "genai_config.json").read_text().count("libmoespec.so") == 2
    assert_runs(new / "draft" / "mtp.onnx")


def test_a_file_shares_its_weights_or_takes_them_along(old, convert, tmp_path):
    assert convert(old / "model.onnx", old / "ours.onnx")[0] == 0
    assert convert(old / "model.onnx", tmp_path / "ours.onnx")[0] == 0
    assert not (old / "ours.onnx.data").exists()
    assert_runs(old / "ours.onnx")
    shutil.rmtree(old)
    assert_runs(tmp_path / "ours.onnx")


def test_a_download_cache_becomes_real_files(old, convert, tmp_path):
    snapshot, blobs = (tmp_path / "models--a--b" / name for name in ("snapshots/0123", "blobs"))
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, path in enumerate(path for path in old.iterdir() if path.is_file()):
        (snapshot / path.name).symlink_to(path.rename(blobs / str(number)))
    new = tmp_path / "new"
    assert convert(snapshot, new)[0] == 0
    assert not any(path.is_symlink() for path in new.iterdir())
    assert_runs(new / "model.onnx")


def test_files_are_replaced_only_on_request_and_only_by_name(old, convert, refused, tmp_path):
    (new := tmp_path / "new").mkdir()
    (new / "notes.txt").write_text("mine")
    (new / "model.onnx.data").symlink_to(new / "notes.txt")
    refused("model.onnx.data exists: pass --overwrite", old, new)
    assert convert(old, new, "--overwrite")[0] == 0
    assert (new / "notes.txt").read_text() == "mine"
    assert_runs(new / "model.onnx")


def test_the_input_is_never_changed(old, refused, tmp_path):
    (tmp_path / "alias").symlink_to(old)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "templates").symlink_to(old / "templates")
    refused("the model itself", old, tmp_path / "alias", "--overwrite")
    refused("the model itself", old / "model.onnx", old / "model.onnx", "--overwrite")
    refused("holds weights", old / "model.onnx", old / "model.onnx.data", "--overwrite")
    refused("outside it", old, old / "new")
    refused("symbolic link", old, tmp_path / "linked", "--overwrite")
    (links := tmp_path / "links").mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        (links / name).symlink_to(old / name)
    refused("belongs to", links, old, "--overwrite")


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def inflate(folder):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    model.graph.initializer[0].dims[0] = 2**40
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def crowd(folder):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    model.graph.node.extend([onnx.NodeProto(op_type="MoE", domain="com.microsoft")] * 4096)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


FAULTS = {
    "more than 4,096 MoE and QMoE nodes": crowd,
    "nested more than 32 deep": lambda old: old.joinpath(*"a" * 33).mkdir(parents=True),
    "more than its limit": lambda old: os.truncate(old / "genai_config.json", 2**20 + 1),
    "is cut short": lambda old: cut_short(old / "model.onnx"),
    "may be cut short": lambda old: cut_short(old / "model.onnx.data"),
    "which is missing": lambda old: (old / "model.onnx.data").unlink(),
    "is damaged": inflate,
    "is not JSON": lambda old: cut_short(old / "genai_config.json"),
    "no model.decoder": lambda old: (old / "genai_config.json").write_text("{}"),
    "cannot read": lambda old: configure(old, provider_options="cpu"),
    "runs model.onnx on cuda": lambda old: configure(old, provider_options=[{"cuda": {}}]),
    "takes only one": lambda old: configure(old, custom_ops_library="other.so"),
    "outside the model's folder": lambda old: (old / "link").symlink_to(old.parent / "private"),
    "not a regular file": lambda old: os.mkfifo(old / "pipe"),
    "model.onnx is missing": lambda old: (old / "model.onnx").unlink(),
    "holds no .onnx file": lambda old: [
        (old / name).unlink() for name in ("model.onnx", "genai_config.json")
    ],
    "has no com.microsoft MoE": lambda old: onnx.save(model_of(), old / "model.onnx"),
    "does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("words", FAULTS)
def test_bad_input_is_refused_and_nothing_is_written(words, old, refused, tmp_path):
    (tmp_path / "private").write_text("not the model's")
    FAULTS[words](old)
    refused(words, old, tmp_path / "deep" / "new")


def test_an_oversized_model_is_refused_unread(old, convert, tmp_path):
    os.truncate(old / "model.onnx", 3 << 30)
    code, message = convert(old, tmp_path / "new")
    assert (code, "less than 2 GiB" in message) == (2, True)


def test_a_full_disk(old, convert, refused, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    convert(old, new := tmp_path / "new")
    monkeypatch.setattr("moespec.files.append_file", fill_the_disk)
    refused("No space left", old, new, "--overwrite")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    refused("MB free", old, tmp_path / "other")
    refused("MB free", old / "model.onnx", tmp_path / "other.onnx")


def test_another_run_is_refused_and_a_killed_one_is_cleared_away(old, convert, refused, tmp_path):
    (stage := tmp_path / "new" / ".unfinished-x").mkdir(parents=True)
    fcntl.flock(descriptor := os.open(stage.parent, os.O_RDONLY), fcntl.LOCK_EX)
    refused("another run", old, stage.parent)
    os.close(descriptor)
    assert convert(old, stage.parent)[0] == 0
    assert not stage.exists()
