"""A failing case saved by itself, small enough to send to a kernel's author."""

from dataclasses import dataclass
from pathlib import Path

from moespec.conformance.problem import Problem
from moespec.conformance.tensorfile import MAX_HEADER_BYTES, decode, encode
from moespec.documents import MAX_JSON_BYTES, MAX_TYPED_BYTES, dump_json, read_json
from moespec.errors import FormatError, MoespecError
from moespec.files import inside, read_bytes
from moespec.spec.constraints import validate
from .folder import REPORT, SAVED_CASE, SAVED_INPUTS, CertificateWriter, saved_names
from .report import read_report

MAX_INPUT_BYTES = MAX_JSON_BYTES - MAX_HEADER_BYTES
_MAX_OUTPUT_BYTES = 1 << 30


@dataclass(frozen=True)
class SavedCase:
    """``adapter`` is the backend on which it failed. It is a stranger's word, and may name any file."""

    id: str
    problem: Problem
    adapter: str
    tier: str = "full"


def save_case(writer: CertificateWriter, saved: SavedCase, message: str) -> None:
    problem = saved.problem
    about = {"id": saved.id, "op": problem.op, "attrs": dict(problem.attrs), "exact": problem.exact}
    case_name, inputs_name = saved_names(saved.id)
    writer.add(case_name, [dump_json("case", {**about, "adapter": saved.adapter, "message": message})])
    writer.add(inputs_name, encode(problem.inputs))


def load_case(path: Path, case_id: str | None = None) -> SavedCase:
    """A saved case, by its folder or file; or, with an id, any case of the certificate at ``path``."""
    folder = path.parent if path.name in (SAVED_CASE, SAVED_INPUTS, REPORT) and not path.is_dir() else path
    if case_id is not None:
        return _regenerate(folder, case_id)
    if inside(folder, REPORT).exists() and not inside(folder, SAVED_CASE).exists():
        raise MoespecError(
            f"{folder} is a whole certificate; add --case ID, or give a folder under failures/"
        )
    about = read_json(inside(folder, SAVED_CASE), "case", MAX_TYPED_BYTES)
    data = read_bytes(inside(folder, SAVED_INPUTS), MAX_JSON_BYTES)
    try:
        problem = Problem(about["op"], decode(data), about["attrs"], about["exact"])
        validate(problem.op, problem.inputs, problem.attrs)
        if problem.max_output_bytes > _MAX_OUTPUT_BYTES:
            raise FormatError("its outputs would be too large")
    except (MoespecError, MemoryError) as error:
        raise FormatError(f"{folder} does not hold a valid case: {error}") from None
    return SavedCase(about["id"], problem, about["adapter"])


def _regenerate(folder: Path, case_id: str) -> SavedCase:
    report, _ = read_report(inside(folder, REPORT))
    case = next((case for case in report.suite_cases() if case.id == case_id), None)
    if case is None:
        raise MoespecError(f"{folder} has no case '{case_id}'")
    return SavedCase(case.id, Problem.of(case), report.adapter, report.selection.tier)
