"""Whatever a backend does, it costs one case, with a plain message."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from moespec.conformance.cases import suite
from moespec.conformance.problem import Problem
from moespec.conformance.runner.isolated import IsolatedBackend, limits_for
from support import adapters
from support.in_process import check_backend
from support.runner import adapter, assert_all_ended, certify, moespec, report_of, wait_until, with_status

CASES = [case for case in suite("quick", ops=["Combine"]) if case.dtype == "float32"]
PROBLEM = Problem.of(next(case for case in CASES if case.kind == "dense"))


def act(backend, how):
    plain = backend.run
    backend.run = lambda call: plain(replace(call, attrs={**call.attrs, "act": how}))
    try:
        return backend.check_alone(PROBLEM).result
    finally:
        del backend.run


@pytest.fixture(scope="module")
def scripted():
    with IsolatedBackend(adapter("Scripted"), limits_for("full", gibibytes=0.4)) as backend:
        yield backend


@pytest.mark.parametrize(
    ("how", "cause", "words"),
    [
        ("segfault", "crash", "the worker was killed by SIGSEGV"),
        ("abort", "crash", "SIGABRT"),
        ("exit", "crash", "exited with status 0"),
        ("gorge", "memory", "memory limit of 0.4 GiB"),
        ("spoil", "exception", "RuntimeError: illegal memory access"),
        ("scribble", "modified", "modified its input 'weights'"),
        ("nothing", "malformed", "run returned NoneType"),
        ("a_list", "malformed", "output 'out' is list"),
        ("objects", "malformed", "dtype object"),
        ("enormous", "malformed", "far too large"),
        ("other_key", "wrong", "out"),
        ("other_shape", "wrong", "[1, "),
        ("other_dtype", "wrong", "float64"),
    ],
)
def test_a_fault_fails_its_own_case_and_not_the_next(scripted, how, cause, words):
    assert scripted.check(PROBLEM).result.status == "passed"
    result = act(scripted, how)
    assert (result.status, result.cause) == ("failed", cause)
    assert words in result.message
    assert scripted.check(PROBLEM).result.status == "passed"


def test_a_crash_shows_the_adapters_line(scripted):
    assert "in segfault" in act(scripted, "segfault").log


def test_printing_does_not_disturb_the_protocol(scripted):
    assert act(scripted, "chatter").status == "passed"
    assert scripted.printed


def test_unsupported_inside_the_claim_is_no_pass(scripted):
    result = act(scripted, "decline")
    assert (result.status, result.message) == ("not_run", "Unsupported: not today")


def test_a_hang_in_c_ends_at_the_limit_with_all_that_it_started(pids):
    with IsolatedBackend(adapter("Scripted"), limits_for("full", seconds=1.5)) as backend:
        result = act(backend, "hang")
        assert (result.cause, result.message) == (
            "timeout",
            "the worker did not answer within the time limit of 1.5 s",
        )
        assert_all_ended(pids)


@pytest.mark.parametrize(
    ("backend", "cause"),
    [(adapters.CachesByShape, "wrong"), (adapters.WrongTheSecondTime, "stale"), (adapters.Right, None)],
)
def test_state_between_calls_is_found(backend, cause):
    dense = [case for case in CASES if case.kind == "dense"]
    assert next(check_backend(backend(), dense)).cause == cause


def test_a_claim_to_refuse_is_tested():
    negative = [case for case in CASES if case.breaks]
    result = next(check_backend(adapters.ClaimsToRefuse(), negative))
    assert result.cause == "accepted"
    assert negative[0].breaks in result.message
    assert next(check_backend(adapters.Right(), negative)).status == "outside"


def test_an_operator_that_always_crashes_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "moespec.conformance.runner.certify._PATIENCE", {"crash": 2, "timeout": 2, "memory": 2}
    )
    assert certify("Crashes", tmp_path, "--op", "Combine", "--shrink", "0").status == 1
    report = report_of(tmp_path)
    assert ["status 7" in case["message"] for case in with_status(report, "failed")] == [True, True]
    assert {case["cause"] for case in with_status(report, "not_run")} == {"abandoned"}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_worker_and_no_false_report(passing, pids, stop):
    before = (passing / "certificate.moespec").read_bytes()
    words = ["certify", "--backend", adapter("Stalls"), "--op", "Combine", "--out", passing]
    with subprocess.Popen(
        [sys.executable, "-m", "moespec", *words], stdout=subprocess.PIPE, start_new_session=True
    ) as run:
        wait_until(lambda: any(pids.iterdir()))
        os.killpg(run.pid, stop)
        printed = run.communicate(timeout=120)[0].decode()
    assert_all_ended(pids)
    if stop == signal.SIGKILL:
        assert (passing / "certificate.moespec").read_bytes() == before
        return
    summary = report_of(passing)["summary"]
    assert (run.returncode, summary["interrupted"], summary["verdict"]) == (130, True, "incomplete")
    assert summary["passed"] > 0
    assert "partial" in printed
    assert "partial" in (passing / "report.html").read_text()
    assert moespec("verify", passing).status == 3
