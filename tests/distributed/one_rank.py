"""One of two processes: `one_rank.py mpi|torch FAULT FOLDER`. Runs a layer, then the fault."""

import math
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import moespec
from moespec.distributed import register_group
from moespec.distributed.groups import engine_for
from support.binding import experts_call
from support.ranks import PATIENCE, dealt

engine, fault, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
if engine == "mpi":
    from mpi4py import MPI

    from moespec.distributed import mpi_engine

    world, rank, spare = MPI.COMM_WORLD, MPI.COMM_WORLD.rank, MPI.COMM_WORLD.Dup()
else:
    import torch.distributed

    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    world, spare = torch.distributed.group.WORLD, torch.distributed.new_group()
(folder / f"{rank}.pid").write_text(str(os.getpid()))
(folder / f"{rank}.shm").write_text(
    " ".join(re.findall(r"/dev/shm/\S+", Path("/proc/self/maps").read_text()))
)

# Too much to ride in an envelope. The second layer has no slots at all, so that its parcels are empty.
inputs = dealt(experts_call(tokens=900), [0, 0, 1, 1], [890, 10])[rank]
idle = inputs | {"ids": np.full_like(inputs["ids"], -1)}
attrs = {"group": "ep", "world_size": 2}
session = moespec.session(moespec.make_model("ExpertParallelExperts", inputs, attrs), threads=1)


def run_on(communicator, feeds=inputs, timeout=PATIENCE):
    with register_group("ep", communicator, timeout=timeout):
        return moespec.run(session, feeds)["out"]


def press_ctrl_c_while_waiting(communicator):
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    run_on(communicator, timeout=math.inf)


def check_long_messages():
    """With a limit of 1,001 bytes in place of 2 GiB, which only rank 0's buffers pass in the all-to-all."""
    most, mpi_engine._MOST_BYTES = mpi_engine._MOST_BYTES, 1001
    sent, received = [[2000, 501], [7, 0]][rank], [[2000, 7], [501, 0]][rank]
    parts = [np.random.default_rng(seed).integers(0, 256, 2501, np.uint8) for seed in (0, 1)]
    expected = np.concatenate([[parts[0][:2000], parts[1][:7]], [parts[0][2000:]]][rank])
    arrived, gathered = np.zeros_like(expected), np.zeros(2 * 2501, np.uint8)
    engine_for(world, PATIENCE).all_to_all(parts[rank][: sum(sent)], sent, arrived, received)
    engine_for(world, PATIENCE).all_gather(parts[rank], gathered)
    np.testing.assert_equal([arrived, gathered], [expected, np.concatenate(parts)])
    # With the usual limit on rank 1, the kernel's parcels are long at one end and plain at the other.
    mpi_engine._MOST_BYTES = [1001, most][rank]
    assert run_on(world).tobytes() == out.tobytes()
    mpi_engine._MOST_BYTES = most


def check_another_thread():
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(run_on, spare).exception()
    if MPI.Query_thread() == MPI.THREAD_FUNNELED:
        assert "MPI was started with MPI_THREAD_FUNNELED" in str(error)
    else:
        assert error is None


out = run_on(world)
assert not run_on(world, idle).any()
assert run_on(world).tobytes() == out.tobytes()
if engine == "mpi":
    check_long_messages()
    check_another_thread()
np.save(folder / f"{rank}.npy", out)
run_on(world)  # Both have saved.

if rank == 1 and fault == "die":
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)
if rank == 1 and fault == "raise":
    raise MemoryError("outside any group")
if rank == 1 and fault in ("hang", "interrupt"):
    time.sleep(10 * PATIENCE)
if fault == "interrupt":
    press_ctrl_c_while_waiting(world)
if fault == "hang" and engine == "torch":  # One job for two faults, since torch is slow to start.
    try:
        press_ctrl_c_while_waiting(spare)
    except KeyboardInterrupt:
        print("heard Ctrl-C")
if fault != "none":
    run_on(world, timeout=1 if fault == "hang" else math.inf)
if engine == "torch":
    torch.distributed.destroy_process_group()
