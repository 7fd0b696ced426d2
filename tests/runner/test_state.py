"""Faults of state and memory fail a run, and the failure can be verified and replayed."""

import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from moespec.conformance import all_dtypes, memory_of
from moespec.conformance.attempts import History, Step, attempt, in_process, openers_first, steps_for
from moespec.conformance.cases import suite
from moespec.conformance.certificate.report import Report
from moespec.conformance.certificate.verify import verify
from moespec.conformance.checks import assess
from moespec.conformance.claims import Claims
from moespec.conformance.companions import fewer, rotated, tokens_of
from moespec.conformance.execution import Outcome
from moespec.conformance.faults import FaultyBackend, hunt
from moespec.conformance.faults.catalogue.state import FAULTS
from moespec.conformance.memory import laid_out, with_room
from moespec.conformance.problem import Problem
from moespec.conformance.results import CaseResult, Result
from moespec.conformance.runner import wire
from moespec.conformance.runner.isolated import IsolatedBackend, limits_for
from moespec.conformance.selection import Selection
from moespec.conformance.stepwise import CorrectBackend
from moespec.spec.counterexamples import example
from moespec.spec.registry import operators, versions
from moespec.spec.tensors import BFLOAT16
from support import stateful
from support.runner import moespec, report_of, with_status

ANYTHING = Claims(name="anything", opset=2, supports=all_dtypes(opset=2), views=True)


def adapter(name):
    return f"{Path(stateful.__file__)}:{name}"


def router(tokens):
    logits = np.random.default_rng(0).normal(size=(tokens, 60)).astype(np.float32)
    return Problem("TopKRouter", [{"logits": logits}], {"k": 2})


def opener(op):
    return Problem.of(openers_first(suite("quick", ops=[op], opset=versions(op)[0].since_version))[0])


def limited(op, *limits):
    return replace(ANYTHING, limits={op: list(limits)})


@pytest.mark.parametrize(
    ("name", "op", "cause", "call", "words"),
    [
        ("WrongAtFirst", "Combine", "wrong", None, "got 0"),
        ("MovesItsWorkspace", "TopKRouter", "stale", "fewer", "before the whole case, but not after it"),
        ("ReadsPastTheWeights", "Combine", "wrong", None, "the kernel reads outside them"),
        ("IgnoresTheStride", "TopKRouter", "wrong", "views", "with strided rows"),
    ],
)
def test_the_fault_fails_verifies_and_replays(tmp_path, name, op, cause, call, words):
    backend = ("--backend", adapter(name))
    assert moespec("certify", *backend, "--op", op, "--tier", "quick", "--out", tmp_path).status == 1
    failed = next(case for case in with_status(report_of(tmp_path), "failed") if "shrunk" in case)
    assert (failed["cause"], failed.get("failed_call")) == (cause, call)
    assert words in failed["shrunk"]
    assert verify(tmp_path).flaws == []
    replayed = moespec("replay", tmp_path / "failures" / failed["id"], *backend)
    assert (replayed.status, words in replayed.out) == (1, True)


def test_views_go_only_to_an_adapter_that_claims_them():
    with IsolatedBackend(adapter("AssumesDenseRows"), limits_for("quick")) as backend:
        result = backend.check(router(2)).result
    assert (result.status, result.extra_calls) == ("passed", ["rotated", "again"])


@pytest.mark.parametrize("tried", [["views"], None])
def test_a_claim_of_views_that_was_not_tried_is_below_the_floor(tried):
    cases = suite("quick", ops=["Combine"])
    report = Report(selection=Selection("full", 0), backend=ANYTHING.only(["Combine"]), adapter="", folder="")
    result = Result("passed", outputs="0" * 64, extra_calls=tried)
    found = report.with_results(cases, [CaseResult.of(case, result) for case in cases]).coverage
    assert any("With strided rows too" in each for each in found.sentences) == bool(tried)
    assert ("Combine: views are claimed, and were not tried." in found.gaps) == (not tried)


def test_a_worker_that_is_wrong_after_an_error_is_replaced():
    with IsolatedBackend(adapter("WrongAfterAnError"), limits_for("quick")) as backend:
        results = [backend.check(each).result for each in (opener("Combine"), router(2), opener("Combine"))]
    assert [result.cause for result in results] == [None, "exception", None]


@pytest.mark.parametrize("trouble", [None, "exception", "modified"])
def test_no_call_goes_unjudged(trouble):
    problem, run = router(600), in_process(stateful.Right())
    steps = steps_for(problem, ANYTHING, repeat=True, grow=True)
    assert [step.name for step in steps] == ["fewer", "fewer", "", "fewer", "rotated", "views"]
    made = attempt(steps, run)
    assert assess(problem, made, ()).result.status == "passed"
    for position, (step, outcome) in enumerate(made.calls):
        calls = list(made.calls)
        calls[position] = step, Outcome([stateful.zeros(outcome.outputs[0])], trouble)
        result = assess(problem, replace(made, calls=calls), ()).result
        assert (result.status, result.failed_call) == ("failed", step.name)


def test_a_first_call_that_raises_is_no_refusal():
    problem = Problem.of(next(case for case in suite("quick", ops=["Combine"]) if case.breaks))
    outcomes = iter([Outcome(trouble="exception"), Outcome([{}])])
    made = attempt(steps_for(problem, ANYTHING, repeat=False, grow=False), lambda call: next(outcomes))
    assert assess(problem, made, ()).result.cause == "accepted"


@pytest.mark.parametrize("op", [op.name for op in operators()])
def test_every_operator_has_both_companions(op):
    problem = opener(op)
    few, turned = fewer(problem, ANYTHING), rotated(problem, ANYTHING)
    assert 0 < tokens_of(few) < tokens_of(problem)
    assert turned.digest != problem.digest
    assert few.attrs == turned.attrs == problem.attrs


def test_padded_rows_are_cut_within_each_expert():
    inputs, attrs = example("RaggedMatMul", attrs={"padded": 1})
    inputs["counts"][:] = [6, 0, 1]
    (few,) = fewer(Problem("RaggedMatMul", [inputs], attrs), ANYTHING).inputs
    experts, capacity, _ = few["rows"].shape
    assert (experts, capacity < 6, few["counts"].tolist()) == (3, True, [capacity, 0, 1])


@pytest.mark.parametrize(
    ("limit", "tokens", "left"),
    [("T % 48 == 0", 624, 48), ("T >= 590", 600, 590), ("T % 64 == 7", 583, 71), ("T == 600", 600, None)],
)
def test_the_few_tokens_keep_to_the_limits(limit, tokens, left):
    few = fewer(router(tokens), limited("TopKRouter", limit))
    assert (few and tokens_of(few)) == left


def test_the_few_rows_keep_to_limits_on_data():
    inputs = {
        "rows": np.ones((48, 2), "f4"),
        "weights": np.ones((3, 2, 2), "f4"),
        "counts": np.array([16, 0, 32]),
    }
    problem = Problem("RaggedMatMul", [inputs], {})
    few = fewer(problem, limited(problem.op, "sum(counts) == R", "all(counts % 16 == 0)"))
    assert few.inputs[0]["counts"].tolist() == [16, 0, 0]
    assert few.inputs[0]["weights"] is inputs["weights"]


def test_a_case_is_cut_when_it_is_the_largest_so_far():
    history = History()
    assert [history.may_grow(router(tokens)) for tokens in (5, 6, 6, 600, 300)] == [
        False,
        True,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("layout", ["dense", "strided"])
def test_an_input_is_aligned_and_has_nan_all_round(layout):
    values = np.arange(2 * 3 * 60).reshape(2, 3, 60).astype(BFLOAT16)
    placed = laid_out(values, layout, 0)
    flat, offset, strides = memory_of(placed)
    assert np.array_equal(placed, values)
    assert placed.ctypes.data % 512 == 0
    assert (offset, strides) == (2048, (180, 60, 1) if layout == "dense" else (256, 64, 1))
    assert np.isnan(flat).sum() == flat.size - values.size


@pytest.mark.parametrize(
    ("dtype", "usual", "extreme"),
    [("int32", 1, 2**30 - 1), ("uint8", 255, 0), ("int8", 127, -128), ("bool", True, False)],
)
def test_integers_have_harmful_margins(dtype, usual, extreme):
    margins = [memory_of(laid_out(np.array([0, 1], dtype), each, 0)).flat for each in ("dense", "extreme")]
    assert [(flat[0], flat[-1]) for flat in margins] == [(usual, usual), (extreme, extreme)]


def test_a_worker_lends_the_very_array_that_it_received():
    runner, worker = socket.socketpair()
    with runner, worker:
        wire.send(runner, {}, router(2).inputs)
        logits = wire.receive(worker, 1000, with_room)[1][0]["logits"]
    assert laid_out(logits, "dense", 0) is logits


def test_the_campaign_catches_every_fault_of_state():
    findings = hunt(FAULTS, suite("full", opset=2), ANYTHING, baseline=False)
    assert [each.fault.name for each in findings if not each.caught] == []


def test_a_fault_of_state_is_right_in_one_plain_call():
    for fault in FAULTS:
        if not fault.label.startswith(("first-", "writes-", "counts-")):
            step = Step(opener(fault.kernel.op), layout="harmless")
            got, right = (
                attempt([step], in_process(each)).calls[0][1]
                for each in (FaultyBackend(fault), CorrectBackend())
            )
            np.testing.assert_equal(got.outputs, right.outputs, fault.name)
