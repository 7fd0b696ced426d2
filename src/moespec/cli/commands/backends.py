"""moespec backends"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ...conformance.profile import Profile


def command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME|FILE.py:CLASS|MODULE:CLASS]...", help="Only these.")
    ] = None,
) -> None:
    """List the adapters: whether each can run here, what it claims, and if it cannot run, why."""
    from rich.text import Text

    from ...conformance.discovery import registered
    from ...conformance.runner.certify import interruptible
    from ...conformance.runner.survey import survey
    from ..progress import one_line
    from ..summary import indented, make_console

    console = make_console()
    with interruptible():
        for spec in names or registered():
            found = survey(spec)
            state = ("cannot run here", "red") if found.obstacle else ("ready", "green")
            console.print(Text.assemble((one_line(spec), "bold"), ": ", state))
            if found.obstacle:
                console.print(indented(found.obstacle), style="yellow")
            for line in _claims(found.profile) if found.profile else ():
                console.print(indented(one_line(line)))
            console.print()


def _claims(profile: "Profile") -> Iterator[str]:
    if profile.device:
        yield "; ".join(f"{key}: {value}" for key, value in profile.device.items())
    if profile.simulated:
        yield "Simulated: it runs on the CPU, and certifies no GPU or other accelerator."
    alike: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
    for op, dtypes in profile.supports.items():
        alike.setdefault((tuple(dtypes), tuple(profile.limits.get(op, ()))), []).append(op)
    for (claimed, limits), ops in alike.items():
        where = f" where {'; '.join(limits)}" if limits else ""
        yield f"{', '.join(ops)}: {' '.join(claimed) or 'no dtype'}{where}"
    if profile.options:
        yield f"Declared arithmetic: {', '.join(profile.options)}"
    if profile.refuses_invalid:
        yield "Refuses invalid input."
    if profile.max_ranks_reason:
        yield f"One rank only: {profile.max_ranks_reason}"
