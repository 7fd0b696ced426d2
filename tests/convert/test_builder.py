"""Folders from onnxruntime-genai's own builder generate the same after conversion."""

import numpy as np
import pytest

import moespec

pytest.importorskip("onnxruntime_genai")
pytest.importorskip("transformers")
pytest.importorskip("onnx_ir")

from support.genai import generator
from support.genai_builder import build
from support.tiny_models import tiny_model


def logits_of(folder, overlay=None):
    run, steps = generator(folder, overlay, do_sample=False, min_length=20, max_length=20), []
    run.append_tokens([5, 9, 3, 11])
    for _ in range(8):
        steps.append(run.get_logits().copy())
        run.generate_next_token()
    return np.array(steps)


@pytest.mark.parametrize(
    ("family", "settings", "precision"),
    [("gpt_oss", {}, "fp32"), ("lfm2_moe", {"num_dense_layers": 0}, "int4")],
)
def test_it_generates_the_same(family, settings, precision, tmp_path):
    old = build(tiny_model(family, bos_token_id=1, eos_token_id=2, **settings), tmp_path / "old", precision)
    report = moespec.convert(old, tmp_path / "new", threads=1)
    assert (len(report.converted), report.left, report.notes) == (2, {}, [])
    before, after = logits_of(old), logits_of(report.path)
    np.testing.assert_allclose(after, before, atol=1e-5 * np.abs(before).max())
    with open("/proc/self/maps") as maps:
        assert str(report.path.resolve() / "libmoespec.so") in maps.read()
