"""Cases on several ranks: launched here, or joined."""

import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from moespec.conformance.cases import suite
from moespec.conformance.certificate.archive import open_certificate
from moespec.conformance.problem import Problem
from moespec.conformance.runner import launch, workers
from moespec.conformance.runner.environment import Environment
from moespec.conformance.runner.groups import partitions
from moespec.conformance.runner.isolated import IsolatedBackend, Meeting, limits_for
from support.runner import adapter, assert_all_ended, certify, moespec, report_of, with_status

OP = "BatchMatMulReduceScatterAlltoAll"
needs_mpi = pytest.mark.skipif(
    bool(launch.missing_launcher("mpi", Environment())), reason="needs the mpi extra"
)


def problem(ep, tp):
    layout = {"ep_world_size": ep, "tp_world_size": tp}
    dense = (case for case in suite(ops=[OP]) if (case.kind, case.dtype) == ("dense", "float16"))
    return Problem.of(next(case for case in dense if layout.items() <= case.attrs.items()))


def test_rank_is_e_times_tp_plus_t():
    attrs = {"group_ep": "ep", "group_tp": "tp", "ep_world_size": 2, "tp_world_size": 4}
    assert partitions("AlltoAllAllGatherBatchMatMul", attrs) == {
        "ep": ((0, 4), (1, 5), (2, 6), (3, 7)),
        "tp": ((0, 1, 2, 3), (4, 5, 6, 7)),
    }


@needs_mpi
def test_one_launch_serves_both_layouts_of_eight_ranks(pids):
    with IsolatedBackend(adapter("OverRanks"), limits_for("full")) as backend:
        for layout in ((4, 2), (2, 4)):
            assert backend.check(problem(*layout), repeat=False).result.status == "passed"
    assert len(list(pids.iterdir())) == 8
    assert_all_ended(pids)


def test_torchrun_gives_process_groups(pids):
    pytest.importorskip("torch")
    with IsolatedBackend(adapter("OverTorchRanks"), limits_for("full")) as backend:
        assert backend.check(problem(2, 2)).result.status == "passed"
    assert_all_ended(pids)


@needs_mpi
@pytest.mark.parametrize(
    ("how", "cause", "words"),
    [
        ("segfault", "crash", "SIGSEGV"),
        ("hang", "timeout", "did not answer"),
        ("spoil", "exception", "rank 2: RuntimeError: illegal memory access"),
    ],
)
def test_trouble_on_one_rank_ends_them_all(pids, monkeypatch, how, cause, words):
    monkeypatch.setattr(workers, "_STRAGGLER_SECONDS", 0.5 if how == "spoil" else 30)
    call = problem(2, 2).call
    with IsolatedBackend(
        adapter("OverRanks"), limits_for("full", seconds=2 if how == "hang" else 60)
    ) as backend:
        outcome = backend.run(replace(call, attrs={**call.attrs, "act": how}))
        assert (outcome.trouble, outcome.outputs) == (cause, [])
        assert words in outcome.message
        assert_all_ended(pids)


def test_without_mpi_the_cases_are_outside_the_claim(tmp_path, monkeypatch):
    adapter_file = tmp_path / "one_rank.py"
    adapter_file.write_text(
        "import moespec\n"
        "class OneRank(moespec.conformance.Backend):\n"
        "    name, supports = 'one', {'DispatchFFNCombine': ['float16']}\n"
        "    run = staticmethod(moespec.reference)\n"
    )
    monkeypatch.setattr(launch, "_mpiexec", lambda _: None)
    words = ("--op", "DispatchFFNCombine", "--tier", "quick", "--out", tmp_path)
    ran = moespec("certify", "--backend", f"{adapter_file}:OneRank", *words)
    assert (ran.status, "Claimed on one rank only: several ranks need mpi4py" in ran.out) == (0, True)
    assert "pip install '.[mpi]'" in ran.out
    assert {case["ranks"] for case in with_status(report_of(tmp_path), "passed")} == {1}
    assert "is intact" in moespec("verify", tmp_path).out


def test_max_ranks_narrows_the_claim(tmp_path):
    assert certify("OverRanks", tmp_path, "--tier", "quick", "--op", OP, "--max-ranks", "2").status == 3
    assert report_of(tmp_path)["summary"]["not_run"] == 0


def test_a_certificate_says_that_it_ends_at_some_ranks(tmp_path):
    assert certify("Right", tmp_path, "--tier", "quick", "--max-ranks", "2", "--op", "Combine").status == 0
    assert "Claimed on at most 2 ranks." in moespec("verify", tmp_path).out
    with open_certificate(tmp_path) as certificate:
        report = certificate.report
    whole = replace(report, selection=replace(report.selection, tier="full"))
    assert whole.statement.endswith("within its claims for Combine.")
    spread = replace(whole, cases=[*whole.cases, replace(whole.cases[-1], ranks=4)])
    assert spread.statement.endswith("within its claims for Combine, on at most 2 ranks.")


@needs_mpi
def test_ranks_that_the_user_started_join_and_a_stranger_does_not(pids):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        worker = [
            "-m",
            "moespec",
            "worker",
            "--backend",
            adapter("OverRanks"),
            "--connect",
            f"127.0.0.1:{address[1]}",
        ]
        command = [launch._mpiexec(Environment()), "-n", "5", sys.executable, *worker]
        with (
            socket.create_connection(address) as stranger,
            subprocess.Popen(command, env={**os.environ, "MOESPEC_TOKEN": "secret"}) as ranks,
            IsolatedBackend(
                adapter("OverRanks"), limits_for("full"), meeting=Meeting(listener, "secret")
            ) as backend,
        ):
            workers.wire.send(stranger, {"token": "guess", "pid": 1})
            assert backend.check(problem(2, 2)).result.status == "passed"
            assert backend.check(problem(4, 2)).result.message == "it needs 8 ranks, and 5 joined"
            assert stranger.recv(1) == b""
    assert ranks.returncode == 0
    assert_all_ended(pids)
