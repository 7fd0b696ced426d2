"""The Triton kernel of docs/certify-your-kernel.md, as it is printed, on a sample of the cases."""

import re
from importlib.util import find_spec

import pytest

from support import devices
from support.pages import ROOT

pytestmark = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("triton")), reason="needs the extra cuda"
)

SECTION = (ROOT / "docs/certify-your-kernel.md").read_text("utf-8").split("\n## A Triton kernel")[1]


def block(language):
    return re.search(f"```{language}\n(.*?)```", SECTION, re.DOTALL)[1]


def certify(folder, program):
    (folder / "grouped.py").write_text(program)
    sample = "--case", "*/dense/*/batch_some*", "--case", "*/dense/*/small*", "--op", "RaggedMatMul"
    words = "--backend", folder / "grouped.py", "--shrink", 0
    done = devices.moespec("certify", *words, *sample, "--out", folder, TRITON_INTERPRET="1")
    return done.returncode, devices.report_in(folder)


def test_it_fails_in_the_two_ways_and_then_passes_as_simulated(tmp_path):
    program = block("python")
    status, report = certify(tmp_path, program)
    messages = [case["message"] for case in report["cases"] if case["status"] == "failed"]
    assert status == 1
    assert {re.search("unaligned|tf32", message)[0] for message in messages} == {"unaligned", "tf32"}

    for old, new in re.findall(r"-(.*)\n\+(.*)", block("diff")):
        program = program.replace(old, new)
    status, report = certify(tmp_path, program)
    assert status == 0
    assert {case["dtype"] for case in report["cases"] if case["status"] == "passed"} == {
        "float32",
        "bfloat16",
    }
    assert report["backend"]["simulated"]
