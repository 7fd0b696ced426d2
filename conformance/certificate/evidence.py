"""What a certificate keeps of a case: its outputs, and perhaps a shrunk failure."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from moespec.conformance.cases import Case, digest
from moespec.conformance.checks import Checked
from moespec.conformance.coverage import is_trivial
from moespec.conformance.problem import Problem
from moespec.conformance.results import CaseResult, Result
from moespec.conformance.tensorfile import MAX_HEADER_BYTES, TensorFileError, decode, encode
from moespec.errors import FormatError
from moespec.spec.tensors import Tensors
from .archive import Certificate
from .differences import differences, restore
from .report import Report

SAVED_CASE = "case.json"
SAVED_INPUTS = "inputs.safetensors"


class Member(NamedTuple):
    name: str
    pieces: Iterable[bytes | memoryview]


def outputs_names(case_id: str) -> tuple[str, str]:
    """Of the whole outputs, and of their differences from the reference. A case has one or neither."""
    return f"outputs/{case_id}.safetensors", f"differences/{case_id}.safetensors"


def saved_names(case_id: str) -> tuple[str, str]:
    return f"failures/{case_id}/{SAVED_CASE}", f"failures/{case_id}/{SAVED_INPUTS}"


def member_names(certificate: Certificate, result: CaseResult) -> list[str]:
    present = [name for name in outputs_names(result.id) if result.outputs and name in certificate.names]
    return [*present[:1], *(saved_names(result.id) if result.shrunk else ())]


def member_limit(problem: Problem) -> int:
    # A difference may take one byte more than its element, which the widest type's room does not hold.
    return problem.max_output_bytes * 9 // 8 + MAX_HEADER_BYTES


def with_evidence(case: Case, problem: Problem, checked: Checked) -> tuple[Result, Member | None]:
    """The result as a report lists it, and the member that gives its outputs, if one is needed."""
    if not checked.outputs:
        return checked.result, None
    result = weighed(checked.result, problem, checked.outputs)
    whole, different = outputs_names(case.id)
    # The outputs of an extra call are for other inputs than the problem's.
    if result.failed_call or (found := differences(problem, case.kind, checked.outputs)) is None:
        return result, Member(whole, encode(checked.outputs))
    return result, Member(different, encode(found)) if any(found) else None


def weighed(result: Result, problem: Problem, outputs: list[Tensors]) -> Result:
    """Say whether a pass counts towards the coverage floor."""
    trivial = result.status == "passed" and is_trivial(problem.inputs, outputs)
    return replace(result, trivial=bool(trivial))


def read_outputs(certificate: Certificate, result: CaseResult, problem: Problem) -> list[Tensors]:
    whole, different = outputs_names(result.id)
    try:
        if whole in certificate.names or certificate.format_version == 1:
            outputs = decode(certificate.read(whole, member_limit(problem)))
        elif different in certificate.names:
            outputs = restore(problem, decode(certificate.read(different, member_limit(problem))))
        else:
            outputs = restore(problem, [])
    except TensorFileError as error:
        raise FormatError(f"its outputs cannot be read: {error}") from None
    if digest(outputs) != result.outputs or len(outputs) != result.ranks:
        raise FormatError("its outputs are not those that the report names")
    return outputs


def report_with_coverage(certificate: Certificate) -> Report:
    """The report's word. Format 1 does not say what it covers, so there the outputs are looked at."""
    report = certificate.report
    if certificate.format_version > 1:
        return report
    by_id = {case.id: case for case in report.suite_cases()}

    def counted(result: CaseResult) -> CaseResult:
        if result.status != "passed" or not result.outputs:
            return result
        try:
            problem = Problem.of(by_id[result.id])
            outputs = read_outputs(certificate, result, problem)
        except (KeyError, FormatError):
            return replace(result, trivial=True)
        return replace(result, trivial=weighed(result, problem, outputs).trivial)

    return report.with_results(list(by_id.values()), map(counted, report.cases))
