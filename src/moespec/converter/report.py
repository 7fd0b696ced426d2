"""What a conversion did."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from moespec.text import shorten


@dataclass
class ConvertReport:
    path: Path
    """The folder or file that was written."""
    converted: list[str] = field(default_factory=list)
    """The names of the nodes that were replaced."""
    left: dict[str, str] = field(default_factory=dict)
    """The names of those that stay, each with the reason."""
    notes: list[str] = field(default_factory=list)
    """Where the old nodes did not do what their attributes say, and so the new ones do not either."""
    difference: float | None = None
    """The largest relative distance between a new node's results and the old one's. None if unverified."""
    seconds: dict[int, tuple[float, float]] = field(default_factory=dict)
    """For each number of tokens, the time of all converted layers before and after. Empty if unverified."""

    def add_trial(self, difference: float, seconds: dict[int, tuple[float, float]]) -> None:
        self.difference = max(difference, self.difference or 0.0)
        for tokens, (before, after) in seconds.items():
            so_far = self.seconds.get(tokens, (0.0, 0.0))
            self.seconds[tokens] = (so_far[0] + before, so_far[1] + after)

    def __str__(self) -> str:
        lines = [
            f"Converted {len(self.converted)} of {len(self.converted) + len(self.left)} nodes to {self.path}"
        ]
        if self.difference is None:
            lines.append("They were not verified.")
        else:
            lines.append(f"Largest difference from the old nodes: {self.difference:.1e} of the result")
        for tokens, (before, after) in self.seconds.items():
            lines.append(
                f"Converted layers, {tokens} token{'s' * (tokens > 1)}: {before * 1e3:.2f} ms before, "
                f"{after * 1e3:.2f} ms after, {before / after:.2f} times the speed"
            )
        lines += [f"Kept as it ran: {note}" for note in self.notes]
        return "\n".join([*lines, *self.left_lines()])

    def left_lines(self) -> list[str]:
        by_reason = defaultdict(list)
        for name, reason in self.left.items():
            by_reason[reason].append(f"  {shorten(name, 200)!r}")
        return [line for reason, names in by_reason.items() for line in (f"Left, since {reason}:", *names)]
