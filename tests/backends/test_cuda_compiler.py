"""The CUDA kernels, compiled for sm_80 and sm_90 exactly as their launchers would have them compiled."""

import os
from importlib.util import find_spec

import pytest

from moespec import OPSET_VERSION
from moespec.conformance.cases import suite
from moespec.spec.counterexamples import example
from moespec.spec.registry import operators
from support import devices
from support.quantized import quantized_signature

pytestmark = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("triton")), reason="needs the extra cuda"
)

# sm_80 itself offers 163 KiB, but the same tiles serve sm_86 and sm_89.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
HIDDEN, INNER, EXPERTS, SLOTS = 2048, 768, 128, 8


@pytest.fixture(scope="module")
def process():
    with devices.own_process() as executor:
        yield executor


@pytest.fixture(params=SHARED_BYTES, ids="sm_{}".format)
def architecture(request):
    return request.param


@pytest.fixture
def launches(process, architecture):
    def compile_call(op, signature, attrs, tf32=False):
        found = process.submit(devices.compile_call, architecture, op, signature, attrs, tf32).result()
        for launch in found:
            assert launch.shared_bytes <= SHARED_BYTES[architecture], launch.kernel
        return found

    return compile_call


def experts(tokens, dtype="bfloat16"):
    return {
        "x": (dtype, (tokens, HIDDEN)),
        "ids": ("int32", (tokens, SLOTS)),
        "weights": ("float32", (tokens, SLOTS)),
        "w1": (dtype, (EXPERTS, 2 * INNER, HIDDEN)),
        "w2": (dtype, (EXPERTS, HIDDEN, INNER)),
    }


def products(found):
    both = [launch for launch in found if launch.kernel == "_grouped_matmul"]
    assert len(both) == 2
    return both


def uses(launch, *parts):
    return any(all(part in opcode for part in parts) for opcode in launch.instructions)


@pytest.mark.parametrize("tokens", [1, 32, 512, 4096])
def test_experts_run_pipelined_on_tensor_cores_without_waiting_for_the_host(launches, architecture, tokens):
    found = launches("Experts", experts(tokens), {})
    assert len(found) == (3 if tokens == 1 else 4)
    for launch in products(found):
        # Hopper's own instruction takes 64 rows at least.
        assert uses(
            launch, "wgmma.mma_async" if architecture == 90 and tokens >= 512 else "mma.sync", "f32.bf16"
        )
        assert uses(launch, "cp.async.cg")
        assert uses(launch, "st.global.v")
        assert launch.spilled_bytes == 0


@pytest.mark.parametrize(
    ("architecture", "name", "scheme", "tokens"),
    [
        (80, "int4", "none", 4096),
        (80, "nvfp4", "nvfp4", 1),
        (90, "int8", "none", 512),
        (90, "mxfp8", "none", 1),
        (90, "mxfp4", "mxfp4", 4096),
    ],
)
def test_weights_are_decoded_on_their_way_to_16_bit_tensor_cores(
    launches, architecture, name, scheme, tokens
):
    found = launches("QuantizedExperts", *quantized_signature(experts(tokens, "float16"), name, scheme))
    for launch in products(found):
        assert uses(launch, "mma", "f32.f16")
        assert uses(launch, "cp.async")
        # The smallest E8M0 scale is subnormal in float32.
        assert not uses(launch, "mul", "ftz")
        assert launch.spilled_bytes == 0


@pytest.mark.parametrize(
    ("architecture", "name", "scheme", "tokens"),
    [
        (90, "fp8_block", "fp8_block", 1),
        (90, "fp8_block", "fp8_block", 4096),
        (90, "fp8_row", "fp8_static", 512),
        (80, "fp8_block", "fp8_block", 4096),
    ],
)
def test_fp8_meets_fp8_on_hopper_s_tensor_cores_alone(launches, architecture, name, scheme, tokens):
    found = launches("QuantizedExperts", *quantized_signature(experts(tokens), name, scheme))
    for launch in products(found):
        assert uses(launch, "wgmma.mma_async", "f32.e4m3.e4m3") == (architecture == 90)
        assert uses(launch, "mma", "bf16") == (architecture == 80)
        assert uses(launch, "cp.async.cg")
        assert launch.spilled_bytes == 0
        # Each instruction adds 32 products, and the first of four starts from zero.
        assert launch.continues_sum == (False, True, True, True) * (architecture == 90)
    for launch in found:
        casts = launch.kernel == "_quantize" and architecture == 90
        assert uses(launch, "cvt.rn.satfinite.e4m3x2.f32") == casts


@pytest.mark.parametrize(("transposed", "tokens"), [(0, 32), (1, 4096)])
def test_dispatch_ffn_combine_runs_on_integer_tensor_cores(launches, transposed, tokens):
    order = -1 if transposed else 1
    signature = {
        "x": ("bfloat16", (tokens, HIDDEN)),
        "weight1": ("int8", (EXPERTS, *(HIDDEN, 2 * INNER)[::order])),
        "weight2": ("int8", (EXPERTS, *(INNER, HIDDEN)[::order])),
        "expert_idx": ("int32", (tokens, SLOTS)),
        "scale1": ("float32", (EXPERTS, 2 * INNER)),
        "scale2": ("float32", (EXPERTS, HIDDEN)),
        "probs": ("float32", (tokens, SLOTS)),
    }
    for launch in products(
        launches("DispatchFFNCombine", signature, {"max_output_size": 1, "transB": transposed})
    ):
        assert uses(launch, "mma", "s32.s8")


@pytest.mark.parametrize("tf32", [False, True])
def test_float32_products_are_ieee_unless_tf32_is_declared(launches, tf32):
    signature = {"rows": ("float32", (4096, HIDDEN)), "weights": ("float32", (EXPERTS, INNER, HIDDEN))}
    _, launch = launches("RaggedMatMul", signature | {"counts": ("int64", (EXPERTS,))}, {"transB": 1}, tf32)
    assert uses(launch, "mma", "tf32") == uses(launch, "mma") == tf32


def test_neither_attributes_nor_the_number_of_tokens_cause_a_compilation(launches):
    biases = {"b1": ("bfloat16", (EXPERTS, 2 * INNER)), "b2": ("bfloat16", (EXPERTS, HIDDEN))}
    attrs = {
        "activation": "gelu",
        "gating": "interleaved",
        "limit": 1.0,
        "weight_on_input": 1,
        "expert_start": 1,
    }
    assert launches("Experts", experts(32), {}) == launches("Experts", experts(17) | biases, attrs)


def test_the_router_s_logarithm_is_not_the_coarse_one(launches):
    """That one's error is absolute, and would be most of a small softplus."""
    [(signature, attrs)] = unusual_calls()["TopKRouter"]
    [launch] = launches("TopKRouter", signature, attrs)
    assert uses(launch, "sqrt.rn")
    assert not uses(launch, "lg2.approx")


def unusual_calls():
    """They have steps that only some inputs need, and sizes of 1, which Triton turns into constants."""
    one, ids, byte = ("float32", (1, 1)), ("int32", (1, 1)), ("uint8", (1, 1))
    int8 = {"weight1": ("int8", (1, 1, 2)), "weight2": ("int8", (1, 1, 1)), "scale1": ("float32", (1, 2))}
    stored = {"weights": ("uint8", (1, 1, 1)), "scales": ("float32", (1, 1, 1)), "counts": ("int64", (1,))}
    routed = {"expert_map": ("int32", (EXPERTS,)), "gamma": ("float32", (EXPERTS, HIDDEN))}
    return {
        "TopKRouter": [({"logits": one, "given_ids": ids}, {"k": 1})],
        "Dispatch": [({"x": one, "ids": ids}, {"num_experts": 1})],
        "Experts": [(experts(1) | routed, {"norm_epsilon": 1.0, "gate_softcap": 1.0})],
        "QuantizedRaggedMatMul": [
            (stored | {"rows": one}, {"bits": 8, "activation_scheme": "fp8_token"}),
            (
                stored | {"rows": byte, "row_scales": one},
                {"bits": 8, "activation_scheme": "int8_token", "out_type": "float32"},
            ),
        ],
        "DispatchFFNCombine": [
            ({"x": one, "expert_idx": ids, "scale2": one, "probs": one, **int8}, {"max_output_size": 1})
        ],
    }


def test_every_kernel_compiles(launches):
    """One call an operator, or with MOESPEC_COMPILE_TIER set, every variant that this tier launches too."""
    tier = os.environ.get("MOESPEC_COMPILE_TIER")
    calls = [(op, *call) for op, each in unusual_calls().items() for call in each]
    if tier:
        # An unpadded GateDispatchPartial launches what a padded one does, but reads its number of rows back.
        cases = [
            case
            for case in suite(tier, opset=OPSET_VERSION)
            if not case.breaks and case.attrs.get("use_pad", 1)
        ]
        calls += [(case.op, case.signatures()[0], dict(case.attrs)) for case in cases]
    for op in operators():
        # These have their products compiled above.
        if not op.name.endswith(("Experts", "QuantizedRaggedMatMul", "DispatchFFNCombine")):
            inputs, attrs = example(op.name, attrs={"use_pad": 1} if "use_pad" in op.attributes else {})
            calls.append(
                (op.name, {name: (each.dtype.name, each.shape) for name, each in inputs.items()}, attrs)
            )
    assert {launch.kernel for call in calls for launch in launches(*call)} == devices.kernel_names()
