"""A layer on two ranks of one thread, beside one rank on the same total work.

    mpiexec -n 2 python benchmarks/expert_parallel.py [--op OP] [--tokens 1 16 512] [--rounds 21] [--torch]

The layer has granite's shape, with random weights and uniform routing. Needs the `mpi` and `torch` extras.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnxruntime
import torch
import torch.distributed as dist
from mpi4py import MPI

import moespec
from moespec.distributed import Group, register_group
from moespec.kernels import plain
from moespec.kernels.tensors import to_numpy, to_torch
from moespec.spec.registry import operator
from moespec.spec.tensors import BFLOAT16, Array, Tensors

HIDDEN, INNER, EXPERTS, SLOTS, RANKS = 1024, 512, 32, 8, 2
LOCAL = EXPERTS // RANKS
ALONE = "moespec, 1 rank"
OVER_MPI = "moespec, 2 ranks, MPI"

Run = Callable[[], Array | None]


@cache
def float_weights() -> Tensors:
    random = np.random.default_rng(0)
    shapes = {"w1": (EXPERTS, 2 * INNER, HIDDEN), "w2": (EXPERTS, HIDDEN, INNER)}
    return {
        name: (random.standard_normal(shape, np.float32) / 32).astype(BFLOAT16)
        for name, shape in shapes.items()
    }


@cache
def int8_weights() -> Tensors:
    random = np.random.default_rng(0)
    return {
        "weight1": random.integers(-127, 128, (EXPERTS, 2 * INNER, HIDDEN), np.int8),
        "weight2": random.integers(-127, 128, (EXPERTS, HIDDEN, INNER), np.int8),
        "scale1": np.full((EXPERTS, 2 * INNER), 4e-4, np.float32),
        "scale2": np.full((EXPERTS, HIDDEN), 6e-4, np.float32),
    }


@dataclass(frozen=True)
class Layer:
    op: str
    ids: str
    slot_weights: str
    weights: Callable[[], Tensors]
    attrs: dict[str, int]

    def attributes(self, group: str) -> dict[str, object]:
        return {**self.attrs, "group": group, "world_size": RANKS if group else 1}


LAYERS = {
    layer.op: layer
    for layer in (
        Layer("ExpertParallelExperts", "ids", "weights", float_weights, {}),
        Layer(
            "DispatchFFNCombine", "expert_idx", "probs", int8_weights, {"max_output_size": 2**30, "transB": 1}
        ),
    )
}


def routed_tokens(layer: Layer, count: int) -> Tensors:
    random = np.random.default_rng(0)
    return {
        "x": random.normal(size=(count, HIDDEN)).astype(BFLOAT16),
        layer.ids: random.random((count, EXPERTS)).argsort(axis=1)[:, :SLOTS].astype(np.int32),
        layer.slot_weights: random.dirichlet(np.ones(SLOTS), count).astype(np.float32),
    }


def ours(layer: Layer, tokens: Tensors, weights: Tensors, group: str = "") -> Run:
    model = moespec.make_model(layer.op, tokens | weights, layer.attributes(group), list(weights))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("moespec.pack_weights", "always")  # As those of a saved model are.
    session = moespec.session(model, options, threads=1)
    return lambda: moespec.run(session, tokens)["out"]


def in_torch(layer: Layer, inputs: Tensors) -> Run:
    tensors = {name: to_torch(array) for name, array in inputs.items()}
    attrs = operator(layer.op).with_defaults(layer.attributes("world"))
    assert dist.group.WORLD is not None
    groups = {"world": dist.group.WORLD}
    return lambda: to_numpy(plain.run(layer.op, tensors, attrs, groups)["out"])


def contestants(layer: Layer, tokens: Tensors, rank: int, with_torch: bool) -> dict[str, Run]:
    own_tokens, own_weights = (
        {name: np.array_split(array, RANKS)[rank] for name, array in whole.items()}
        for whole in (tokens, layer.weights())
    )
    # What two processes gain on this machine at best: the same products, and nothing to wait for.
    local_ids = tokens[layer.ids] - rank * LOCAL
    unconnected = tokens | {layer.ids: np.where((local_ids >= 0) & (local_ids < LOCAL), local_ids, -1)}
    return {
        ALONE: ours(layer, tokens, layer.weights()) if rank == 0 else lambda: None,
        "moespec, 2 halves, no exchange": ours(layer, unconnected, own_weights),
        OVER_MPI: ours(layer, own_tokens, own_weights, "mpi"),
        "moespec, 2 ranks, gloo": ours(layer, own_tokens, own_weights, "gloo"),
    } | ({"torch, 2 ranks, gloo": in_torch(layer, own_tokens | own_weights)} if with_torch else {})


def check(runs: dict[str, Run]) -> None:
    expected = np.asarray(runs[OVER_MPI](), np.float32)
    for name, run in runs.items():
        if "2 ranks" in name:
            error = np.linalg.norm(np.asarray(run(), np.float32) - expected)
            if not error <= 0.05 * np.linalg.norm(expected):
                raise AssertionError(f"{name} gives another result")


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


def traffic(run: Run, group: Group) -> str:
    before = group.bytes_sent
    run()
    return f"{MPI.COMM_WORLD.allreduce(group.bytes_sent - before):,} bytes sent"


def main() -> None:
    parser = argparse.ArgumentParser(description="A layer on two ranks.")
    parser.add_argument("--op", choices=LAYERS, default="ExpertParallelExperts")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 512], help="on both ranks together")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--torch", action="store_true", help="also time the operator in plain torch")
    arguments = parser.parse_args()
    layer = LAYERS[arguments.op]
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
                runs = contestants(layer, routed_tokens(layer, tokens), world.rank, arguments.torch)
                check(runs)
                times = median_times(runs, arguments.rounds)
                lines = [f"{name:32}{ms:9.2f} ms {times[ALONE] / ms:6.2f}x" for name, ms in times.items()]
                lines.append(traffic(runs[OVER_MPI], group))
                if world.rank == 0:
                    print(f"{tokens} tokens", *lines, sep="\n  ", flush=True)
        dist.destroy_process_group()
        world.barrier()


if __name__ == "__main__":
    main()
