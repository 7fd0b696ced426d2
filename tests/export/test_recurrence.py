"""Recurrent layers in onnxruntime against transformers' own steps, on values that no tiny model reaches."""

from copy import deepcopy
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import moespec
from moespec.runtime.recurrence import with_own_recurrence

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

import onnx_ir as ir  # noqa: E402

from moespec.exporter import fusions, markers, recurrence, small_values, tracing  # noqa: E402
from moespec.exporter.builder import Builder, operands, replace  # noqa: E402
from moespec.exporter.cache import TensorCache  # noqa: E402

# onnxruntime has other code for a state of under 4,096 elements, which the tiny families take.
GROUPS, HEADS, K, V, TAPS = 2, 4, 128, 32, 4
SEQUENCES = {"q": (HEADS, K), "k": (HEADS, K), "v": (HEADS, V), "g": (HEADS, K), "beta": (HEADS,)}
SEQUENCES |= {"dt": (HEADS * V,)}
STATES = {"scalar": (HEADS, K, V), "per_channel": (HEADS, K, V), "mamba2": (HEADS, K, V)}
STATES |= {"mamba": (K, HEADS * V), "convolution": (HEADS * V, TAPS)}
FORMS = [(kind, True) for kind in STATES] + [(kind, False) for kind in ("scalar", "per_channel", "mamba2")]
FUNCTIONS = {
    "scalar": ("torch_chunk_gated_delta_rule", "qwen3_next", "torch_recurrent_gated_delta_rule"),
    "per_channel": ("chunk_kimi_delta_attention", "kimi_linear", "recurrent_kimi_delta_attention"),
    "mamba2": ("mamba2_scan_forward", "nemotron_h", "mamba2_scan_forward"),
    "mamba": ("mamba_scan_forward", "jamba", "mamba_scan_forward"),
    "convolution": ("causal_conv1d_forward", "jamba", "causal_conv1d_forward"),
}
CONFIG = transformers.JambaConfig(num_hidden_layers=1)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(HEADS * V, HEADS * V, TAPS, groups=HEADS * V).requires_grad_(False)
        self.conv.weight.copy_(noise(HEADS * V, 1, TAPS))
        self.conv.bias.copy_(noise(HEADS * V))
        self.mamba2 = SimpleNamespace(
            A_log=2 * noise(HEADS), D=noise(1, HEADS)[0], dt_bias=noise(2, HEADS)[0], layer_idx=0,
            num_heads=HEADS, n_groups=GROUPS, head_dim=V, ssm_state_size=K, time_step_limit=(0.0, torch.inf),
        )  # fmt: skip
        self.mamba = SimpleNamespace(
            A_log=2 * noise(HEADS * V, K), D=noise(1, HEADS * V)[0], dt_proj=self.conv, layer_idx=0
        )

    def run(self, kind, function, state, q, k, v, g, beta, dt):
        """Calls `function` as its family does."""
        cache, x = TensorCache(CONFIG, {"0.recurrent0": state, "0.conv0": state}, 0), v.flatten(2)
        if kind in ("scalar", "per_channel"):
            if kind == "scalar":
                q, k, g = q[:, :, :GROUPS], k[:, :, :GROUPS], g[..., 0]
            options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
            return function(q, k, v, g=g, beta=beta, initial_state=state, **options)
        if kind == "convolution":
            cache.is_recording_past = lambda _: True  # transformers would write into the state otherwise
            return function(self.conv, x.mT, cache, 0, activation="silu").mT, cache.tensors["0.conv0"]
        if kind == "mamba2":
            b, c = (y[:, :, :GROUPS].flatten(2) for y in (k, q))
            out = function(self.mamba2, x, b, c, dt[..., :HEADS], cache)
        else:
            out = function(self.mamba, x.mT, dt.mT, k[:, :, 0], q[:, :, 0], x.mT, cache).mT
        return out, cache.tensors["0.recurrent0"]

    def forward(self, sequences, states):
        return [
            self.run(kind, recurrence.substitutes(fuse)[FUNCTIONS[kind][0]], state, *sequences)
            for (kind, fuse), state in zip(FORMS, states, strict=True)
        ]

    def theirs(self, kind, state, sequences):
        """Token by token: transformers' chunked forms lose digits on these values."""
        _, family, name = FUNCTIONS[kind]
        function = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)
        turned = (lambda x: x.mT) if kind.startswith("mamba") else (lambda x: x)
        state, outs = turned(state), []
        for token in zip(*(x.split(1, dim=1) for x in sequences), strict=True):
            out, state = self.run(kind, function, state, *token)
            outs.append(out)
        return torch.cat(outs, dim=1), turned(state)


@pytest.fixture(scope="module")
def layers():
    return Layers().eval()


@pytest.fixture(scope="module")
def graph(layers):
    """One graph holds every form, since a trace is slow to start."""
    free = torch.export.Dim.DYNAMIC
    inputs = (
        [torch.zeros(3, 5, *s) for s in SEQUENCES.values()],
        [torch.zeros(3, *STATES[k]) for k, _ in FORMS],
    )
    axes = [{0: free, 1: free}] * len(SEQUENCES), [{0: free}] * len(FORMS)
    program = torch.export.export(layers, inputs, dynamic_shapes=axes, strict=False)
    model = torch.onnx.export(program, opset_version=tracing.OPSET, optimize=False, verbose=False).model
    small_values.optimize(model)
    build = Builder(model.graph, prefix="test")
    for node in [node for node in model.graph if node.domain == markers.DOMAIN]:
        is_norm = node.op_type == "RMSNorm"
        lowered = fusions.rms_norm(build, node) if is_norm else recurrence.lower(build, *operands(node))
        replace(model.graph, node, lowered)
    model.graph.sort()
    return ir.to_proto(model)


@pytest.fixture(scope="module")
def sessions(graph):
    return {
        "stock": onnxruntime.InferenceSession(graph.SerializeToString()),
        "our kernel": moespec.session(with_own_recurrence(deepcopy(graph)), threads=2),
    }


def ours(session, sequences, states):
    arrays = [np.ascontiguousarray(x) for x in (*sequences, *states)]
    results = session.run(None, {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)})
    return results[::2], results[1::2]


def draw(length):
    torch.manual_seed(length)
    values = {name: torch.randn(2, length, *shape) for name, shape in SEQUENCES.items()}
    return values | {"g": -values["g"].exp() / 10, "beta": values["beta"].sigmoid()}


def padded(x):
    return x * (torch.arange(x.shape[1]) >= 30).reshape(-1, *[1] * (x.ndim - 2))


def now_and_then(x, value):
    return x.masked_fill(torch.rand(x.shape) < 0.1, value)


VALUES = {
    "ordinary": lambda x: {},
    "hardly any decay": lambda x: {"g": x["g"] * 1e-6, "dt": x["dt"] - 14},
    "decays that underflow": lambda x: {"g": x["g"] * 1e4, "dt": x["dt"] * 200},
    "a reset among slow decays": lambda x: {
        "g": now_and_then(x["g"] / 10, -torch.inf),
        "dt": now_and_then(x["dt"] - 5, 1e6),
    },
    "one key, overshot each time": lambda x: {
        "k": x["k"][:, :1].expand_as(x["k"]),
        "beta": 2 - x["beta"] / 10,
        "g": x["g"] * 0,
    },
    "keys as small as the norm's epsilon": lambda x: {"q": x["q"] * 1e-4, "k": x["k"] * 1e-4},
    "padding": lambda x: {name: padded(x[name]) for name in "qkv"},
}


def assert_close(got, expected, what):
    """Each token against its own largest value, so that no large token hides a small one."""
    errors, sizes = (np.abs(x).reshape(*x.shape[:2], -1).max(-1) for x in (got - expected, expected))
    assert (errors <= 2e-5 * sizes).all(), (what, np.nanmax(errors / (sizes + 1e-30)))


@pytest.mark.parametrize("values", VALUES)
def test_every_form_follows_transformers_through_a_carried_state(layers, sessions, values):
    steps = [1, 33, 2, 1]
    drawn = draw(sum(steps))
    sequences = list((drawn | VALUES[values](drawn)).values())
    expected = {kind: layers.theirs(kind, noise(2, *shape), sequences) for kind, shape in STATES.items()}

    for name, session in sessions.items():
        states, outs = [noise(2, *STATES[kind]) for kind, _ in FORMS], []
        for part in zip(*(x.split(steps, dim=1) for x in sequences), strict=True):
            out, states = ours(session, part, states)
            outs.append(out)
        for form, parts, state in zip(FORMS, zip(*outs, strict=True), states, strict=True):
            their_out, their_state = expected[form[0]]
            assert_close(np.hstack(parts), their_out.numpy(), (name, form))
            assert_close(state, their_state.numpy(), (name, form))


def test_the_fused_forms_and_mamba_go_to_our_kernel(graph):
    def recurrences(model):
        return sorted(node.op_type for node in model.graph.node if node.domain or node.op_type == "Scan")

    assert recurrences(graph) == ["LinearAttention"] * 3 + ["Scan"] * 4
    rewritten = with_own_recurrence(deepcopy(graph))
    assert recurrences(rewritten) == ["GatedRecurrence"] * 3 + ["Scan"] * 3 + ["SelectiveScan"]
