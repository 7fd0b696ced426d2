"""What the quick tiers of vLLM and SGLang cannot show: how their adapters refuse to start."""

import sys

import pytest

from findings.project import projects
from moespec.backends.upstream.sglang import SglangBackend
from moespec.backends.upstream.vllm import VllmBackend
from moespec.conformance import Unavailable

pytestmark = pytest.mark.parametrize("adapter", [VllmBackend, SglangBackend])


def test_without_a_gpu_the_interpreter_must_be_asked_for(adapter, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch").cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(Unavailable, match="TRITON_INTERPRET=1"):
        adapter()


def test_a_missing_package_gets_the_command_that_the_page_gives(adapter, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("moespec.backends.torch.TritonBackend.__init__", lambda self: None)
    monkeypatch.setattr(adapter, "simulated", True)
    monkeypatch.setitem(sys.modules, adapter.name, None)
    with pytest.raises(Unavailable) as refusal:
        adapter()
    command = str(refusal.value).partition("install it with: ")[2]
    assert command.replace("&&", "").split() == projects()[adapter.name].install.replace("\\", "").split()
