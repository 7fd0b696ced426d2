"""What users stored with a release, every later release reads. The files under tests/frozen never change.

The certificates are of the reference with a fault planted, and were written on Python 3.13.
"""

import shutil
from dataclasses import replace
from datetime import date
from pathlib import Path

import onnx
import pytest

from moespec.conformance.certificate import folder as folder_module
from moespec.conformance.certificate import verify as verify_module
from moespec.conformance.certificate.report import Report
from moespec.conformance.certificate.waivers import Waiver, read_waivers
from moespec.conformance.claims import Claims
from support.runner import forge, moespec, report_of, reseal, with_status

FROZEN = Path(__file__).parents[1] / "frozen"
NOTICE = "PAGES NOT VERIFIED"


def unpacked(name, tmp_path):
    shutil.unpack_archive(FROZEN / f"{name}.zip", tmp_path / name)
    return tmp_path / name


@pytest.fixture
def failing(tmp_path):
    return unpacked("certificates/0.1.0-failing", tmp_path)


@pytest.fixture
def conforming(tmp_path):
    return unpacked("certificates/0.1.0-conforming", tmp_path)


@pytest.fixture
def later_release(monkeypatch):
    """One with other pages, other wording and a judge with slightly wider bounds."""
    judged, excludes = verify_module.judged, Claims.excludes

    def leniently(*arguments):
        result = judged(*arguments)
        return replace(result, message="Reworded.", error_ratio=result.error_ratio * 0.9)

    monkeypatch.setattr(verify_module, "version", lambda _: "99.0")
    monkeypatch.setattr(verify_module, "judged", leniently)
    monkeypatch.setattr(Claims, "excludes", lambda *arguments: excludes(*arguments) and "Reworded.")
    monkeypatch.setattr(Report, "statement", "Reworded.")
    for name in folder_module.RENDERINGS:
        monkeypatch.setitem(folder_module.RENDERINGS, name, lambda report: b"Redrawn.")


def test_certificates_verify_with_their_verdicts_and_fingerprints(failing, conforming):
    # If only a page, some wording or a figure differs, give moespec a new version number.
    for folder, status, fingerprint in (
        (failing, 1, "3584ff02376ac1ae4d533e295a6d1dfcc34608898dee045c06c74f043825b67f"),
        (conforming, 0, "3ee27eaf690f416523ed17cb072d7f1e271aa9d704fc399eb1f4273e1fb557df"),
    ):
        ran = moespec("verify", folder)
        assert (ran.status, "is intact" in ran.out, fingerprint in ran.out) == (status, True, True), ran
    assert report_of(conforming)["summary"]["certifies"]
    assert moespec("compare", failing, conforming, "--out", failing.parent / "both.html").status == 0


def test_a_saved_failure_replays(failing):
    saved = failing / "failures/Combine/dense/bfloat16/small"
    ran = moespec("replay", saved, "--backend", "reference")
    assert (ran.status, "R=1 H=1 T=1 k=1" in ran.out) == (0, True)


def test_a_waiver_file_reads():
    column, tokens = read_waivers(FROZEN / "waivers/0.1.0.json")
    assert column.covers("Combine/exact/bfloat16/small", date(2999, 12, 31))
    assert "\u201cfixed\u201d" in column.reason
    assert tokens == Waiver(
        ("RandomRouting/*/at-no_tokens",), "Without tokens the ids are int32", date(2999, 6, 30)
    )


def test_a_case_folder_is_judged(tmp_path):
    cases = unpacked("case_folders/0.1.0", tmp_path)
    outputs = shutil.copytree(cases, tmp_path / "outputs")
    for data in outputs.glob("*/negative/**/test_data_set_0"):
        (data / "refused.txt").write_text("invalid")
    assert moespec("judge", cases, outputs, "--out", tmp_path / "certificate").status == 0
    assert report_of(tmp_path / "certificate")["summary"]["passed"] == 10


def test_the_same_claims_give_the_same_files(tmp_path):
    then, now = unpacked("case_folders/0.1.0", tmp_path), tmp_path / "now"
    claims = FROZEN / "case_folders/0.1.0-claims.json"
    assert moespec("cases", "--claims", claims, "--tier", "quick", "--out", now).status == 0
    for path in then.rglob("input_*.pb"):
        assert onnx.load_tensor(now / path.relative_to(then)) == onnx.load_tensor(path)
    for path in then.rglob("model.onnx"):
        assert onnx.load(now / path.relative_to(then)).graph.node == onnx.load(path).graph.node


def test_a_doctored_page_never_passes_unnoticed(failing):
    page = failing / "report.html"
    page.write_text(page.read_text("utf-8").replace(">Failed<", ">Conforms<"), "utf-8")
    assert "was changed" in moespec("verify", failing).out
    reseal(failing)
    out = moespec("verify", failing).out
    assert "report.html does not show" in out or NOTICE in out


def test_a_later_release_verifies_the_facts_and_draws_its_own_page(failing, later_release, tmp_path):
    ran = moespec("verify", failing, "--html", tmp_path / "page.html")
    assert (ran.status, "is intact" in ran.out, NOTICE in ran.out) == (1, True, True)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert ("Reworded." in page, "is not claimed in" in page) == (True, False)


def test_a_later_release_still_finds_a_forged_verdict(failing, later_release):
    def promote(report):
        [case] = with_status(report, "failed")
        case["status"] = "passed"
        del case["cause"]

    forge(failing, promote)
    assert "but its outputs failed" in moespec("verify", failing).out


@pytest.mark.parametrize(
    ("release", "status", "words"), [("0.0.1", 1, "does not show"), ("99", 2, "upgrade")]
)
def test_naming_another_release_does_not_excuse_a_page(conforming, release, status, words):
    forge(conforming, lambda report: report.update(moespec_version=release))
    assert moespec("verify", conforming).status == 0
    (conforming / "report.html").write_text("Conforms in everything")
    reseal(conforming)
    ran = moespec("verify", conforming)
    assert (ran.status, words in ran.out + ran.err) == (status, True)


def test_another_librarys_spacing_and_quotes_are_the_same_page(conforming):
    forge(conforming, lambda report: report["backend"].update(name="Acme's"))
    page = conforming / "report.html"
    assert b"&#39;" in page.read_bytes()
    page.write_bytes(page.read_bytes().replace(b"&#39;", b"&#x27;").replace(b"\n", b"\r\n\r\n  "))
    reseal(conforming)
    ran = moespec("verify", conforming)
    assert (ran.status, NOTICE in ran.out) == (0, False)
