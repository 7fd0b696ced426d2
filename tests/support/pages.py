"""The worked examples on the operators' pages."""

import json
import re
from pathlib import Path

import numpy as np

from moespec.spec.registry import operator
from moespec.spec.tensors import dtype_of

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "spec" / "operators"


def worked_example(op):
    """The inputs and expected outputs, each a list with a dict a rank, and the attributes."""
    text = (PAGES / f"{op}.md").read_text("utf-8")
    example = json.loads(re.search(r"## Example\n.*?```json\n(.*?)```", text, re.DOTALL)[1])
    inputs, outputs = (
        example[part] if isinstance(example[part], list) else [example[part]]
        for part in ("inputs", "outputs")
    )
    tensors = operator(op).inputs
    inputs = [{n: np.array(v, dtype_of(tensors[n].dtypes[0])) for n, v in rank.items()} for rank in inputs]
    return inputs, example["attrs"], outputs


def assert_matches_example(got, expected):
    assert list(got) == list(expected)
    for name, values in expected.items():
        wanted = np.array(values, np.float64)  # null, for unspecified, becomes NaN
        assert got[name].shape == wanted.shape, name
        specified = ~np.isnan(wanted)
        np.testing.assert_allclose(got[name].astype(np.float64)[specified], wanted[specified], rtol=1e-6)
