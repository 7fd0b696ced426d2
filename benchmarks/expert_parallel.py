"""DispatchFFNCombine on two ranks of one thread, beside one rank and beside torch, on the same total work.

    mpiexec -n 2 python benchmarks/expert_parallel.py [--tokens 16 512] [--rounds 21]

The layer has granite's shape, with random weights and uniform routing. Needs the `mpi` and `torch` extras.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI

import moespec
from moespec.distributed import Group, register_group
from moespec.kernels import plain
from moespec.kernels.tensors import to_numpy, to_torch
from moespec.spec.registry import operator
from moespec.spec.tensors import BFLOAT16, Array, Tensors

OP = "DispatchFFNCombine"
HIDDEN, INNER, EXPERTS, SLOTS, RANKS = 1024, 512, 32, 8, 2
LOCAL = EXPERTS // RANKS
OF_EXPERTS = ("weight1", "weight2", "scale1", "scale2")
ALONE = "moespec, 1 rank"
OVER_MPI = "moespec, 2 ranks, MPI"

Run = Callable[[], Array | None]


def whole_layer(tokens: int) -> Tensors:
    random = np.random.default_rng(0)
    return {
        "x": random.normal(size=(tokens, HIDDEN)).astype(BFLOAT16),
        "weight1": random.integers(-127, 128, (EXPERTS, 2 * INNER, HIDDEN), np.int8),
        "weight2": random.integers(-127, 128, (EXPERTS, HIDDEN, INNER), np.int8),
        "expert_idx": random.random((tokens, EXPERTS)).argsort(axis=1)[:, :SLOTS].astype(np.int32),
        "scale1": np.full((EXPERTS, 2 * INNER), 4e-4, np.float32),
        "scale2": np.full((EXPERTS, HIDDEN), 6e-4, np.float32),
        "probs": random.dirichlet(np.ones(SLOTS), tokens).astype(np.float32),
    }


def attributes(group: str = "") -> dict[str, object]:
    return {"max_output_size": 2**30, "transB": 1, "group": group, "world_size": RANKS if group else 1}


def ours(inputs: Tensors, group: str = "") -> Run:
    session = moespec.session(moespec.make_model(OP, inputs, attributes(group)), threads=1)
    return lambda: moespec.run(session, inputs)["out"]


def torch_int8(inputs: Tensors) -> Run:
    """The same arithmetic, by the torch adapter."""
    tensors = {name: to_torch(array) for name, array in inputs.items()}
    attrs = operator(OP).with_defaults(attributes("world"))
    assert dist.group.WORLD is not None
    groups = {"world": dist.group.WORLD}
    return lambda: to_numpy(plain.run(OP, tensors, attrs, groups)["out"])


def torch_float32(inputs: Tensors) -> Run:
    """The layer as one would write it in torch: float32 products, and bfloat16 rows on the wire."""
    tensors = {name: to_torch(array) for name, array in inputs.items()}
    w1, w2 = (tensors[f"weight{n}"] * tensors[f"scale{n}"][..., None] for n in (1, 2))
    x, ids = tensors["x"], tensors["expert_idx"].flatten()

    def exchange(rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows, received, sent)
        return arrived

    def run() -> Array:
        order = ids.argsort(stable=True)
        asked = torch.bincount(ids, minlength=EXPERTS)
        taken = exchange(asked, [LOCAL] * RANKS, [LOCAL] * RANKS)
        sent, received = (counts.view(RANKS, LOCAL).sum(1).tolist() for counts in (asked, taken))
        rows = exchange(x[order // SLOTS], sent, received)
        experts = torch.arange(LOCAL).repeat(RANKS).repeat_interleave(taken)
        for expert in experts.unique():
            own = (experts == expert).nonzero()[:, 0]
            gate, up = (rows[own].float() @ w1[expert].T).chunk(2, dim=1)
            rows[own] = ((torch.nn.functional.silu(gate) * up) @ w2[expert].T).to(rows.dtype)
        terms = exchange(rows, received, sent) * tensors["probs"].flatten()[order, None]
        return to_numpy(torch.zeros(x.shape).index_add_(0, order // SLOTS, terms).to(x.dtype))

    return run


def contestants(layer: Tensors, rank: int) -> dict[str, Run]:
    own = {name: np.array_split(array, RANKS)[rank] for name, array in layer.items()}
    # What two processes gain on this machine at best: the same products, and nothing to wait for.
    local_ids = layer["expert_idx"] - rank * LOCAL
    unconnected = layer | {name: own[name] for name in OF_EXPERTS}
    unconnected["expert_idx"] = np.where((local_ids >= 0) & (local_ids < LOCAL), local_ids, -1)
    return {
        ALONE: ours(layer) if rank == 0 else lambda: None,
        "moespec, 2 halves, no exchange": ours(unconnected),
        OVER_MPI: ours(own, "mpi"),
        "moespec, 2 ranks, gloo": ours(own, "gloo"),
        "torch int8, 2 ranks, gloo": torch_int8(own),
        "torch float32, 2 ranks, gloo": torch_float32(own),
    }


def check(runs: dict[str, Run]) -> None:
    expected = np.asarray(runs[OVER_MPI](), np.float32)
    for name, run in runs.items():
        if "2 ranks" in name:
            error = np.linalg.norm(np.asarray(run(), np.float32) - expected) / np.linalg.norm(expected)
            # The two quantisations alone move the result by about 2%.
            if not error < 0.05:
                raise AssertionError(f"{name} is {error:.1%} away")


def median_times(runs: dict[str, Run], rounds: int) -> dict[str, float]:
    """In ms, of the slower rank. The contestants take turns, and an idle rank sleeps in gloo's barrier."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            dist.barrier()
            MPI.COMM_WORLD.barrier()
            start = time.perf_counter()
            run()
            elapsed = time.perf_counter() - start
            dist.barrier()
            times[name].append(1e3 * max(MPI.COMM_WORLD.allgather(elapsed)))
    return {name: statistics.median(values) for name, values in times.items()}


def traffic(layer: Tensors, run: Run, group: Group) -> str:
    before = group.bytes_sent
    run()
    sent = MPI.COMM_WORLD.allreduce(group.bytes_sent - before)
    homes = np.array_split(layer["expert_idx"] // LOCAL, RANKS)
    is_remote = np.concatenate([owners != home for home, owners in enumerate(homes)])
    tokens, slots = int(is_remote.any(axis=1).sum()), int(is_remote.sum())
    least = tokens * (HIDDEN + 4) + slots * HIDDEN * BFLOAT16.itemsize
    presummed = tokens * (HIDDEN + 4 + HIDDEN * BFLOAT16.itemsize)
    return (
        f"{sent:,} bytes sent: {sent / least:.3f} times the least for a result a slot, "
        f"{sent / presummed:.2f} times the least if ranks summed their slots first"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="DispatchFFNCombine on two ranks.")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 512], help="on both ranks together")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    world = MPI.COMM_WORLD
    if world.size != RANKS:
        sys.exit(f"start this with mpiexec -n {RANKS}")
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group(
            "gloo", f"file://{world.bcast(folder)}/store", rank=world.rank, world_size=RANKS
        )
        with register_group("mpi", world) as group, register_group("gloo", dist.group.WORLD):
            for tokens in arguments.tokens:
                layer = whole_layer(tokens)
                runs = contestants(layer, world.rank)
                check(runs)
                times = median_times(runs, arguments.rounds)
                lines = [f"{name:32}{ms:9.2f} ms {times[ALONE] / ms:6.2f}x" for name, ms in times.items()]
                lines.append(traffic(layer, runs[OVER_MPI], group))
                if world.rank == 0:
                    print(f"{tokens} tokens", *lines, sep="\n  ", flush=True)
        dist.destroy_process_group()
        world.barrier()


if __name__ == "__main__":
    main()
