"""Whatever a backend does, it costs one case, with a plain message."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from moespec.conformance.cases import suite
from moespec.conformance.problem import Problem
from moespec.conformance.runner import workers
from moespec.conformance.runner.environment import Environment
from moespec.conformance.runner.isolated import IsolatedBackend, limits_for
from moespec.conformance.runner.launch import missing_launcher
from support import adapters
from support.in_process import check_backend
from support.runner import adapter, assert_all_ended, certify, moespec, report_of, wait_until, with_status

CASES = [case for case in suite("quick", ops=["Combine"]) if case.dtype == "float32"]
PROBLEM = Problem.of(next(case for case in CASES if case.kind == "dense"))


def act(backend, how):
    problem = replace(PROBLEM)
    vars(problem)["call"] = replace(PROBLEM.call, attrs={**PROBLEM.call.attrs, "act": how})
    return backend.check_alone(problem).result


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
        ("annotate", "exception", "ValueError: the cause\nwhile tuning"),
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


def test_a_leak_in_short_calls_ends_at_the_limit():
    with IsolatedBackend(adapter("Scripted"), limits_for("full", gibibytes=0.1)) as backend:
        causes = [act(backend, "leak").cause for _ in range(26)]
    assert "memory" in causes


def test_a_cause_is_not_cut_out_of_a_long_error(scripted, tmp_path):
    result = act(scripted, "bury")
    assert result.message.startswith("ValueError: at 1:1")
    assert result.message.endswith("the last cause")
    assert all(words in result.log for words in ("in bury", "the first cause", "the last cause"))
    assert len(result.log) <= 4000
    assert "libfoo.so: cannot open" in certify("BuriesItsCause", tmp_path).err


def test_a_worker_is_kept_after_an_error_though_its_results_were_wrong(pids):
    with IsolatedBackend(adapter("Scripted"), limits_for("full")) as backend:
        causes = [act(backend, how).cause for how in ("other_shape", "annotate", "behave")]
    assert (causes, len(list(pids.iterdir()))) == (["wrong", "exception", None], 1)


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


KILLED_RUNNER = """
import sys
from moespec.conformance.execution import BackendCall
from moespec.conformance.runner.environment import Environment
from moespec.conformance.runner.workers import Limits, Workers
ranks = int(sys.argv[2])
workers = Workers.start(Environment(), sys.argv[1], Limits(600, 1 << 32), "mpi", ranks)
workers.run(BackendCall("Combine", [{}] * ranks, {}, 0))
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_runner_leaves_nothing_though_its_workers_hang_in_c(pids, ranks):
    if ranks > 1 and missing_launcher("mpi", Environment()):
        pytest.skip("needs the mpi extra")
    with subprocess.Popen([sys.executable, "-c", KILLED_RUNNER, adapter("Hangs"), str(ranks)]) as runner:
        wait_until(lambda: len(list(pids.iterdir())) == 2 * ranks)
        for process in psutil.Process(runner.pid).children(recursive=True):
            (pids / str(process.pid)).touch()
        runner.kill()
    assert_all_ended(pids)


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


def test_a_worker_that_comes_back_with_other_claims_runs_nothing(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, moespec.conformance\n"
        "class Mine(moespec.conformance.Backend):\n"
        "    name, supports, run = 'mine', {'Combine': ['float32']}, staticmethod(moespec.reference)\n"
        f"    simulated = os.path.exists({str(tmp_path / 'device-lost')!r})\n"
    )
    with IsolatedBackend(str(tmp_path / "mine.py"), limits_for("quick")) as backend:
        (tmp_path / "device-lost").touch()
        backend.restart()
        result = backend.check(Problem.of(suite("quick", ops=["Combine"])[0])).result
    assert (result.status, result.message.endswith("differ from the run's in simulated")) == ("not_run", True)


def test_a_rank_of_another_release_is_refused():
    with pytest.raises(workers.StartError, match="rank 3 has another version"):
        workers._require_alike({"rank": 3, "backend": {"name": "acme"}}, {"name": "acme"})
