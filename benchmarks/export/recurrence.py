"""How fast exports with recurrent layers run, with random weights at the widths of published models.

    python benchmarks/export/recurrence.py write FOLDER [--only NAME...]
    python benchmarks/export/recurrence.py time FOLDER... [--threads N] [--rounds N] [--only NAME...]

Write a folder with each version of moespec that you want to compare. `time` lets them take turns, and
prints the medians and how many times faster than the first folder the others are. The last also runs
as it is stored: with our library, but with onnxruntime's operators for recurrent layers and attention.

A "layer" is one recurrent layer in float32 whose hidden size is cut to 32, so that its projections cost
next to nothing. What remains is the convolution, the recurrence and the gated norm, all at full width.
A "model" is in int8 and has every width of the original, but only three recurrent layers, one of
attention, 16 experts in each, and 256 tokens in its vocabulary.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import moespec
from moespec.generation import Decoder, TextModel

PROMPT, DECODED, VOCABULARY = 512, 16, 256
RECURRENT, ATTENTION = "linear_attention", "full_attention"
LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "layer_types": [RECURRENT], "num_experts_per_tok": 2}
MODEL = {"num_hidden_layers": 4, "layer_types": [RECURRENT] * 3 + [ATTENTION]}
GRANITE = {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128}
# Each has its family and the settings that differ from transformers' defaults, which are those of
# Qwen3.5-35B-A3B, Kimi-Linear-48B-A3B and Jamba-v0.1. Granite's are those of granite-4.0-h-tiny.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5-layer": (
        "qwen3_5_moe_text",
        LAYER | {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    ),
    "kimi-linear-layer": (
        "kimi_linear",
        LAYER | {"num_local_experts": 4, "moe_intermediate_size": 32, "mlp_layer_types": ["sparse"]},
    ),
    "granite-h-layer": (
        "granitemoehybrid",
        LAYER | GRANITE | {"mamba_expand": 96, "intermediate_size": 32, "shared_intermediate_size": 32},
    ),
    "jamba-layer": (
        "jamba",
        {"hidden_size": 32, "num_hidden_layers": 1, "mamba_expand": 256, "intermediate_size": 32}
        | {"expert_layer_offset": 0},
    ),
    "qwen3.5-model": ("qwen3_5_moe_text", MODEL | {"num_experts": 16}),
    "granite-h-model": (
        "granitemoehybrid",
        MODEL
        | GRANITE
        | {"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 4}
        | {"intermediate_size": 512, "num_local_experts": 16, "num_experts_per_tok": 6},
    ),
}


def write(folder: Path, names: list[str]) -> None:
    import torch
    import transformers

    for name in names:
        family, settings = SHAPES[name]
        tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(family, **settings | tokens)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        quantize = "int8" if name.endswith("-model") else None
        moespec.export(model, folder / name, quantize=quantize, genai=False, tokenizer=False, overwrite=True)


def seconds_a_token(decoder: Decoder) -> tuple[float, float]:
    """In prefill and in decode."""
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(1, PROMPT + DECODED))
    start = time.perf_counter()
    # With fewer logits the last layer's experts would skip the prompt, a large saving in so short a model.
    decoder.step(ids[:, :PROMPT], keep=0)
    times = [time.perf_counter()]
    for position in range(PROMPT, PROMPT + DECODED):
        decoder.step(ids[:, position : position + 1])
        times.append(time.perf_counter())
    return (times[0] - start) / PROMPT, float(np.median(np.diff(times)))


def compare(folders: list[Path], name: str, threads: int, rounds: int) -> None:
    decoders = {str(folder): TextModel(folder / name, threads=threads).decoder for folder in folders}
    as_stored = moespec.session(folders[-1] / name / "model.onnx", threads=threads)
    decoders["the last, as stored"] = lambda batch=1: Decoder(as_stored, batch=batch)
    runs: dict[str, list[tuple[float, float]]] = {label: [] for label in decoders}
    for _ in range(1 + rounds):  # the first warms up
        for label, decoder in decoders.items():
            runs[label].append(seconds_a_token(decoder()))
            time.sleep(0.1)  # until this session's threads stop spinning
    medians = np.median(np.array(list(runs.values()))[:, 1:], axis=1)
    for label, each in zip(runs, medians, strict=True):
        pairs = zip(medians[0], each, strict=True)
        print(
            f"{name:18} {label:20}",
            *(f"{t * 1e6:7,.0f} ({first / t:.2f}x)" for first, t in pairs),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    writing, timing = commands.add_parser("write"), commands.add_parser("time")
    writing.add_argument("folder", type=Path)
    timing.add_argument("folders", type=Path, nargs="+")
    timing.add_argument("--threads", type=int, default=2)
    timing.add_argument("--rounds", type=int, default=5)
    for command in (writing, timing):
        command.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    if arguments.command == "write":
        write(arguments.folder, arguments.only)
        return
    print(
        f"Microseconds a token in prefill of {PROMPT}, and in decode. onnxruntime {onnxruntime.__version__}"
    )
    for name in arguments.only:
        compare(arguments.folders, name, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
