import pytest

from moespec.converter import trial


@pytest.fixture(autouse=True)
def _short_timing(monkeypatch):
    monkeypatch.setattr(trial, "_TIMING_SECONDS", 0)
    monkeypatch.setattr(trial, "_FEWEST_ROUNDS", 1)
