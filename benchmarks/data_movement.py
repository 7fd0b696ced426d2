"""The operators that only route or move data, on one thread, beside a memory copy of as many bytes.

python benchmarks/data_movement.py [--tokens 4096] [--rounds 21]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import moespec
from moespec.spec.tensors import BFLOAT16, Tensors

HIDDEN, EXPERTS, SLOTS = 1024, 32, 8


def calls(tokens: int) -> list[tuple[str, Tensors, dict[str, Any]]]:
    random = np.random.default_rng(0)
    x = random.normal(size=(tokens, HIDDEN)).astype(BFLOAT16)
    logits = random.normal(size=(tokens, EXPERTS)).astype(np.float32)
    ids = logits.argsort(axis=1)[:, :SLOTS].astype(np.int32)
    weights = random.random((tokens, SLOTS), np.float32)
    dispatched = moespec.reference("Dispatch", {"x": x, "ids": ids}, {"num_experts": EXPERTS})
    shard = {"num_experts": EXPERTS, "expert_start_index": 0, "expert_end_index": EXPERTS}
    cut = {"k": SLOTS, "capacity": tokens * SLOTS // EXPERTS, "use_pad": 1, "reverse_token_drop": 0}
    draws: dict[str, Any] = {
        "prob": weights[:, 0].copy(),
        "topk_value": weights,
        "topk_idx": ids.astype(np.int64),
    }
    return [
        ("TopKRouter", {"logits": logits}, {"k": SLOTS, "normalize": 1}),
        ("RandomRouting", draws, {}),
        ("GateDispatchPartial", {"x": x, "combine_weights": weights, "expert_id": ids}, shard | cut),
        ("Dispatch", {"x": x, "ids": ids}, {"num_experts": EXPERTS}),
        ("Combine", {"rows": dispatched["rows"], "weights": weights, "index": dispatched["index"]}, {}),
    ]


def median_times(functions: list[Callable[[], object]], rounds: int) -> list[float]:
    """In ms. The functions take turns."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            own.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description="Routing and data movement beside a memory copy.")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    print(f"{'':20}{'MB':>8}{'ms':>9}{'copy ms':>9}{'ratio':>7}")
    for op, inputs, attrs in calls(arguments.tokens):
        run = partial(moespec.run, moespec.session(moespec.make_model(op, inputs, attrs), threads=1), inputs)
        # The copy is of the inputs or the outputs, whichever are larger.
        size = max(sum(array.nbytes for array in side.values()) for side in (inputs, run()))
        copy = partial(np.copyto, np.ones(size, np.uint8), np.ones(size, np.uint8))
        ours, theirs = median_times([run, copy], arguments.rounds)
        print(f"{op:20}{size / 1e6:8.2f}{ours:9.3f}{theirs:9.3f}{ours / theirs:7.2f}")


if __name__ == "__main__":
    main()
