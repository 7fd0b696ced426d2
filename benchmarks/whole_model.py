"""Tokens a second of one model in several runtimes: a prompt of 512 tokens, and 64 tokens one at a time.

    python benchmarks/whole_model.py moespec=EXPORT_DIR transformers=MODEL_ID llama.cpp=FILE.gguf ...

The runtimes take turns, each run in a fresh process that warms up first. Tokens are random, and loading,
tokenising and sampling are not timed. transformers runs in bfloat16. `onnxruntime=EXPORT_DIR` runs an export
without our kernels. llama.cpp needs llama-bench, built for this processor, on PATH.
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from moespec.generation import TextModel
from moespec.runtime.folder import DATA_FILE

PROMPT, STEPS = 512, 64
WARM_PROMPT, WARM_STEPS = 64, 2  # Enough to read nearly every expert.
PHASES = {
    "prefill": f"Prefill of {PROMPT}",
    "decode": "Decode, empty context",
    "decode_after_prompt": f"Decode after {PROMPT}",
}

Run = dict[str, Any]
Step = Callable[[Any], object]


def speeds(start_sequence: Callable[[], Step], vocabulary: int) -> Run:
    random = np.random.default_rng(0)

    def speed(step: Step, steps: int, length: int) -> float:
        pieces = random.integers(vocabulary, size=(steps, 1, length))
        start = time.perf_counter()
        for ids in pieces:
            step(ids)
        return steps * length / (time.perf_counter() - start)

    warm = start_sequence()
    speed(warm, 1, WARM_PROMPT)
    speed(warm, WARM_STEPS, 1)
    decode = speed(start_sequence(), STEPS, 1)
    step = start_sequence()
    return {"decode": decode, "prefill": speed(step, 1, PROMPT), "decode_after_prompt": speed(step, STEPS, 1)}


def anonymous_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


def run_export(folder: str, threads: int, kernels: bool) -> Run:
    before = anonymous_bytes()
    model = TextModel(folder, threads=threads, kernels=kernels)
    run = speeds(lambda: model.decoder().step, model.manifest.vocab_size)
    return run | {
        "anonymous_bytes": anonymous_bytes() - before,
        "weight_bytes": Path(folder, DATA_FILE).stat().st_size,
        "version": f"moespec {version('moespec')}, onnxruntime {version('onnxruntime')}",
    }


def run_transformers(name: str, threads: int) -> Run:
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    def start_sequence() -> Step:
        cache = transformers.DynamicCache(config=model.config)
        return lambda ids: model(torch.from_numpy(ids), cache=cache, logits_to_keep=1)

    with torch.inference_mode():
        run = speeds(start_sequence, model.config.vocab_size)
    return run | {"version": f"transformers {version('transformers')}, torch {version('torch')}"}


def run_llama_cpp(file: str, threads: int) -> Run:
    def bench(*test: object) -> Any:
        command = ["llama-bench", "-m", file, "-t", threads, "-r", 1, "--no-warmup", "-o", "json", *test]
        return json.loads(subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout)

    _, prefill, decode = bench("-p", f"{WARM_PROMPT},{PROMPT}", "-n", STEPS)
    (later,) = bench("-p", 0, "-n", STEPS, "-d", PROMPT)
    run = {phase: test["avg_ts"] for phase, test in zip(PHASES, (prefill, decode, later), strict=True)}
    return run | {"version": f"llama.cpp {prefill['build_commit']}"}


RUNTIMES: dict[str, Callable[[str, int], Run]] = {
    "moespec": partial(run_export, kernels=True),
    "onnxruntime": partial(run_export, kernels=False),
    "transformers": run_transformers,
    "llama.cpp": run_llama_cpp,
}


def table(runs: dict[str, list[Run]]) -> str:
    rows = [["Runtime", *PHASES.values(), "Anonymous memory, MB", "Of the weights"]]
    rows.append(["---"] * len(rows[0]))
    for label, own in runs.items():
        rounds = [[run[phase] for run in own] for phase in PHASES]
        cells = [f"{statistics.median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in rounds]
        memory = ["", ""]
        if "weight_bytes" in own[0]:
            most = max(run["anonymous_bytes"] for run in own)
            memory = [f"{most / 1e6:,.0f}", f"{most / own[0]['weight_bytes']:.2f}x"]
        rows.append([label, *cells, *memory])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def ratios(runs: dict[str, list[Run]]) -> str:
    """Each runtime over the first, round by round, which cancels a machine's slow spells."""
    (first, baseline), *others = runs.items()
    lines = []
    for label, own in others:
        for phase, title in PHASES.items():
            each = [run[phase] / base[phase] for run, base in zip(own, baseline, strict=True)]
            spread = f"{statistics.median(each):.3f} ({min(each):.3f} to {max(each):.3f})"
            lines.append(f"{title}: {label} over {first} is {spread}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contenders", nargs="+", metavar="RUNTIME=MODEL")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="receives every run")
    arguments = parser.parse_args()
    contenders = [given.partition("=")[::2] for given in arguments.contenders]
    labels = [f"{runtime}, {Path(model).name}" for runtime, model in contenders]
    if unknown := [runtime for runtime, _ in contenders if runtime not in RUNTIMES]:
        parser.error(f"unknown runtime {unknown[0]!r}: choose from {', '.join(RUNTIMES)}")
    if len(set(labels)) < len(labels):
        parser.error("two models of one runtime have the same name")
    if "llama.cpp" in dict(contenders) and not shutil.which("llama-bench"):
        parser.error("llama-bench is not on PATH")

    runs: dict[str, list[Run]] = {label: [] for label in labels}
    for _ in range(arguments.rounds):
        for label, (runtime, model) in zip(labels, contenders, strict=True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                run = process.submit(RUNTIMES[runtime], model, arguments.threads).result()
            runs[label].append(run)
            print(label, *(f"{phase} {run[phase]:.1f}" for phase in PHASES), sep="; ", file=sys.stderr)
            if arguments.json:
                document = {"threads": arguments.threads, "runs": runs}
                arguments.json.write_text(json.dumps(document, indent=1) + "\n")
    print(table(runs), ratios(runs), sep="\n\n")


if __name__ == "__main__":
    main()
