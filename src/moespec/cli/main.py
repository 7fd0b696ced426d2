"""The `moespec` program: gathers the commands, and turns a user's error into one line."""

import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from moespec.errors import MoespecError
from moespec.text import plain_text

# The modules of commands/, under their headings in --help.
COMMANDS = {
    "The specification": ("ops", "check", "lower"),
    "Models": ("export", "convert", "generate", "bench"),
    "Certifying a kernel": ("certify", "replay", "backends", "worker", "cases", "judge"),
    "Certificates and the suite": ("verify", "merge", "compare", "faults"),
}


def _print_version(asked: bool) -> None:
    if asked:
        from moespec import __version__

        print(f"moespec {__version__}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """The open standard for Mixture-of-Experts operators, and the kit that proves a kernel right."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for heading, names in COMMANDS.items():
        for name in names:
            app.command(name, rich_help_panel=heading)(
                import_module(f".commands.{name}", __package__).command
            )
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not end a command.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_app()(prog_name="moespec")
    except (MoespecError, OSError, MemoryError) as error:
        print(f"moespec: {plain_text(str(error) or type(error).__name__)}", file=sys.stderr)
        sys.exit(2)
