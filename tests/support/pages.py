"""The worked examples on the operators' pages."""

import json
import os
import re
from pathlib import Path

import numpy as np

from moespec.spec.registry import operator
from moespec.spec.tensors import dtype_of

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "spec" / "operators"
# Files that others wrote, which are not ours to ship.
VECTORS = Path(os.environ.get("MOESPEC_UPSTREAM_VECTORS", ROOT.parent / "shared" / "vectors"))


def worked_examples(op):
    """Each one's inputs, attributes and expected outputs. Tensors come as a list with a dict a rank."""
    section = (PAGES / f"{op}.md").read_text("utf-8").partition("## Example\n")[2]
    return [_read(op, json.loads(text)) for text in re.findall(r"```json\n(.*?)```", section, re.DOTALL)]


def worked_example(op):
    return worked_examples(op)[0]


def _read(op, example):
    inputs, outputs = (
        example[part] if isinstance(example[part], list) else [example[part]]
        for part in ("inputs", "outputs")
    )
    dtypes = {name: tensor.dtypes[0] for name, tensor in operator(op).inputs.items()} | example.get(
        "dtypes", {}
    )
    inputs = [{n: np.array(v, dtype_of(dtypes[n])) for n, v in rank.items()} for rank in inputs]
    return inputs, example["attrs"], outputs


def assert_matches_example(got, expected):
    assert list(got) == list(expected)
    for name, values in expected.items():
        wanted = np.array(values, np.float64)  # null, for unspecified, becomes NaN
        assert got[name].shape == wanted.shape, name
        specified = ~np.isnan(wanted)
        np.testing.assert_allclose(got[name].astype(np.float64)[specified], wanted[specified], rtol=1e-6)
