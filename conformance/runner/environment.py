"""The Python in which workers run: the runner's own, or the one that `--python` names."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import distribution, version
from importlib.util import find_spec
from pathlib import Path

from moespec.conformance.discovery import GROUP, registered, target_of
from moespec.errors import MoespecError
from moespec.text import excerpt
from . import boot, wire

OLDEST_PYTHON = (3, 10)
_ANSWER_SECONDS = 120


@dataclass(frozen=True)
class Environment:
    """The runner's own. ``typed`` is the argument of `--python`, and ``versions`` go into the report."""

    executable: str = sys.executable
    scripts: str = sysconfig.get_path("scripts")
    typed: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)

    def command(self, task: str) -> list[str]:
        return [self.executable, boot.__file__, task]

    def variables(self) -> dict[str, str]:
        own = {key: value for key, value in os.environ.items() if key != boot.VARIABLE}
        return {**own, wire.PATH_VARIABLE: os.pathsep.join(sys.path)}

    def has(self, module: str) -> bool:
        return find_spec(module) is not None

    def names(self) -> list[str]:
        """Those of the adapters that can be asked for by name."""
        return registered()

    def locate(self, spec: str) -> str:
        """What a worker is told to load."""
        return spec

    def how_to_install(self, extra: str, *packages: str) -> str:
        return f"in moespec's checkout, run: pip install '.[{extra}]'"


@dataclass(frozen=True)
class _Other(Environment):
    modules: frozenset[str] = frozenset()
    theirs: tuple[tuple[str, str], ...] = ()

    def variables(self) -> dict[str, str]:
        """As if the environment were activated, so that its compilers and launchers are found."""
        package = json.dumps([list(sys.modules["moespec"].__path__), version("moespec")])
        path = os.pathsep.join([self.scripts, *os.get_exec_path()])
        return {**_neutral_variables(), "PATH": path, boot.VARIABLE: package}

    def has(self, module: str) -> bool:
        return module in self.modules

    def names(self) -> list[str]:
        return sorted({name for name, _ in self._points()})

    def locate(self, spec: str) -> str:
        if ":" in spec or spec.endswith(".py"):
            return spec
        target = target_of(spec, self._points())
        return spec if (spec, target) in self.theirs else target

    def how_to_install(self, extra: str, *packages: str) -> str:
        # As it was typed, since this goes into reports.
        python = os.path.join(self.typed, "bin", "python") if os.path.isdir(self.typed) else self.typed
        return f"run: {shlex.join([python, '-m', 'pip', 'install', *packages])}"

    def _points(self) -> list[tuple[str, str]]:
        ours = distribution("moespec").entry_points.select(group=GROUP)
        return [*((each.name, each.value) for each in ours), *self.theirs]


def find_environment(python: str | None) -> Environment:
    """``python`` is an interpreter's path or name, or the folder of an environment. None is the runner's."""
    if python is None:
        return Environment()
    path = os.path.expanduser(python)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if not found:
        why = (
            "has no bin/python"
            if os.path.isdir(path)
            else "is not executable"
            if Path(path).is_file()
            else "was not found"
        )
        raise MoespecError(
            f"--python: '{python}' {why}; give a Python interpreter or an environment's folder"
        )
    # Links stay as they are, since a virtual environment is known by the path of its link.
    executable = os.path.abspath(found)
    stated = re.search(r"^Python (\d+)\.(\d+)\S*", _answer(python, executable, "--version"), re.MULTILINE)
    if not stated:
        raise MoespecError(f"--python: '{python}' is not a Python interpreter")
    if (int(stated[1]), int(stated[2])) < OLDEST_PYTHON:
        oldest = ".".join(map(str, OLDEST_PYTHON))
        raise MoespecError(f"--python: '{python}' is {stated[0]}, and an adapter needs {oldest} or later")
    printed = _answer(python, executable, boot.__file__, "describe")
    if not (line := re.search(f"^{boot.MARK}(.*)", printed, re.MULTILINE)):
        raise MoespecError(f"--python: '{python}' does not start:\n{excerpt(printed.strip())}")
    facts = json.loads(line[1])
    modules, theirs = frozenset(facts["modules"]), tuple(map(tuple, facts["backends"]))
    other = _Other(executable, facts["scripts"], python, facts["versions"], modules, theirs)
    if not other.has("numpy"):
        raise MoespecError(
            f"--python: '{python}' has no NumPy; {other.how_to_install('', 'numpy', 'ml_dtypes')}"
        )
    return other


def _neutral_variables() -> dict[str, str]:
    """PYTHONHOME would give another Python the runner's libraries."""
    own = ("PYTHONHOME", "VIRTUAL_ENV", boot.VARIABLE, wire.PATH_VARIABLE)
    return {key: value for key, value in os.environ.items() if key not in own}


def _answer(python: str, *command: str) -> str:
    try:
        ran = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_neutral_variables(),
            timeout=_ANSWER_SECONDS,
        )
    except OSError as error:
        raise MoespecError(f"--python: '{python}' cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise MoespecError(f"--python: '{python}' did not answer within {_ANSWER_SECONDS} s") from None
    return ran.stdout.decode(errors="replace")
