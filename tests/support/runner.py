"""Running the command line in this process, and forging certificates."""

import contextlib
import hashlib
import io
import json
import shutil
import sys
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

from moespec.cli.main import main
from moespec.conformance.certificate.archive import CERTIFICATE, MANIFEST, REPORT
from moespec.conformance.certificate.report import parse_report

ADAPTERS = Path(__file__).with_name("adapters.py")
QUICK_COMBINE = ("--tier", "quick", "--op", "Combine")


@dataclass
class Ran:
    status: int
    out: str
    err: str


def adapter(name):
    return f"{ADAPTERS}:{name}"


def moespec(*words):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["moespec", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    return Ran(status, out.getvalue(), err.getvalue())


def certify(name, out, *words):
    return moespec("certify", "--backend", adapter(name), "--out", out, *(words or QUICK_COMBINE))


def report_of(folder):
    return json.loads((folder / REPORT).read_text())


def with_status(report, status):
    return [case for case in report["cases"] if case["status"] == status]


def right_outputs(cases, outputs):
    """What a flawless program would write, but for its refusals."""
    for golden in cases.rglob("golden"):
        shutil.copytree(
            golden, outputs / golden.relative_to(cases).with_name("test_data_set_0"), dirs_exist_ok=True
        )
    return outputs


def members_of(folder):
    with zipfile.ZipFile(folder / CERTIFICATE) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def repack(folder, changes):
    """Write the certificate's file anew, with members changed or, for None, left out."""
    members = members_of(folder) | changes
    with zipfile.ZipFile(folder / CERTIFICATE, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)


def reseal(folder):
    """In format 1, recompute the manifest's digests, and drop the files that are gone."""
    manifest = json.loads((folder / MANIFEST).read_text())
    present = [name for name in manifest["files"] if (folder / name).exists()]
    manifest["files"] = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in present}
    (folder / MANIFEST).write_text(json.dumps(manifest))


def forge(folder, edit):
    """Edit the report as a careful forger would, who also mends the summary and the checksums."""
    document = report_of(folder)
    edit(document)
    report, _ = parse_report(json.dumps(document).encode(), folder / REPORT, document["version"])
    (folder / REPORT).write_text(text := json.dumps(document | {"summary": report.summary}))
    if (folder / CERTIFICATE).exists():
        repack(folder, {REPORT: text})
    else:
        reseal(folder)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def assert_all_ended(pid_folder):
    """Every process that left its id in the folder is gone, or is a zombie that init has yet to collect."""

    def ended(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        return True

    pids = [int(path.name) for path in pid_folder.iterdir()]
    assert pids
    wait_until(lambda: all(map(ended, pids)), 20)
