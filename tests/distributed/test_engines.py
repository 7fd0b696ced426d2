"""Real processes, over MPI and over gloo."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from support.binding import experts_call, run_kernel
from support.blocks import programs
from support.pages import ROOT
from support.ranks import PATIENCE

PROGRAM = Path(__file__).with_name("one_rank.py")
ENVIRONMENT = os.environ | {"PYTHONPATH": str(PROGRAM.parents[1]), "GLOO_SOCKET_IFNAME": "lo"}


def assert_results_are_those_of_one_rank(folder):
    out = np.concatenate([np.load(folder / f"{rank}.npy") for rank in (0, 1)])
    np.testing.assert_allclose(out, run_kernel("Experts", experts_call(tokens=900))["out"], atol=1e-5)


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def mpiexec():
    pytest.importorskip("mpi4py")
    # .ci/check-open-mpi names another MPI than the one beside this Python.
    library = os.environ.get("MPI4PY_LIBMPI")
    folder = Path(library).parents[1] / "bin" if library else Path(sys.executable).parent
    found = shutil.which("mpiexec", path=folder) or shutil.which("mpiexec")
    return found or pytest.skip("no mpiexec: pip install '.[mpi]'")


def test_the_program_of_the_docs(mpiexec, tmp_path):
    blocks = programs(ROOT / "docs/distributed.md")
    [program] = [block for block in blocks if "ExpertParallelExperts" in block]
    (tmp_path / "layer.py").write_text(program)
    subprocess.run([mpiexec, "-n", "2", sys.executable, tmp_path / "layer.py"], check=True, timeout=PATIENCE)


@pytest.mark.parametrize(
    ("fault", "thread_level", "message"),
    [
        ("none", "multiple", None),
        ("hang", "serialized", "rank 0 of group 'ep' lost contact with the others: no answer within 1 s"),
        ("die", "multiple", None),
        ("raise", "funneled", "MemoryError: outside any group"),
        ("interrupt", "multiple", "\nKeyboardInterrupt\n"),
    ],
)
def test_mpi(fault, thread_level, message, mpiexec, tmp_path):
    command = [mpiexec, "-n", "2", sys.executable, PROGRAM, "mpi", fault, tmp_path]
    environment = ENVIRONMENT | {"MPI4PY_RC_THREAD_LEVEL": thread_level}
    job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (job.returncode == 0) == (fault == "none"), job.stderr
    assert_results_are_those_of_one_rank(tmp_path)
    assert message is None or job.stderr.count(message) == 1, job.stderr
    deadline = time.monotonic() + PATIENCE
    while any(is_running(path.read_text()) for path in tmp_path.glob("*.pid")):
        assert time.monotonic() < deadline, "a rank was left behind"
        time.sleep(0.1)
    shared_memory = [name for path in tmp_path.glob("*.shm") for name in path.read_text().split()]
    assert not list(filter(os.path.exists, shared_memory))


@pytest.mark.parametrize("fault", ["hang", "die"])
def test_gloo(fault, tmp_path):
    """With no launcher to end it, the survivor must end by itself."""
    pytest.importorskip("torch")
    command = [sys.executable, PROGRAM, "torch", fault, tmp_path]
    with subprocess.Popen(command, env=ENVIRONMENT | {"RANK": "1"}) as faulty:
        try:
            survivor = subprocess.run(
                command, env=ENVIRONMENT | {"RANK": "0"}, capture_output=True, text=True, timeout=2 * PATIENCE
            )
        finally:
            faulty.kill()
    assert survivor.returncode == 1
    assert "rank 0 of group 'ep' lost contact with the others" in survivor.stderr
    assert ("heard Ctrl-C" in survivor.stdout) == (fault == "hang")
    assert_results_are_those_of_one_rank(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of threads")
def test_gloo_lets_go_of_the_buffers_before_the_interpreter_ends():
    """Or its worker thread aborts a process that has done its work."""
    pytest.importorskip("torch")
    command = [sys.executable, PROGRAM.with_name("slow_worker.py")]
    job = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=PATIENCE)
    assert (job.returncode, job.stdout) == (0, "released\n"), job.stderr
