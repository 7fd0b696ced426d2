"""No change to a released name, signature, flag or operator goes unnoticed."""

import re
import tomllib
from importlib.util import find_spec

import pytest

import moespec
from support import interface
from support.pages import ROOT

RELEASES = sorted((ROOT / "tests" / "frozen" / "interface").glob("*.txt"))
HAS_EXTRAS = all(map(find_spec, ("torch", "transformers", "onnxscript", "triton")))


def test_every_release_is_still_served():
    today = set(interface.promises(HAS_EXTRAS))
    assert RELEASES
    for release in RELEASES:
        lines = release.read_text("utf-8").splitlines()
        frozen = {line for line in lines if HAS_EXTRAS or not line.startswith(interface.WITH_EXTRAS)}
        assert interface.broken(frozen, today) == [], release.name


@pytest.mark.parametrize(
    ("later", "is_broken"),
    [
        (lambda a, b=1, c=2, *, d=3: None, False),
        (lambda a=0, b=1: None, False),
        (lambda a: None, True),
        (lambda x, b=1: None, True),
        (lambda a, b=2: None, True),
        (lambda a, c=2, b=1: None, True),
        (lambda a, *, b=1: None, True),
        (lambda a, b=1, *, c: None, True),
    ],
)
def test_what_counts_as_a_break(later, is_broken):
    frozen, today = (set(interface.parameters("f", each)) for each in (lambda a, b=1: None, later))
    assert bool(interface.broken(frozen, today)) == is_broken


def test_the_page_lists_all_that_the_front_doors_export():
    listed = {name.removesuffix("()") for name in interface.documented_names()}
    for module in (moespec, moespec.conformance, moespec.distributed, moespec.generation):
        for name in (f"{module.__name__}.{each}" for each in module.__all__):
            assert any(each == name or each.startswith(f"{name}.") for each in listed), name


def test_the_page_lists_every_command_and_flag():
    table = interface.PAGE.read_text("utf-8").partition("## Commands")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([a-z]+)(?: .*?)?` \|(.*?)\|", table, re.MULTILINE)
    listed = {name: set(re.findall(r"--[\w-]+", flags)) for name, flags in rows}
    assert listed == {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if "--" in flag}
        for name, command in interface.commands().items()
    }


def test_the_page_lists_every_extra_that_is_for_users():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    table = interface.PAGE.read_text("utf-8").partition("| Extra |")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == extras.keys() - {"test", "lint"}
