"""What the quick tiers do not show of the transformers adapters: every class, and what really runs."""

import sys

import numpy as np
import pytest

from moespec.backends.upstream import transformers as adapters
from moespec.conformance import Unavailable
from moespec.conformance.judge import judge
from moespec.spec.registry import operator
from support.calls import make_call

moe = pytest.importorskip("transformers.integrations.moe", reason="transformers is not installed")

GPT_OSS = {"alpha": 1.702, "up_offset": 1.0, "limit": 1.5}
SIGMOID = {"score": "sigmoid", "normalize": 1}
GROUPS = {"num_groups": 4, "top_groups": 2}
SOFTPLUS = {"score": "sqrt_softplus", "normalize": 1, "scale": 1.5}


def layer(k=2, hidden=16, *, bias=False, **attrs):
    (inputs,), attrs = make_call("Experts", "float32", T=8, k=k, H=hidden, I=16, bias=bias, **attrs)
    return inputs, operator("Experts").with_defaults(attrs)


def classes_that_conform(monkeypatch, op, calls):
    """The names of the modules that transformers was asked to evaluate."""
    backend, names = adapters.TransformersBackend(), []
    monkeypatch.setattr("torch.nn.Module.eval", lambda module: names.append(type(module).__name__) or module)
    for inputs, attrs in calls:
        outputs = [backend.run(op, inputs, attrs)]
        assert judge(op, [inputs], attrs, outputs, options=backend.options).failures == (), names[-1]
    return set(names)


def test_each_class_of_experts_gets_its_own_layout(monkeypatch):
    normed, attrs = layer(gating="none", activation="relu2")
    gamma = np.random.default_rng(0).normal(size=normed["w2"].shape[:2]).astype(np.float32)
    calls = [
        (normed | {"gamma": gamma}, attrs | {"norm_epsilon": 0.25}),
        layer(2),
        layer(3),
        layer(gating="none"),
        layer(activation="gelu_tanh"),
        layer(limit=1.5),
        layer(limit=1.5, limit_after_activation=1),
        layer(gate_softcap=1.0, up_softcap=2.0),
        layer(**GPT_OSS),
        layer(**GPT_OSS, bias=True),
        layer(**GPT_OSS, bias=True, gating="interleaved"),
    ]
    assert len(classes_that_conform(monkeypatch, "Experts", calls)) == len(calls)


def test_each_router_gets_its_own_attributes(monkeypatch):
    random = np.random.default_rng(0)
    bias = {"bias": random.uniform(0, 0.3, 16).astype(np.float32)}
    rows = [
        *((k, {}, {"normalize": 1}) for k in range(2, 6)),
        *((k, bias, SOFTPLUS) for k in (4, 5)),
        *((k, bias, SIGMOID | GROUPS | {"group_score": "top2_sum", "scale": 2.5}) for k in (4, 5)),
        (4, {"given_ids": random.integers(0, 16, (8, 4), np.int32)}, SOFTPLUS),
        (4, bias, SIGMOID | {"bias_on_logits": 1}),
        (4, bias, SIGMOID | {"epsilon": 1e-6}),
        (4, bias, SIGMOID),
        (4, bias, {"normalize": 1}),
        (4, bias, {"scale": 6.0}),
        (4, {}, GROUPS | {"group_score": "top2_sum"}),
        (4, {}, GROUPS | {"scale": 16.0}),
    ]
    calls = [
        (
            {"logits": random.normal(size=(8, 16)).astype(np.float32), **more},
            operator("TopKRouter").with_defaults({"k": k, **attrs}),
        )
        for k, more, attrs in rows
    ]
    assert len(classes_that_conform(monkeypatch, "TopKRouter", calls)) == len(calls)


@pytest.mark.parametrize(
    ("backend", "products"),
    [
        (adapters.TransformersBackend, {"_grouped_linear"}),
        (adapters.BatchedBackend, {"_batched_linear"}),
        (adapters.EagerBackend, set()),
    ],
)
def test_each_backend_runs_the_implementation_that_it_names(monkeypatch, backend, products):
    called = set()

    def watched(name, function):
        return lambda *arguments, **keywords: called.add(name) or function(*arguments, **keywords)

    for name in ("_grouped_linear", "_batched_linear"):
        monkeypatch.setattr(moe, name, watched(name, getattr(moe, name)))
    backend().run("Experts", *layer())
    assert called == products


def test_the_default_implementation_really_needs_aligned_rows():
    with pytest.raises(RuntimeError, match="16 bytes"):
        adapters.TransformersBackend().run("Experts", *layer(hidden=18))


def test_without_transformers_the_adapter_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, f"{adapters.__name__}.experts", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Unavailable, match="pip install 'transformers"):
        adapters.EagerBackend()
