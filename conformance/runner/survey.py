"""Whether an adapter can run here. Each is tried in a worker, so a broken one harms no other."""

import contextlib
from dataclasses import dataclass

from moespec.conformance.claims import Claims
from moespec.errors import MoespecError
from .environment import Environment
from .isolated import IsolatedBackend, limits_for
from .workers import StartError


@dataclass(frozen=True)
class Survey:
    """``obstacle`` is why it cannot run. ``claims`` is None if not even its class could be read."""

    claims: Claims | None
    obstacle: str = ""


def survey(spec: str, python: Environment) -> Survey:
    try:
        with IsolatedBackend(spec, limits_for("quick"), python=python) as backend:
            return Survey(backend.claims)
    except StartError as error:
        with contextlib.suppress(MoespecError):
            return Survey(Claims.declared(error.declared or {}, spec), error.reason)
        return Survey(None, error.reason)
    except MoespecError as error:
        return Survey(None, str(error))
