"""The example package, installed as its vendor would install it, and the pytest plug-in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.runner import ADAPTERS, moespec, report_of

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendor")
    source = shutil.copytree(ROOT / "examples/vendor", folder / "source")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", folder / "site", source],
        check=True,
    )
    return folder / "site"


def run_pytest(folder, *words, path=""):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_installed_package_earns_a_certificate(site, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site)
    assert "acme: ready" in moespec("backends", "acme").out
    assert moespec("certify", "--backend", "acme", "--op", "Experts", "--out", tmp_path).status == 0
    assert report_of(tmp_path)["summary"]["certifies"]
    assert moespec("verify", tmp_path / "certificate.moespec").status == 0


def test_a_file_of_a_package_may_import_its_neighbours():
    assert "ready" in moespec("backends", ROOT / "examples/vendor/acme_moe/adapter.py").out


def test_its_own_tests_run_the_suite(site):
    ran = run_pytest(site.parent / "source", "--moespec-tier", "quick", "-k", "dense and bfloat16", path=site)
    assert ran.returncode == 0, ran.stdout
    assert " passed" in ran.stdout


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


def test_the_guides_adapter_passes_as_it_is_printed(tmp_path):
    guide = (ROOT / "docs/certify-your-kernel.md").read_text("utf-8")
    (tmp_path / "mine.py").write_text(guide.split("```python\n")[1].split("```")[0])
    assert (
        moespec("certify", "--backend", tmp_path / "mine.py", "--op", "Combine", "--out", tmp_path).status
        == 0
    )
