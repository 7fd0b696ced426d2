"""Every layout of quantised weights that the exporter reads."""

from functools import partial as writing

import numpy as np

from support import quantised_checkpoints as write
from support.quantised_checkpoints import BF16, E8M0, arguments, compressed

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
GPTQMODEL = {"sym": False, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
MIXED = {"attn.q": {"quant_algo": "FP8"}, "mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
ONE = np.array(0.5, np.float32)


def linear(*args, **more):
    return compressed((["Linear"], arguments(*args, **more)))


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def scaled(block, **more):
    return writing(write.fp8, block=block, scale="weight_scale", **more)


def in_four_axes(w):
    return scaled((128, 128), shape=(-(-len(w) // 128), 1, -1, 1))(w)


# The config, the writer, and the format that keeps a matrix of 136 x 160, with its block.
LAYOUTS = {
    "fp8": (FP8, write.fp8, "fp8_block 128"),
    "fp8 e8m0": (
        FP8 | {"scale_fmt": "ue8m0"},
        writing(write.fp8, dtype=E8M0, scale="scale"),
        "fp8_block 128",
    ),
    "fp8 exponents": (FP8, writing(write.fp8, dtype=np.uint8), "fp8_block 128"),
    "fp8 bfloat16": (FP8, writing(write.fp8, dtype=BF16), "fp8_block 128"),
    "fp8 256": (
        FP8 | {"weight_block_size": [256, 128]},
        writing(write.fp8, block=(256, 128)),
        "fp8_block 128",
    ),
    "fp8 64": (FP8 | {"weight_block_size": [64, 64]}, writing(write.fp8, block=(64, 64)), None),
    "fp8 static": ({"quant_method": "fp8"}, scaled((0, 0), shape=(), input_scale=ONE), "fp8_tensor 0"),
    "fp8 with fp4": (
        FP8 | {"expert_dtype": "fp4"},
        writing(write.mxfp4, codes="weight", scale="scale"),
        "mxfp4 32",
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, scaled((1, 0), input_scale_ub=ONE), "fp8_row 0"),
    "ct tensor": (linear("float", 8, "tensor"), scaled((0, 0), shape=1, dtype=np.float16), "fp8_tensor 0"),
    "ct channel": (linear("float", 8, "channel"), scaled((1, 0), dtype=BF16), "fp8_row 0"),
    "ct block": (linear("float", 8, "block", [128, 128]), scaled((128, 128)), "fp8_block 128"),
    "ct mxfp8": (linear("float", 8, "group", 32), scaled((1, 32), dtype=np.uint8), "mxfp8 32"),
    "ct mxfp4": (linear("float", 4, "group", 32), write.mxfp4, "mxfp4 32"),
    "ct nvfp4": (linear("float", 4, "tensor_group", 16), writing(write.nvfp4, modelopt=False), "nvfp4 16"),
    "ct int4": (linear("int", 4, "group", 32), write.packed_integers, "int4 32"),
    "ct int4 zeros": (
        linear("int", 4, "group", 32, symmetric=False),
        writing(write.packed_integers, symmetric=False),
        "int4 32",
    ),
    "ct int8 zeros": (
        linear("int", 8, "channel", -1, symmetric=False),
        writing(write.packed_integers, bits=8, group=0, symmetric=False),
        "int8 0",
    ),
    "ct w8a8": (linear("int", 8, "channel"), write.plain_integers, "int8 0"),
    "ct w8a8 tensor": (
        linear("int", 8, "tensor"),
        writing(write.plain_integers, block=(0, 0)),
        "int8_tensor 0",
    ),
    "ct w4a8": (
        linear("int", 4, "group", 32, symmetric=False),
        writing(write.plain_integers, bits=4, block=(1, 32), symmetric=False),
        "int4 32",
    ),
    "modelopt nvfp4": (modelopt("NVFP4"), write.nvfp4, "nvfp4 16"),
    "modelopt rows": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), scaled((1, 0), shape=-1), "fp8_row 0"),
    "modelopt blocks": (modelopt("fp8_pb_wo"), in_four_axes, "fp8_block 128"),
    "modelopt tensor": (modelopt("FP8"), scaled((0, 0), shape=(), input_scale=ONE), "fp8_tensor 0"),
    "modelopt mxfp8": (modelopt("MXFP8"), scaled((1, 32), dtype=np.uint8), "mxfp8 32"),
    "modelopt mixed": (modelopt("MIXED_PRECISION") | {"quantized_layers": MIXED}, write.nvfp4, "nvfp4 16"),
    "gptq": (GPTQ, write.gptq, "int4 32"),
    "gptq 8": (GPTQ | {"bits": 8, "sym": False}, writing(write.gptq, bits=8, symmetric=False), "int8 32"),
    "gptq rows": (GPTQ | {"group_size": -1, "desc_act": True}, writing(write.gptq, group=0), "int4 0"),
    "gptq partial group": (GPTQ | {"group_size": 128}, writing(write.gptq, group=128), "int4 32"),
    "gptq v2": (
        GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
        writing(write.gptq, symmetric=False, writer="v2"),
        "int4 32",
    ),
    "gptqmodel": (GPTQ | GPTQMODEL, writing(write.gptq, symmetric=False, writer="gptqmodel"), "int4 32"),
    "gptqmodel 8": (
        GPTQ | GPTQMODEL | {"dynamic": {r"+:.*\.up$": {"bits": 8}, "-:.*attn": {}}},
        writing(write.gptq, bits=8, symmetric=False, writer="gptqmodel"),
        "int8 32",
    ),
    "gptq act-order": (GPTQ | {"desc_act": True}, writing(write.gptq, scattered=True), None),
    "awq": (AWQ, write.awq, "int4 32"),
    "awq's own file": ({"quant_method": "awq", "w_bit": 4, "q_group_size": 32}, write.awq, "int4 32"),
}
