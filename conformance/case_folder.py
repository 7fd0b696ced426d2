"""Certifying through files: writing the cases in ONNX's test-data layout, and judging a vendor's outputs."""

import filecmp
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from moespec.documents import MAX_TYPED_BYTES, dump_json, read_json
from moespec.errors import FormatError, MoespecError
from moespec.files import inside, make_folder, read_bytes, refuse_foreign, write_bytes
from moespec.spec.inference import infer
from moespec.spec.onnx.model import make_model
from moespec.spec.reference import reference
from moespec.spec.tensors import Array, Tensors
from moespec.text import MAX_MESSAGE, shorten
from .backend import all_dtypes
from .cases import Case, Track
from .certificate.evidence import with_evidence
from .certificate.report import Report
from .certificate.waivers import Waiver, waive
from .certificate.writer import writing_certificate
from .checks import check
from .claims import Claims
from .execution import BackendCall, Outcome, combine
from .plain_index import BEGINNINGS, PLAIN_INDEX, entry, plain_files
from .problem import Problem
from .results import CaseResult, Result
from .selection import Selection
from .tensorfile import MAX_AXES, can_encode

INDEX = "cases.json"
REFUSED = "refused.txt"
_MODEL = "model.onnx"
_DATA = "test_data_set_0"
_GOLDEN = "golden"
# How our files begin. A model's first fields are its IR version and its producer.
_OUR_INDEX = rb'\s*\{\s*"format":\s*"moespec-cases"'
_OUR_MODEL = rb"(?s)\x08.\x12\x07moespec"
_NOT_WRITTEN = Result(
    "not_run", "unavailable", f"{INDEX} does not list this case's inputs; write the cases again"
)


def read_claims(path: Path | None) -> Claims:
    """Without a file, every operator and dtype of opset 1 is claimed."""
    if path is None:
        return Claims(name="unnamed backend", supports=all_dtypes())
    return replace(Claims.declared(read_json(path, "claims", MAX_TYPED_BYTES), str(path)), launcher="files")


def write_cases(selection: Selection, claims: Claims, out: Path, track: Track = iter) -> int:
    """Write each claimed case with its golden outputs, and an index. Returns how many there are."""
    _check_tier(selection)
    listed = selection.cases(claims, lambda _, groups: track(groups))
    claimed = [case for case in listed if not claims.excludes(case)]
    if not claimed:
        raise MoespecError("none of the selected cases is inside the claims")
    make_folder(out)
    refuse_foreign(inside(out, INDEX), _OUR_INDEX)
    for name, beginning in BEGINNINGS.items():
        refuse_foreign(inside(out, name), beginning)
    current = {each["id"] for each in _index_in(out, 2).get("cases", ())}
    earlier = [path for case in claimed for path in _earlier_files(out, case, is_current=case.id in current)]
    # Should this be interrupted, an earlier index must not vouch for a mixture of two runs' files.
    for path in (out / INDEX, out / PLAIN_INDEX, *earlier):
        path.unlink(missing_ok=True)
    entries = []
    lines: list[str] = []
    for case in track(claimed):
        problem = Problem.of(case)
        golden = [{}] * case.ranks if case.breaks else reference(case.op, problem.inputs, case.attrs)
        for rank, (inputs, outputs) in enumerate(zip(problem.inputs, golden, strict=True)):
            folder = _rank_folder(case, rank)
            model = make_model(case.op, inputs, case.attrs)
            write_bytes(inside(out, f"{folder}/{_MODEL}"), [model.SerializeToString()])
            takes, gives = ([each.name for each in side] for side in (model.graph.input, model.graph.output))
            _write_tensors(out, f"{folder}/{_GOLDEN}/output", gives if outputs else [], outputs)
            sizes = _write_tensors(out, f"{folder}/{_DATA}/input", takes, inputs)
            lines += entry(case, rank, claims.opset, inputs, sizes, gives)
        entries.append(
            {"id": case.id, "ranks": case.ranks, "must_refuse": bool(case.breaks), "inputs": problem.digest}
        )
    for name, data in plain_files(lines).items():
        write_bytes(inside(out, name), [data])
    index = {"selection": selection.to_json(), "backend": claims.to_json()}
    write_bytes(inside(out, INDEX), [dump_json("cases", {**index, "cases": entries})])
    return len(entries)


def judge_files(
    cases_folder: Path, outputs_folder: Path, out: Path, waivers: Sequence[Waiver] = (), track: Track = iter
) -> tuple[Report, str]:
    """Judge the outputs and write a certificate. The inputs are generated again, never read."""
    index_path = inside(cases_folder, INDEX)
    index = read_json(index_path, "cases")
    if not outputs_folder.is_dir():
        raise FormatError(f"{outputs_folder} is not a folder")
    if outputs_folder.samefile(cases_folder):
        raise MoespecError(
            f"{cases_folder} holds the cases and their golden outputs; write yours to a folder of their own"
        )
    selection, claims = (
        Selection.from_json(index["selection"]),
        Claims.from_json(index["backend"], str(index_path)),
    )
    _check_tier(selection)
    report = Report.blank(selection, claims, out, waivers)
    cases, results = selection.cases(claims), []
    written = {each["id"]: each["inputs"] for each in index["cases"]}
    with writing_certificate(out) as writer:
        for case in track(cases):
            if exclusion := claims.excludes(case):
                result = Result("outside", message=exclusion)
            elif case.id not in written or written[case.id] != (problem := Problem.of(case)).digest:
                result = _NOT_WRITTEN
            else:
                checked = check(problem, _StoredRun(outputs_folder, case), claims.options)
                result, member = with_evidence(case, problem, checked)
                if member:
                    writer.add(member)
            results.append(waive(CaseResult.of(case, replace(result, seconds=None)), waivers, report.day))
        passed = [case for case, each in zip(cases, results, strict=True) if each.status == "passed"]
        copied = _copied(cases_folder, index["version"], outputs_folder, passed)
        report = replace(report, copied=copied).with_results(cases, results)
        return report, writer.finish(report)


def _write_tensors(out: Path, prefix: str, names: Sequence[str], tensors: Tensors) -> dict[str, int]:
    """Returns the size of each one's file."""
    sizes = {}
    for number, name in enumerate(names):
        data = numpy_helper.from_array(tensors[name], name).SerializeToString()
        write_bytes(inside(out, f"{prefix}_{number}.pb"), [data])
        sizes[name] = len(data)
    return sizes


def _index_in(folder: Path, version: int) -> dict[str, Any]:
    """Empty unless the folder has an index of that version."""
    try:
        index = read_json(inside(folder, INDEX), "cases")
    except FormatError:
        return {}
    return index if index["version"] == version else {}


def _earlier_files(out: Path, case: Case, *, is_current: bool) -> list[Path]:
    """The tensors that an earlier run left for the case. They are ours only if the model beside them is."""
    found = []
    for folder in (inside(out, case.id), *inside(out, case.id).glob("rank_*")):
        files = [*folder.glob(f"{_DATA}/input_*.pb"), *folder.glob(f"{_GOLDEN}/output_*.pb")]
        if not (is_current or case.breaks or (folder / _GOLDEN).exists()):
            # Version 1 kept the goldens where a program's outputs go.
            files += folder.glob(f"{_DATA}/output_*.pb")
        refuse_foreign(folder / _MODEL, _OUR_MODEL)
        for path in files:
            if not (folder / _MODEL).exists():
                refuse_foreign(path)
            found.append(inside(out, path.relative_to(out).as_posix()))
    return found


def _copied(cases_folder: Path, version: int, outputs_folder: Path, passed: Sequence[Case]) -> int:
    """How many of the cases may have passed by a copy of version 1, whose goldens lie where outputs go.

    A right program often writes a golden's very bytes. That is suspect only beside a copy of the case's
    inputs, or if it is so in every case.
    """
    if version > 1 and not _index_in(outputs_folder, 1):
        return 0
    goldens = _DATA if version == 1 else _GOLDEN
    valid = [case for case in passed if not case.breaks]
    identical = beside_inputs = 0
    for case in valid:
        folders = [_rank_folder(case, rank) for rank in range(case.ranks)]
        same = [
            filecmp.cmp(path, golden, shallow=False)
            for folder in folders
            for path in (outputs_folder / folder / _DATA).glob("output_*.pb")
            if (golden := cases_folder / folder / goldens / path.name).is_file()
        ]
        if all(same):
            identical += bool(same)
            own = outputs_folder / folders[0]
            beside_inputs += (own / _MODEL).exists() or (own / _DATA / "input_0.pb").exists()
    return identical if identical == len(valid) else beside_inputs


def _check_tier(selection: Selection) -> None:
    if selection.model:
        raise MoespecError("a model's sweep is not written as files; it needs an adapter")
    if selection.tier == "large":
        raise MoespecError("the large tier has tensors beyond the 2 GiB of a .pb file; it needs an adapter")


def _rank_folder(case: Case, rank: int) -> str:
    return case.id if case.ranks == 1 else f"{case.id}/rank_{rank}"


class _StoredRun:
    """Answers a case's call with the files that the vendor's program left."""

    def __init__(self, root: Path, case: Case) -> None:
        self._root = root
        self._case = case

    def __call__(self, call: BackendCall) -> Outcome:
        ranks = len(call.inputs)
        return combine({rank: self._rank_outcome(call, rank) for rank in range(ranks)}, ranks)

    def _rank_outcome(self, call: BackendCall, rank: int) -> Outcome:
        folder = f"{_rank_folder(self._case, rank)}/{_DATA}"
        try:
            if (refusal := inside(self._root, f"{folder}/{REFUSED}")).exists():
                if output := min(refusal.parent.glob("output_*.pb"), default=None):
                    both = f"there are both {output.name} and {REFUSED}, and one may be from an earlier run"
                    return Outcome(
                        trouble="unavailable", message=shorten(f"{both}; write to an empty folder")
                    )
                text = read_bytes(refusal, MAX_TYPED_BYTES)[:MAX_MESSAGE].decode(
                    "utf-8-sig", errors="replace"
                )
                return Outcome(trouble="exception", message=shorten(f"{REFUSED}: {' '.join(text.split())}"))
            names = ["output"] if call.must_refuse else _output_names(call, call.inputs[rank])
            paths = {
                name: inside(self._root, f"{folder}/output_{number}.pb") for number, name in enumerate(names)
            }
            outputs = {
                name: _read_tensor(path, call.max_output_bytes)
                for name, path in paths.items()
                if path.exists()
            }
        except FormatError as error:
            return Outcome(trouble="malformed", message=shorten(str(error)))
        if not outputs:
            return Outcome(trouble="unavailable", message=f"there is no output_0.pb and no {REFUSED}")
        return Outcome([outputs])


def _output_names(call: BackendCall, inputs: Tensors) -> list[str]:
    return list(
        infer(call.op, {name: (array.dtype.name, array.shape) for name, array in inputs.items()}, call.attrs)
    )


def _read_tensor(path: Path, limit: int) -> Array:
    # Numbers in the typed fields take up to 10 bytes each, where the limit reckons with 8.
    data = read_bytes(path, 2 * limit)
    try:
        tensor = onnx.TensorProto.FromString(data)
        if tensor.data_location == onnx.TensorProto.EXTERNAL or tensor.external_data:
            raise ValueError("its data lies in another file")
        if any(size < 0 for size in tensor.dims):
            raise ValueError("it has a negative size")
        _check_length(tensor)
        array: Array = numpy_helper.to_array(tensor)
    except DecodeError:
        flaw = f"its {len(data):,} bytes are cut short, run on past the tensor, or are something else"
        raise FormatError(f"{path.name} is not an ONNX tensor that can be read: {flaw}") from None
    except (ValueError, TypeError, KeyError, OverflowError, MemoryError) as error:
        raise FormatError(f"{path.name} is not an ONNX tensor that can be read: {error}") from None
    if not can_encode(array):
        raise FormatError(f"{path.name} has dtype {array.dtype}, which no operator uses")
    if array.nbytes > limit:
        raise FormatError(f"{path.name} is far too large: {list(array.shape)}")
    return array


def _check_length(tensor: onnx.TensorProto) -> None:
    if not tensor.data_type:
        raise ValueError("it has no dtype, as in a file that is empty or cut short")
    if any(field.name.endswith("_data") and field.name != "raw_data" for field, _ in tensor.ListFields()):
        return
    dtype, found = helper.tensor_dtype_to_np_dtype(tensor.data_type), len(tensor.raw_data)
    if len(tensor.dims) > MAX_AXES:
        raise ValueError(f"it has {len(tensor.dims):,} axes")
    if found != (needed := math.prod(tensor.dims) * dtype.itemsize):
        raise ValueError(f"it has {found:,} bytes of data, and {dtype} {list(tensor.dims)} needs {needed:,}")
