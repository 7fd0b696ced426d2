"""An adapter in another environment: a real virtual environment that holds NumPy and nothing of ours."""

import ast
import json
import os
import shlex
import socket
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest

from moespec.conformance.cases import suite
from moespec.conformance.problem import Problem
from moespec.conformance.runner import boot, launch
from moespec.conformance.runner.environment import OLDEST_PYTHON, Environment, find_environment
from moespec.conformance.runner.isolated import IsolatedBackend, Meeting, limits_for
from support.runner import QUICK_COMBINE, adapter, certify, moespec, report_of

THEIRS = """
import importlib.util, json, multiprocessing, sys
import moespec
from moespec.conformance import Backend

def version():
    return moespec.__version__

class Theirs(Backend):
    name, supports = "theirs", {"Combine": ["float32"]}
    run = staticmethod(moespec.reference)

    def describe(self):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            spawned = pool.apply(version)
        names = ("onnxruntime", "onnx", "jsonschema", "psutil", "ml_dtypes", "wire")
        visible = [name for name in names if importlib.util.find_spec(name)]
        return {"visible": visible, "prefix": sys.prefix, "moespec": spawned}

class Narrow(Theirs):
    supports = {"Combine": ["bfloat16"]}
    describe = Backend.describe
"""


def make_environment(folder, *packages):
    """The packages are links to the installed ones, since a test has no network."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for package in map(distribution, packages):
        for top in {file.parts[0] for file in package.files} - {".."}:
            (site / top).symlink_to(package.locate_file(top))
    return site


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("an environment")
    site = make_environment(folder, "numpy")
    (site / "theirs.py").write_text(THEIRS)
    (site / "theirs-1.dist-info").mkdir()
    (site / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    (site / "theirs-1.dist-info/entry_points.txt").write_text("[moespec.backends]\ntheirs = theirs:Theirs\n")
    (site / "moespec").mkdir()
    (site / "moespec/__init__.py").write_text("raise ImportError('another release of moespec')")
    return folder


def test_an_adapter_that_is_registered_only_there_runs_and_sees_nothing_of_ours(bare, tmp_path):
    words = ("--op", "Combine", "--tier", "quick", "--out", tmp_path)
    ran = moespec("certify", "--backend", "theirs", "--python", bare, *words)
    report = report_of(tmp_path)
    assert ran.status == 0, ran.out
    ours = report["moespec_version"]
    assert report["backend"]["device"] == {"visible": "[]", "prefix": str(bare), "moespec": ours}
    assert report["host"]["adapter's numpy"] == distribution("numpy").version
    assert "Adapter&#39;s python" in (tmp_path / "report.html").read_text()
    assert "is intact" in moespec("verify", tmp_path).out
    assert "no backend has that name" in moespec("certify", "--backend", "theirs", *words).err


def test_the_replay_line_names_the_python(bare, tmp_path):
    ran = certify(
        "LosesLastColumn", tmp_path, *QUICK_COMBINE, "--python", bare / "bin/python", "--shrink", "0"
    )
    words = shlex.split(next(line for line in ran.out.splitlines() if "moespec replay" in line))
    assert words[-2:] == ["--python", str(bare / "bin/python")]
    assert moespec(*words[1:]).status == 1


def test_our_adapters_are_found_by_name_and_say_what_they_lack(bare):
    ran = moespec("backends", "reference", "torch", "cpu", "nonesuch", "--python", bare)
    reference, torch, cpu, nonesuch = ran.out.split("\n\n")[:4]
    assert "needs ml_dtypes" in reference
    assert "torch cannot be imported" in torch
    assert "No module named" in cpu
    assert "theirs, torch" in nonesuch


def test_a_type_that_numpy_lacks_is_asked_for_when_it_is_needed(bare):
    ran = moespec("certify", "--backend", "theirs:Narrow", "--python", bare)
    assert (ran.status, f"{bare}/bin/python' -m pip install ml_dtypes" in ran.err) == (2, True), ran.err
    case = next(case for case in suite(ops=["Combine"]) if case.dtype == "bfloat16")
    with IsolatedBackend(
        adapter("Right"), limits_for("quick"), python=find_environment(str(bare))
    ) as backend:
        result = backend.check(Problem.of(case)).result
    assert (result.status, "bfloat16 needs ml_dtypes" in result.message) == ("not_run", True)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "was not found"),
        ("folder", "has no bin/python"),
        ("text", "is not executable"),
        ("\x7fELF", "cannot be run: Exec format error"),
        ("#!/bin/sh\necho gcc 12", "is not a Python interpreter"),
        ("#!/bin/sh\necho Python 2.7.18 >&2", "is Python 2.7.18, and an adapter needs 3.10"),
        ("#!/bin/sh\necho Python 3.12.1; echo Fatal Python error: no encodings", "no encodings"),
        ("empty", "has no NumPy; run: "),
    ],
)
def test_what_is_no_usable_python_is_named(tmp_path, script, words):
    path = tmp_path / "python"
    if script == "folder":
        path.mkdir()
    elif script == "empty":
        make_environment(path)
    elif script:
        path.write_text(script)
        path.chmod(0o644 if script == "text" else 0o755)
    ran = certify("Right", tmp_path / "out", "--python", path)
    assert (ran.status, words in ran.err) == (2, True), ran.err


def test_a_worker_needs_no_more_than_the_oldest_python():
    code = (
        "import json, sys, moespec.conformance.runner.worker, moespec.spec.reference\n"
        "import moespec.backends.torch\n"
        "ours = [each for name, each in sys.modules.items() if name.startswith('moespec')]\n"
        "print(json.dumps([each.__file__ for each in ours]))"
    )
    later = {"Self", "Never", "LiteralString", "assert_never", "StrEnum", "UTC", "tomllib", "ExceptionGroup"}
    for file in (boot.__file__, *json.loads(subprocess.check_output([sys.executable, "-c", code]))):
        tree = ast.parse(Path(file).read_text(), feature_version=OLDEST_PYTHON)
        assert not later & {node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}, file


def test_the_plug_in_takes_a_python(bare, tmp_path):
    (tmp_path / "test_kernel.py").write_text(
        "import pytest\n"
        f"@pytest.mark.moespec('theirs', ops='Combine', python={str(bare)!r})\n"
        "def test_theirs(moespec_case): moespec_case.check()\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "moespec.pytest_plugin"]
    alone = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ran = subprocess.run([*command, "-k", "dense"], cwd=tmp_path, env=alone, capture_output=True, text=True)
    assert (ran.returncode, " passed" in ran.stdout) == (0, True), ran.stdout


@pytest.mark.skipif(bool(launch.missing_launcher("mpi", Environment())), reason="needs the mpi extra")
def test_ranks_are_launched_there_or_join_from_there(bare, tmp_path, monkeypatch):
    op, spec = "BatchMatMulReduceScatterAlltoAll", adapter("OverRanks")
    lacking = find_environment(str(bare))
    assert "-m pip install mpi4py mpich" in launch.missing_launcher("mpi", lacking)
    make_environment(tmp_path, "numpy", "mpi4py")
    mpiexec = Path(launch._mpiexec(Environment()))
    monkeypatch.setenv("PATH", str(mpiexec.parent), prepend=os.pathsep)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(mpiexec.resolve().parents[1] / "lib"), prepend=os.pathsep)
    case = next(case for case in suite("quick", ops=[op]) if (case.dtype, case.ranks) == ("float16", 4))
    python = find_environment(str(tmp_path))
    with IsolatedBackend(spec, limits_for("full"), python=python) as backend:
        assert backend.check(Problem.of(case), repeat=False).result.status == "passed"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = [
            "--backend",
            spec,
            "--python",
            tmp_path,
            "--connect",
            f"127.0.0.1:{listener.getsockname()[1]}",
        ]
        command = [mpiexec, "-n", "4", sys.executable, "-m", "moespec", "worker", *words]
        with (
            subprocess.Popen(command, env={**os.environ, "MOESPEC_TOKEN": "secret"}),
            IsolatedBackend(
                spec, limits_for("full"), python=python, meeting=Meeting(listener, "secret")
            ) as backend,
        ):
            assert backend.check(Problem.of(case), repeat=False).result.status == "passed"
