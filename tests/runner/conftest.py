import shutil

import pytest

from support.runner import certify


@pytest.fixture
def pids(tmp_path, monkeypatch):
    """A folder in which the adapters leave the ids of their processes."""
    folder = tmp_path / "pids"
    folder.mkdir()
    monkeypatch.setenv("ADAPTER_PIDS", str(folder))
    return folder


@pytest.fixture(scope="session")
def _runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    assert certify("Right", root / "passing").status == 0
    assert certify("LosesLastColumn", root / "failing").status == 1
    return root


@pytest.fixture
def passing(_runs, tmp_path):
    return shutil.copytree(_runs / "passing", tmp_path / "passing")


@pytest.fixture
def failing(_runs, tmp_path):
    return shutil.copytree(_runs / "failing", tmp_path / "failing")
