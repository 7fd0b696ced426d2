"""docs/certify-your-kernel.md as it is written, and the claims and waivers that its reference pages print."""

import shutil
from pathlib import Path

import pytest

from moespec.conformance.certificate.waivers import read_waivers
from moespec.conformance.claims import Claims
from support.blocks import programs
from support.c_programs import build
from support.pages import ROOT
from support.runner import report_of
from support.tutorial import PAGE, read_along


@pytest.fixture(autouse=True)
def _checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def test_the_steps_end_in_a_certificate():
    steps = [line[3:] for line in PAGE.read_text("utf-8").splitlines() if line.startswith("## ")]
    # The first step is the install, which the README's test makes.
    read_along(*[step for step in steps if step[0].isdigit()][1:])
    report = report_of(Path("cert"))
    assert (report["summary"]["certifies"], report["backend"]["limits"]) == (
        True,
        {"Combine": ["H % 8 == 0"]},
    )


def test_the_package_installs_certifies_and_tests_itself(tmp_path, monkeypatch):
    # pip reads the value 0 of PIP_NO_BUILD_ISOLATION as "no isolation".
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_TARGET": str(tmp_path / "site")}
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", offline["PIP_TARGET"], prepend=":")
    read_along(section := "Ship the adapter in a package")
    assert report_of(Path("moespec-report"))["summary"]["certifies"]
    assert programs(PAGE, section) == [Path("examples/vendor/tests/test_conformance.py").read_text()]
    assert programs(PAGE, section, "toml")[0] in Path("examples/vendor/pyproject.toml").read_text()


def test_the_program_in_c_certifies(tmp_path):
    read_along(section := "Without Python")
    assert report_of(Path("cert"))["summary"]["certifies"]
    assert list(Path("outputs").rglob("refused.txt"))
    assert programs(PAGE, section, "json") == [Path("examples/c/claims.json").read_text()]
    [loop] = programs(PAGE, section, "c")
    Path("loop.c").write_text(
        f'#include "moespec_case.h"\nvoid my_kernel(void*, double, void*);\nint main(void) {{\n{loop}}}\n'
    )
    for source in ("loop.c", "examples/c/ragged_matmul.c"):
        build(source, "cases", tmp_path / "unused", "-fsyntax-only")


def test_the_claims_of_a_quantised_kernel_admit_calls():
    [text] = programs(ROOT / "docs/running.md", "A quantised kernel")
    exec(text, {}, members := {"name": "hopper"})
    assert Claims.declared(members, "the page").space("QuantizedRaggedMatMul").admits()


def test_the_waiver_covers_its_cases():
    [text] = programs(ROOT / "docs/certificates.md", "Waivers", "json")
    Path("waivers.json").write_text(text)
    [waiver] = read_waivers(Path("waivers.json"))
    assert waiver.covers("Experts/edge/float16/at-no_tokens", waiver.expires)
