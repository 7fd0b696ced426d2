"""`moespec bench`: one MoE layer beside its peers and the processor's roofline."""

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
    shapes: Annotated[
        _Names, typer.Option("--shape", help="granite (default), qwen3-30b, gpt-oss-20b or tiny.")
    ] = None,
    formats: Annotated[
        _Names,
        typer.Option(
            "--format",
            help="float32, bfloat16, int8, int4 (default: these four), float16, int8-block32, int4-block32, "
            "int8-float, int4-float, int8-zeros, int4-zeros, int4-block32-zeros, fp8, mxfp8, mxfp4, nvfp4, "
            "fp8-float, mxfp8-float or mxfp4-float.",
        ),
    ] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, max=65536, help="Default: 1, 32 and 512.")
    ] = None,
    peers: Annotated[
        _Names,
        typer.Option("--peer", help="Time only these peers, or `none`. Default: all that are installed."),
    ] = None,
    beside: Annotated[
        _Names, typer.Option(help="Also time our kernels in this format, in the same rounds.")
    ] = None,
    libraries: Annotated[
        list[Path] | None,
        typer.Option("--library", exists=True, dir_okay=False, help="Likewise another build of our library."),
    ] = None,
    threads: Annotated[int, typer.Option(min=1)] = 2,
    skewed: Annotated[bool, typer.Option("--skewed", help="Route by Zipf's law, not uniformly.")] = False,
    seconds: Annotated[
        float, typer.Option(min=0, help="Time for each row, which gets 5 to 61 rounds.")
    ] = 4.0,
    json: Annotated[Path | None, typer.Option(help="Also write every timing to this file.")] = None,
) -> None:
    """Time TopKRouter and the experts beside onnxruntime's, PyTorch's and ggml's, and against the roofline.

    The first six options may be repeated. ggml is timed if MOESPEC_GGML_LIBRARY names a libggml-cpu that was
    built for this processor. With all its peers, qwen3-30b in float32 needs about 16 GB of memory and 8 GB of
    temporary files.
    """
    from moespec.backends.cpu import CpuBackend
    from moespec.bench.layer import FORMATS, SHAPES
    from moespec.bench.machine import Machine
    from moespec.bench.results import Results, installed_versions, load_average
    from moespec.bench.timing import CONTENDERS, OURS, missing_packages, time_cells

    shapes = _chosen("shape", shapes or ["granite"], SHAPES)
    formats = _chosen("format", formats or ["float32", "bfloat16", "int8", "int4"], FORMATS)
    beside = _chosen("format", beside or [], FORMATS)
    for shape, form in product(shapes, formats + beside):
        if not FORMATS[form].fits(SHAPES[shape]):
            fitting = [name for name, each in FORMATS.items() if each.fits(SHAPES[shape])]
            raise MoespecError(
                f"the blocks of {form} do not divide {shape}: choose from {', '.join(fitting)}"
            )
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
        print(f"{'shape':12}{'format':19}{'tokens':>6}{'ms':>10}{'roofline':>9}{'speed-up':>9}  peers, ms")
        for shape, form in product(shapes, formats):
            own = [peer for peer in FORMATS[form].peers if peer in running]
            for cell in time_cells(
                shape,
                form,
                own,
                tokens or [1, 32, 512],
                machine,
                skewed=skewed,
                budget=seconds,
                other_formats=beside,
                other_builds=libraries or [],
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
    name = f"{cell.shape:12}{cell.format:19}{cell.tokens:6}"
    beside = (f"{'':14}{other} takes {cell.ratio(other):.2f}x as long" for other in cell.beside)
    return "\n".join([f"{name}{1e3 * cell.median():10.2f}{share:>9}{speed_up:>9}  {peers}", *beside])


def _summarise(cells: "list[Cell]", ceilings: dict[str, float]) -> None:
    for form in dict.fromkeys(cell.format for cell in cells if cell.peers()):
        mean = statistics.geometric_mean(
            cell.speed_up() for cell in cells if cell.format == form and cell.peers()
        )
        print(f"{form}: {mean:.2f}x the fastest peer, as a geometric mean")
    if ceilings:
        peaks = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in ceilings.items() if name != "read")
        print(f"Ceilings: {ceilings['read'] / 1e9:.1f} GB/s; {peaks} GOP/s")
    else:
        print("No roofline: its loops need a C compiler named cc, and AVX2 or NEON with dot products.")
