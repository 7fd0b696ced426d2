"""A failing case saved by itself, small enough to send to a kernel's author."""

from dataclasses import dataclass
from pathlib import Path

from moespec.conformance.problem import Problem
from moespec.conformance.tensorfile import MAX_HEADER_BYTES, decode, encode
from moespec.documents import MAX_JSON_BYTES, MAX_TYPED_BYTES, dump_json, parse_json
from moespec.errors import FormatError, MoespecError
from moespec.files import inside, read_bytes
from moespec.spec.constraints import validate
from moespec.text import without_own_folders
from .archive import CERTIFICATE, REPORT, open_certificate
from .evidence import SAVED_CASE, SAVED_INPUTS, Member, saved_names

MAX_INPUT_BYTES = MAX_JSON_BYTES - MAX_HEADER_BYTES
_MAX_OUTPUT_BYTES = 1 << 30


@dataclass(frozen=True)
class SavedCase:
    """``adapter`` is the backend on which it failed. It is a stranger's word, and may name any file."""

    id: str
    problem: Problem
    adapter: str
    tier: str = "full"


def saved_members(saved: SavedCase, message: str) -> list[Member]:
    problem = saved.problem
    about = {"id": saved.id, "op": problem.op, "attrs": dict(problem.attrs), "exact": problem.exact}
    case_name, inputs_name = saved_names(saved.id)
    texts = {"adapter": without_own_folders(saved.adapter), "message": without_own_folders(message)}
    description = dump_json("case", about | texts)
    return [Member(case_name, [description]), Member(inputs_name, encode(problem.inputs))]


def load_case(path: Path, case_id: str | None = None) -> SavedCase:
    """A saved case, by its folder or file; or, with an id, any case of the certificate at ``path``."""
    if case_id is not None:
        return _regenerate(path, case_id)
    folder = path.parent if path.name in (SAVED_CASE, SAVED_INPUTS, REPORT) and not path.is_dir() else path
    description, data = _saved_files(folder)
    about = parse_json(description, folder / SAVED_CASE, "case")
    try:
        problem = Problem(about["op"], decode(data), about["attrs"], about["exact"])
        validate(problem.op, problem.inputs, problem.attrs)
        if problem.max_output_bytes > _MAX_OUTPUT_BYTES:
            raise FormatError("its outputs would be too large")
    except (MoespecError, MemoryError) as error:
        raise FormatError(f"{folder} does not hold a valid case: {error}") from None
    return SavedCase(about["id"], problem, about["adapter"])


def _saved_files(folder: Path) -> list[bytes]:
    """From a real folder, or from CERTIFICATE/failures/ID, where the path goes on inside the certificate."""
    limits = {SAVED_CASE: MAX_TYPED_BYTES, SAVED_INPUTS: MAX_JSON_BYTES}
    if inside(folder, SAVED_CASE).exists():
        return [read_bytes(inside(folder, name), limit) for name, limit in limits.items()]
    if folder.is_file() or any((folder / name).exists() for name in (CERTIFICATE, REPORT)):
        raise MoespecError(f"{folder} is a whole certificate; add --case ID, or give {folder}/failures/ID")
    holder = next((parent.parent for parent in folder.parents if parent.name == "failures"), None)
    if holder is None:
        raise FormatError(f"{folder / SAVED_CASE} is missing")
    with open_certificate(holder) as certificate:
        within = folder.relative_to(holder).as_posix()
        return [certificate.read(f"{within}/{name}", limit) for name, limit in limits.items()]


def _regenerate(path: Path, case_id: str) -> SavedCase:
    with open_certificate(path) as certificate:
        report = certificate.report
    case = next((case for case in report.suite_cases() if case.id == case_id), None)
    if case is None:
        raise MoespecError(f"{path} has no case '{case_id}'")
    return SavedCase(case.id, Problem.of(case), report.adapter, report.selection.tier)
