"""One of two processes: `one_rank.py mpi|torch none|hang|die FOLDER`. Runs a layer, then the fault."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import moespec
from moespec.distributed import register_group
from support.ranks import PATIENCE, int8_layer, spread

engine, fault, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
if engine == "mpi":
    from mpi4py import MPI

    world, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
else:
    import torch.distributed

    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    world = torch.distributed.group.WORLD
(folder / f"{rank}.pid").write_text(str(os.getpid()))

# The second layer has no slots at all, so that its exchanges are empty.
inputs = spread(int8_layer(), 2)[rank]
idle = inputs | {"expert_idx": np.full_like(inputs["expert_idx"], -1)}
attrs = {"group": "ep", "world_size": 2, "max_output_size": 1000}
session = moespec.session(moespec.make_model("DispatchFFNCombine", inputs, attrs), threads=1)
with register_group("ep", world, timeout=PATIENCE):
    np.save(folder / f"{rank}.npy", moespec.run(session, inputs)["out"])
    assert not moespec.run(session, idle)["out"].any()
    assert moespec.run(session, inputs)["out"].any()

if rank == 1 and fault == "die":
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)
if rank == 1 and fault == "hang":
    time.sleep(10 * PATIENCE)
if fault != "none":
    with register_group("ep", world, timeout=1):
        moespec.run(session, inputs)
if engine == "torch":
    torch.distributed.destroy_process_group()
