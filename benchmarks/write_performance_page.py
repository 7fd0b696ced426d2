"""Writes the tables and the chart of docs/performance.md from the results of `moespec bench --json`.

python benchmarks/write_performance_page.py RESULTS.json...

The first file gives the headline cells and the machine.
"""

import argparse
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from moespec.bench.results import Results
from moespec.bench.timing import Cell

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_name("performance.svg")
TARGETS = {"float32": 1.4, "bfloat16": 1.8, "int8": 1.8, "int4": 2.0}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines: list[Sequence[object]] = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.3g}" if value >= 1 else f"{value:.2f}"


def is_headline(cell: Cell) -> bool:
    """Whether the goals are set for this cell."""
    return cell.format in TARGETS and cell.tokens in (1, 32, 512) and cell.threads == 2 and not cell.skewed


def cells_of(runs: list[Results], form: str) -> list[tuple[Cell, Results]]:
    return [(cell, run) for run in runs for cell in run.cells if cell.format == form and is_headline(cell)]


def machine(runs: list[Results]) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in runs[0].versions.items())
    ceilings = runs[0].ceilings
    peaks = ", ".join(f"{figure(ceilings[name] / 1e9)} in {name}" for name in TARGETS)
    return (
        f"{runs[0].device}, 2 threads; {versions}.\n"
        f"Its ceilings were {figure(ceilings['read'] / 1e9)} GB/s read and, in GOP/s, {peaks}."
    )


def grid(corner: str, cells: Iterable[tuple[str, str, Cell]]) -> str:
    """From each cell's row and column."""
    texts = {
        (row, column): f"{figure(1e3 * cell.median())} ({cell.speed_up():.2f}x)"
        for row, column, cell in cells
    }
    rows, columns = (list(dict.fromkeys(key[axis] for key in texts)) for axis in (0, 1))
    return table(
        [corner, *columns], ([row, *(texts.get((row, each), "") for each in columns)] for row in rows)
    )


def others(runs: list[Results]) -> str:
    cells = [cell for run in runs for cell in run.cells if cell.peers() and not is_headline(cell)]

    def call(cell: Cell) -> str:
        threads = "" if cell.threads == 2 else f", {cell.threads} thread{'s' * (cell.threads > 1)}"
        return f"{cell.shape}, {cell.tokens}{', skewed' * cell.skewed}{threads}"

    calls = grid(
        "Shape, tokens", ((call(cell), cell.format, cell) for cell in cells if cell.format in TARGETS)
    )
    formats = grid(
        "Format", ((cell.format, call(cell), cell) for cell in cells if cell.format not in TARGETS)
    )
    return f"{calls}\n\n{formats}"


def summary(runs: list[Results]) -> str:
    rows = []
    for form, target in TARGETS.items():
        speed_ups = [cell.speed_up() for cell, _ in cells_of(runs, form)]
        shares = [cell.share_of_roofline(run.ceilings) for cell, run in cells_of(runs, form)]
        mean, spread = statistics.geometric_mean(speed_ups), f"{min(shares):.0%} to {max(shares):.0%}"
        rows.append([form, len(shares), f"**{mean:.2f}x**", f"{target}x", f"{min(speed_ups):.2f}x", spread])
    return table(["Weights", "Cells", "Geometric mean", "Goal", "Worst cell", "Share of roofline"], rows)


def details(runs: list[Results]) -> str:
    rows = []
    for form in TARGETS:
        for cell, run in cells_of(runs, form):
            peer, share = cell.peers()[0], f"{cell.share_of_roofline(run.ceilings):.0%}"
            ours, theirs = figure(1e3 * cell.median()), f"{figure(1e3 * cell.median(peer))} ({peer})"
            rows.append([form, cell.shape, cell.tokens, ours, share, theirs, f"{cell.speed_up():.2f}x"])
    return table(
        ["Weights", "Shape", "Tokens", "moespec, ms", "Roofline", "Fastest peer, ms", "Speed-up"], rows
    )


def chart(runs: list[Results]) -> str:
    """A bar for each cell. Each panel has its own scale."""
    left, length, step, panel_width, panel_height = (
        120,
        230,
        20,
        410,
        50 + 20 * len(cells_of(runs, "float32")),
    )
    parts = []
    for index, form in enumerate(TARGETS):
        cells = [cell for cell, _ in cells_of(runs, form)]
        unit = length / max(cell.speed_up() for cell in cells)
        parts.append(f'<g transform="translate({index % 2 * panel_width},{30 + index // 2 * panel_height})">')
        parts.append(f'<text x="{left}" y="22" font-weight="bold">{form}</text>')
        for row, cell in enumerate(cells):
            top, width = 32 + row * step, unit * cell.speed_up()
            parts += [
                f'<text x="{left - 8}" y="{top + 12}" text-anchor="end">{cell.shape}, {cell.tokens}</text>',
                f'<rect x="{left}" y="{top}" width="{width:.0f}" height="15" fill="#2f6fb3"/>',
                f'<text x="{left + max(width, unit) + 5:.0f}" y="{top + 12}">{cell.speed_up():.2f}x</text>',
            ]
        parts.append(
            f'<path d="M{left + unit:.0f} 28v{len(cells) * step + 3}" stroke="#d9822b" stroke-width="2"/></g>'
        )
    title = "Speed-up over the fastest peer (orange line), by shape and number of tokens"
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * panel_width} {30 + 2 * panel_height}" '
        f'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>\n'
        f'<text x="20" y="22" font-size="14">{title}</text>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+")
    runs = [Results.read(path) for path in parser.parse_args().results]
    for form in TARGETS:
        cells = cells_of(runs, form)
        if not cells or not all(cell.peers() and run.ceilings for cell, run in cells):
            parser.error(f"the results lack {form}, its peers or the ceilings")
    picture = f"![Speed-up over the fastest peer in each cell]({CHART.name})"
    sections = {
        "results": "\n\n".join([summary(runs), picture, details(runs), machine(runs)]),
        "others": others(runs),
    }
    marked = re.compile(r"(<!-- (results|others) -->\n).*?(?=<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda found: f"{found[1]}{sections[found[2]]}\n", PAGE.read_text()))
    CHART.write_text(chart(runs))


if __name__ == "__main__":
    main()
