"""`moespec generate` under a launcher."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from moespec import MoespecError
from moespec.cli.commands.generate import printed
from moespec.distributed.launch import current_job
from moespec.generation import Chat, TextModel
from support.ranks import PATIENCE

pytest.importorskip("tokenizers")


@pytest.fixture
def generate(exports):
    return [
        sys.executable,
        "-m",
        "moespec",
        "generate",
        exports / "bfloat16-no-fuse",
        "--max-new-tokens",
        "6",
    ]


@pytest.fixture
def mpiexec():
    pytest.importorskip("mpi4py")
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    return [found or pytest.skip("no mpiexec"), "-n", "2"]


def answers(exports, *turns):
    chat = Chat(TextModel(exports / "bfloat16-no-fuse", threads=1))
    return "".join(printed("".join(chat.reply(turn, 6))) + "\n" for turn in turns)


def start(command, **variables):
    pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
    return subprocess.Popen(command, env=os.environ | variables, encoding="utf-8", **pipes)


def test_a_chat_is_that_of_one_rank_and_is_printed_once(mpiexec, generate, exports):
    with start([*mpiexec, *generate]) as job:
        out, errors = job.communicate("Hello\nAgain\n", PATIENCE)
    assert (job.returncode, out) == (0, answers(exports, "Hello", "Again"))
    assert errors.count("generated: ") == 2


def test_ctrl_c_ends_every_rank_and_leaves_no_shared_memory(mpiexec, generate):
    version = subprocess.run([mpiexec[0], "--version"], capture_output=True, text=True).stdout
    with start([*mpiexec, *generate]) as job:
        assert "Type a message" in job.stderr.readline()
        everyone = psutil.Process(job.pid).children(recursive=True)
        ranks = [each for each in everyone if "generate" in each.cmdline()]
        shared = {each.path for rank in ranks for each in rank.memory_maps() if "/dev/shm/" in each.path}
        job.send_signal(signal.SIGINT)
        assert job.wait(PATIENCE) != 0
        errors = job.stderr.read()
    assert len(ranks) == 2
    assert not [each for each in ranks if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    assert not list(filter(os.path.exists, shared))
    assert "Traceback" not in errors
    # Open MPI ends the ranks itself, and passes on nothing more.
    assert errors.count("moespec") == errors.count("moespec: interrupted") == ("Open MPI" not in version)


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_rank_without_mpi4py_ends_the_job(mpiexec, generate, lacking):
    """The other rank stands for one that waits in MPI_Init."""
    program = "import sys; sys.modules['mpi4py'] = None; from moespec.cli.main import main; main()"
    ranks = [["sleep", "600"]]
    ranks.insert(lacking, [sys.executable, "-c", program, *generate[3:], "Hi"])
    with start([mpiexec[0], "-n", "1", *ranks[0], ":", "-n", "1", *ranks[1]]) as job:
        errors = job.communicate("", PATIENCE)[1]
    assert job.returncode != 0
    assert errors.count("running on 2 ranks needs mpi4py") == 1


def test_with_the_variables_of_torchrun(generate, exports):
    if find_spec("torch") is None:
        pytest.skip("no torch")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job = address | {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    with (
        start([*generate, "Hi"], RANK="0", **job) as first,
        start([*generate, "Hi"], RANK="1", **job) as other,
    ):
        outputs, errors = zip(*(rank.communicate("", PATIENCE) for rank in (first, other)), strict=True)
    assert (outputs, first.returncode, other.returncode) == ((answers(exports, "Hi"), ""), 0, 0), errors


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"PMI_SIZE": "1", "PMI_RANK": "0"}, None),
        # Training scripts and batch jobs leave these behind, with no launcher.
        ({"WORLD_SIZE": "8", "RANK": "0", "SLURM_NTASKS": "8"}, None),
        ({"PMI_SIZE": "4", "PMI_RANK": "3"}, (4, 3)),
        ({"OMPI_COMM_WORLD_SIZE": "3", "OMPI_COMM_WORLD_RANK": "2", "PMIX_RANK": "2"}, (3, 2)),
        ({"PMIX_RANK": "5", "SLURM_STEP_NUM_TASKS": "8"}, (8, 5)),
        ({"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "4", "RANK": "1", "PMI_SIZE": "2"}, (4, 1)),
    ],
)
def test_each_launcher_is_known_by_its_variables(variables, expected):
    job = current_job(variables)
    assert (job and (job.size, job.rank)) == expected


def test_a_variable_that_is_no_count_is_named():
    with pytest.raises(MoespecError, match="PMI_SIZE is 'many'"):
        current_job({"PMI_SIZE": "many"})
