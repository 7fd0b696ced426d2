"""Benchmark and certify the CUDA kernels on this machine's GPU: python benchmarks/gpu.py OUT_DIR

It leaves OUT_DIR/benchmark.md and OUT_DIR/certificate, and exits as `moespec certify` does.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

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


def seconds(calls: list[Callable[[], object]], device: torch.device, repeats: int) -> float:
    """The median time of a call, when the calls are queued back to back. The first round warms up."""
    rounds = []
    for _ in range(repeats + 1):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        torch.get_device_module(device).synchronize()
        rounds.append((time.perf_counter() - start) / len(calls))
    return statistics.median(rounds[1:])


def graph_seconds(calls: list[Callable[[], object]], device: torch.device, repeats: int) -> float:
    """The same without Python's share, as a server that replays CUDA graphs sees it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return seconds([graph.replay], device, repeats) / len(calls)


def ceilings(plan: Plan, device: torch.device) -> tuple[float, float]:
    """Bytes a second of a large copy, and operations a second of a large bfloat16 product."""
    size = plan.ceiling_size
    source = torch.randn(8, size, size, dtype=torch.bfloat16, device=device)
    copy = seconds([partial(torch.empty_like(source).copy_, source)] * 8, device, plan.repeats)
    product = seconds([partial(torch.mm, source[0], source[1])] * 8, device, plan.repeats)
    return 2 * source.nbytes / copy, 2 * size**3 / product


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


def benchmark(backend: TorchDeviceBackend, plan: Plan) -> str:
    device = backend.device
    routes: dict[str, Callable[[TorchTensors], Tensor]] = {
        "moespec": lambda batch: backend.compute("Experts", batch, ATTRS)["out"],
        "grouped_mm": grouped_mm_route,
    }
    timers = {"eager": seconds}
    # Elsewhere torch's grouped_mm reads the offsets on the host, which a graph cannot hold.
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10):
        timers["CUDA graph"] = graph_seconds
    bandwidth, rate = ceilings(plan, device)
    lines = [
        f"# bfloat16 Experts, H = {plan.hidden}, I = {plan.inner}, E = {plan.experts}, k = {plan.k}",
        "",
        *(["A rehearsal. These times say nothing about any GPU.", ""] if backend.simulated else []),
        *(f"- {key}: {value}" for key, value in backend.describe().items()),
        f"- measured ceilings: {bandwidth / 1e9:,.0f} GB/s, {rate / 1e12:,.0f} TFLOP/s",
        "",
        f"| Tokens | Launch | moespec, us | grouped_mm, us | Speed-up | {TARGET}x | Share of the roofline |",
        "|---:|---|---:|---:|---:|---|---:|",
    ]
    for tokens, batches in draw(plan, device).items():
        for name, route in routes.items():
            check(name, route, batches[0])
        least = statistics.mean(roofline_seconds(batch, bandwidth, rate) for batch in batches)
        for launch, timer in timers.items():
            ours, theirs = (
                timer([partial(route, batch) for batch in batches], device, plan.repeats)
                for route in routes.values()
            )
            verdict = "met" if theirs / ours >= TARGET else "missed"
            lines.append(
                f"| {tokens} | {launch} | {ours * 1e6:,.1f} | {theirs * 1e6:,.1f} | {theirs / ours:.2f}x "
                f"| {verdict} | {least / ours:.0%} |"
            )
    return "\n".join(lines) + "\n"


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

    status = 0
    try:
        table = benchmark(backend, plan)
    except (MoespecError, RuntimeError) as error:
        # The certificate is still wanted: it shows which cases are wrong.
        table, status = f"The benchmark failed: {error}\n", 1
    (arguments.out / "benchmark.md").write_text(table)
    print(table, flush=True)
    if arguments.benchmark_only:
        return status

    torch.cuda.empty_cache()
    command = [sys.executable, "-m", "moespec", "certify", "--backend", backend.name, *plan.certify]
    command += ["--max-ranks", str(max(1, torch.cuda.device_count()))]
    return subprocess.call([*command, "--out", str(arguments.out / "certificate")]) or status


if __name__ == "__main__":
    sys.exit(main())
