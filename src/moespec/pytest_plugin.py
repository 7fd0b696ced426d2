"""The suite as parametrised tests. Nothing happens, and nothing heavy is imported, until a test asks:

@pytest.mark.moespec("my_kernels.adapter:MyBackend", tier="quick")
def test_conformance(moespec_case):
    moespec_case.check()
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest

from moespec.errors import MoespecError

if TYPE_CHECKING:
    from moespec.conformance.cases import Case
    from moespec.conformance.runner.isolated import IsolatedBackend

_BACKENDS = pytest.StashKey[dict[tuple[str, str, str | None], "IsolatedBackend"]]()


@dataclass(frozen=True)
class ConformanceCase:
    """The `moespec_case` argument. ``case`` has `id`, `op`, `kind`, `dtype`, `attrs` and `inputs()`."""

    case: Case
    backend: IsolatedBackend
    repeat: bool

    def __repr__(self) -> str:
        return f"<{self.case.id} on {self.backend.spec}>"

    def check(self) -> None:
        """Run the case in a worker as `moespec certify` does, and fail the test unless it passes."""
        from moespec.conformance.problem import Problem
        from moespec.text import plain_text

        result = self.backend.check(Problem.of(self.case), repeat=self.repeat).result
        if result.status != "passed":
            pytest.fail(plain_text(f"{self.case.id}: {result.message}\n{result.log}".strip()), pytrace=False)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("moespec", "moespec conformance (these override the marker)")
    group.addoption("--moespec-backend", metavar="BACKEND", help="NAME, FILE.py:CLASS or MODULE:CLASS")
    group.addoption("--moespec-python", metavar="PATH", help="the Python in which the adapter runs")
    group.addoption("--moespec-tier", choices=("quick", "full", "large"))
    group.addoption("--moespec-seed", type=int, metavar="N")
    group.addoption("--moespec-timeout", type=float, metavar="SECONDS", help="for one call")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "moespec(backend, tier='quick', seed=0, ops=(), python=None): the cases for moespec_case"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "moespec_case" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("moespec") or pytest.mark.moespec.mark
    try:
        cases = _collect(metafunc.config, *marker.args, **marker.kwargs)
    except MoespecError as error:
        raise pytest.Collector.CollectError(f"moespec: {error}") from None
    metafunc.parametrize("moespec_case", cases, ids=[each.case.id for each in cases])


def pytest_unconfigure(config: pytest.Config) -> None:
    for backend in config.stash.get(_BACKENDS, {}).values():
        backend.close()


def _collect(
    config: pytest.Config,
    backend: str | type = "",
    tier: str = "quick",
    seed: int = 0,
    ops: Sequence[str] = (),
    python: str | os.PathLike[str] | None = None,
) -> list[ConformanceCase]:
    """One test for each case inside the backend's claim."""
    from moespec.conformance.attempts import repeated
    from moespec.conformance.runner.environment import find_environment
    from moespec.conformance.runner.isolated import IsolatedBackend, limits_for
    from moespec.conformance.selection import Selection

    spec = config.option.moespec_backend or (backend if isinstance(backend, str) else _spec_of(backend))
    if not spec:
        raise MoespecError("name a backend with @pytest.mark.moespec(BACKEND) or --moespec-backend")
    tier = config.option.moespec_tier or tier
    seed = seed if config.option.moespec_seed is None else config.option.moespec_seed
    selection = Selection(tier, seed, (ops,) if isinstance(ops, str) else tuple(ops))
    started = config.stash.setdefault(_BACKENDS, {})
    path: str | None = config.option.moespec_python or (os.fspath(python) if python else None)
    if (spec, tier, path) not in started:
        limits = limits_for(tier, config.option.moespec_timeout)
        started[spec, tier, path] = IsolatedBackend(spec, limits, python=find_environment(path))
    isolated = started[spec, tier, path]
    cases = selection.cases(isolated.claims)
    claimed = isolated.in_launch_order(case for case in cases if not isolated.claims.excludes(case))
    if not claimed:
        raise MoespecError(f"'{spec}' claims none of the selected cases")
    twice = repeated(claimed)
    return [ConformanceCase(case, isolated, case.id in twice) for case in claimed]


def _spec_of(backend: type) -> str:
    """A worker imports the class anew. Only a package's modules are sure to be found by name."""
    import inspect
    import sys

    package = sys.modules.get(backend.__module__.partition(".")[0])
    installed = hasattr(package, "__path__") and getattr(package, "__file__", None)
    return f"{backend.__module__ if installed else inspect.getfile(backend)}:{backend.__name__}"
