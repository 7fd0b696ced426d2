"""The memory that exporting takes, for random weights with Qwen3-30B-A3B's shapes in FP8 blocks.

    python benchmarks/export/memory.py [--folder SCRATCH] [--experts N] LAYERS...

For each number of layers, it writes a checkpoint as that model is published, with a tensor for each expert.
`moespec export --quantize int4` converts it, while its anonymous memory is sampled, and the result then
generates. The real model has 48 layers, which take 48 GB of disk here. It needs Linux, and
the extras export and generate.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from moespec.generation import TextModel

HIDDEN, INNER, EXPERTS, HEAD, HEADS, KEY_HEADS, VOCABULARY = 2048, 768, 128, 128, 32, 4, 151_936
BLOCK, LEVEL_DEVIATION, WEIGHT_DEVIATION = 128, 100, 0.02
CONFIG = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "moe_intermediate_size": INNER,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "head_dim": HEAD,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
    },
}
SAMPLE_SECONDS = 0.02
NEW_TOKENS = 8

Tensors = dict[str, torch.Tensor]


def shards(layers: int, experts: int) -> Iterator[Tensors]:
    """Drawing 30 billion numbers takes long, so each matrix is cut from one pool, at a place of its own."""
    torch.manual_seed(0)
    pool = torch.randn(1 << 24)
    codes, floats = (pool * LEVEL_DEVIATION).clamp(-448, 448).to(torch.float8_e4m3fn), pool.bfloat16()

    def cut(source: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        start = int(torch.randint(len(source) - rows * columns, ()))
        return source[start : start + rows * columns].reshape(rows, columns).clone()

    def fp8(name: str, rows: int, columns: int) -> Tensors:
        scales = (0.5 + torch.rand(rows // BLOCK, columns // BLOCK)) * WEIGHT_DEVIATION / LEVEL_DEVIATION
        return {f"{name}.weight": cut(codes, rows, columns), f"{name}.weight_scale_inv": scales}

    def ones(size: int) -> torch.Tensor:
        return torch.ones(size, dtype=torch.bfloat16)

    def table() -> torch.Tensor:
        return torch.cat([cut(floats, BLOCK, HIDDEN) for _ in range(VOCABULARY // BLOCK)])

    yield {"model.embed_tokens.weight": table(), "model.norm.weight": ones(HIDDEN)}
    yield {"lm_head.weight": table().mul_(WEIGHT_DEVIATION)}
    for layer in range(layers):
        tensors = {
            "input_layernorm.weight": ones(HIDDEN),
            "post_attention_layernorm.weight": ones(HIDDEN),
            "self_attn.q_norm.weight": ones(HEAD),
            "self_attn.k_norm.weight": ones(HEAD),
            "mlp.gate.weight": cut(floats, experts, HIDDEN) * WEIGHT_DEVIATION,
            **fp8("self_attn.q_proj", HEADS * HEAD, HIDDEN),
            **fp8("self_attn.k_proj", KEY_HEADS * HEAD, HIDDEN),
            **fp8("self_attn.v_proj", KEY_HEADS * HEAD, HIDDEN),
            **fp8("self_attn.o_proj", HIDDEN, HEADS * HEAD),
        }
        for expert in range(experts):
            tensors |= fp8(f"mlp.experts.{expert}.gate_proj", INNER, HIDDEN)
            tensors |= fp8(f"mlp.experts.{expert}.up_proj", INNER, HIDDEN)
            tensors |= fp8(f"mlp.experts.{expert}.down_proj", HIDDEN, INNER)
        yield {f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()}


def write_checkpoint(folder: Path, layers: int, experts: int) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(CONFIG | {"num_hidden_layers": layers, "num_experts": experts})
    )
    homes: dict[str, str] = {}
    for number, tensors in enumerate(shards(layers, experts), 1):
        save_file(tensors, folder / (name := f"model-{number:05}-of-{layers + 2:05}.safetensors"))
        homes |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


@dataclass
class Stage:
    name: str
    anonymous_bytes: int = 0
    cpu_seconds: float = 0
    """At its end, since the start of the process."""


def watch_export(checkpoint: Path, out: Path) -> list[Stage]:
    """The command's stages, as it announces them."""
    command = [sys.executable, "-m", "moespec", "export", str(checkpoint), str(out), "--quantize", "int4"]
    stages = [Stage("Importing")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as export:

        def listen() -> None:
            for line in export.stderr or ():
                print(line, end="", file=sys.stderr)
                if (name := line.partition(":")[0].strip()) != stages[-1].name:
                    stages.append(Stage(name))

        (listener := threading.Thread(target=listen)).start()
        while export.poll() is None:
            stage, process = stages[-1], Path("/proc", str(export.pid))
            if found := re.search(r"RssAnon:\s*(\d+) kB", (process / "status").read_text()):
                stage.anonymous_bytes = max(stage.anonymous_bytes, int(found[1]) * 1024)
            user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
            stage.cpu_seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
            time.sleep(SAMPLE_SECONDS)
        listener.join()
    if export.returncode:
        sys.exit(f"the export failed with status {export.returncode}")
    return [stage for stage in stages if stage.cpu_seconds]


def generate(folder: Path) -> list[int]:
    """Greedily, with our kernels. Random weights have no tokenizer."""
    decoder, new, tokens = TextModel(folder).decoder(), [5, 9, 2, 77], []
    for _ in range(NEW_TOKENS):
        if not np.isfinite(logits := decoder.step([new])).all():
            sys.exit("the export gives logits that are not finite")
        tokens += (new := [int(logits.argmax())])
    return tokens


def gigabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("layers", nargs="+", type=int, metavar="LAYERS")
    parser.add_argument("--folder", type=Path, help="on a disk, not in memory; by default the temporary one")
    parser.add_argument("--experts", type=int, default=EXPERTS, help="8 or more; fewer make a run shorter")
    arguments = parser.parse_args()
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            checkpoint, out = Path(scratch, "checkpoint"), Path(scratch, "export")
            write_checkpoint(checkpoint, layers, arguments.experts)
            stages, before = watch_export(checkpoint, out), 0.0
            print(f"\n{layers} layers: {gigabytes(checkpoint):.1f} GB became {gigabytes(out):.1f} GB\n")
            print("| Stage | Peak anonymous memory, GB | CPU seconds |\n|---|---|---|")
            for stage in stages:
                print(
                    f"| {stage.name} | {stage.anonymous_bytes / 1e9:.2f} | {stage.cpu_seconds - before:.0f} |"
                )
                before = stage.cpu_seconds
            peak = max(stage.anonymous_bytes for stage in stages)
            print(f"| All | {peak / 1e9:.2f} | {before:.0f} |\n", flush=True)
            print(f"Generated {generate(out)}\n", flush=True)


if __name__ == "__main__":
    main()
