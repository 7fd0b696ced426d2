"""A wrong row is excused only by a near tie where it goes wrong. test_refusals.py has wrong graphs."""

import dataclasses

import numpy as np
import onnx
import pytest

import moespec
from moespec import MoespecError
from moespec.runtime.folder import read_manifest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from moespec.exporter import likeness, selfcheck, stock  # noqa: E402
from moespec.exporter.codes import Encoded  # noqa: E402
from moespec.exporter.matrices import Coding, InMemory  # noqa: E402
from moespec.exporter.parameters import Weighted  # noqa: E402
from moespec.exporter.ties import Margins  # noqa: E402
from moespec.exporter.twin import Twin  # noqa: E402
from moespec.exporter.weights import DataFile  # noqa: E402
from moespec.quantizer.integers import fitted_nibbles  # noqa: E402


@pytest.fixture(scope="module")
def sample(torch_model, exported):
    return selfcheck.draw_sample(Twin(Weighted.of_loaded(torch_model)), {}, read_manifest(exported))


def checked(folder, sample, wrong_rows, ties):
    """The rows go wrong at position 12."""
    stored, margins = sample.stored.copy(), np.ones_like(sample.margins)
    stored[wrong_rows, 12:] *= 1.1
    for row, position in ties:
        margins[row, position] = 1e-6
    changed = dataclasses.replace(sample, stored=stored, margins=margins)
    return selfcheck.check(folder, read_manifest(folder), changed)


@pytest.mark.parametrize(
    ("wrong_rows", "ties"),
    [
        ([0, 2], []),
        ([3], []),
        ([0], [(1, 12)]),
        ([0], [(0, 11), (0, 13)]),
        ([0, 2], [(0, 12)]),
        ([0, 1], [(0, 12), (1, 12)]),  # no full row is left
    ],
)
def test_a_wrong_row_fails(exported, sample, wrong_rows, ties):
    with pytest.raises(MoespecError, match="disagrees with the torch model"):
        checked(exported, sample, wrong_rows, ties)


def test_a_near_tie_excuses_its_row_and_is_reported(exported, sample):
    result = checked(exported, sample, [0, 2], [(0, 12), (2, 12)])
    assert result.error < 1e-5
    assert [note.split(",")[0] for note in result.notes] == [
        f"The self-check excused row {row} from position 12" for row in (0, 2)
    ]


def test_the_margins_are_those_of_the_models_router(torch_model, sample):
    scores = []
    router = next(module for name, module in torch_model.named_modules() if name.endswith("router"))
    with router.register_forward_hook(lambda _, inputs, __: scores.append(inputs[0] @ router.weight.T)):
        torch_model(torch.tensor(sample.ids[:1]))
    ordered = scores[0].reshape(16, -1).sort(descending=True).values
    gaps = (ordered[:, 1] - ordered[:, 2]) / ordered[:, [0, 2]].abs().amax(1)
    np.testing.assert_allclose(sample.margins[0], gaps, atol=1e-4)


def test_scores_that_a_mask_made_equal_are_no_tie():
    scores = torch.tensor(
        [[0.5, 0.0, 0.0], [1.0, -torch.inf, -torch.inf], [0.9, 0.001, 0.0009], [0.4, 0.3, 0.3]]
    )
    with Margins(2, 2) as margins:
        scores.topk(2)
    np.testing.assert_allclose(margins.smallest.flatten(), [np.inf, np.inf, 0.1, 0], atol=1e-5)


def test_a_wrong_graph_for_genai_fails(copy, sample):
    model = onnx.load(copy / "genai.onnx", load_external_data=False)
    [attention] = [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]
    next(each for each in attention.attribute if each.name == "scale").f *= 2
    onnx.save(model, copy / "genai.onnx")
    with pytest.raises(MoespecError, match="the graph for onnxruntime-genai disagrees"):
        selfcheck.check(copy, read_manifest(copy), sample)


def test_the_settings_for_a_large_model_give_the_same_result(exported, sample, monkeypatch):
    usual = selfcheck.check(exported, read_manifest(exported), sample).error
    for limit in ("_FEWEST_MAPPED_BYTES", "_MOST_FOLDED_BYTES"):
        monkeypatch.setattr(stock, limit, 0)
    assert selfcheck.check(exported, read_manifest(exported), sample).error == pytest.approx(usual, abs=1e-6)


def rounded(values, bits):
    step = values.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (values / step).round() * step


@pytest.mark.parametrize(
    ("bits", "fault"),
    [
        (4, lambda values: values.roll(1, 0)),
        (4, lambda values: values.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)),
        (4, lambda values: values * 1.4),
        (4, lambda values: torch.cat([values[:-1], 0 * values[-1:]])),
        (8, lambda values: values * 1.03),
        (8, lambda values: rounded(values, 6)),
        (8, lambda values: values.where(values != values.max(), torch.nan)),
    ],
)
def test_weights_that_were_written_wrongly_fail(torch_model, bits, fault):
    twin = Twin(Weighted.of_loaded(torch_model))
    name = next(name for name, _ in torch_model.named_parameters() if name.endswith("down_proj"))
    written = rounded(twin.matrix(name).read(), bits)
    likeness.require_likeness(twin, {name: InMemory(written)}, bits, print)
    with pytest.raises(MoespecError, match="down_proj as written differs from the original"):
        likeness.require_likeness(twin, {name: InMemory(fault(written))}, bits, print)


def test_four_bits_of_rows_with_outliers_pass():
    values = torch.randn(256, 1000, generator=torch.Generator().manual_seed(0))
    values[:, ::64] *= 8
    attrs = {"bits": 4, "block_size": 0}
    codes, scales = fitted_nibbles(values, 0)
    written = Encoded(values.shape, Coding(attrs, scales.dtype), InMemory(codes), InMemory(scales)).read()
    assert (written - values).norm() > values.norm() / 4
    assert likeness._is_rounding_of(written, values, 4)


def test_a_fault_in_the_file_fails_although_both_sides_read_it(checkpoint, tmp_path, monkeypatch):
    write = DataFile.write

    def backwards(self, name, dtype, shape, pieces):
        return write(self, name, dtype, shape, list(pieces)[:: -1 if name.endswith(".w2") else 1])

    monkeypatch.setattr(DataFile, "write", backwards)
    with pytest.raises(MoespecError, match="down_proj as written differs"):
        moespec.export(checkpoint, tmp_path, dtype="float16", genai=False)
