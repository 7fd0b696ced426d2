"""Certify and benchmark the CUDA kernels on this machine's GPU: python benchmarks/gpu.py OUT_DIR

It leaves OUT_DIR/certificate and OUT_DIR/benchmark.md. It exits as `moespec verify` does, or with 1 if a
size could not be timed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import Tensor
from torch.nn import functional

from moespec.backends.cuda import CudaBackend, CudaInterpreterBackend
from moespec.backends.torch import TorchDeviceBackend
from moespec.errors import MoespecError
from moespec.kernels.plain.experts import experts as float32_experts
from moespec.kernels.tensors import TorchTensors
from moespec.spec.registry import operator

ATTRS = operator("Experts").with_defaults({})
TARGET = 1.3
# bfloat16 roundings give about 0.004. A route that is further from float32 is not worth timing.
LARGEST_ERROR = 0.01
# What a shard is given of the host's memory and of the GPU's.
SHARD_BYTES = 3 * 2**30

Round = Callable[[], object]


@dataclass(frozen=True)
class Plan:
    hidden: int
    inner: int
    experts: int
    k: int
    tokens: tuple[int, ...]
    batches: int
    """Calls take turns among this many routings, so that none finds its experts in the L2 cache."""
    repeats: int
    ceiling_size: int
    certify: tuple[str, ...]


QWEN3_30B = Plan(2048, 768, 128, 8, (1, 32, 512, 4096), 16, 25, 8192, ("--tier", "full"))
REHEARSAL = Plan(64, 32, 4, 2, (1, 16), 2, 1, 64, ("--tier", "quick", "--op", "Combine"))


def grouped_mm_route(tensors: TorchTensors) -> Tensor:
    """The layer as model libraries write it around torch's grouped_mm, without a host synchronisation."""
    x, ids, weights, w1, w2 = (tensors[name] for name in ("x", "ids", "weights", "w1", "w2"))
    sorted_ids, order = ids.flatten().sort()
    experts = torch.arange(len(w1), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    rows = x.index_select(0, order // ids.shape[1])
    gate, up = functional.grouped_mm(rows, w1.mT, offs=ends).chunk(2, dim=1)
    y = functional.grouped_mm(functional.silu(gate) * up, w2.mT, offs=ends)
    index = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    by_slot = y.index_select(0, index).view(*ids.shape, -1)
    return torch.bmm(weights.to(y.dtype)[:, None], by_slot)[:, 0]


def eager(route: Callable[[TorchTensors], Tensor], batches: list[TorchTensors]) -> Round:
    """One call for each batch, queued back to back."""

    def calls() -> None:
        for batch in batches:
            route(batch)

    return calls


def graph(route: Callable[[TorchTensors], Tensor], batches: list[TorchTensors]) -> Round:
    """The same without Python's share, as a server that replays CUDA graphs sees it."""
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        eager(route, batches)()
    return captured.replay


def seconds(rivals: list[Round], device: torch.device, repeats: int) -> list[float]:
    """Each rival's median time. They take turns, so that all meet the same clocks. A first turn warms up."""
    synchronize = torch.get_device_module(device).synchronize
    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(repeats + 1):
        for rival, taken in zip(rivals, times, strict=True):
            synchronize()
            start = time.perf_counter()
            rival()
            synchronize()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def ceilings(plan: Plan, device: torch.device) -> tuple[float, float]:
    """Bytes a second of a large sum, and operations a second of a large bfloat16 product."""
    size = plan.ceiling_size
    source = torch.randn(32, size, size, dtype=torch.bfloat16, device=device)
    rivals: list[Round] = [source.view(torch.float32).sum, partial(torch.mm, source[0], source[1])]
    read, product = seconds(rivals, device, plan.repeats)
    return source.nbytes / read, 2 * size**3 / product


def roofline_seconds(batch: TorchTensors, bandwidth: float, rate: float) -> float:
    """The longer of moving x, out and each chosen expert once, and of the multiplications."""
    w1, w2, ids = batch["w1"][0], batch["w2"][0], batch["ids"]
    moved = len(ids.unique()) * (w1.nbytes + w2.nbytes) + 2 * batch["x"].nbytes
    return max(moved / bandwidth, 2 * ids.numel() * (w1.numel() + w2.numel()) / rate)


def draw(plan: Plan, device: torch.device) -> dict[int, list[TorchTensors]]:
    """For each number of tokens, batches with uniform random routing over the same weights."""

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=device) * scale).bfloat16()

    def batch(tokens: int) -> TorchTensors:
        logits, ids = torch.randn(tokens, plan.experts, device=device).topk(plan.k)
        x = normal(tokens, plan.hidden)
        return {"x": x, "ids": ids.int(), "weights": logits.softmax(dim=1), "w1": w1, "w2": w2}

    torch.manual_seed(0)
    w1 = normal(plan.experts, 2 * plan.inner, plan.hidden, scale=plan.hidden**-0.5)
    w2 = normal(plan.experts, plan.hidden, plan.inner, scale=plan.inner**-0.5)
    return {tokens: [batch(tokens) for _ in range(plan.batches)] for tokens in plan.tokens}


def check(name: str, route: Callable[[TorchTensors], Tensor], batch: TorchTensors) -> None:
    expected = float32_experts({**batch, "x": batch["x"].float()}, ATTRS)["out"]
    error = float((route(batch) - expected).norm() / expected.norm())
    if not error <= LARGEST_ERROR:
        raise MoespecError(f"{name} is {error:.3g} away from float32 at {len(expected)} tokens")


def compare(
    backend: TorchDeviceBackend, batches: list[TorchTensors], repeats: int
) -> dict[str, tuple[float, float]]:
    """The seconds of our call and of grouped_mm's, for each way of launching them."""
    routes: dict[str, Callable[[TorchTensors], Tensor]] = {
        "moespec": lambda batch: backend.compute("Experts", batch, ATTRS)["out"],
        "grouped_mm": grouped_mm_route,
    }
    for name, route in routes.items():
        check(name, route, batches[0])
    launchers = {"eager": eager}
    # Elsewhere torch's grouped_mm reads the offsets on the host, which a graph cannot hold.
    if backend.device.type == "cuda" and torch.cuda.get_device_capability(backend.device)[0] in (9, 10):
        launchers["CUDA graph"] = graph
    times = {}
    for name, launch in launchers.items():
        ours, theirs = seconds([launch(route, batches) for route in routes.values()], backend.device, repeats)
        times[name] = ours / len(batches), theirs / len(batches)
    return times


def benchmark(backend: TorchDeviceBackend, plan: Plan, page: Path) -> int:
    bandwidth, rate = ceilings(plan, backend.device)
    lines = [
        f"# bfloat16 Experts, H = {plan.hidden}, I = {plan.inner}, E = {plan.experts}, k = {plan.k}",
        "",
        *(["A rehearsal. These times say nothing about any GPU.", ""] if backend.simulated else []),
        *(f"- {key}: {value}" for key, value in backend.describe().items()),
        f"- measured ceilings: {bandwidth / 1e9:,.0f} GB/s, {rate / 1e12:,.0f} TFLOP/s",
        "",
        f"| Tokens | Launch | moespec, us | grouped_mm, us | Speed-up | {TARGET}x | Roofline, us |",
        "|---:|---|---:|---:|---:|---|---:|",
    ]
    failures = []
    for tokens, batches in draw(plan, backend.device).items():
        try:
            least = statistics.mean(roofline_seconds(batch, bandwidth, rate) for batch in batches)
            times = compare(backend, batches, plan.repeats)
        except (
            Exception
        ) as error:  # Triton's errors have no common base, and the other sizes are still wanted.
            failures += ["", f"{tokens} tokens could not be timed: {type(error).__name__}: {error}"]
            continue
        for launch, (ours, theirs) in times.items():
            verdict = "met" if theirs / ours >= TARGET else "missed"
            lines.append(
                f"| {tokens} | {launch} | {ours * 1e6:,.1f} | {theirs * 1e6:,.1f} | {theirs / ours:.2f}x "
                f"| {verdict} | {least * 1e6:,.1f} |"
            )
    page.write_text("\n".join(lines + failures) + "\n")
    print(page.read_text(), flush=True)
    return 1 if failures else 0


def moespec(*arguments: object, quiet: bool = False) -> int:
    command = [sys.executable, "-m", "moespec", *map(str, arguments)]
    # Each shard has a core, so its judge must not start threads for all the others.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.call(command, env=environment, stdout=subprocess.DEVNULL if quiet else None)


def count_shards(device: torch.device) -> int:
    """Compiling and judging take the time, and not the GPU, so every core gets a shard if memory allows."""
    if device.type != "cuda":
        return 2
    free = min(psutil.virtual_memory().available, torch.cuda.mem_get_info(device)[0])
    return max(1, min(len(os.sched_getaffinity(0)), int(free // SHARD_BYTES)))


def certify(backend: TorchDeviceBackend, plan: Plan, out: Path) -> int:
    shards, ranks = count_shards(backend.device), max(1, torch.cuda.device_count())
    command = ("certify", "--backend", backend.name, *plan.certify, "--max-ranks", ranks)
    print(f"Certifying in {shards} shards.", flush=True)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(shards) as pool:

        def run_shard(number: int) -> Path:
            folder = Path(scratch, str(number))
            moespec(*command, "--shard", f"{number}/{shards}", "--out", folder, quiet=True)
            return folder

        return moespec("merge", *pool.map(run_shard, range(1, shards + 1)), "--out", out)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("--benchmark-only", action="store_true", help="leave out the certificate")
    parser.add_argument("--rehearse", action="store_true", help="try the script without a GPU, at a toy size")
    arguments = parser.parse_args()
    plan = REHEARSAL if arguments.rehearse else QWEN3_30B
    try:
        backend = CudaInterpreterBackend() if arguments.rehearse else CudaBackend()
        arguments.out.mkdir(parents=True, exist_ok=True)
    except (MoespecError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    page, certificate = arguments.out / "benchmark.md", arguments.out / "certificate"
    if arguments.benchmark_only:
        return benchmark(backend, plan, page)
    certified = certify(backend, plan, certificate)
    timed = benchmark(backend, plan, page)
    status = certified or moespec("verify", certificate)
    # 3 is an intact certificate that does not certify, and a rehearsal can give no more.
    return timed if arguments.rehearse and status == 3 else status or timed


if __name__ == "__main__":
    sys.exit(main())
