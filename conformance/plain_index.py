"""cases.txt, which C reads without a parser for JSON or protobuf, and the header that reads it."""

from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files

from moespec.spec.opsets import attrs_in
from moespec.spec.registry import operator
from moespec.spec.tensors import Tensors
from .cases import Case

PLAIN_INDEX = "cases.txt"
HEADER = "moespec_case.h"
BEGINNINGS = {PLAIN_INDEX: rb"moespec-cases \d+\r?\n", HEADER: rb"// moespec_case\.h "}
"""How these files begin if they are ours."""


def entry(
    case: Case, rank: int, opset: int, inputs: Tensors, file_sizes: Mapping[str, int], outputs: Iterable[str]
) -> Iterator[str]:
    """The lines of one rank. ``file_sizes`` and ``outputs`` are in the order of the files' numbers."""
    yield f"case {case.id} {case.op} {rank} {case.ranks}"
    for name, value in attrs_in(opset, case.op, operator(case.op).with_defaults(case.attrs)).items():
        yield f"attribute {name} {value}"
    for name, size in file_sizes.items():
        # protobuf writes fields in the order of their numbers, and raw_data is the last that we set.
        array = inputs[name]
        yield " ".join(map(str, ("input", name, array.dtype.name, size - array.nbytes, *array.shape)))
    yield from (f"output {name}" for name in outputs)
    yield "end"


def plain_files(lines: Iterable[str]) -> dict[str, bytes]:
    return {
        HEADER: files("moespec.conformance").joinpath(HEADER).read_bytes(),
        PLAIN_INDEX: "".join(f"{line}\n" for line in ("moespec-cases 1", *lines, "finish")).encode(),
    }
