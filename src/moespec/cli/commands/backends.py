"""moespec backends"""

from typing import Annotated

import typer

from moespec.cli import options


def command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME|FILE.py:CLASS|MODULE:CLASS]...", help="Only these.")
    ] = None,
    python: options.PythonOption = None,
) -> None:
    """List the adapters: whether each can run here, what it claims, and if it cannot run, why."""
    from rich.text import Text

    from moespec.cli.progress import one_line
    from moespec.cli.summary import indented, make_console, print_claims
    from moespec.conformance.runner.environment import find_environment
    from moespec.conformance.runner.signals import interruptible
    from moespec.conformance.runner.survey import survey

    console, environment = make_console(), find_environment(python)
    with interruptible():
        for spec in names or environment.names():
            found = survey(spec, environment)
            state = ("cannot run here", "red") if found.obstacle else ("ready", "green")
            console.print(Text.assemble((one_line(spec), "bold"), ": ", state))
            if found.obstacle:
                console.print(indented(found.obstacle), style="yellow")
            if found.claims:
                print_claims(console, found.claims)
            console.print()
