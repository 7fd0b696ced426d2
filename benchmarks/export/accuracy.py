"""How close exports of one model are to transformers in float32.

    python benchmarks/export/accuracy.py MODEL_ID FLOAT_EXPORT [OTHER_EXPORT]...

The first export must hold the checkpoint's weights as they are, and give transformers' greedy tokens.
Each other export is then compared with it on a text, by default text.txt, which a language model wrote.
As llama-perplexity does, it reads whole windows of 512 tokens and scores the second half of each.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moespec.generation import TextModel
from moespec.spec.tensors import Array

PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, in a village by the sea,",
    "The three laws of thermodynamics state that",
    "Hier ist ein Rezept für Apfelkuchen:",
)
GREEDY_TOKENS = 32
WINDOW = 512


def greedy_tokens_match(model_id: str, export: TextModel) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    matches = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        # An end token stops neither side, so that every prompt tests all its tokens.
        output = model.generate(**inputs, max_new_tokens=GREEDY_TOKENS, do_sample=False, eos_token_id=None)
        expected = output[0, inputs.input_ids.shape[1] :].tolist()
        decoder, pending = export.decoder(), export.vocabulary.encode(prompt, chat=False)
        got: list[int] = []
        while len(got) < GREEDY_TOKENS:
            pending = [int(decoder.step([pending]).argmax())]
            got += pending
        matches.append(got == expected)
        text = f"{prompt}{tokenizer.decode(got)}"
        print(f"{'same' if matches[-1] else 'DIFFERENT'} {len(got)} tokens: {text!r}")
    return all(matches)


def log_probabilities(export: TextModel, window: list[int]) -> Array:
    """Of the token after each scored position. The window's last position has no such token."""
    logits = export.decoder().step([window], keep=WINDOW // 2)[0, :-1]
    return torch.from_numpy(logits).log_softmax(-1).numpy()


def scores(exact: Array, ours: Array, window: list[int]) -> tuple[float, float, float]:
    """The mean KL divergence, top-1 agreement and loss."""
    divergence = np.mean([np.exp(p) @ (p - q) for p, q in zip(exact, ours, strict=True)])
    loss = -ours[np.arange(len(ours)), window[-len(ours) :]].mean()
    return float(divergence), float(np.mean(exact.argmax(1) == ours.argmax(1))), float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model_id")
    parser.add_argument("exports", nargs="+", type=Path)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("text.txt"))
    arguments = parser.parse_args()

    load = partial(TextModel, threads=arguments.threads)
    baseline = load(arguments.exports[0])
    ids = baseline.vocabulary.encode(arguments.text.read_text("utf-8"), chat=False)
    windows = [ids[end - WINDOW : end] for end in range(WINDOW, len(ids) + 1, WINDOW)]
    if not windows:
        parser.error(f"{arguments.text} has {len(ids)} tokens, and a window takes {WINDOW}")
    exact = [log_probabilities(baseline, window) for window in windows]
    print(f"\n{len(windows)} windows\n\n| Export | Size, MB | KL divergence | Top-1 agreement | Perplexity |")
    print("|---|---|---|---|---|")
    for folder in arguments.exports:
        ours = (
            exact
            if folder == arguments.exports[0]
            else map(partial(log_probabilities, load(folder)), windows)
        )
        divergence, agreement, loss = np.mean(list(map(scores, exact, ours, windows)), axis=0)
        size, perplexity = sum(path.stat().st_size for path in folder.iterdir()) / 1e6, np.exp(loss)
        print(
            f"| {folder.name} | {size:,.0f} | {divergence:.3g} | {agreement:.1%} | {perplexity:.2f} |",
            flush=True,
        )
    print()
    sys.exit(0 if greedy_tokens_match(arguments.model_id, baseline) else 1)


if __name__ == "__main__":
    main()
