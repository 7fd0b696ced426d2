"""Certify and benchmark the CUDA kernels on this machine's GPU: python benchmarks/gpu.py OUT_DIR

It leaves OUT_DIR/certificate and OUT_DIR/benchmark.md. It exits as `moespec verify` does, or with 1 if a
size could not be timed. If it is stopped while it certifies, the same command goes on from there.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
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
from moespec.conformance.certificate.archive import CERTIFICATE
from moespec.errors import MoespecError
from moespec.kernels import plain
from moespec.kernels.tensors import TorchTensors
from moespec.spec.registry import operator

ATTRS = {
    "Experts": operator("Experts").with_defaults({}),
    "QuantizedExperts": operator("QuantizedExperts").with_defaults(
        {
            "bits": 8,
            "weight_type": "e4m3",
            "block_rows": 128,
            "block_size": 128,
            "activation_scheme": "fp8_block",
        }
    ),
}
# A route that is further from float32 is not worth timing. bfloat16 roundings give about 0.004. In FP8 they
# move some codes of h too, which gives 0.01, while leaving the quantisation out would give 0.04.
LARGEST_ERROR = {"Experts": 0.01, "QuantizedExperts": 0.025}
# What a shard is given of the host's memory and of the GPU's.
SHARD_BYTES = 3 * 2**30

Round = Callable[[], object]


@dataclass(frozen=True)
class Route:
    """A way to compute the operator from a batch's tokens and routing, and these weights."""

    name: str
    op: str
    matrices: TorchTensors
    compute: Callable[[TorchTensors], Tensor]

    def __call__(self, batch: TorchTensors) -> Tensor:
        return self.compute(batch | self.matrices)


@dataclass(frozen=True)
class Contest:
    title: str
    ours: Route
    rival: Route
    target: float
    """The speed-up that we aim at on an H100."""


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


def eager(route: Route, batches: list[TorchTensors]) -> Round:
    """One call for each batch, queued back to back."""

    def calls() -> None:
        for batch in batches:
            route(batch)

    return calls


def graph(route: Route, batches: list[TorchTensors]) -> Round:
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


def roofline_seconds(route: Route, batch: TorchTensors, bandwidth: float, rate: float) -> float:
    """The longer of moving x, out and each chosen expert once, and of the multiplications.

    FP8 products are taken to run at twice the rate of bfloat16.
    """
    expert, ids = {name: tensor[0] for name, tensor in route.matrices.items()}, batch["ids"]
    moved = len(ids.unique()) * sum(tensor.nbytes for tensor in expert.values()) + 2 * batch["x"].nbytes
    operations = 2 * ids.numel() * (expert["w1"].numel() + expert["w2"].numel())
    return max(moved / bandwidth, operations / (rate * 2 / expert["w1"].element_size()))


def draw_matrices(plan: Plan, device: torch.device) -> TorchTensors:
    shapes = {"w1": (2 * plan.inner, plan.hidden), "w2": (plan.hidden, plan.inner)}
    return {
        name: (torch.randn(plan.experts, *shape, device=device) * shape[1] ** -0.5).bfloat16()
        for name, shape in shapes.items()
    }


def draw_batch(plan: Plan, tokens: int, device: torch.device) -> TorchTensors:
    """Tokens with uniform random routing."""
    logits, ids = torch.randn(tokens, plan.experts, device=device).topk(plan.k)
    x = torch.randn(tokens, plan.hidden, device=device).bfloat16()
    return {"x": x, "ids": ids.int(), "weights": logits.softmax(dim=1)}


def in_fp8_blocks(matrices: TorchTensors) -> TorchTensors:
    """The codes and scales, in blocks of 128 x 128. Gate and up each have their own."""
    stored: TorchTensors = {}
    for layer, parts in ((1, 2), (2, 1)):
        weights = torch.unflatten(matrices[f"w{layer}"].float(), 1, (parts, -1))
        scales = functional.max_pool2d(weights.abs(), 128, ceil_mode=True) / 448
        spread = scales.repeat_interleave(128, 2).repeat_interleave(128, 3)
        codes = (weights / spread[:, :, : weights.shape[2], : weights.shape[3]]).to(torch.float8_e4m3fn)
        stored |= {f"w{layer}": codes.view(torch.uint8).flatten(1, 2), f"s{layer}": scales.flatten(1, 2)}
    return stored


def contests(backend: TorchDeviceBackend, matrices: TorchTensors) -> list[Contest]:
    def ours(name: str, op: str, matrices: TorchTensors) -> Route:
        return Route(name, op, matrices, lambda tensors: backend.compute(op, tensors, ATTRS[op])["out"])

    bfloat16 = ours("moespec in bfloat16", "Experts", matrices)
    fp8 = ours("moespec in FP8", "QuantizedExperts", in_fp8_blocks(matrices))
    return [
        Contest("bfloat16", bfloat16, Route("grouped_mm", "Experts", matrices, grouped_mm_route), 1.3),
        Contest("FP8 blocks", fp8, bfloat16, 1.5),
    ]


def check(route: Route, batch: TorchTensors) -> None:
    expected = plain.run(route.op, batch | route.matrices | {"x": batch["x"].float()}, ATTRS[route.op])["out"]
    error = float((route(batch) - expected).norm() / expected.norm())
    if not error <= LARGEST_ERROR[route.op]:
        raise MoespecError(f"{route.name} is {error:.3g} away from float32 at {len(expected)} tokens")


def compare(contest: Contest, batches: list[TorchTensors], repeats: int) -> dict[str, tuple[float, float]]:
    """The seconds of our call and of the rival's, for each way of launching them."""
    routes, device = (contest.ours, contest.rival), batches[0]["x"].device
    for route in routes:
        check(route, batches[0])
    launchers = {"eager": eager}
    # Elsewhere torch's grouped_mm reads the offsets on the host, which a graph cannot hold.
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10):
        launchers["CUDA graph"] = graph
    times = {}
    for name, launch in launchers.items():
        ours, theirs = seconds([launch(route, batches) for route in routes], device, repeats)
        times[name] = ours / len(batches), theirs / len(batches)
    return times


def benchmark(backend: TorchDeviceBackend, plan: Plan, page: Path) -> int:
    device = backend.device
    bandwidth, rate = ceilings(plan, device)
    lines = [
        f"# Experts, H = {plan.hidden}, I = {plan.inner}, E = {plan.experts}, k = {plan.k}",
        "",
        *(["A rehearsal. These times say nothing about any GPU.", ""] if backend.simulated else []),
        *(f"- {key}: {value}" for key, value in backend.describe().items()),
        f"- measured ceilings: {bandwidth / 1e9:,.0f} GB/s, {rate / 1e12:,.0f} TFLOP/s in bfloat16",
    ]
    torch.manual_seed(0)
    sizes = {
        tokens: [draw_batch(plan, tokens, device) for _ in range(plan.batches)] for tokens in plan.tokens
    }
    failures = []
    for contest in contests(backend, draw_matrices(plan, device)):
        names = f"{contest.ours.name}, us | {contest.rival.name}, us"
        lines += [
            f"\n## {contest.title}\n",
            f"| Tokens | Launch | {names} | Speed-up | {contest.target}x | Roofline, us |",
            "|---:|---|---:|---:|---:|---|---:|",
        ]
        for tokens, batches in sizes.items():
            # Triton's errors have no common base, and the other sizes are still wanted.
            try:
                times = compare(contest, batches, plan.repeats)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                failures += ["", f"{contest.title} at {tokens} tokens could not be timed: {reason}"]
                continue
            least = statistics.mean(roofline_seconds(contest.ours, each, bandwidth, rate) for each in batches)
            for launch, (ours, theirs) in times.items():
                verdict = "met" if theirs / ours >= contest.target else "missed"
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
    folders = out.with_name("shards")

    def run_shard(number: int) -> Path:
        """One that was stopped resumes, by certify's own checks that nothing has changed."""
        folder = folders / str(number)
        # A finished shard runs again, and its earlier result must not stand in for a run that crashes.
        (folder / CERTIFICATE).unlink(missing_ok=True)
        moespec(*command, "--shard", f"{number}/{shards}", "--out", folder, quiet=True)
        return folder

    with ThreadPoolExecutor(shards) as pool:
        status = moespec("merge", *pool.map(run_shard, range(1, shards + 1)), "--out", out)
    # With 2 there is no certificate, and with 3 some cases are still to run.
    if status in (0, 1):
        shutil.rmtree(folders)
    return status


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
