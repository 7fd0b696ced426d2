"""The `moespec` program: finds the commands, and turns a user's error into one line."""

import pkgutil
import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from ..spec.errors import MoespecError
from ..spec.text import plain_text
from . import commands


def _print_version(asked: bool) -> None:
    if asked:
        print(f"moespec {version('moespec')}")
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
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name)(import_module(f"{commands.__name__}.{module.name}").command)
    return app


def main() -> None:
    try:
        build_app()(prog_name="moespec")
    except (MoespecError, OSError) as error:
        print(f"moespec: {plain_text(str(error))}", file=sys.stderr)
        sys.exit(2)
