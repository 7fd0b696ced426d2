"""Writes the tables and the chart of docs/performance.md from the results of `moespec bench --json`.

python benchmarks/write_performance_page.py RESULTS.json...

The first file gives the machine.
"""

import argparse
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from moespec.bench.layer import FORMATS
from moespec.bench.results import Results
from moespec.bench.timing import Cell

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_name("performance.svg")
HEADLINE_FORMATS = ("float32", "bfloat16", "int8", "int4")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines: list[Sequence[object]] = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.3g}" if value >= 1 else f"{value:.2f}"


def is_headline(cell: Cell) -> bool:
    is_usual = cell.tokens in (1, 32, 512) and cell.threads == 2 and not cell.skewed
    return is_usual and cell.format in HEADLINE_FORMATS and bool(cell.peers())


def cells_of(runs: list[Results], form: str) -> list[tuple[Cell, Results]]:
    return [(cell, run) for run in runs for cell in run.cells if cell.format == form and is_headline(cell)]


def machine(runs: list[Results]) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in runs[0].versions.items())
    ceilings = runs[0].ceilings
    peaks = ", ".join(f"{figure(ceilings[name] / 1e9)} in {name}" for name in HEADLINE_FORMATS)
    return (
        f"{runs[0].device}, 2 threads; {versions}.\n"
        f"The two cores read {figure(ceilings['read'] / 1e9)} GB/s. Their peak GOP/s were {peaks}."
    )


def grid(corner: str, entries: Iterable[tuple[str, str, str]]) -> str:
    """From each text's row and column. It is empty if there are none."""
    texts = {(row, column): text for row, column, text in entries}
    rows, columns = (list(dict.fromkeys(key[axis] for key in texts)) for axis in (0, 1))
    lines = ([row, *(texts.get((row, each), "") for each in columns)] for row in rows)
    return table([corner, *columns], lines) if texts else ""


def call(cell: Cell) -> str:
    threads = "" if cell.threads == 2 else f", {cell.threads} thread{'s' * (cell.threads > 1)}"
    return f"{cell.shape}, {cell.tokens}{', skewed' * cell.skewed}{threads}"


def others(runs: list[Results]) -> str:
    cells = [cell for run in runs for cell in run.cells]
    rest = [
        (cell, f"{figure(1e3 * cell.median())} ({cell.speed_up():.2f}x)")
        for cell in cells
        if cell.peers() and not is_headline(cell)
    ]
    calls = [(call(cell), cell.format, text) for cell, text in rest if cell.format in HEADLINE_FORMATS]
    formats = [(cell.format, call(cell), text) for cell, text in rest if cell.format not in HEADLINE_FORMATS]
    ratios = [
        (f"{name} / {cell.format}", call(cell), f"{cell.ratio(name):.2f}x")
        for cell in cells
        for name in cell.beside
        if name in FORMATS
    ]
    grids = grid("Shape, tokens", calls), grid("Format", formats), grid("Ratio of our times", ratios)
    return "\n\n".join(filter(None, grids))


def summary(runs: list[Results]) -> str:
    rows = []
    for form in HEADLINE_FORMATS:
        speed_ups = [cell.speed_up() for cell, _ in cells_of(runs, form)]
        shares = [cell.share_of_roofline(run.ceilings) for cell, run in cells_of(runs, form)]
        mean, spread = statistics.geometric_mean(speed_ups), f"{min(shares):.0%} to {max(shares):.0%}"
        rows.append([form, len(shares), f"**{mean:.2f}x**", f"{min(speed_ups):.2f}x", spread])
    return table(
        ["Weights", "Cases", "Speed-up, geometric mean", "Smallest speed-up", "Share of roofline"], rows
    )


def details(runs: list[Results]) -> str:
    rows = []
    for form in HEADLINE_FORMATS:
        for cell, run in cells_of(runs, form):
            share = f"{cell.share_of_roofline(run.ceilings):.0%}"
            theirs = ", ".join(f"{figure(1e3 * cell.median(peer))} ({peer})" for peer in cell.peers()[:2])
            ours = figure(1e3 * cell.median())
            rows.append([form, cell.shape, cell.tokens, ours, share, theirs, f"{cell.speed_up():.2f}x"])
    return table(
        ["Weights", "Shape", "Tokens", "moespec, ms", "Roofline", "Fastest peers, ms", "Speed-up"], rows
    )


def chart(runs: list[Results]) -> str:
    """A bar for each cell. Each panel has its own scale."""
    left, length, step, panel_width, panel_height = (
        120,
        230,
        20,
        410,
        50 + 20 * max(len(cells_of(runs, form)) for form in HEADLINE_FORMATS),
    )
    parts = []
    for index, form in enumerate(HEADLINE_FORMATS):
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
    for form in HEADLINE_FORMATS:
        cells = cells_of(runs, form)
        if not cells or not all(run.ceilings for _, run in cells):
            parser.error(f"the results lack {form}, its peers or the ceilings")
    picture = f"![Speed-up over the fastest peer in each case]({CHART.name})"
    sections = {
        "results": "\n\n".join([summary(runs), picture, details(runs), machine(runs)]),
        "others": others(runs),
    }
    marked = re.compile(r"(<!-- (results|others) -->\n).*?(?=<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda found: f"{found[1]}{sections[found[2]]}\n", PAGE.read_text()))
    CHART.write_text(chart(runs))


if __name__ == "__main__":
    main()
