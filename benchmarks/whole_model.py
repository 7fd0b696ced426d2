"""Tokens a second of one model in several runtimes, which take turns: prefill, and decode at several depths.

    python benchmarks/whole_model.py moespec=EXPORT_DIR old=EXPORT_DIR llama.cpp=FILE.gguf \\
        --release old=PYTHON --shim llama.cpp=SHIM --depth 8192

A runtime is `moespec`, `onnxruntime` (an export without our kernels), `transformers` (in bfloat16), or a name
that --release or --shim gives. Each loads its model once, in a process of its own, so all must fit in memory
together. Each first reads a text, which warms it up, and none is timed if one's perplexity is far off.
The cache at a depth is filled by copying, not by a prefill. Tokenising and sampling are not timed.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from tokenizers import Tokenizer
from whole_model_worker import SEED, Ids

HERE = Path(__file__).parent
PROMPT, STEPS, DEEP_STEPS = 512, 64, 16
WORST_PERPLEXITY = 1.5  # Times the best. 4-bit weights cost about 1.15.
SETTLING_SECONDS = 0.1  # Threads spin for a while after their last work.


class Contender(ExitStack):
    def __init__(self, label: str, command: list[str]) -> None:
        super().__init__()
        self.label = label
        self.facts: dict[str, Any] = {}
        self.rates: dict[str, list[float]] = {}
        # Two of OpenMP's threads that wake on one core wait for each other, at a fraction of the speed.
        environment = {"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads", **os.environ}
        if command[0] != sys.executable:
            environment.pop("MOESPEC_LIBRARY", None)  # Another release runs its own.
        pipe = subprocess.PIPE
        self._process = self.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
        )
        self._answer()
        self._idle_bytes = self._anonymous_bytes()

    def ask(self, method: str, *arguments: object) -> Any:
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        return self._answer()

    def note_memory(self) -> None:
        self.facts["anonymous_bytes"] = self._anonymous_bytes() - self._idle_bytes

    def _anonymous_bytes(self) -> int:
        memory = psutil.Process(self._process.pid).memory_info()
        return int(memory.rss - memory.shared)

    def _answer(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self.label} ended with status {self._process.wait()}")
        return json.loads(line)


def in_pieces(ids: Ids, length: int) -> list[Ids]:
    return [ids[first : first + length] for first in range(0, len(ids), length)]


def perplexity(contender: Contender, windows: list[Ids]) -> float:
    """Of the second half of each window, fed in small pieces and singly, which have their own kernels."""
    losses = []
    for ids in windows:
        contender.ask("start", PROMPT)
        contender.ask("step", ids[: PROMPT // 2])
        scored, following = ids[PROMPT // 2 : -1], ids[PROMPT // 2 + 1 :]
        pieces = in_pieces(scored[:-15], 48) + in_pieces(scored[-15:], 1)
        losses.append(contender.ask("loss", pieces, following))
    return math.exp(statistics.mean(losses))


def fresh_rate(pieces: list[Ids], contender: Contender, turn: int) -> float:
    contender.ask("start", PROMPT)
    return float(contender.ask("rate", pieces))


def continued_rate(ids: Ids, contender: Contender, turn: int) -> float:
    own = [ids[(turn * DEEP_STEPS + step) % len(ids)] for step in range(DEEP_STEPS)]
    return float(contender.ask("rate", in_pieces(own, 1)))


def take_turns(
    contenders: list[Contender], phase: str, rounds: int, rate: Callable[[Contender, int], float]
) -> None:
    for turn in range(rounds):
        for contender in contenders[:: -1 if turn % 2 else 1]:
            time.sleep(SETTLING_SECONDS)
            contender.rates.setdefault(phase, []).append(rate(contender, turn))
        print(phase, *(f"{each.rates[phase][-1]:.1f}" for each in contenders), file=sys.stderr)


def measure(contenders: list[Contender], windows: list[Ids], depths: list[int], rounds: int) -> None:
    for contender in contenders:
        contender.facts["perplexity"] = own = perplexity(contender, windows)
        print(f"{contender.label}: perplexity {own:.2f}", file=sys.stderr)
    best = min(each.facts["perplexity"] for each in contenders)
    for contender in contenders:
        if not contender.facts["perplexity"] < WORST_PERPLEXITY * best:
            sys.exit(f"{contender.label} does not compute the model, so its speed would mean nothing")
    if not rounds:
        return
    ids = windows[0]
    take_turns(contenders, f"Prefill of {PROMPT}", rounds, partial(fresh_rate, [ids]))
    take_turns(contenders, "Decode, empty context", rounds, partial(fresh_rate, in_pieces(ids[:STEPS], 1)))
    for contender in contenders:
        contender.note_memory()
    for depth in sorted(depths):
        for contender in contenders:
            positions = depth + 1 + rounds * DEEP_STEPS
            contender.facts["cache_bytes"] = contender.ask("start_at", depth, positions, ids[:SEED])
            contender.ask("step", ids[:1])
        take_turns(contenders, f"Decode at {depth:,}", rounds, partial(continued_rate, ids))


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def markdown(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def row_of(contender: Contender, depths: list[int]) -> dict[str, str]:
    facts = contender.facts
    row = {"Runtime": contender.label, "Perplexity": f"{facts['perplexity']:.2f}"}
    row |= {phase: spread(rates, 1) for phase, rates in contender.rates.items()}
    if "cache_bytes" in facts:
        row[f"Cache at {max(depths):,}, MB"] = f"{facts['cache_bytes'] / 1e6:,.0f}"
    if memory := facts.get("anonymous_bytes"):
        row["Anonymous memory, MB"] = f"{memory / 1e6:,.0f}"
        row["Of the weights"] = f"{memory / facts['weight_bytes']:.2f}x"
    return row


def ratios(first: Contender, other: Contender) -> dict[str, str]:
    """Round by round, which cancels a machine's slow spells."""
    return {f"{first.label} over": other.label} | {
        phase: spread([ours / theirs for ours, theirs in zip(rates, other.rates[phase], strict=True)], 2)
        for phase, rates in first.rates.items()
    }


def named(given: str) -> tuple[str, str]:
    name, _, value = given.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {given!r}")
    return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, repeated = parser.add_argument, partial(parser.add_argument, action="append", default=[])
    add(
        "contenders",
        nargs="+",
        type=named,
        metavar="RUNTIME=MODEL",
        help="the first is compared with the rest",
    )
    repeated("--release", type=named, metavar="NAME=PYTHON", help="a Python that has another moespec")
    repeated("--shim", type=named, metavar="NAME=LIBRARY", help="a build of benchmarks/llama_shim.cc")
    repeated("--depth", type=int, help=f"also decode after this many positions, a multiple of {SEED}")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=5, help="0 gives the perplexities alone")
    add("--windows", type=int, default=1, help=f"of {PROMPT} tokens, for the perplexity")
    add("--tokenizer", type=Path, help="a tokenizer.json; by default that of the first export")
    add("--json", type=Path, help="receives every timing")
    arguments = parser.parse_args()

    worker = str(HERE / "whole_model_worker.py")
    commands = {kind: [sys.executable, worker, kind] for kind in ("moespec", "onnxruntime", "transformers")}
    commands |= {name: [python, worker, "moespec"] for name, python in arguments.release}
    commands |= {
        name: [sys.executable, worker, "shim", os.path.abspath(path)] for name, path in arguments.shim
    }
    labels = [f"{runtime}, {Path(model).name}" for runtime, model in arguments.contenders]
    tokenizers = [Path(model, "tokenizer.json") for _, model in arguments.contenders]
    tokenizer = next(filter(Path.is_file, [arguments.tokenizer] if arguments.tokenizer else tokenizers), None)
    if unknown := [runtime for runtime, _ in arguments.contenders if runtime not in commands]:
        parser.error(f"unknown runtime {unknown[0]!r}: choose from {', '.join(commands)}")
    if missing := [path for _, path in arguments.release + arguments.shim if not Path(path).is_file()]:
        parser.error(f"{missing[0]} is not a file")
    if len(set(labels)) < len(labels):
        parser.error("two models of one runtime have the same name")
    if any(depth < SEED or depth % SEED for depth in arguments.depth):
        parser.error(f"a depth is a multiple of {SEED}")
    if not tokenizer:
        parser.error("no tokenizer.json was found: name one with --tokenizer")
    ids = Tokenizer.from_file(str(tokenizer)).encode((HERE / "export" / "text.txt").read_text("utf-8")).ids
    if not 1 <= arguments.windows <= len(ids) // PROMPT:
        parser.error(f"the text has 1 to {len(ids) // PROMPT} windows")

    with ExitStack() as processes:
        contenders = []
        for label, (runtime, model) in zip(labels, arguments.contenders, strict=True):
            contenders.append(contender := processes.enter_context(Contender(label, commands[runtime])))
            contender.facts |= contender.ask("load", model, arguments.threads)
        depths = list(set(arguments.depth))
        measure(contenders, in_pieces(ids, PROMPT)[: arguments.windows], depths, arguments.rounds)
    first, *others = contenders
    print(markdown([row_of(each, depths) for each in contenders]))
    if others and first.rates:
        print(f"\n{markdown([ratios(first, other) for other in others])}")
    if arguments.json:
        runs = {each.label: each.facts | {"rates": each.rates} for each in contenders}
        arguments.json.write_text(json.dumps({"threads": arguments.threads, "runs": runs}, indent=1) + "\n")


if __name__ == "__main__":
    main()
