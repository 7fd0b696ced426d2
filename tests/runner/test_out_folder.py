"""No command replaces a file that moespec did not write, and a failed write costs nothing."""

import errno
from pathlib import Path

import pytest

from support.runner import QUICK_COMBINE, adapter, certify, moespec, report_of, right_outputs

NAMES = ["certificate.moespec", "junit.xml", "report.html", "report.json"]
USERS_OWN = {
    "certificate.moespec": "notes",
    "junit.xml": '<?xml version="1.0"?>\n<testsuites name="pytest tests"/>',
    "report.html": "<!DOCTYPE html>\n<html><head><title>Our moespec conformance</title></head></html>",
    "report.json": '{"format": "mine", "about": {"format": "moespec-report"}}',
}


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    root = tmp_path_factory.mktemp("commands")
    certify("Right", root / "shard", *QUICK_COMBINE, "--shard", "1/1")
    moespec("cases", "--out", root / "cases", *QUICK_COMBINE)
    return {
        "certify": ("certify", "--backend", adapter("Right"), *QUICK_COMBINE),
        "merge": ("merge", root / "shard"),
        "judge": ("judge", root / "cases", right_outputs(root / "cases", root / "outputs")),
    }


@pytest.mark.parametrize(
    ("command", "name"),
    [("certify", "report.html"), ("judge", "junit.xml"), *(("merge", name) for name in NAMES)],
)
def test_a_users_file_stops_the_command_before_any_work(commands, tmp_path, command, name):
    (tmp_path / name).write_text(USERS_OWN[name])
    ran = moespec(*commands[command], "--out", tmp_path)
    assert (ran.status, f"{name} is in the way" in ran.err) == (2, True)
    assert contents(tmp_path) == {name: USERS_OWN[name].encode()}


@pytest.mark.parametrize("command", ["certify", "judge", "merge"])
def test_our_own_files_are_replaced_and_nothing_else_is_left(commands, failing, command):
    (failing / "notes.txt").write_text("mine")
    assert moespec(*commands[command], "--out", failing).status == 0
    assert sorted(contents(failing)) == sorted([*NAMES, "notes.txt"])
    assert report_of(failing)["summary"]["verdict"] == "passed"


@pytest.mark.parametrize("words", [("verify", "--html"), ("compare", "--out")])
def test_a_page_replaces_only_an_earlier_page(passing, tmp_path, words):
    command, flag = words
    (tmp_path / "mine.html").write_text(USERS_OWN["report.html"])
    (tmp_path / "link.html").symlink_to("mine.html")
    before = contents(passing), contents(tmp_path)
    for page in (
        tmp_path / "mine.html",
        tmp_path / "link.html",
        tmp_path,
        *(passing / name for name in NAMES),
    ):
        assert moespec(command, passing, flag, page).status == 2
    assert (contents(passing), contents(tmp_path)) == before
    for _ in range(2):
        assert moespec(command, passing, flag, tmp_path / "page.html").err == ""


def test_a_full_disk_leaves_the_earlier_certificate_and_the_runs_results(failing, monkeypatch):
    def full(path, data, write=Path.write_bytes):
        if path.name == "junit.xml":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    before = contents(failing)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        ran = certify("Right", failing)
    assert (ran.status, "cannot be written: No space left" in ran.err) == (2, True)
    assert contents(failing) == before | {".moespec-unfinished": False}
    assert certify("Right", failing).status == 0
    assert report_of(failing)["resumed"] == report_of(failing)["summary"]["passed"]
