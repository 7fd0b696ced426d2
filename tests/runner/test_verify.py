"""No edit of a certificate survives `verify`, even with the summary, the pages and the manifest mended."""

import json
import os
from dataclasses import replace
from datetime import date
from xml.etree import ElementTree

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from moespec.conformance.cases import digest
from moespec.conformance.certificate.junit import render_junit
from moespec.conformance.certificate.report import read_report
from moespec.conformance.certificate.waivers import read_waivers
from moespec.conformance.tensorfile import TensorFileError, decode, encode
from moespec.spec.registry import SCHEMAS
from moespec.spec.tensors import BFLOAT16
from support.runner import QUICK_COMBINE, certify, forge, moespec, report_of, reseal, with_status


def refused(folder, words, status=1):
    ran = moespec("verify", folder)
    assert ran.status == status
    assert words in ran.out + ran.err
    assert "intact" not in ran.out


def first(report, status):
    return with_status(report, status)[0]


def relabel(report, old, new, drop=()):
    for case in with_status(report, old):
        case["status"] = new
        for key in drop:
            case.pop(key, None)


def test_an_honest_certificate_is_intact_whatever_its_verdict(passing, failing):
    (passing / "notes.txt").write_text("other files do not matter")
    for folder, status in ((passing, 0), (failing, 1)):
        forge(folder, lambda report: None)
        ran = moespec("verify", folder)
        assert (ran.status, "intact" in ran.out) == (status, True)


def test_a_changed_or_missing_byte_in_any_file_is_found(failing):
    for path in [path for path in failing.rglob("*") if path.is_file() and "manifest" not in path.name]:
        original = path.read_bytes()
        path.write_bytes(original + b" ")
        refused(failing, "was changed")
        path.unlink()
        refused(failing, "is missing", 2 if path.name == "report.json" else 1)
        path.write_bytes(original)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda r: relabel(r, "failed", "passed"), "its cause 'wrong'"),
        (lambda r: relabel(r, "failed", "passed", ["cause"]), "but its outputs failed"),
        (lambda r: relabel(r, "failed", "passed", ["cause", "outputs"]), "passed without outputs"),
        (lambda r: relabel(r, "failed", "outside", ["cause", "outputs"]), "the claim covers it"),
        (lambda r: relabel(r, "failed", "waived"), "make it failed"),
        (lambda r: relabel(r, "outside", "passed"), "is not claimed"),
        (lambda r: r["cases"].remove(first(r, "failed")), "missing from the report"),
        (lambda r: r["cases"].remove(first(r, "outside")), "missing from the report"),
        (lambda r: r["cases"].append(r["cases"][0]), "there twice"),
        (lambda r: r["cases"].reverse(), "order"),
        (lambda r: r["cases"][0].update(id="../../outside"), "not in the suite"),
        (lambda r: r["cases"][0].update(kind="negative"), "its kind is not the suite's"),
        (lambda r: r["cases"][0].update(inputs="0" * 64), "its inputs"),
        (lambda r: r["backend"]["supports"]["Combine"].append("float16"), "the claim covers it"),
        (lambda r: r["backend"]["supports"].update(Experts=["float32"]), "was not selected"),
        (lambda r: r["backend"].update(refuses_invalid=True), "the claim covers it"),
        (lambda r: r["selection"].update(tier="full"), "missing from the report"),
        (lambda r: r["selection"].update(ops=[]), "missing from the report"),
        (lambda r: r["selection"].update(seed=1), "is not the suite's"),
    ],
)
def test_a_forged_report_is_found(failing, edit, words):
    forge(failing, edit)
    refused(failing, words)


@pytest.mark.parametrize(
    "edit",
    [
        lambda r: r["backend"]["device"].update({"x\nThe certificate is fine": []}),
        lambda r: r["selection"].update(cases=["x\nThe certificate is fine"]),
        lambda r: r["cases"][0].update(seconds=10**400),
        lambda r: r.update(moespec_version="latest"),
    ],
)
def test_a_report_that_cannot_be_read_gets_one_line(passing, edit):
    edit(report := report_of(passing))
    (passing / "report.json").write_text(json.dumps(report))
    ran = moespec("verify", passing)
    assert (ran.status, ran.err.count("\n")) == (2, 1)


def test_the_total_time_is_the_same_on_every_python(passing):
    """The built-in sum of these shows as 0.002 on Python 3.11, and as 0.001 from 3.12 on."""
    report, _ = read_report(passing / "report.json")
    cases = [replace(report.cases[0], seconds=seconds) for seconds in (0.0001, 0.0002, 0.0012)]
    assert ElementTree.fromstring(render_junit(replace(report, cases=cases))).get("time") == "0.001"


def test_flattering_error_figures_are_found(passing):
    forge(passing, lambda report: first(report, "passed").update(error_ratio=0.0))
    refused(passing, "error figures")


def test_a_forged_summary_is_found(passing):
    report = report_of(passing)
    report["summary"]["certifies"] = True
    (passing / "report.json").write_text(json.dumps(report))
    reseal(passing)
    refused(passing, "the summary gives certifies as True")


@pytest.mark.parametrize("name", ["report.html", "junit.xml"])
def test_a_forged_page_is_found(failing, name):
    (failing / name).write_text((failing / name).read_text().replace("fail", "pass"))
    reseal(failing)
    refused(failing, f"{name} does not show")


def test_a_forged_output_is_judged_again(passing):
    path = passing / f"outputs/{first(report_of(passing), 'passed')['id']}.safetensors"
    outputs = decode(path.read_bytes())
    outputs[0]["out"][0, 0] += 0.01
    path.write_bytes(b"".join(encode(outputs)))
    reseal(passing)
    refused(passing, "not those that the report names")
    forge(passing, lambda report: first(report, "passed").update(outputs=digest(outputs)))
    refused(passing, "but its outputs failed")


def test_an_output_of_any_name_gets_a_verdict(passing):
    path = next(passing.rglob("*.safetensors"))
    path.write_bytes(b"".join(encode([{"\ud800": np.zeros(1)}])))
    reseal(passing)
    refused(passing, "not those that the report names")


def test_a_strangers_folder_is_not_followed_or_waited_for(passing, tmp_path):
    path = next(passing.rglob("*.safetensors"))
    moved = path.rename(tmp_path / "elsewhere")
    path.symlink_to(moved)
    refused(passing, "symbolic link")
    path.unlink()
    os.mkfifo(path)
    refused(passing, "not a regular file")
    path.unlink()
    for huge, status in ((path, 1), (passing / "report.json", 2)):
        with huge.open("wb") as file:
            file.truncate(1 << 36)
        refused(passing, "more than its limit", status)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "line 1"),
        ("[]", "not of type 'object'"),
        ("[" * 100_000, "nested too deeply"),
        ('{"version": 99}', "format version 99, and this release knows none above"),
        ('{"opset_version": 99, "novelty": 1}', "opset version 99"),
        ('{"selection": {"suite_version": 99}}', "upgrade moespec"),
        ('{"seconds": NaN}', "not a finite number"),
        ('{"cases": [], "cases": []}', "appears twice"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_report_gets_a_plain_error(passing, text, words):
    (passing / "report.json").write_text(text)
    refused(passing, words, 2)


def test_tensors_survive_their_file_and_damage_is_noticed():
    ranks = [
        {"a": np.arange(6, dtype=np.int64).reshape(2, 3).T, "b": np.zeros((0, 4), BFLOAT16)},
        {"a": np.array(True)},
    ]
    data = b"".join(encode(ranks))
    assert digest(decode(data)) == digest(ranks)
    rng = np.random.default_rng(0)
    for cut in range(len(data)):
        with pytest.raises(TensorFileError):
            decode(data[:cut])
        damaged = bytearray(data)
        damaged[cut] = rng.choice(list(b'-9[{"e.'))
        try:
            assert sum(array.nbytes for rank in decode(damaged) for array in rank.values()) == 49
        except TensorFileError:
            continue


def test_the_stored_formats_have_valid_schemas_with_a_version():
    for path in (SCHEMAS / "formats").glob("*.json"):
        schema = json.loads(path.read_text())
        Draft202012Validator.check_schema(schema)
        assert schema["properties"]["version"] == {"const": 1}


def write_waivers(path, expires, encode_text=str.encode):
    waiver = {"cases": ["Combine/*"], "reason": "Tail column, fixed in 2.1 \u2013 soon", "expires": expires}
    path.write_bytes(encode_text(json.dumps({"waivers": [waiver]}, indent=2, ensure_ascii=False)))
    return path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_waivers_read_alike_however_they_were_saved(tmp_path, encoding):
    saved = write_waivers(
        tmp_path / "a", "2999-01-01", lambda text: text.replace("\n", "\r\n").encode(encoding)
    )
    assert read_waivers(saved) == read_waivers(write_waivers(tmp_path / "b", "2999-01-01"))


def test_a_waiver_is_shown_and_holds_until_it_expires(tmp_path, small_tiers, monkeypatch):
    out, words = (
        tmp_path / "out",
        ("--op", "Combine", "--waivers", tmp_path / "waivers.json", "--shrink", "0"),
    )
    write_waivers(tmp_path / "waivers.json", "2999-01-01")
    assert certify("WrongOnRandomData", out, *words).status == 0
    assert report_of(out)["summary"]["waived"] > 0
    assert "Tail column" in (out / "report.html").read_text()
    assert moespec("verify", out).status == 0
    monkeypatch.setattr("moespec.conformance.certificate.verify.today", lambda: date(3000, 1, 1))
    refused(out, "its waiver has expired")

    write_waivers(tmp_path / "waivers.json", "2020-01-01")
    ran = certify("WrongOnRandomData", out, *words)
    assert (ran.status, "Waiver expired on 2020-01-01" in ran.out) == (1, True)


def test_a_waiver_that_names_no_case_is_pointed_out(tmp_path):
    path = write_waivers(tmp_path / "waivers.json", "2999-01-01")
    text, words = path.read_text("utf-8"), (*QUICK_COMBINE, "--waivers", path)
    path.write_text(text.replace("Combine/*", "Combin/*"), "utf-8")
    assert "It names no case of this run" in certify("Right", tmp_path, *words).out
    path.write_text(text.replace("Combine/*", " "), "utf-8")
    assert "at waivers[0].cases[0]: it is empty" in certify("Right", tmp_path, *words).err


def test_waiving_everything_is_no_pass(tmp_path):
    waivers = write_waivers(tmp_path / "waivers.json", "2999-01-01")
    assert certify("Declines", tmp_path, *QUICK_COMBINE, "--waivers", waivers).status == 3


@pytest.mark.parametrize("expires", ["01/02/2030", "2030-02-30", "20300101"])
def test_an_unclear_expiry_is_refused(tmp_path, expires):
    ran = certify("Right", tmp_path, "--waivers", write_waivers(tmp_path / "waivers.json", expires))
    assert (ran.status, f"waiver 1: the expiry '{expires}'" in ran.err) == (2, True)
