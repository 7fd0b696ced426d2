"""An export on several ranks against one rank: speed, each rank's memory, and whether the text is the same.

    mpiexec -n 2 python benchmarks/split_model.py EXPORT_DIR

Rank 0 also loads the whole model, and the two take turns while the other ranks sleep. A round reads 512
tokens of prose and continues them, and then answers a short question. Decoding is greedy.
"""

import argparse
import statistics
from pathlib import Path

import psutil
from mpi4py import MPI

from moespec.distributed import SplitModel
from moespec.generation import Generation, Sampler, TextModel
from moespec.runtime.folder import MODEL_FILE
from moespec.spec.onnx.files import data_extent, external_tensors, load_model

PROMPT, STEPS_AFTER_PROMPT, STEPS = 512, 8, 24
WARM_PROMPT = 128  # Enough to read nearly every expert.
PROSE = Path(__file__).parent / "export" / "text.txt"
QUESTIONS = ("Explain why the sky is blue.", "Write a poem about a river.", "How does a compiler work?")
PHASES = (f"Prefill of {PROMPT}", "Decode, short context", f"Decode after {PROMPT}")


def resident() -> int:
    return int(psutil.Process().memory_info().rss)


def expert_bytes(folder: Path) -> int:
    model = load_model(path := folder / MODEL_FILE)
    names = {name for node in model.graph.node if node.op_type.endswith("Experts") for name in node.input}
    return sum(data_extent(path, tensor)[2] for tensor in external_tensors(model) if tensor.name in names)


def generated(model: TextModel, prompt: list[int], steps: int) -> Generation:
    list(model.tokens(run := Generation(prompt), steps + 1, Sampler(temperature=0)))
    return run


def one_round(model: TextModel, prose: list[int], question: str) -> tuple[list[float], list[int]]:
    """The speed in each phase, and the tokens."""
    long = generated(model, prose, STEPS_AFTER_PROMPT)
    short = generated(model, model.vocabulary.encode(question), STEPS)
    decode = [(len(run.tokens) - 1) / run.decode_seconds for run in (short, long)]
    return [len(prose) / long.prefill_seconds, *decode], long.tokens + short.tokens


def spread(values: list[float], digits: int) -> str:
    median, least, most = (f"{pick(values):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({least} to {most})"


def compare(split: SplitModel, folder: Path, threads: int, rounds: int) -> tuple[int, int]:
    """Prints the speeds. Returns what rank 0's share, and the whole model, add to the resident memory."""
    prose = split.vocabulary.encode(PROSE.read_text("utf-8"), False)
    models, added = (split, TextModel(folder, threads=threads)), []
    for model in models:
        before = resident()
        generated(model, prose[-WARM_PROMPT:], 2)
        added.append(resident() - before)

    speeds: list[list[list[float]]] = []
    same = total = 0
    for turn in range(rounds):
        start = turn * PROMPT % (len(prose) - PROMPT)
        texts = prose[start : start + PROMPT], QUESTIONS[turn % len(QUESTIONS)]
        (several, tokens), (one, expected) = (one_round(model, *texts) for model in models)
        speeds.append([one, several, [ours / base for ours, base in zip(several, one, strict=True)]])
        same, total = same + sum(map(int.__eq__, tokens, expected)), total + len(expected)
    print(f"| | {' | '.join(PHASES)} |\n|---|---|---|---|")
    for row, (title, digits) in enumerate((("One rank", 1), (f"{split.size} ranks", 1), ("Speed-up", 2))):
        cells = (spread([each[row][phase] for each in speeds], digits) for phase in range(len(PHASES)))
        print(f"| {title} | {' | '.join(cells)} |")
    print(f"\n{same} of {total} tokens are the same as on one rank.\n")
    return added[0], added[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=1, help="of each rank, and of the whole model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, world = parser.parse_args(), MPI.COMM_WORLD

    with SplitModel(arguments.folder, world, threads=arguments.threads) as split:
        if split.rank == 0:
            _ = split.vocabulary
            base = resident()
            own, whole = compare(split, arguments.folder, arguments.threads, arguments.rounds)
        else:
            split.serve()
    if (memory := world.gather(resident())) is None:
        return
    memory[0], experts = base + own, expert_bytes(arguments.folder)
    rest = base + whole - experts
    aim = experts / world.size + rest
    print(
        f"Resident on one rank: {(base + whole) / 1e6:,.0f} MB, of which {experts / 1e6:,.0f} MB are experts."
    )
    print(f"1/{world.size} of the experts plus the rest: {aim / 1e6:,.0f} MB.")
    for rank, used in enumerate(memory):
        print(f"Rank {rank} has {used / 1e6:,.0f} MB, {used / aim:.2f} times that.")


if __name__ == "__main__":
    main()
