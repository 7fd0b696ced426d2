"""The Triton kernel of docs/certify-your-kernel.md, as it is printed, on a sample of the cases."""

from importlib.util import find_spec

import pytest

from support.runner import report_of, with_status
from support.tutorial import read_along

pytestmark = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("triton")), reason="needs the extra cuda"
)


def test_it_fails_in_the_two_ways_and_then_passes_as_simulated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read_along(
        "A Triton kernel without a GPU",
        more_words=["--shrink", "0", "--case", "*/dense/*/batch_some*", "--case", "*/dense/*/small*"],
    )
    report = report_of(tmp_path / "moespec-report")
    assert {case["dtype"] for case in with_status(report, "passed")} == {"float32", "bfloat16"}
