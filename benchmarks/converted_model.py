"""Write a model for `moespec convert` to time: python benchmarks/converted_model.py FOLDER

It is two layers of LFM2-8B-A1B with random weights, as onnxruntime-genai's builder writes them in int4.
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.genai_builder import build

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists")
    config = transformers.AutoConfig.for_model(
        "lfm2_moe",
        num_hidden_layers=2,
        num_dense_layers=0,
        layer_types=["conv", "full_attention"],
        vocab_size=1024,
    )
    torch.manual_seed(0)
    build(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), folder, "int4")
