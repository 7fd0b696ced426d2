"""An interrupted run goes on where it stopped, unless its backend may have changed."""

import copy
import os
import shutil
import subprocess
import sys
from unittest import mock

import ml_dtypes
import pytest

from moespec.conformance.runner.isolated import IsolatedBackend
from moespec.conformance.runner.journal import JOURNAL, open_journal
from moespec.conformance.runner.sources import collecting
from support.runner import ADAPTERS, QUICK_COMBINE, moespec, report_of, wait_until, with_status

# The files `stall`, `fault`, `firmware` and `noise` are only looked for, which no worker notes.
ADAPTER = """
import ctypes, os, random, subprocess, tempfile, time
from pathlib import Path
import numpy as np
import adapters

HERE = Path(__file__).parent


class Mine(adapters.Right):
    calls = 0

    def run(self, op, inputs, attrs):
        self.calls += 1
        with open(HERE / "log", "a") as log:
            log.write(".")
        if self.calls == 1:
            import lazy
            (HERE / "tuning.json").read_text()
            ctypes.CDLL(None).dlopen(os.fsencode(HERE / "kernel.so"), 1)
            with tempfile.TemporaryDirectory() as scratch:
                subprocess.run(["cp", HERE / "kernel.cu", f"{scratch}/built"], check=True)
                Path(scratch, "built").read_text()
        if self.calls > 30 and (HERE / "stall").exists():
            time.sleep(600)
        if (HERE / "fault").exists():
            (HERE / "fault").unlink()
            raise RuntimeError("once in a blue moon")
        out = super().run(op, inputs, attrs)["out"]
        if (HERE / "firmware").exists():
            out *= 2
        if (HERE / "noise").exists():
            out *= 1 + random.random()
        return {"out": out}
"""
REPORT = "moespec.conformance.certificate.report"
FILES = ["mine.py", "adapters.py", "lazy.py", "tuning.json", "kernel.cu", "kernel.so"]


class Kernel:
    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        shutil.copy(ADAPTERS, folder)
        shutil.copy(ml_dtypes._ml_dtypes_ext.__file__, folder / "kernel.so")
        (folder / "mine.py").write_text(ADAPTER)
        for name in ("lazy.py", "tuning.json", "kernel.cu"):
            (folder / name).write_text("{}")
        self.options = [*QUICK_COMBINE, "--shrink", "0"]

    @property
    def words(self):
        return ["certify", "--backend", self.folder / "mine.py", "--out", self.out, *self.options]

    @property
    def journal(self):
        return self.out / JOURNAL / "results.jsonl"

    def interrupt(self):
        """Ctrl-C, as the third case begins."""
        left = [1, 2]

        def attempt(*arguments, real=IsolatedBackend.attempt, **named):
            if not left:
                raise KeyboardInterrupt
            left.pop()
            return real(*arguments, **named)

        with mock.patch.object(IsolatedBackend, "attempt", attempt):
            ran = moespec(*self.words)
        assert (ran.status, "same command again to resume" in ran.out) == (130, True)

    def finish(self):
        return moespec(*self.words), report_of(self.out)


@pytest.fixture
def kernel(tmp_path):
    return Kernel(tmp_path)


@pytest.fixture(scope="module")
def _interrupted(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("interrupted"))
    kernel.interrupt()
    return kernel


@pytest.fixture
def interrupted(_interrupted, tmp_path):
    """A copy of one interrupted run, for tests that leave the backend's files as they are."""
    kernel = copy.deepcopy(_interrupted)
    kernel.out = shutil.copytree(kernel.out, tmp_path / "out")
    yield kernel
    (kernel.folder / "firmware").unlink(missing_ok=True)


def test_the_same_command_resumes_a_killed_run(kernel, monkeypatch):
    kernel.options += ["--tier", "full", "--shard", "1/5"]
    (kernel.folder / "stall").touch()
    with subprocess.Popen([sys.executable, "-m", "moespec", *kernel.words], env=os.environ) as run:
        wait_until(lambda: kernel.journal.exists() and kernel.journal.read_bytes().count(b'"passed"') > 3)
        run.kill()
    (kernel.folder / "stall").unlink()
    with kernel.journal.open("ab") as journal:
        journal.write(b"a line that the kill cut sh")
    monkeypatch.setenv("SSH_TTY", "another login")
    ran, report = kernel.finish()
    assert (ran.status, "Resuming the interrupted run" in ran.err) == (0, True), ran.err
    assert 3 < report["resumed"] < report["summary"]["passed"]
    assert "is intact" in moespec("verify", kernel.out).out
    assert not (kernel.out / JOURNAL).exists()


@pytest.mark.parametrize("varies", [False, True])
def test_a_failure_that_does_not_come_back_is_not_forgotten(kernel, varies):
    (kernel.folder / "fault").touch()
    kernel.interrupt()
    if varies:
        (kernel.folder / "noise").touch()
    ran, report = kernel.finish()
    assert (ran.status, "cases that passed are run again" in ran.err) == (1, varies)
    assert sum("blue moon" in case["message"] for case in with_status(report, "failed")) == 1
    assert report["resumed"] == (1 if varies else 2)


def test_every_file_of_the_backend_is_watched(kernel):
    kernel.interrupt()
    with collecting() as sources, open_journal(kernel.out, sources) as journal:
        assert sources.changed_since(journal.files) is None
        assert "another run is writing" in moespec(*kernel.words).err
    for path in (kernel.folder / name for name in FILES):
        # The same size and time of modification, as `cp -p` may leave them.
        before = path.stat()
        path.write_bytes(path.read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with collecting() as sources:
            assert sources.changed_since(journal.files) == str(path)
        del journal.files[str(path)]
    ran, report = kernel.finish()
    assert (report["resumed"], ".py has changed" in ran.err) == (0, True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda kernel, _: (kernel.folder / "firmware").touch(), "now gives another result"),
        (lambda _, patch: patch.setenv("ACME_FAST_PATH", "1"), "an environment variable has changed"),
        (lambda kernel, _: kernel.options.extend(["--seed", "1"]), "the selection of cases has changed"),
        (lambda kernel, _: kernel.options.extend(["--max-ranks", "1"]), "its claims has changed"),
        (lambda _, patch: patch.setattr(f"{REPORT}.version", lambda _: "9"), "the version of moespec"),
        (
            lambda kernel, _: kernel.options.extend(["--python", sys.executable]),
            "adapter's Python has changed",
        ),
        (lambda kernel, _: damage(kernel.journal), "its record is damaged"),
    ],
)
def test_nothing_is_carried_over_a_change(interrupted, monkeypatch, change, words):
    change(interrupted, monkeypatch)
    ran, report = interrupted.finish()
    assert (report["resumed"], words in ran.err) == (0, True), ran.err


def damage(path):
    path.write_bytes(path.read_bytes().replace(b"passed", b"parsed", 1))


def test_a_result_whose_outputs_were_lost_is_earned_again(interrupted):
    (interrupted.out / JOURNAL / "evidence.bin").write_bytes(b"")
    ran, report = interrupted.finish()
    assert (ran.status, report["resumed"] < 2) == (0, True)
    assert "is intact" in moespec("verify", interrupted.out).out
