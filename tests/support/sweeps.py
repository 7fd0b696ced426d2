"""Tiny models, and adapters with faults that only a sweep of token counts finds."""

import json
import os

import numpy as np

from moespec.backends.cpu import CpuBackend
from moespec.conformance import all_dtypes

TINY = {
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "hidden_act": "silu",
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}
GPT_OSS = {"model_type": "gpt_oss", "intermediate_size": 32, "quantization_config": {"quant_method": "mxfp4"}}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}


def tiny_model(parent, **changes):
    folder = parent / "tiny"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(TINY | changes))
    return str(folder)


class WrongAtThreeTokens(CpuBackend):
    def run(self, op, inputs, attrs):
        outputs = super().run(op, inputs, attrs)
        if len(outputs.get("out", ())) == 3:
            outputs["out"][2] = 0
        return outputs


class OfOpset1(CpuBackend):
    opset, supports = 1, all_dtypes()


class Aligned(CpuBackend):
    supports = all_dtypes(["Experts"])
    limits = {"Experts": ["H % 64 == 0", "T <= 20"]}  # noqa: RUF012


class ShowsItsWeights(CpuBackend):
    """Notes whether each call had the very array of the call before, and spoils it at two tokens."""

    last = None

    def run(self, op, inputs, attrs):
        with open(os.environ["ADAPTER_NOTES"], "a") as notes:
            print(inputs["w1"] is self.last, file=notes)
        self.last, outputs = inputs["w1"], super().run(op, inputs, attrs)
        if len(inputs["x"]) == 2:
            inputs["w1"].view(np.uint16)[:] = 0
        return outputs
