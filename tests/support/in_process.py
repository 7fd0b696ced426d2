"""Running cases on a trusted backend without a worker."""

from moespec.conformance.attempts import in_process, repeated
from moespec.conformance.checks import check
from moespec.conformance.claims import Claims
from moespec.conformance.discovery import declared_by
from moespec.conformance.problem import Problem
from moespec.conformance.results import CaseResult, Result


def check_backend(backend, cases):
    claims, twice = Claims.from_json(declared_by(backend), backend.name), repeated(cases)
    for case in cases:
        if exclusion := claims.excludes(case):
            result = Result("outside", message=exclusion)
        else:
            result = check(
                Problem.of(case), in_process(backend), claims.options, repeat=case.id in twice
            ).result
        yield CaseResult.of(case, result)
