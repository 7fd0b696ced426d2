"""Runs each operator from several threads at once on one session, for a sanitizer to watch."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

import moespec
from moespec.conformance.cases import digest
from moespec.spec.constraints import world_size
from moespec.spec.tensors import Attrs, Tensors
from support.random_calls import BUSY_CALLS, sized_call
from support.ranks import run_on_ranks

CALLERS = 4
POOL_THREADS = 3


def share_a_session(op: str, calls: list[Tensors], attrs: Attrs) -> None:
    # The callers race to pack the weights of QuantizedExperts.
    constants = {"w1", "s1"} if op == "QuantizedExperts" else set()
    model = moespec.make_model(op, calls[0], attrs, constants)
    calls = [{name: call[name] for name in call if name not in constants} for call in calls]
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")  # The kernel, not onnxruntime, shall refuse a wrong one.
    first = next(iter(calls[0]))
    feeds = [*calls, *(call | {first: call[first][np.newaxis]} for call in calls[:2])]

    def new_session() -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        # The arena hands memory from one caller to the next behind a lock that the sanitizer cannot see.
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("moespec.pack_weights", "always")
        return moespec.session(model, options, threads=POOL_THREADS)

    def outcome(session: onnxruntime.InferenceSession, feed: Tensors) -> str:
        try:
            return digest(moespec.run(session, feed))
        except moespec.ConstraintError as error:
            return error.constraint

    with ThreadPoolExecutor(CALLERS) as callers:
        shared, other = callers.map(lambda _: new_session(), range(2))
        together = list(callers.map(lambda feed: outcome(shared, feed), feeds * 2))
    if together != [outcome(other, feed) for feed in feeds] * 2:
        sys.exit(f"{op} {attrs}: concurrent calls differ from the same calls in turn")


def main() -> None:
    random = np.random.default_rng(0)
    for op, sizes, attrs in BUSY_CALLS:
        ranks = world_size(op, attrs)
        calls = [
            sized_call(random, op, sizes, attrs, "float16") for _ in range(ranks if ranks > 1 else CALLERS)
        ]
        if ranks == 1:
            share_a_session(op, calls, attrs)
            continue
        for result in run_on_ranks(op, calls, attrs, threads=POOL_THREADS):
            if isinstance(result, Exception):
                raise result
    print(f"{len(BUSY_CALLS)} models ran concurrently, on pools of {POOL_THREADS} threads.")


if __name__ == "__main__":
    main()
