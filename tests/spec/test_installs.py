"""moespec is on no package index, so to install it by name is to fail, or to run a stranger's code."""

import re
import subprocess

import pytest

from support.pages import ROOT

NAME = r"moespec(?![\w./:-])"
INSTALLER = r"\b(?:pip3?|pipx|uv|poetry|conda|mamba) (?:tool )?(?:install|add|download)"
ARGUMENT = r"(?: +[^\s`#&;]+| +\\\n)"
BY_NAME = re.compile(
    rf"moespec\[(?!\\)|{INSTALLER}{ARGUMENT}*? +['\"]?{NAME}|^dependencies = \[[^]]*['\"]{NAME}", re.MULTILINE
)


@pytest.mark.parametrize(
    ("text", "is_by_name"),
    [
        ("It needs moespec[export].", True),
        ("run `pip install moespec`", True),
        ("uv add 'moespec>=0.2'", True),
        ("python -m pip install --upgrade numpy \\\n    moespec", True),
        ('dependencies = [\n    "numpy",\n    "moespec",\n]', True),
        ("pip install '.[export]'  # in a checkout of moespec", False),
        ("pip install wheels/moespec-*.whl moespec-0.2.0.tar.gz ./moespec && moespec certify", False),
    ],
)
def test_what_counts_as_by_name(text, is_by_name):
    assert bool(BY_NAME.search(text)) == is_by_name


def test_nothing_says_to_install_it_by_name():
    if not (ROOT / ".git").exists():
        pytest.skip("only git knows which files are the project's")
    listed = subprocess.check_output(["git", "grep", "-Il", "moespec"], cwd=ROOT, text=True).splitlines()
    texts = {
        name: (ROOT / name).read_text("utf-8") for name in listed if name != "tests/spec/test_installs.py"
    }
    assert {"README.md", "Makefile", "src/moespec/exporter/README.md.j2"} <= texts.keys()
    assert {name: found[0] for name, text in texts.items() if (found := BY_NAME.search(text))} == {}
