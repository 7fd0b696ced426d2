"""The disk is checked before a download and before an export, and long stages tell how far they are."""

import hashlib
import shutil
from itertools import count
from types import SimpleNamespace

import pytest

import moespec
from moespec import progress

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from huggingface_hub import constants, set_client_factory  # noqa: E402
from huggingface_hub.utils._http import default_client_factory, httpx2  # noqa: E402

from moespec.exporter import meter, pipeline  # noqa: E402
from moespec.exporter.codes import Encoded  # noqa: E402
from moespec.exporter.matrices import Coding, InMemory  # noqa: E402
from moespec.exporter.room import Room  # noqa: E402
from support.reading import opened  # noqa: E402
from support.tiny_models import tiny_model  # noqa: E402

MODEL_ID, COMMIT = "nobody/tiny", "1" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Answers in place of the network. It gives the folder that it serves, and the shards that it sent."""
    folder, sent = tmp_path / "served", []
    tiny_model("mixtral", num_hidden_layers=1).save_pretrained(folder, max_shard_size="120KB")

    def answer(request):
        path, headers = folder / request.url.path.rpartition("/")[2], {"X-Repo-Commit": COMMIT}
        if request.url.path.startswith("/api/"):
            return httpx2.Response(200, json={"id": MODEL_ID, "sha": COMMIT})
        if not path.is_file():
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        data = path.read_bytes()
        if request.method == "GET" and path.suffix == ".safetensors":
            sent.append(path.name)
        return httpx2.Response(200, headers=headers | {"ETag": hashlib.sha1(data).hexdigest()}, content=data)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(answer)))
    yield folder, sent
    set_client_factory(default_client_factory)


def leave_free(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))


def tick(monkeypatch, module, seconds):
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=count(0, seconds).__next__))


def test_a_model_id_is_fetched_once_and_read_as_its_folder_is(hub, monkeypatch):
    (folder, sent), told = hub, []
    tick(monkeypatch, meter, 1)
    fetched, local = opened(MODEL_ID, tell=told.append)[0].matrices, opened(folder)[0].matrices
    assert fetched.keys() == local.keys()
    assert all(fetched[name].read().equal(matrix.read()) for name, matrix in local.items())
    assert (told[0], told[-1]) == ("Downloading: 0.3 MB", "Downloading: 0.3 MB of 0.3 MB, 0 s left")
    opened(MODEL_ID)
    assert sent == sorted(path.name for path in folder.glob("*.safetensors"))


def test_nothing_is_fetched_that_would_not_fit_beside_its_export(hub, tmp_path, monkeypatch):
    leave_free(monkeypatch, 400_000)
    with pytest.raises(moespec.MoespecError, match=r"needs 0.5 MB, .* 0.4 MB free"):
        moespec.export(MODEL_ID, tmp_path / "out")
    assert hub[1] == []


def test_a_shard_that_the_hub_lacks_is_named(hub):
    (path := max(hub[0].glob("*.safetensors"))).unlink()
    with pytest.raises(moespec.MoespecError, match=f"lacks .* such as {path.name}"):
        opened(MODEL_ID)
    assert hub[1] == []


def test_a_full_disk_is_refused_before_tracing(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "trace", lambda *_: pytest.fail("it was traced"))
    leave_free(monkeypatch, 100_000)
    with pytest.raises(moespec.MoespecError, match=r"out needs 0.2 MB, .* has 0.1 MB free"):
        moespec.export(checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_lack_of_memory_is_no_traceback(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "trace", lambda *_: torch.empty(2**60))
    with pytest.raises(moespec.MoespecError, match="the export ran out of memory"):
        moespec.export(checkpoint, tmp_path / "out")


def test_kept_codes_are_planned_at_their_own_size(tmp_path):
    """Also where the model has them transposed, as gpt-oss does."""
    coding = Coding({"bits": 4, "weight_type": "e2m1", "block_size": 32}, torch.uint8)
    codes, scales = (InMemory(torch.zeros(8, 64, width, dtype=torch.uint8)) for width in (64, 4))
    experts = Encoded((8, 64, 128), coding, codes, scales)
    assert Room(tmp_path).planned_bytes([experts, experts.mT]) == 2 * 8 * 64 * (64 + 4)
    assert Room(tmp_path, torch.float16).planned_bytes([experts], [experts[0]]) == 64 * 128 * (8 * 2 + 4)


def test_a_stage_tells_its_bytes_and_the_time_left(monkeypatch):
    tick(monkeypatch, meter, 0.5)
    stage = meter.Meter((told := []).append, "Writing", 16 * 10**9)
    for size in (10**6, 10**6, 0, 98 * 10**6, 0, 17 * 10**9):
        stage.advance(size)
    assert told == [
        "Writing: 16.00 GB",
        "Writing: 2.0 MB of 16.00 GB, 2 h 13 min left",
        "Writing: 100.0 MB of 16.00 GB, 5 min left",
        "Writing: 17.10 GB of 17.10 GB, 0 s left",
    ]


def test_a_log_has_each_stage_and_a_line_every_ten_seconds(monkeypatch, capsys):
    tick(monkeypatch, progress, 4)
    with progress.Display() as display:
        for news in ("Writing: 1", "Writing: 2", "Writing: 3", "Saving"):
            display.follow(news)
    assert capsys.readouterr().err == "Writing: 1\nWriting: 3\nSaving\n"
