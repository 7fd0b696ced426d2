"""`moespec ops`: the operators' signatures."""

from typing import Annotated

import typer


def command(
    op: Annotated[str | None, typer.Argument(help="Show this operator in full.", show_default=False)] = None,
) -> None:
    """List the operators, or show one's inputs, outputs, attributes and constraints."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from moespec.spec import tables
    from moespec.spec.registry import operator, operators

    shown = operators() if op is None else [operator(op)]
    console = Console(markup=False, highlight=False)
    for each in shown:
        console.print(f"{each.domain}::{tables.signature(each)}", style="bold", soft_wrap=True)
        console.print(f"    {each.summary}", soft_wrap=True)
    if op is None:
        return
    for table in [*tables.signature_tables(shown[0]), tables.constraint_table(shown[0])]:
        first, *others = table.header
        columns = [Column(first, no_wrap=True), *(Column(title, overflow="fold") for title in others)]
        view = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
        for row in table.rows:
            view.add_row(*(cell.replace("`", "") for cell in row))
        console.print()
        console.print(view)
