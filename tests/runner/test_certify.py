import json
import re
import shlex
import shutil
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from moespec.conformance.cases import suite
from moespec.conformance.claims import Claims
from moespec.conformance.tensorfile import decode
from moespec.text import without_own_folders
from support.runner import (
    ADAPTERS,
    QUICK_COMBINE,
    adapter,
    certify,
    forge,
    members_of,
    moespec,
    repack,
    report_of,
    with_status,
)


def test_the_reference_passes_every_operator_and_verifies(tmp_path):
    ran = moespec("certify", "--backend", "reference", "--tier", "quick", "--out", tmp_path)
    summary = report_of(tmp_path)["summary"]
    assert (ran.status, summary["passed"], summary["certifies"]) == (0, len(suite("quick", opset=2)), False)
    verified = moespec("verify", tmp_path)
    assert (verified.status, "is intact" in verified.out) == (3, True)
    assert verified.out.splitlines()[-1] == ran.out.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "op", "reason"),
    [("Declines", "Combine", "not today"), ("Right", "Dispatch", "Dispatch is not claimed")],
)
def test_a_run_that_checked_nothing_is_no_pass(tmp_path, name, op, reason):
    ran = certify(name, tmp_path, "--tier", "quick", "--op", op)
    assert (ran.status, reason in ran.out) == (3, True)
    assert int(ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors")) > 0
    assert moespec("verify", tmp_path).status == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--backend", "nonesuch"], "no backend has that name"),
        (["--backend", "nonesuch.py:Mine"], "there is no file nonesuch.py"),
        (["--backend", "nonesuch:Mine"], "No module named 'nonesuch'"),
        (["--backend", adapter("Nonesuch")], "has no class 'Nonesuch'; its backends: Right"),
        (["--backend", adapter("Path")], "is not a subclass"),
        (["--backend", ADAPTERS], "adapters.py:CLASS; its backends: Right"),
        (["--backend", adapter("Idle")], "Idle needs a method `run(self, op, inputs, attrs)`"),
        (["--case", "*" * 201], "patterns of 200 characters"),
        (["--backend", adapter("NoDevice")], "pip install foo-driver"),
        (["--backend", adapter("CrashesOnStart")], "SIGABRT"),
        (["--op", "Expert"], "did you mean Experts?"),
        (["--shard", "0/2"], "1 <= i <= n"),
        (["--shard", "half"], "written i/n"),
        (["--seed", "-1"], "the seed is from 0"),
        (["--timeout", "nan"], "the time limit must be above 0"),
        (["--backend", adapter("Right"), "--op", "Combine", "--case", "nonesuch"], "matches 'nonesuch'"),
    ],
)
def test_a_run_that_cannot_start_exits_2_and_keeps_the_last_report(passing, words, message):
    before = (passing / "report.json").read_bytes()
    ran = moespec("certify", "--out", passing, *words)
    assert ran.status == 2
    assert message in ran.err
    assert (passing / "report.json").read_bytes() == before


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({"supports": {"Expert": ["float32"]}}, "did you mean Experts?"),
        ({"supports": {"Experts": ["fp32"]}}, "never 'fp32'"),
        ({"limits": {"Experts": ["hidden > 3"]}}, "hidden"),
        ({"options": ["fast-math"]}, "fast-math"),
    ],
)
def test_a_slip_in_the_claims_is_an_error(claims, message):
    with pytest.raises(Exception, match=message):
        Claims.from_json({"name": "mine", "supports": {}, **claims}, "claims")


@pytest.mark.parametrize(
    ("limit", "inside"),
    [
        ("H % 2 == 0", lambda inputs: inputs["rows"].shape[1] % 2 == 0),
        ("all(index >= 0)", lambda inputs: (inputs["index"] >= 0).all()),
    ],
)
def test_limits_narrow_the_claim_by_size_or_data(limit, inside):
    claims = Claims(name="mine", supports={"Combine": ["float16"]}, limits={"Combine": [limit]})
    cases = [case for case in suite(ops=["Combine"]) if case.dtype == "float16" and not case.breaks]
    claimed = [claims.excludes(case) is None for case in cases]
    assert claimed == [inside(case.inputs()[0]) for case in cases]
    assert set(claimed) == {True, False}


def test_a_module_is_found_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(ADAPTERS.parent)
    assert moespec("certify", "--backend", "adapters:Right", "--out", tmp_path, *QUICK_COMBINE).status == 0


@pytest.mark.parametrize(
    ("out", "words"),
    [("file", "is a file"), ("file/below", "cannot be made"), (".", "report.html is in the way")],
)
def test_a_folder_that_cannot_be_written_is_named(tmp_path, out, words):
    (tmp_path / "file").touch()
    (tmp_path / "report.html").mkdir()
    ran = certify("Right", tmp_path / out)
    assert (ran.status, words in ran.err) == (2, True)


def test_junit_has_only_the_attributes_of_its_schema(failing):
    """Those of junit-10.xsd, which Jenkins and pytest hold reports to."""
    counts = {"name", "tests", "failures", "errors", "time"}
    allowed = {"testsuites": counts, "testsuite": {*counts, "skipped", "timestamp"}}
    allowed["testcase"] = {"name", "classname", "time"}
    for element in ElementTree.parse(failing / "junit.xml").iter():
        assert element.attrib.keys() <= allowed.get(element.tag, {"type", "message"})


def test_a_failure_is_shrunk_and_replays(failing):
    case = next(case for case in with_status(report_of(failing), "failed") if case.get("shrunk"))
    saved = failing / "failures" / case["id"]
    [inputs] = decode(members_of(failing)[f"failures/{case['id']}/inputs.safetensors"])
    assert (inputs["index"].shape, inputs["rows"].shape[1]) == ((1, 1), 3)
    again = moespec("replay", saved, "--backend", adapter("LosesLastColumn"))
    assert again.status == 1
    assert "out[0, 2]: expected" in again.out
    assert moespec("replay", saved, "--backend", adapter("Right")).status == 0
    file = failing / "certificate.moespec"
    for words in ((file, "--case", case["id"]), (file / "failures" / case["id"],)):
        assert moespec("replay", *words, "--backend", adapter("LosesLastColumn")).status == 1
    assert "is a whole certificate" in moespec("replay", file).err
    assert "failures/nonesuch/case.json is missing" in moespec("replay", failing / "failures/nonesuch").err


def test_the_printed_replay_command_runs(tmp_path):
    ran = certify("CachesByShape", tmp_path / "with space")
    assert "depends on earlier calls" in ran.out
    command = next(line for line in ran.out.splitlines() if "moespec replay" in line)
    assert moespec(*shlex.split(command)[1:]).status == 1


@pytest.fixture
def folder(failing, tmp_path):
    """A saved failure, unzipped to be sent to somebody."""
    with zipfile.ZipFile(failing / "certificate.moespec") as archive:
        archive.extractall(tmp_path / "unzipped")
    return next((tmp_path / "unzipped").rglob("case.json")).parent


def test_a_saved_case_does_not_choose_the_code_to_run(folder):
    ran = moespec("replay", folder / "case.json")
    assert ran.status == 2
    assert "add --backend" in ran.err


def test_a_saved_adapter_with_a_line_break_is_named_in_one_line(folder):
    saved = json.loads((folder / "case.json").read_text())
    (folder / "case.json").write_text(json.dumps(saved | {"adapter": "a\nb"}))
    assert moespec("replay", folder).err == "moespec: add --backend; the case was saved from 'a\\nb'\n"


def test_a_backends_words_stay_text(tmp_path):
    ran = certify("Hostile", tmp_path, *QUICK_COMBINE, "--shrink", "0")
    shown = "<script>alert(1)</script>]]>&\\x1b[31m[bold red]\\x00\\ud800"
    assert ran.status == 1
    assert shown in ran.out
    assert "<script" not in (tmp_path / "report.html").read_text()
    assert (
        ElementTree.parse(tmp_path / "junit.xml").find(".//failure").get("message") == f"ValueError: {shown}"
    )
    verified = moespec("verify", tmp_path)
    assert "intact" in verified.out
    assert "\x1b" not in ran.out + ran.err + verified.out


def test_shards_merge_into_the_whole_run(tmp_path, failing):
    shards = [tmp_path / name for name in "ab"]
    for number, folder in enumerate(shards, 1):
        certify("LosesLastColumn", folder, *QUICK_COMBINE, "--shard", f"{number}/2")
    assert (
        moespec("merge", shards[1], shards[0] / "certificate.moespec", "--out", tmp_path / "all").status == 1
    )
    merged, whole = report_of(tmp_path / "all"), report_of(failing)
    assert merged["summary"] == whole["summary"]
    assert [case.get("outputs") for case in merged["cases"]] == [
        case.get("outputs") for case in whole["cases"]
    ]
    assert "intact" in moespec("verify", tmp_path / "all").out

    assert "holds one of the shards" in moespec("merge", *shards, "--out", shards[0]).err

    before = (tmp_path / "all/certificate.moespec").read_bytes()
    repack(shards[1], {next(iter(members_of(shards[1]))): bytes(33 << 20)})
    assert "more than its limit" in moespec("merge", *shards, "--out", tmp_path / "all").err
    assert (tmp_path / "all/certificate.moespec").read_bytes() == before

    certify("Right", tmp_path / "c", *QUICK_COMBINE, "--shard", "2/2")
    stopped = shutil.copytree(shards[0], tmp_path / "stopped")
    forge(stopped, lambda report: report["cases"][0].update(status="not_run", cause="interrupted"))
    for folders, message in [
        (shards[:1], "shards are missing: 2/2"),
        ([*shards, shards[0]], "both shard 1/2"),
        ([shards[0], tmp_path / "c"], "differ in their backend"),
        ([shards[0], failing], "is not a shard"),
        ([stopped], "was interrupted"),
    ]:
        ran = moespec("merge", *folders, "--out", tmp_path / "none")
        assert (ran.status, message in ran.err) == (2, True)


def test_reports_side_by_side(passing, failing, tmp_path):
    assert moespec("compare", passing, failing / "report.json", "--out", tmp_path / "both.html").status == 0
    page = (tmp_path / "both.html").read_text()
    assert page.index(">right</a>") < page.index(">loses-last-column</a>")
    assert "http" not in page.replace("http-equiv", "")
    assert "ran different cases" not in page
    certify("Right", failing, *QUICK_COMBINE, "--seed", "1")
    assert (
        moespec("compare", passing, failing / "certificate.moespec", "--out", tmp_path / "both.html").status
        == 0
    )
    assert "ran different cases" in (tmp_path / "both.html").read_text()


def test_a_broken_entry_point_does_not_take_the_others_down(tmp_path, monkeypatch):
    (tmp_path / "dies.py").write_text("import os\nos.abort()\n")
    (tmp_path / "other-1.dist-info").mkdir()
    (tmp_path / "other-1.dist-info/METADATA").write_text("Name: other\nVersion: 1\n")
    points = "[moespec.backends]\ndies = dies:Mine\nabsent = nonesuch:Mine\nfoo = support.adapters:NoDevice\n"
    (tmp_path / "other-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    ran = moespec("backends", "dies", "absent", "foo", "reference")
    dies, absent, foo, reference = re.split(r"\n\n(?=\S)", ran.out)
    assert ran.status == 0
    assert "SIGABRT" in dies
    assert "No module named 'nonesuch'" in absent
    assert "pip install foo-driver" in foo
    assert "Combine: float32" in foo
    assert reference.startswith("reference: ready")


def test_the_home_folder_is_hidden_from_a_run_above_it_too(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    monkeypatch.chdir(tmp_path)
    assert without_own_folders(f"{tmp_path}/alice/mine.py {tmp_path}/out") == "~/mine.py ./out"


def test_a_certificate_does_not_name_the_users_folders(tmp_path, monkeypatch):
    home, work = tmp_path / "alice", tmp_path / "secret-project"
    home.mkdir()
    work.mkdir()
    (home / "mine.py").write_text(
        "import os, moespec.conformance\n"
        "class Mine(moespec.conformance.Backend):\n"
        "    name, supports = 'mine', {'Combine': ['float32']}\n"
        "    def run(self, *call): open(os.path.abspath('tuning.json'))\n"
    )
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(work)
    ran = moespec("certify", "--backend", home / "mine.py", "--out", work / "out", *QUICK_COMBINE)
    stored = b"".join([*members_of(work / "out").values(), *map(Path.read_bytes, work.glob("out/*ml"))])
    assert b"'./tuning.json'" in stored
    assert b"alice" not in stored
    assert b"secret-project" not in stored
    command = next(line for line in ran.out.splitlines() if "moespec replay" in line)
    assert "'~/mine.py'" in command
    assert moespec(*shlex.split(command)[1:]).status == 1
