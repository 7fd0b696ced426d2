"""The quick tier tests the JAX adapter where JAX is installed."""

import sys

import pytest

from moespec.backends.upstream.jax import JaxBackend
from moespec.conformance import Unavailable


def test_without_jax_the_adapter_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(Unavailable, match="pip install jax"):
        JaxBackend()
