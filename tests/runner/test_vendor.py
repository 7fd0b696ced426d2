"""An adapter inside a package, and the pytest plug-in."""

import shutil
import subprocess
import sys
from pathlib import Path

from support.runner import ADAPTERS, moespec

ROOT = Path(__file__).parents[2]


def run_pytest(folder, *words):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_file_of_a_package_may_import_its_neighbours():
    assert "ready" in moespec("backends", ROOT / "examples/vendor/acme_moe/adapter.py").out


def test_the_plug_in_fails_wrong_cases_and_survives_a_crash(tmp_path):
    shutil.copy(ADAPTERS, tmp_path)
    (tmp_path / "test_kernel.py").write_text(
        "import pytest\n"
        "from adapters import Crashes, LosesLastColumn\n"
        "@pytest.mark.moespec(Crashes, ops=['Combine'])\n"
        "def test_crashes(moespec_case): moespec_case.check()\n"
        "@pytest.mark.moespec(LosesLastColumn, ops=['Combine'])\n"
        "def test_wrong(moespec_case): moespec_case.check()\n"
    )
    ran = run_pytest(tmp_path, "-k", "dense")
    assert ran.returncode == 1
    assert "exited with status 7" in ran.stdout
    assert "FAILED test_kernel.py::test_wrong[Combine/dense/float32/" in ran.stdout


def test_the_plug_in_is_inert_unless_asked_for(tmp_path):
    (tmp_path / "test_plain.py").write_text(
        "import sys\n"
        "def test_light():\n"
        "    assert 'moespec.pytest_plugin' in sys.modules\n"
        "    assert 'numpy' not in sys.modules\n"
    )
    assert run_pytest(tmp_path).returncode == 0
