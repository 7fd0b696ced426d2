"""The code blocks of the manual's pages, and the worked examples of the operators'."""

import json
import os
import re
import shlex
from pathlib import Path

import numpy as np

from moespec.spec.registry import operator
from moespec.spec.tensors import dtype_of

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "spec" / "operators"
# Files that others wrote, which are not ours to ship.
VECTORS = Path(os.environ.get("MOESPEC_UPSTREAM_VECTORS", ROOT.parent / "shared" / "vectors"))


def blocks(page, language, heading=None):
    """The page's fenced blocks of one language: all, or those under a heading and before the next one."""
    found, current = [], None
    text = (ROOT / page).read_text("utf-8")
    for title, kind, code in re.findall(r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        current = title or current
        if kind == language and heading in (None, current):
            found.append(code)
    assert found, f"{page} has no {language} block under {heading or 'any heading'}"
    return found


def commands(page, heading=None):
    """The words of each command in the `sh` blocks, without comments."""
    lines = "".join(blocks(page, "sh", heading)).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def worked_examples(op):
    """Each one's inputs, attributes and expected outputs. Tensors come as a list with a dict a rank."""
    return [_read(op, json.loads(text)) for text in blocks(PAGES / f"{op}.md", "json", "Example")]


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
