"""moespec replay"""

import os
from pathlib import Path
from typing import Annotated

import typer

from moespec.cli import options
from moespec.errors import MoespecError

_EXIT_CODES = {"passed": 0, "failed": 1, "not_run": 3}


def command(
    path: Annotated[Path, typer.Argument(help="CERTIFICATE/failures/ID, or a certificate with --case.")],
    case: Annotated[
        str | None, typer.Option(metavar="ID", help="A case of the certificate, as it ran.")
    ] = None,
    backend: options.BackendOption = "",
    python: options.PythonOption = None,
    timeout: options.TimeoutOption = None,
    memory: options.MemoryOption = None,
) -> None:
    """Run one saved case again. Exits 0 if it passes now, 1 if it fails, and 3 if it did not run."""
    from moespec.cli.progress import one_line
    from moespec.cli.summary import indented, make_console
    from moespec.conformance.certificate.saved_case import load_case
    from moespec.conformance.runner.environment import find_environment
    from moespec.conformance.runner.failures import describe_call
    from moespec.conformance.runner.isolated import IsolatedBackend, limits_for
    from moespec.conformance.runner.signals import interruptible
    from moespec.spec.opsets import lowest_opset

    # The command that a report prints has its `~` in quotes.
    saved, environment = load_case(Path(os.path.expanduser(path)), case), find_environment(python)
    if not backend and saved.adapter not in environment.names():
        # The case may be a stranger's, so it does not get to choose code to run.
        raise MoespecError(f"add --backend; the case was saved from {saved.adapter or 'files'!r}")
    limits = limits_for(saved.tier, timeout, memory)
    with interruptible(), IsolatedBackend(backend or saved.adapter, limits, python=environment) as isolated:
        problem, opset = saved.problem, isolated.claims.opset
        if (needed := max(lowest_opset(problem.op, each, problem.attrs) for each in problem.inputs)) > opset:
            raise MoespecError(f"the case needs opset {needed}, and the backend claims opset {opset}")
        result = isolated.replay(problem).result
    console = make_console()
    status = result.status.replace("_", " ").upper()
    console.print(one_line(f"{status} {saved.id} on {isolated.claims.name}"), style="bold")
    for text in (describe_call(saved.problem), result.message, result.log):
        if text:
            console.print(indented(text.rstrip()))
    raise typer.Exit(_EXIT_CODES[result.status])
