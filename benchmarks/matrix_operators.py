"""Every operator that multiplies, at granite's sizes, from one token to 40,960: speed and working memory.

python benchmarks/matrix_operators.py [--tokens 1 32 512 4096 40960] [--threads 2] [--json out.json]

Each token meets 8 of 32 experts, or in ExpertChoiceMoE does so on average. The caches are flushed before each
call. Working memory is what the process's anonymous memory grew by, less the output, in a session of its own.
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import moespec
from moespec.bench.layer import SHAPES
from moespec.spec.tensors import Array, Tensors

HIDDEN, INNER, EXPERTS, SLOTS = SHAPES["granite"]
RANDOM = np.random.default_rng(0)
FLUSH = np.ones(32 << 20)


class Call(NamedTuple):
    label: str
    op: str
    inputs: Tensors
    attrs: dict[str, Any]
    products: float
    """Multiplications of a weight."""


def floats(*shape: int, size: float = 1.0) -> Array:
    return np.resize(RANDOM.standard_normal(100_003, np.float32) * np.float32(size), shape)


def codes(*shape: int, dtype: type = np.uint8) -> Array:
    return np.resize(RANDOM.integers(0, 256, 100_003, np.uint8), shape).view(dtype)


def calls(tokens: int) -> Iterator[Call]:
    x, logits = floats(tokens, HIDDEN), floats(tokens, EXPERTS)
    ids, shares = logits.argsort(axis=1)[:, :SLOTS].astype(np.int32), floats(tokens, SLOTS)
    routed = {"x": x, "ids": ids, "weights": shares}
    matrix = tokens * SLOTS * HIDDEN * INNER
    first, second = floats(EXPERTS, 2 * INNER, HIDDEN, size=0.03), floats(EXPERTS, HIDDEN, INNER, size=0.04)
    yield Call("Experts, float32", "Experts", routed | {"w1": first, "w2": second}, {}, 3 * matrix)

    quantized = {"w1": codes(*first.shape), "s1": floats(EXPERTS, 2 * INNER, HIDDEN // 128, size=1e-3)}
    quantized |= {"w2": codes(*second.shape), "s2": floats(EXPERTS, HIDDEN, INNER // 128, size=1e-3)}
    attrs = {"bits": 8, "block_size": 128, "activation_bits": 8}
    yield Call("QuantizedExperts, int8", "QuantizedExperts", routed | quantized, attrs, 3 * matrix)

    scales = {"scale1": floats(EXPERTS, 2 * INNER, size=1e-3), "scale2": floats(EXPERTS, HIDDEN, size=1e-3)}
    for transposed in (0, 1):
        shapes = [each.shape if transposed else each.mT.shape for each in (first, second)]
        weights = {f"weight{n}": codes(*shape, dtype=np.int8) for n, shape in enumerate(shapes, 1)}
        inputs = {"x": x, "expert_idx": ids, "probs": shares} | weights | scales
        attrs = {"max_output_size": tokens * SLOTS, "transB": transposed}
        yield Call(
            f"DispatchFFNCombine, transB={transposed}", "DispatchFFNCombine", inputs, attrs, 3 * matrix
        )

    if capacity := tokens * SLOTS // EXPERTS:
        inputs = {"x": x[np.newaxis], "gate": logits[np.newaxis], "bmm0": second}
        inputs |= {"bias0": floats(EXPERTS, 1, INNER), "bmm1": second.reshape(EXPERTS, INNER, HIDDEN).copy()}
        inputs |= {"bias1": floats(EXPERTS, 1, HIDDEN)}
        yield Call("ExpertChoiceMoE, float32", "ExpertChoiceMoE", inputs, {"capacity": capacity}, 2 * matrix)


def measure(call: Call, threads: int) -> dict[str, float]:
    session = moespec.session(moespec.make_model(call.op, call.inputs, call.attrs), threads=threads)
    before, seconds = anonymous_bytes(), list[float]()
    while sum(seconds) < 1 and len(seconds) < 9:
        FLUSH.sum()
        start = time.perf_counter()
        size = moespec.run(session, call.inputs)["out"].nbytes
        seconds.append(time.perf_counter() - start)
    taken = statistics.median(seconds)
    memory = max(0, anonymous_bytes() - before - size)
    return {"ms": 1e3 * taken, "gops": 2e-9 * call.products / taken, "mib": memory / 2**20}


def anonymous_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 512, 4096, 40960])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    rows = []
    print(f"{'':32}{'tokens':>7}{'ms':>10}{'GOP/s':>8}{'MiB':>7}")
    for tokens in arguments.tokens:
        for call in calls(tokens):
            row = measure(call, arguments.threads)
            print(
                f"{call.label:32}{tokens:7}{row['ms']:10.2f}{row['gops']:8.0f}{row['mib']:7.0f}", flush=True
            )
            rows.append({"call": call.label, "tokens": tokens} | {key: round(row[key], 2) for key in row})
    if arguments.json:
        arguments.json.write_text(json.dumps({"format_version": 1, "rows": rows}) + "\n")


if __name__ == "__main__":
    main()
