"""Milliseconds that one layer's attention takes, in our kernel and in onnxruntime's GroupQueryAttention.

    python benchmarks/attention.py [--heads 16 --cache-heads 8 --width 64] [--threads 2]

The default shape is granite-3.1-1b's. Each call updates its cache in place, and has another cache than the
call before, as a model's layers do, so a long cache comes from memory. The kernels take turns.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

import moespec
from moespec.runtime.rewriting import INTERNAL_DOMAIN
from moespec.spec.tensors import Array

# New tokens, all positions, and the window.
STEPS = ((1, 32, 0), (1, 512, 0), (1, 8192, 0), (1, 8192, 128), (512, 512, 0), (512, 4096, 0))
KERNELS = (
    ("ours", "int16"),
    ("ours", "float32"),
    *(("onnxruntime", t) for t in ("float32", "float16", "int8")),
)
CACHES, ROUNDS = 4, 5
SECONDS = 0.04
PRESENT = ("present_key", "present_value")


def cache_of(dtype: str, shape: tuple[int, ...]) -> Array:
    values = np.random.default_rng(0).integers(-100, 100, (*shape[:2], 1, shape[3] + (dtype == "int16")))
    if dtype == "int16":
        values[..., -1] = 0x3C00  # a scale of 1/128
        return values.astype(np.int16).view(np.uint8).repeat(shape[2], 2)
    return (values if dtype == "int8" else values / 128).astype(dtype).repeat(shape[2], 2)


def prepared(
    kernel: str, dtype: str, step: tuple[int, int, int], shape: argparse.Namespace
) -> Callable[[], None]:
    (new, total, window), random = step, np.random.default_rng(0)
    floats = np.float16 if dtype == "float16" else np.float32
    counts = {"query": shape.heads, "key": shape.cache_heads, "value": shape.cache_heads}
    feeds = {
        name: random.standard_normal((1, new, n * shape.width)).astype(floats) for name, n in counts.items()
    }
    cache = cache_of(dtype, (1, shape.cache_heads, total, shape.width))
    feeds |= {"past_key": cache, "past_value": cache}
    age = np.arange(total - new, total)[:, None] - np.arange(total)
    mask = np.where((age >= 0) & (age < (window or total)), 0, np.finfo(floats).min).astype(floats)[
        None, None
    ]
    attrs: dict[str, Any] = {"num_heads": shape.heads, "scale": shape.width**-0.5}
    if kernel == "ours":
        op, domain, inputs = "CachedAttention", INTERNAL_DOMAIN, [*feeds, "mask"]
        attrs |= {"window": window}
    else:
        op, domain = "GroupQueryAttention", "com.microsoft"
        inputs = [*feeds, "last", "total", "", "", "", "mask"]
        feeds |= {"last": np.array([total - 1], np.int32), "total": np.array(total, np.int32)}
        attrs |= {"kv_num_heads": shape.cache_heads, "local_window_size": window or -1}
        if dtype == "int8":
            inputs += ["", "step", "step"]
            feeds["step"] = np.array([1 / 128], np.float32)
            attrs |= {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    feeds["mask"] = mask

    def declared(name: str, like: str) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(feeds[like].dtype), None)

    node = helper.make_node(op, inputs, ["out", *PRESENT], domain=domain, **attrs)
    outputs = list(map(declared, node.output, ("query", "past_key", "past_value")))
    graph = helper.make_graph([node], "attention", list(map(declared, feeds, feeds)), outputs)
    opsets = [helper.make_opsetid(domain, 1), helper.make_opsetid("", 21)]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    session = moespec.session(model, options, threads=shape.threads)

    def bound() -> tuple[Any, dict[str, Any]]:
        own = feeds | {"past_key": cache.copy(), "past_value": cache.copy()}
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in own.items()}
        binding = session.io_binding()
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("out")
        for name in PRESENT:
            binding.bind_ortvalue_output(name, values[name.replace("present", "past")])
        return binding, values

    bindings = itertools.cycle([bound() for _ in range(CACHES)])
    return lambda: session.run_with_iobinding(next(bindings)[0])


def milliseconds(call: Callable[[], None]) -> float:
    time.sleep(0.05)  # The last session's threads spin for a while.
    times: list[float] = []
    while sum(times) < SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in (("heads", 16), ("cache-heads", 8), ("width", 64), ("threads", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    shape = parser.parse_args()
    print("| New tokens | Positions | Window |", " | ".join(map(", ".join, KERNELS)), "|")
    print("|---" * (3 + len(KERNELS)) + "|")
    for step in STEPS:
        calls = [prepared(*kernel, step, shape) for kernel in KERNELS]
        rounds = [list(map(milliseconds, calls)) for _ in range(ROUNDS)]
        cells = [*(f"{size:,}" if size else "" for size in step), *(f"{t:.3g}" for t in np.median(rounds, 0))]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
