"""`moespec bench`: one MoE layer beside its peers and the processor's roofline."""

import importlib
import statistics
import tempfile
from collections.abc import Collection
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moespec.errors import MoespecError

if TYPE_CHECKING:
    from moespec.bench.timing import Cell

_Names = list[str] | None


def command(
    shapes: Annotated[_Names, typer.Option("--shape", help="granite (default), qwen3-30b or tiny.")] = None,
    formats: Annotated[
        _Names,
        typer.Option(
            "--format",
            help="float32, bfloat16, int8, int4 (default: these four), float16, int8-block32, int4-block32, "
            "int8-float, int4-float, int8-zeros, int4-zeros, int4-block32-zeros, fp8, mxfp8, mxfp4, nvfp4 or "
            "mxfp4-float.",
        ),
    ] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, max=65536, help="Default: 1, 32 and 512.")
    ] = None,
    peers: Annotated[
        _Names,
        typer.Option("--peer", help="Time only these peers, or `none`. Default: all that are installed."),
    ] = None,
    threads: Annotated[int, typer.Option(min=1)] = 2,
    skewed: Annotated[bool, typer.Option("--skewed", help="Route by Zipf's law, not uniformly.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="Time for a cell, which gets 5 to 61 rounds.")] = 4.0,
    json: Annotated[Path | None, typer.Option(help="Also write every timing to this file.")] = None,
) -> None:
    """Time TopKRouter and the experts beside onnxruntime's and PyTorch's own, and against the roofline.

    The first four options may be repeated. With all its peers, qwen3-30b in float32 needs about 16 GB of
    memory and 8 GB of temporary files.
    """
    from moespec.backends.cpu import CpuBackend
    from moespec.bench.layer import FORMATS, SHAPES
    from moespec.bench.machine import Machine
    from moespec.bench.results import Results, installed_versions, load_average
    from moespec.bench.timing import CONTENDERS, OURS, missing_packages, time_cells

    shapes = _chosen("shape", shapes or ["granite"], SHAPES)
    formats = _chosen("format", formats or ["float32", "bfloat16", "int8", "int4"], FORMATS)
    all_peers = [name for name in CONTENDERS if name != OURS]
    wanted = _chosen("peer", peers or all_peers, [*all_peers, "none"])
    if json and (json.is_dir() or not json.parent.is_dir()):
        raise MoespecError(f"cannot write {json}: expected a file in a folder that exists")
    running = []
    for peer in dict.fromkeys(peer for form in formats for peer in FORMATS[form].peers if peer in wanted):
        if missing := missing_packages(peer):
            print(f"Not timed: {peer}, which needs {', '.join(missing)}.")
        else:
            running.append(peer)

    device, load = CpuBackend().describe()["device"], load_average()
    print(f"{device}, {threads} thread{'s' * (threads > 1)}")
    cells: list[Cell] = []
    with tempfile.TemporaryDirectory(prefix="moespec-bench-") as folder:
        machine = Machine(threads, Path(folder))
        if any("torch" in CONTENDERS[peer][2] for peer in running):
            importlib.import_module("torch")  # Before this thread is pinned, or torch would see one core.
        print(f"{'shape':10}{'format':19}{'tokens':>6}{'ms':>10}{'roofline':>9}{'speed-up':>9}  peers, ms")
        for shape, form in product(shapes, formats):
            own = [peer for peer in FORMATS[form].peers if peer in running]
            for cell in time_cells(
                shape, form, own, tokens or [1, 32, 512], machine, skewed=skewed, budget=seconds
            ):
                cells.append(cell)
                print(_row(cell, machine.ceilings()), flush=True)
                if json:
                    Results(device, installed_versions(), load, machine.ceilings(), cells).write(json)
    _summarise(cells, machine.ceilings())


def _chosen(kind: str, names: list[str], known: Collection[str]) -> list[str]:
    for name in names:
        if name not in known:
            raise MoespecError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
    return list(dict.fromkeys(names))


def _row(cell: "Cell", ceilings: dict[str, float]) -> str:
    share = f"{cell.share_of_roofline(ceilings):.0%}" if ceilings else "-"
    speed_up = f"{cell.speed_up():.2f}x" if cell.peers() else "-"
    peers = ", ".join(f"{peer} {1e3 * cell.median(peer):.2f}" for peer in cell.peers())
    name = f"{cell.shape:10}{cell.format:19}{cell.tokens:6}"
    return f"{name}{1e3 * cell.median():10.2f}{share:>9}{speed_up:>9}  {peers}"


def _summarise(cells: "list[Cell]", ceilings: dict[str, float]) -> None:
    for form in dict.fromkeys(cell.format for cell in cells if cell.peers()):
        mean = statistics.geometric_mean(cell.speed_up() for cell in cells if cell.format == form)
        print(f"{form}: {mean:.2f}x the fastest peer, as a geometric mean")
    if ceilings:
        peaks = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in ceilings.items() if name != "read")
        print(f"Ceilings: {ceilings['read'] / 1e9:.1f} GB/s; {peaks} GOP/s")
    else:
        print("No roofline: its loops need a C compiler named cc, and AVX2 or NEON with dot products.")
