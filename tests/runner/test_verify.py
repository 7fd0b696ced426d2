"""No edit of a certificate survives `verify`, even with the summary and the checksums mended."""

import hashlib
import json
import os
import struct
import zipfile
from datetime import date

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from moespec.conformance.cases import digest
from moespec.conformance.certificate.archive import CERTIFICATE, open_certificate
from moespec.conformance.certificate.evidence import read_outputs
from moespec.conformance.certificate.waivers import read_waivers
from moespec.conformance.problem import Problem
from moespec.conformance.tensorfile import TensorFileError, decode, encode
from moespec.spec.registry import SCHEMAS
from moespec.spec.tensors import BFLOAT16
from support.runner import QUICK_COMBINE, certify, forge, members_of, moespec, repack, report_of, with_status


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
    for folder, status in ((passing, 3), (failing, 1)):
        forge(folder, lambda report: None)
        ran = moespec("verify", folder)
        assert (ran.status, "intact" in ran.out) == (status, True)


def test_the_file_alone_is_the_certificate_and_pages_are_no_evidence(passing, tmp_path):
    page = (passing / "report.html").read_bytes()
    for name in ("report.html", "report.json", "junit.xml"):
        (passing / name).write_text("Conforms in everything")
    assert "is not the report of the certificate" in moespec("verify", passing / "report.json").err
    by_folder = moespec("verify", passing)
    file = (passing / CERTIFICATE).rename(tmp_path / "any name")
    assert moespec("verify", file, "--html", tmp_path / "page.html") == by_folder
    assert f"Fingerprint: {hashlib.sha256(file.read_bytes()).hexdigest()}" in by_folder.out
    assert "pages beside a certificate are no evidence" in by_folder.out
    assert (tmp_path / "page.html").read_bytes() == page


def test_a_folder_that_has_lost_its_certificate_says_so(passing):
    (passing / CERTIFICATE).unlink()
    refused(passing, "its certificate.moespec is missing", 2)


def test_a_missing_or_added_member_is_found(failing):
    # Without a member, a case's outputs are the reference's, which they may well be if it passed.
    passed = tuple(f"{case['id']}.safetensors" for case in with_status(report_of(failing), "passed"))
    for name, data in [each for each in members_of(failing).items() if not each[0].endswith(passed)]:
        repack(failing, {name: None})
        words = "is missing" if name.startswith(("report", "failures")) else "not those that the report names"
        refused(failing, words, 2 if name == "report.json" else 1)
        repack(failing, {name: data})
    repack(failing, {"../run-me.py": "print()"})
    refused(failing, "holds ../run-me.py, which is no part of its report")


def test_a_damaged_or_short_file_gets_one_line(failing):
    path = failing / CERTIFICATE
    data = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        inner = [member.header_offset + 55 + len(member.filename) for member in archive.infolist()]
    flipped = [data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :] for at in inner]
    for damaged in (b"", b"text", data[:100], data[:-1], bytes(9000) + data, *flipped):
        path.write_bytes(damaged)
        for words in (("verify",), ("compare", "--out", failing / "page.html"), ("replay", "--case", "any")):
            ran = moespec(*words, path)
            assert (ran.status, ran.err.count("\n"), "is damaged, cut short" in ran.err) == (2, 1, True)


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
        (lambda r: r["backend"]["supports"]["Combine"].append("float16"), "NOT VERIFIED"),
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
    repack(passing, {"report.json": json.dumps(report)})
    ran = moespec("verify", passing)
    assert (ran.status, ran.err.count("\n")) == (2, 1)


def test_an_earlier_suite_cannot_bear_out_a_later_opset(passing):
    def claim_more(report):
        report["selection"]["suite_version"] = 1
        report["opset_version"] = report["backend"]["opset"] = 2

    forge(passing, claim_more)
    refused(passing, "suite 1 has no cases of opset 2", 2)


def test_flattering_error_figures_are_found(passing):
    forge(passing, lambda report: first(report, "passed").update(error_ratio=0.0))
    refused(passing, "error figures")


def test_a_forged_summary_is_found(passing):
    report = report_of(passing)
    report["summary"]["certifies"] = True
    repack(passing, {"report.json": json.dumps(report)})
    refused(passing, "the summary gives certifies as True")


def test_a_forged_output_is_judged_again(passing):
    with open_certificate(passing) as certificate:
        report = certificate.report
        case, result = next(
            pair for pair in zip(report.suite_cases(), report.cases, strict=True) if pair[1].outputs
        )
        outputs = read_outputs(certificate, result, Problem.of(case))
    outputs[0]["out"][0, 0] += 0.01
    whole = {f"outputs/{case.id}.safetensors": b"".join(encode(outputs))}
    repack(passing, whole | {f"differences/{case.id}.safetensors": None})
    refused(passing, "not those that the report names")
    forge(passing, lambda report: first(report, "passed").update(outputs=digest(outputs)))
    refused(passing, "but its outputs failed")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda own: [own, own], "it has 2 ranks"),
        (lambda own: [own | {"\ud800": np.zeros(1)}], "belongs to no output"),
        (lambda own: [own | {"out/widths": own["out/widths"] + 40}], "its widths do not fit"),
        (lambda own: [own | {"out/bits": own["out/bits"][1:]}], "its bits do not fit"),
        (lambda own: [own | {"out/bits": ~own["out/bits"]}], "not those that the report names"),
    ],
)
def test_forged_differences_get_a_verdict(passing, edit, words):
    name, data = next(each for each in members_of(passing).items() if each[0].startswith("differences/"))
    repack(passing, {name: b"".join(encode(edit(decode(data)[0])))})
    refused(passing, words)


def test_a_huge_member_is_refused_unread(passing):
    name = next(name for name in members_of(passing) if name.startswith("differences/"))
    repack(passing, {name: bytes(33 << 20)})
    refused(passing, "more than its limit")
    repack(passing, {"report.json": bytes(33 << 20)})
    refused(passing, "more than its limit of 33,554,432", 2)


def test_a_strangers_file_is_not_followed_waited_for_or_read_whole(passing, tmp_path):
    path = passing / CERTIFICATE
    path.symlink_to(sound := path.rename(tmp_path / "elsewhere"))
    refused(passing, "symbolic link", 2)
    path.unlink()
    os.mkfifo(path)
    refused(passing, "not a regular file", 2)
    path.unlink()
    vast_directory = struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, 3 << 30, 0, 0)
    for end, words in (
        (b"\0", "not a zip file"),
        (vast_directory, "more than its limit of 8,388,608"),
        (sound.read_bytes(), "bytes that belong to no member"),
    ):
        with path.open("wb") as file:
            file.seek(1 << 36)
            file.write(end)
        refused(passing, words, 2)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("name", "method", "words"),
    [("report.json", zipfile.ZIP_STORED, "two members have one name"), ("x", zipfile.ZIP_LZMA, "deflate")],
)
def test_a_zip_file_that_readers_could_take_differently_is_refused(passing, name, method, words):
    with zipfile.ZipFile(passing / CERTIFICATE, "a", method) as archive:
        archive.writestr(name, "{}")
    refused(passing, words, 2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "line 1"),
        ("[]", "not of type 'object'"),
        ("[" * 100_000, "nested too deeply"),
        ("[" + "[]," * 2_000_000 + "[]]", "more lists and objects than its limit of 2,000,000"),
        ('{"cases": [{"extra_calls": [{}, {}, {}, {}, {}]}]}', "the limit is 4 entries"),
        ('{"version": 99}', "format version 99, and this release knows none above"),
        ('{"opset_version": 99, "novelty": 1}', "opset version 99"),
        ('{"selection": {"suite_version": 99}}', "upgrade moespec"),
        ('{"seconds": NaN}', "not a finite number"),
        ('{"cases": [], "cases": []}', "appears twice"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_report_gets_a_plain_error(passing, text, words):
    repack(passing, {"report.json": text})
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
        # A layer is part of other documents, which have the version.
        known = schema["properties"]["version"] if path.stem != "layer" else {"const": 1}
        assert known.get("enum", [known.get("const")])[0] == 1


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


def test_a_waiver_is_shown_and_holds_until_it_expires(tmp_path, monkeypatch):
    out, words = tmp_path / "out", (*QUICK_COMBINE, "--waivers", tmp_path / "waivers.json", "--shrink", "0")
    write_waivers(tmp_path / "waivers.json", "2999-01-01")
    assert certify("WrongOnRandomData", out, *words).status == 0
    assert report_of(out)["summary"]["waived"] > 0
    assert "Tail column" in (out / "report.html").read_text()
    assert "is intact" in moespec("verify", out).out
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
