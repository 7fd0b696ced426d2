"""Routers, gates and norms become our operators just where these compute the same over the whole range."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import moespec

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

import onnx_ir as ir  # noqa: E402
from torch.nn.functional import gelu, rms_norm, silu, softplus  # noqa: E402

from moespec.exporter.builder import Builder  # noqa: E402
from moespec.exporter.experts import describe  # noqa: E402
from moespec.exporter.router import identify_router  # noqa: E402
from moespec.exporter.small_values import optimize  # noqa: E402

EXPERTS, K = 16, 2
BIAS = 0.05 * torch.randn(EXPERTS, generator=torch.Generator().manual_seed(0))
TABLE = torch.tensor([[3, 1], [0, 9], [5, 5]])


def rounded(attrs):
    return {
        name: float(f"{value:.5g}") if isinstance(value, float) else value for name, value in attrs.items()
    }


def normalised(scores, choice, total=lambda sums: sums):
    ids = choice.topk(K).indices
    weights = scores.gather(1, ids)
    return ids, weights / total(weights.sum(-1, keepdim=True))


def in_best_group(choice, others):
    groups = choice.view(-1, 4, 4)
    best = groups.topk(2).values.sum(-1).topk(1).indices
    return groups.masked_fill((torch.arange(4) != best).unsqueeze(-1), others).view(-1, EXPERTS)


def given(logits, tokens):
    ids = TABLE[tokens]
    return ids, 1.5 * softplus(logits).sqrt().gather(1, ids)


SIGMOID, SOFTMAX = {"score": "sigmoid", "normalize": 1}, {"score": "softmax", "normalize": 1}
ROUTERS = {
    "epsilon": (
        lambda z, _: normalised(z.sigmoid(), z.sigmoid(), lambda s: s + 1e-6),
        SIGMOID | {"epsilon": 1e-6},
    ),
    "tiny epsilon": (
        lambda z, _: normalised(z.sigmoid(), z.sigmoid(), lambda s: s + 1e-20),
        SIGMOID | {"epsilon": 1e-20},
    ),
    "epsilon that cannot matter": (lambda z, _: normalised(z.softmax(-1), z, lambda s: s + 1e-20), SOFTMAX),
    "epsilon that a bias makes matter": (
        lambda z, _: normalised(z.softmax(-1), z.softmax(-1) + BIAS, lambda s: s + 1e-20),
        SOFTMAX | {"epsilon": 1e-20},
    ),
    "bias on the logits": (lambda z, _: normalised(z.sigmoid(), z + BIAS), SIGMOID | {"bias_on_logits": 1}),
    "ranks the logits": (lambda z, _: normalised(z.sigmoid(), z), SIGMOID | {"bias_on_logits": 1}),
    "sqrt softplus": (
        lambda z, _: normalised(softplus(z).sqrt(), softplus(z).sqrt() + BIAS),
        {"score": "sqrt_softplus", "normalize": 1},
    ),
    "given ids": (given, {"score": "sqrt_softplus", "normalize": 0, "scale": 1.5}),
    "groups": (
        lambda z, _: normalised(z.sigmoid(), in_best_group(z.sigmoid() + BIAS, -torch.inf)),
        SIGMOID | {"num_groups": 4, "top_groups": 1, "group_score": "top2_sum"},
    ),
    "groups masked with 0": (
        lambda z, _: normalised(z.sigmoid(), in_best_group(z.sigmoid() + BIAS, 0)),
        None,
    ),
    "clamped sum": (lambda z, _: normalised(z.sigmoid(), z.sigmoid(), lambda s: s.clamp(min=1e-12)), None),
    "clamped sum that a bias makes matter": (
        lambda z, _: normalised(z.softmax(-1), z.softmax(-1) + BIAS, lambda s: s.clamp(min=1e-12)),
        None,
    ),
    "clamped scores": (lambda z, _: normalised(softplus(z).sqrt().clamp(max=50), z), None),
}


class Routers(torch.nn.Module):
    def forward(self, x, matrices, tokens):
        return [
            part
            for (route, _), w in zip(ROUTERS.values(), matrices, strict=True)
            for part in route(x @ w, tokens)
        ]


@pytest.fixture(scope="module")
def traced():
    """What each router was found to be, and a session of their own code as an export would keep it."""
    inputs = torch.zeros(5, EXPERTS), [torch.eye(EXPERTS) for _ in ROUTERS], torch.zeros(5, dtype=torch.int64)
    free = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Routers(), inputs, dynamic_shapes=(free, [None] * len(ROUTERS), free))
    model = torch.onnx.export(program, opset_version=21, optimize=False, verbose=False).model
    optimize(model)
    build, outputs = Builder(model.graph, "test"), model.graph.outputs
    pairs = zip(ROUTERS, outputs[::2], outputs[1::2], strict=True)
    found = {name: identify_router(model, build, ids, weights, EXPERTS) for name, ids, weights in pairs}
    model.graph.sort()
    return found, onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())


@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_is_exported_as_it_computes(name, traced):
    (route, attrs), router, session = ROUTERS[name], traced[0][name], traced[1]
    assert (router and rounded(router.attrs)) == (attrs and {"k": K, "scale": 1.0} | attrs)

    levels = np.float32([[0], [-12.9], [-30], [-47], [-60]])
    logits = levels + np.random.default_rng(1).standard_normal((5, EXPERTS), np.float32)
    tokens = np.arange(5) % 3
    if router:
        ids = None if router.given_ids is None else TABLE[tokens].int().numpy()
        inputs = {"logits": logits, "bias": router.bias, "given_ids": ids}
        got = moespec.reference("TopKRouter", inputs, router.attrs).values()
    else:
        arrays = [logits, *[np.eye(EXPERTS, dtype=np.float32)] * len(ROUTERS), tokens]
        results = session.run(
            None, {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)}
        )
        got = results[2 * list(ROUTERS).index(name) :][:2]
    for ours, theirs in zip(got, route(torch.tensor(logits), torch.tensor(tokens)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def experts(gate=lambda g, u: silu(g) * u, norm=None):
    return SimpleNamespace(
        has_gate=True,
        has_bias=False,
        is_transposed=False,
        is_concatenated=True,
        has_post_expert_norm=norm is not None,
        gate_up_proj=torch.zeros(3, 64, 8),
        down_proj=torch.zeros(3, 8, 32),
        _apply_gate=lambda z: gate(*z.float().chunk(2, -1)),
        _apply_post_expert_norm=norm,
    )


def capped(values, cap):
    return cap * torch.tanh(values / cap)


@pytest.mark.parametrize(
    ("gate", "attrs"),
    [
        (lambda g, u: gelu(g) * u, {"activation": "gelu"}),
        (lambda g, u: gelu(g, approximate="tanh") * u, {"activation": "gelu_tanh"}),
        (lambda g, u: silu(g.clamp(max=1e7)) * u.clamp(-1e7, 1e7), {"limit": 1e7}),
        (lambda g, u: silu(g).clamp(max=7) * u.clamp(-7, 7), {"limit": 7, "limit_after_activation": 1}),
        (lambda g, u: silu(g) * capped(u, 25), {"up_softcap": 25}),
        (lambda g, u: capped(g, 4) * g.sigmoid() * (u + 1), {"gate_softcap": 4, "up_offset": 1}),
        (
            lambda g, u: capped(g, 4) * (1.702 * g).sigmoid() * capped(u, 25),
            {"gate_softcap": 4, "up_softcap": 25, "alpha": 1.702},
        ),
        (lambda g, u: silu(capped(g, 30)) * u, None),
        (lambda g, u: silu(g.clamp(max=6e4)) * u, None),
        (lambda g, u: (silu(g) * u).clamp(max=1e9), None),
        (lambda g, u: silu(g) * u * (g.abs() > 1e-3), None),
    ],
)
def test_a_gate_is_named_or_refused(gate, attrs):
    if attrs is None:
        with pytest.raises(moespec.MoespecError, match="gate function"):
            describe(experts(gate))
    else:
        assert rounded(describe(experts(gate)).attrs) == {"gating": "concat", "activation": "silu"} | attrs


def test_the_norm_after_each_expert():
    gain = torch.linspace(-1, 1, 24).reshape(3, 8)
    layer = describe(experts(norm=lambda y, ids: rms_norm(y, [8], eps=1e-5) * (1 + gain[ids])))
    assert layer.attrs["norm_epsilon"] == 1e-5
    torch.testing.assert_close(layer.gamma, 1 + gain)
    for other in (
        lambda y, _: y / (y.square().mean(1, keepdim=True).sqrt() + 1e-5),
        lambda y, _: y / y.square().mean(1, keepdim=True).clamp(min=1e-5).sqrt(),
        lambda y, _: torch.layer_norm(y, [8]),
    ):
        with pytest.raises(moespec.MoespecError, match="the norm after each expert"):
            describe(experts(norm=other))
