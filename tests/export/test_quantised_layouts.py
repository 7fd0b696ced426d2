"""Reading each layout of quantised weights, and bringing it into the standard's formats."""

import re

import numpy as np
import pytest

from moespec import MoespecError
from moespec.confined import patterns
from moespec.spec.weight_formats import QuantizedMatrices, weight_format

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from moespec.exporter.codes import Encoded  # noqa: E402
from moespec.exporter.matrices import Coding, InMemory, Joined  # noqa: E402
from moespec.exporter.quantized import as_matrices, read_quantization  # noqa: E402
from moespec.exporter.recoding import common_coding, present, recoded  # noqa: E402
from support import quantised_checkpoints as write  # noqa: E402
from support.quantised_checkpoints import BF16, E4M3  # noqa: E402
from support.quantised_layouts import AWQ, FP8, GPTQ, LAYOUTS, linear, modelopt  # noqa: E402

NAME = "mlp.experts.0.up.weight"


def written(writer, shape=(136, 160), name=NAME, seed=0):
    return write.quantised(name, np.random.default_rng(seed).normal(size=shape), writer)


def read(settings, tensors):
    quantization = read_quantization("it", {"quantization_config": settings}, lambda _: None)
    return as_matrices(
        {name: InMemory(each) for name, each in tensors.items()}, quantization, lambda _: False, []
    )


def as_the_standard_reads(matrix, gating="none"):
    """The format that keeps it, and the weights that the reference finds in that."""
    if (coding := common_coding([(matrix, gating)])) is None:
        return None, matrix.read().numpy()

    def stack(tensor):
        dtype = {torch.bfloat16: BF16, torch.float8_e4m3fn: E4M3}.get(tensor.dtype)
        return (tensor.float().numpy().astype(dtype) if dtype else tensor.numpy())[None]

    parts = {
        part: stack(each) for part, each in present("it", recoded(matrix, gating, coding), coding).items()
    }
    form = weight_format(coding.attrs)
    assert (parts["codes"].shape[1:], parts["scales"].shape[1:]) == form.stored_shapes(matrix.shape, gating)
    return f"{form.name} {form.block_columns}", QuantizedMatrices(form, **parts, gating=gating).weights(0)


@pytest.mark.parametrize(("settings", "writer", "kept_as"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_is_read_and_kept(settings, writer, kept_as):
    tensors, values = written(writer)
    ((name, matrix),) = read(settings, tensors).items()
    form, weights = as_the_standard_reads(matrix)
    assert (name, form) == (NAME, kept_as)
    for got in (matrix.read(), matrix.mT.read().T, weights):
        np.testing.assert_allclose(got, values, rtol=3e-7)
    np.testing.assert_array_equal(matrix.read(slice(125, 131)), matrix.read()[125:131])


@pytest.mark.parametrize("name", ["experts.gate_up_proj", "moe.input_linear.weight"])
@pytest.mark.parametrize(
    ("layout", "inner", "gating", "kept_as"),
    [
        ("fp8", 128, "concat", "fp8_block 128"),
        ("fp8", 192, "concat", None),
        ("fp8", 128, "interleaved", None),
        ("ct tensor", 40, "interleaved", "fp8_tensor 0"),
        ("ct int4 zeros", 20, "interleaved", "int4 32"),
        ("modelopt nvfp4", 40, "concat", "nvfp4 16"),
    ],
)
def test_gate_and_up_in_one_stack(name, layout, inner, gating, kept_as):
    """The standard gives each blocks of its own, which one stored block across both rules out."""
    settings, writer, _ = LAYOUTS[layout]
    tensors, values = written(writer, (3, 2 * inner, 160), name)
    (stack,) = read(settings, tensors).values()
    form, weights = as_the_standard_reads(stack[2], gating)
    assert form == kept_as
    np.testing.assert_allclose(weights, values[2], rtol=3e-7)


def test_a_config_may_name_each_matrix_or_what_holds_it():
    """Some releases list tens of thousands, so they are looked up and not matched one by one."""
    layers = {f"mlp.experts.{n}.up": {"quant_algo": "NVFP4"} for n in range(1, 20_000)}
    layers |= {"mlp.experts.0": {"quant_algo": "FP8"}}
    config = {"quantization_config": modelopt("MIXED_PRECISION") | {"quantized_layers": layers}}
    found = read_quantization("it", config, lambda _: None)
    assert not any(scheme.targets for scheme in found.schemes)
    for layer, bits in {"0.up": [8], "1.up": [4], "1.upper": [4, 8], "01.up": [4, 8]}.items():
        assert [scheme.bits for scheme in next(found.schemes_for([f"mlp.experts.{layer}"]))] == bits


def test_gptqmodel_may_have_a_rule_for_each_matrix():
    names = [f"mlp.experts.{number}.up" for number in range(5000)]
    rules = {f"+:^{re.escape(name)}$": {"bits": 8} for name in names[1:]} | {r".*\.1\.": {"group_size": 64}}
    found = read_quantization("it", {"quantization_config": GPTQ | {"dynamic": rules}}, lambda _: None)
    got = [[(s.bits, s.block_size) for s in each] for each in found.schemes_for([*names, f"{names[2]}per"])]
    unnamed = [(4, 32), (8, 32), (4, 64)]
    assert got == [unnamed, [(8, 32), (4, 64)], *[[(8, 32)]] * 4998, unnamed]


def test_an_expression_that_would_never_end_is_stopped(monkeypatch):
    monkeypatch.setattr(patterns, "_MAX_SECONDS", 0.3)
    settings = LAYOUTS["ct int4"][0] | {"ignore": ["re:((.*)*)*!"]}
    with pytest.raises(MoespecError, match=r"regular expressions .* more than its limit of 0.3 seconds"):
        read(settings, written(write.packed_integers)[0])


def test_a_stack_that_is_stored_transposed_keeps_its_codes():
    tensors, values = written(write.fp8, (2, 160, 256), "experts.gate_up_proj")
    form, weights = as_the_standard_reads(read(FP8, tensors)["experts.gate_up_proj"].mT[1], "concat")
    assert form == "fp8_block 128"
    np.testing.assert_allclose(weights, values[1].T, rtol=3e-7)


@pytest.mark.parametrize(
    ("gate", "up", "kept_as"),
    [
        ("fp8", "fp8 e8m0", "fp8_block 128"),
        ("fp8 bfloat16", "ct tensor", "fp8_block 128"),
        ("ct channel", "ct tensor", "fp8_row 0"),
        ("ct channel", "ct block", None),
        ("ct int4", "ct w8a8", "int8 32"),
        ("gptq", "ct int8 zeros", "int8 32"),
        ("awq", "ct w8a8 tensor", "int8 32"),
        ("gptq rows", "awq", "int4 32"),
        ("modelopt nvfp4", "ct nvfp4", "nvfp4 16"),
        ("modelopt nvfp4", "ct mxfp4", None),
        ("ct int4", "ct channel", None),
    ],
)
def test_gate_and_up_in_different_schemes(gate, up, kept_as):
    parts, expected = [], []
    for seed, (settings, writer, _) in enumerate([LAYOUTS[gate], LAYOUTS[up]]):
        tensors, values = written(writer, seed=seed)
        parts.append(read(settings, tensors)[NAME])
        expected.append(values)
    form, weights = as_the_standard_reads(Joined(parts), "concat")
    assert form == kept_as
    np.testing.assert_allclose(weights, np.vstack(expected), rtol=3e-7)


def test_a_stored_15_of_version_1_is_16_as_autogptq_reads_it():
    settings, tensors = changed("gptq", qzeros=lambda x: x | 15)
    form, weights = as_the_standard_reads(read(settings | {"sym": False}, tensors)[NAME])
    scales = tensors[NAME.replace("weight", "scales")][:, 0].double().repeat_interleave(32).numpy()
    assert form == "int4 32"
    np.testing.assert_allclose(weights[0], written(write.gptq)[1][0] - 8 * scales, atol=1e-6)


@pytest.mark.parametrize("count", [254, 256], ids=["finite", "with NaNs"])
def test_every_fp8_code_has_its_value(count):
    codes = np.argsort(np.arange(256) % 128, kind="stable")[None, :count].astype(np.uint8)
    coding = Coding({"bits": 8, "weight_type": "e4m3"}, torch.float32)
    matrix = Encoded(codes.shape, coding, InMemory(torch.tensor(codes)), InMemory(torch.ones(1, 1)))
    np.testing.assert_array_equal(matrix.read(), codes.view(E4M3).astype(np.float32))


def changed(layout, **tensors):
    """None takes a tensor out, and a function changes it."""
    settings, writer, _ = LAYOUTS[layout]
    stored = written(writer)[0]
    for end, tensor in tensors.items():
        name = NAME.removesuffix("weight") + end
        stored[name] = tensor(stored[name]) if callable(tensor) else tensor
    return settings, {name: tensor for name, tensor in stored.items() if tensor is not None}


@pytest.mark.parametrize(
    ("checkpoint", "words"),
    [
        (changed("fp8", weight_scale_inv=None), "it has no weight_scale"),
        (changed("fp8", weight_scale_inv=torch.ones(1, 2)), r"weight_scale_inv is \[1, 2\], where \[2, 2\]"),
        (changed("fp8", weight=lambda x: x.view(torch.float8_e5m2)), "float8_e5m2, where float8_e4m3fn"),
        (changed("fp8", weight_scale_2=torch.ones(())), "weight_scale_2 has no meaning"),
        (changed("modelopt nvfp4", weight_scale_2=None), "neither weight_scale_2"),
        (changed("ct int4", weight_zero_point=torch.ones(17, 5, dtype=torch.int32)), "is not zero"),
        (changed("ct int4", weight_shape=torch.tensor([136, 128])), r"for \[136, 128\] codes"),
        (changed("ct int4", weight=torch.ones(136, 160)), "weight has no meaning"),
        (changed("ct int4 zeros", weight_zero_point=None), "it has no weight_zero_point"),
        (changed("gptq", qzeros=lambda x: x + 0x11111111), "not that of symmetric weights"),
        (changed("gptq", g_idx=lambda x: x.flip(0)), "g_idx puts the inputs into other groups"),
        (changed("gptq act-order", g_idx=lambda x: x + 1), "g_idx puts the inputs into other groups"),
        (changed("gptq act-order", g_idx=None), "it has no g_idx"),
        ((AWQ, changed("gptq")[1]), "scales is"),
        ((GPTQ | {"bits": 8}, changed("gptq")[1]), "scales is"),
        ((FP8 | {"ignored_layers": ["mlp.experts.0.up"]}, changed("fp8")[1]), "not quantised"),
        ((LAYOUTS["ct int4"][0] | {"ignore": ["re:.*up$"]}, changed("ct int4")[1]), "not quantised"),
    ],
)
def test_tensors_that_the_config_does_not_explain_are_refused(checkpoint, words):
    with pytest.raises(MoespecError, match=f"does not explain {NAME}: .*{words}"):
        read(*checkpoint)


@pytest.mark.parametrize(
    "checkpoint",
    [
        changed("fp8", weight_scale_inv=lambda x: x / 0),
        changed("fp8", weight=lambda x: (x.view(torch.uint8) | 0x7F).view(x.dtype)),
        changed("ct mxfp4", weight_scale=lambda x: x | 255),
        changed("ct nvfp4", weight_global_scale=torch.zeros(1)),
        changed("ct nvfp4", weight_scale=lambda x: (-x.float()).to(x.dtype)),
    ],
)
def test_broken_numbers_are_not_kept(checkpoint):
    with pytest.raises(MoespecError, match=r"not finite|negative"):
        as_the_standard_reads(read(*checkpoint)[NAME])


ROTATED = {"config_groups": {"R4": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "its quant_method is 'bitsandbytes'; the known ones are awq"),
        ({"quant_method": "gptq"}, "lacks 'bits'"),
        ("fp8", "wrong kind"),
        (GPTQ | {"bits": "4"}, "wrong kind"),
        (FP8 | {"weight_block_size": [2**70, 128]}, "wrong kind"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "regular expressions .* failed: .*missing"),
        (
            GPTQ | {"dynamic": {str(n): {"group_size": n} for n in range(4097)}},
            "more formats than the limit of 4,096",
        ),
        (GPTQ | {"bits": 3}, "gptq with 3 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format 'marlin'"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (modelopt("NVFP4_AWQ"), "NVFP4_AWQ weights"),
        (linear("float", 6, "group", 32), "float 6 group 32"),
        (linear("int", 4, "group", 32) | {"format": "marlin-24"}, "format 'marlin-24'"),
        (linear("int", 4, "group", 32) | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (linear("int", 4, "group", 32) | {"transform_config": ROTATED}, "transform 'R4'"),
    ],
)
def test_a_config_that_cannot_be_exported_is_refused(settings, words):
    with pytest.raises(MoespecError, match=words):
        read(settings, {})
