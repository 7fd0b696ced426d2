"""What users stored with a release, every later release reads. The files under tests/frozen never change.

Those of 0.1.0 are of the reference with a fault planted, and were written on Python 3.13.
tests/frozen/write.py wrote the later ones.
"""

import hashlib
import json
import shutil
from dataclasses import replace
from datetime import date

import onnx
import pytest

from moespec.conformance.certificate import verify as verify_module
from moespec.conformance.certificate.report import Report
from moespec.conformance.certificate.waivers import Waiver, read_waivers
from moespec.conformance.claims import Claims
from moespec.conformance.results import identity
from moespec.conformance.selection import Selection
from support.frozen import sample, unpacked
from support.runner import certify, forge, moespec, report_of, right_outputs, with_status


@pytest.fixture
def failing(tmp_path):
    return unpacked("certificates", "0.1.0-failing", tmp_path)


@pytest.fixture
def conforming(tmp_path):
    return unpacked("certificates", "0.1.0-conforming", tmp_path)


@pytest.fixture
def later_release(monkeypatch):
    """One with other wording and a judge with slightly wider bounds."""
    judged, excludes = verify_module.judged, Claims.excludes

    def leniently(*arguments):
        result = judged(*arguments)
        return replace(result, message="Reworded.", error_ratio=result.error_ratio * 0.9)

    monkeypatch.setattr(verify_module, "version", lambda _: "99.0")
    monkeypatch.setattr(verify_module, "judged", leniently)
    monkeypatch.setattr(Claims, "excludes", lambda *arguments: excludes(*arguments) and "Reworded.")
    monkeypatch.setattr(Report, "statement", "Reworded.")


def test_certificates_verify_with_their_verdicts_and_fingerprints(failing, conforming):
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
    column, tokens = read_waivers(sample("waivers", "0.1.0", ".json"))
    assert column.covers("Combine/exact/bfloat16/small", date(2999, 12, 31))
    assert "\u201cfixed\u201d" in column.reason
    assert tokens == Waiver(
        ("RandomRouting/*/at-no_tokens",), "Without tokens the ids are int32", date(2999, 6, 30)
    )


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("conforming", 0, "213 of 213 claimed cases passed"),
        ("failing", 1, "2 of 53 claimed cases failed. 1 did not pass, under a waiver"),
        ("model", 0, "shard 2 of 4"),
    ],
)
def test_a_certificate_in_one_file_verifies(name, status, words, tmp_path):
    path = sample("certificates", f"0.2.0-{name}", ".moespec")
    ran = moespec("verify", path, "--html", tmp_path / "page.html")
    assert (ran.status, "is intact" in ran.out, words in ran.out) == (status, True, True), ran
    assert hashlib.sha256(path.read_bytes()).hexdigest() in ran.out


def test_a_failure_in_one_file_replays_and_compares_with_a_folder(failing, tmp_path):
    path = sample("certificates", "0.2.0-failing", ".moespec")
    shutil.unpack_archive(path, tmp_path / "members", "zip")
    [saved] = (tmp_path / "members").rglob("case.json")
    assert moespec("replay", saved.parent, "--backend", "reference").status == 0
    assert moespec("compare", failing, path, "--out", tmp_path / "both.html").status == 0


def test_a_waiver_file_that_names_its_format_reads():
    [waiver] = read_waivers(sample("waivers", "0.2.0", ".json"))
    assert waiver == Waiver(
        ("Combine/exact/*",), "The last column is lost until driver 2.1", date(2999, 12, 31)
    )


@pytest.mark.parametrize(("release", "count"), [("0.1.0", 10), ("0.2.0", 4)])
def test_a_case_folder_is_judged(release, count, tmp_path):
    cases = unpacked("case_folders", release, tmp_path)
    # 0.1.0 wrote the right outputs beside the inputs.
    outputs = right_outputs(cases, shutil.copytree(cases, tmp_path / "outputs"))
    for data in outputs.glob("*/negative/**/test_data_set_0"):
        (data / "refused.txt").write_text("invalid")
    assert moespec("judge", cases, outputs, "--out", tmp_path / "certificate").status == 0
    assert report_of(tmp_path / "certificate")["summary"]["passed"] == count


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_the_same_claims_give_the_same_files(release, tmp_path):
    then, now = unpacked("case_folders", release, tmp_path), tmp_path / "now"
    claims = sample("case_folders", release, "-claims.json")
    chosen = [
        f"--case={each}" for each in json.loads((then / "cases.json").read_text())["selection"]["cases"]
    ]
    assert moespec("cases", "--claims", claims, "--tier", "quick", *chosen, "--out", now).status == 0
    for path in then.rglob("input_*.pb"):
        assert onnx.load_tensor(now / path.relative_to(then)) == onnx.load_tensor(path)
    for path in then.rglob("model.onnx"):
        assert onnx.load(now / path.relative_to(then)).graph.node == onnx.load(path).graph.node
    # A C program reads these lines.
    for path in then.glob("cases.txt"):
        assert set(path.read_text().splitlines()) <= set((now / path.name).read_text().splitlines())


def test_a_changed_or_missing_file_of_a_folder_is_found(failing):
    saved = next(failing.rglob("case.json"))
    for path in (
        failing / "report.html",
        failing / "junit.xml",
        saved,
        next(failing.glob("outputs/*/*/*/*")),
    ):
        original = path.read_bytes()
        path.write_bytes(original + b" ")
        assert "was changed" in moespec("verify", failing).out
        path.unlink()
        assert "is missing" in moespec("verify", failing).out
        path.write_bytes(original)


def test_a_folders_links_are_not_followed(conforming, tmp_path):
    path = next(conforming.rglob("*.safetensors"))
    path.symlink_to(path.rename(tmp_path / "elsewhere"))
    assert "symbolic link" in moespec("verify", conforming).out


def test_an_old_certificate_below_the_floor_is_intact_and_does_not_certify(conforming, tmp_path):
    def widen(report):
        report["backend"]["supports"]["Combine"] = ["float32"]
        report["backend"]["limits"]["Combine"] = ["H == 12345"]
        report["selection"]["ops"].append("Combine")
        claims = Claims.from_json(report["backend"], "claims")
        cases = Selection.from_json(report["selection"]).cases(claims)
        listed = {case["id"]: case for case in report["cases"]}
        report["cases"] = [listed.get(case.id) or identity(case) | {"status": "outside"} for case in cases]

    forge(conforming, widen)
    assert report_of(conforming)["summary"]["certifies"]
    ran = moespec("verify", conforming)
    assert (ran.status, "is intact" in ran.out, "below the coverage floor" in ran.out) == (3, True, True)
    assert moespec("compare", conforming, "--out", tmp_path / "page.html").status == 0
    assert ">Conforms<" not in (tmp_path / "page.html").read_text("utf-8")


def test_old_shards_merge_into_a_file(conforming, tmp_path):
    shards = [shutil.copytree(conforming, tmp_path / name) for name in "ab"]
    for index, shard in enumerate(shards):
        whole = report_of(shard)
        part = {
            "selection": whole["selection"] | {"shard": [index + 1, 2]},
            "cases": whole["cases"][index::2],
        }
        forge(shard, lambda report, part=part: report.update(part))
    assert moespec("merge", *shards, "--out", tmp_path / "all").status == 0
    assert moespec("verify", tmp_path / "all/certificate.moespec").status == 0


def test_a_new_run_replaces_an_old_folders_files_and_no_others(failing):
    others = [failing / "notes.txt", failing / "failures/notes.txt", failing / "outputs/mine.safetensors"]
    for path in others:
        path.write_text("mine")
    manifest = json.loads((failing / "moespec-manifest.json").read_text())
    manifest["files"] |= dict.fromkeys(["outputs/mine.safetensors", "outputs/../notes.txt"], "0" * 64)
    (failing / "moespec-manifest.json").write_text(json.dumps(manifest))
    assert certify("Right", failing).status == 0
    ours = [failing / name for name in ("certificate.moespec", "report.json", "report.html", "junit.xml")]
    assert {path for path in failing.rglob("*") if path.is_file()} == {*others, *ours}


def test_a_later_release_verifies_the_facts_and_draws_its_own_page(failing, later_release, tmp_path):
    ran = moespec("verify", failing, "--html", tmp_path / "page.html")
    assert (ran.status, "is intact" in ran.out) == (1, True)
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
    ("release", "status", "words"),
    [("0.0.1", 1, "error figures"), ("0.1.0", 3, "is intact"), ("99", 2, "upgrade")],
)
def test_only_an_earlier_release_may_have_other_figures(passing, release, status, words):
    def flatter(report):
        report["moespec_version"] = release
        with_status(report, "passed")[0]["error_ratio"] = 0.0

    forge(passing, flatter)
    ran = moespec("verify", passing)
    assert (ran.status, words in ran.out + ran.err) == (status, True)
