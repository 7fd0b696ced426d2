"""Running cases on a trusted backend without a worker."""

from moespec.conformance.attempts import History, attempt, in_process, repeated, steps_for
from moespec.conformance.checks import assess
from moespec.conformance.claims import Claims
from moespec.conformance.discovery import declared_by
from moespec.conformance.problem import Problem
from moespec.conformance.results import CaseResult, Result


def check_backend(backend, cases):
    claims, twice = Claims.declared(declared_by(backend), backend.name), repeated(cases)
    history = History()
    for case in cases:
        if exclusion := claims.excludes(case):
            result = Result("outside", message=exclusion)
        else:
            problem = Problem.of(case)
            steps = steps_for(problem, claims, repeat=case.id in twice, grow=history.may_grow(problem))
            result = assess(problem, attempt(steps, in_process(backend)), claims.options).result
        yield CaseResult.of(case, result)
