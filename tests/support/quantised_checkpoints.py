"""Writers of quantised checkpoints, from each format's description. They share no code with the readers.

A writer takes a matrix [N, K], and gives its tensors by the ends of their names, and their exact values.
"""

import json
import re

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import load_file, save_file

E4M3, E2M1, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.bfloat16
E8M0 = ml_dtypes.float8_e8m0fnu


def _per_block(w, block, reduce):
    down, across = (step or size for step, size in zip(block, w.shape, strict=True))
    bands = np.split(w, range(down, len(w), down))
    return np.array(
        [[reduce(x) for x in np.split(band, range(across, w.shape[1], across), 1)] for band in bands]
    )


def _spread(per_block, block, shape):
    wide = np.kron(per_block.astype(np.float64), np.ones((block[0] or shape[0], block[1] or shape[1])))
    return wide[: shape[0], : shape[1]]


def _peaks(w, block):
    """Each is widened by a factor of its own, so that a scale in the wrong place shows."""
    peaks = _per_block(np.abs(w), block, np.max)
    return peaks * np.random.default_rng(int(peaks.sum() * 1e6)).uniform(1, 2, peaks.shape)


def _pack(codes, bits, word, order=None):
    """Along the last axis, with the first code in the lowest bits unless `order` says otherwise."""
    count = 8 * np.dtype(word).itemsize // bits
    codes = np.pad(codes.astype(np.int64), [(0, 0), (0, -codes.shape[1] % count)])
    words = sum(codes[:, first::count] << bits * place for place, first in enumerate(order or range(count)))
    return words.astype(word)


def fp8(w, block=(128, 128), scale="weight_scale_inv", dtype=np.float32, shape=None, **more):
    scales = _peaks(w, block) / 448
    scales = (
        (2 ** np.ceil(np.log2(scales))).astype(E8M0) if dtype in (E8M0, np.uint8) else scales.astype(dtype)
    )
    spread = _spread(scales, block, w.shape)
    codes = np.clip(w / spread, -448, 448).astype(E4M3)
    stored = scales.view(dtype) if shape is None else scales.reshape(shape)
    return {"weight": codes, scale: stored, **more}, codes.astype(np.float64) * spread


def _fp4(w, spread):
    levels = np.clip(w / spread, -6, 6).astype(E2M1)
    return _pack(levels.view(np.uint8), 4, np.uint8), levels.astype(np.float64) * spread


def mxfp4(w, codes="weight_packed", scale="weight_scale"):
    exponents = np.ceil(np.log2(_peaks(w, (1, 32)) / 6))
    packed, values = _fp4(w, _spread(2**exponents, (1, 32), w.shape))
    return {codes: packed, scale: (exponents + 127).astype(np.uint8)}, values


def gpt_oss(w):
    tensors, values = mxfp4(w, "blocks", "scales")
    return tensors | {"blocks": tensors["blocks"].reshape(len(w), -1, 16)}, values


def nvfp4(w, modelopt=True):
    peaks = _peaks(w, (1, 16))
    whole = np.float32(peaks.max() / 2688)
    scales = np.minimum(peaks / 6 / whole, 448).astype(E4M3)
    packed, values = _fp4(w, _spread(scales, (1, 16), w.shape) * whole)
    if modelopt:
        own = {"weight": packed, "weight_scale_2": np.array(whole), "input_scale": np.array(0.1, np.float32)}
    else:
        own = {"weight_packed": packed, "weight_global_scale": np.array([1 / whole])}
        own["input_global_scale"] = np.array([10], np.float32)
    return own | {"weight_scale": scales}, values


def _integers(w, bits, block, symmetric, dtype, lowest_zero=1):
    scales = (_peaks(w, block) / 2 ** (bits - 1)).astype(dtype)
    zeros = np.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += np.random.default_rng(w.size).integers(-2, 3, scales.shape)
        zeros[1 % len(zeros), 0] = lowest_zero
    spread, points = _spread(scales, block, w.shape), _spread(zeros, block, w.shape)
    codes = np.clip(np.round(w / spread) + points, 0, 2**bits - 1)
    return codes, scales, zeros, (codes - points) * spread


def packed_integers(w, bits=4, group=32, symmetric=True, dtype=BF16):
    codes, scales, zeros, values = _integers(w, bits, (1, group), symmetric, dtype, lowest_zero=0)
    tensors = {"weight_packed": _pack(codes, bits, np.int32), "weight_shape": np.array(w.shape)}
    if not symmetric:
        tensors["weight_zero_point"] = _pack(zeros.T, bits, np.int32).T
    return tensors | {"weight_scale": scales}, values


def plain_integers(w, bits=8, block=(1, 0), symmetric=True):
    codes, scales, zeros, values = _integers(w, bits, block, symmetric, np.float16)
    tensors = {"weight": (codes - 2 ** (bits - 1)).astype(np.int8), "weight_scale": scales}
    if not symmetric:
        tensors["weight_zero_point"] = (zeros - 2 ** (bits - 1)).astype(np.int8)
    return tensors, values


def gptq(w, bits=4, group=32, symmetric=True, writer="autogptq", scattered=False, **more):
    """`writer` is autogptq or gptqmodel, which write version 1 each in its own way, or v2."""
    order = np.random.default_rng(0).permutation(w.shape[1]) if scattered else np.arange(w.shape[1])
    lowest = int(writer == "autogptq")
    codes, scales, zeros, values = _integers(w[:, order], bits, (1, group), symmetric, np.float16, lowest)
    places = np.argsort(order)
    qzeros = _pack(zeros.T - lowest, bits, np.int32)
    if writer == "gptqmodel":
        qzeros -= _pack(np.ones_like(zeros.T), bits, np.int32)
    tensors = {"qweight": _pack(codes[:, places], bits, np.int32).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": (places // (group or w.shape[1])).astype(np.int32)} | more, values[:, places]


def awq(w, group=32):
    codes, scales, zeros, values = _integers(w, 4, (1, group), False, np.float16, lowest_zero=0)
    qweight, qzeros = (_pack(x.T, 4, np.int32, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def compressed(*groups, **more):
    """The config of compressed-tensors. Each group is its targets, and the settings of its weights."""
    named = {
        f"group_{n}": {"targets": targets, "weights": weights} for n, (targets, weights) in enumerate(groups)
    }
    return {"quant_method": "compressed-tensors", "config_groups": named, **more}


def arguments(kind, bits, strategy, size=None, **more):
    key = "block_structure" if strategy == "block" else "group_size"
    return {"type": kind, "num_bits": bits, "strategy": strategy, key: size, "symmetric": True, **more}


def to_torch(array):
    raw = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def quantised(name, weight, writer):
    """Its tensors under their whole names, and their values. A stack is quantised an expert at a time."""
    if weight.ndim == 3:
        parts, values = zip(*(writer(matrix) for matrix in weight), strict=True)
        tensors, values = {end: np.stack([part[end] for part in parts]) for end in parts[0]}, np.stack(values)
        if "weight_shape" in tensors:
            tensors["weight_shape"] = np.array(weight.shape)
    else:
        tensors, values = writer(weight)

    def whole(end):
        if name.endswith(".weight"):
            return name.removesuffix("weight") + end
        return name + f"_{end}".removeprefix("_weight")

    return {whole(end): to_torch(tensor) for end, tensor in tensors.items()}, values


def write_checkpoint(model, folder, settings, writers, extras=None, **saving):
    """Quantises each weight by the first pattern in `writers` that its name has, unless that gives None.

    It returns the model in float32, with the values that the checkpoint stands for.
    """
    model.to(torch.bfloat16).save_pretrained(folder, **saving)
    file, config = folder / "model.safetensors", folder / "config.json"
    stored, exact = dict(extras or {}), {}
    for name, tensor in load_file(file).items():
        writer = next((writer for pattern, writer in writers.items() if re.search(pattern, name)), None)
        exact[name] = tensor.float()
        if writer is None or tensor.ndim < 2 or name.endswith("bias"):
            stored[name] = tensor.clone()
        else:
            weight = tensor.double().numpy()
            tensors, values = quantised(name, weight.mT if writer is gpt_oss else weight, writer)
            stored |= tensors
            exact[name] = torch.tensor(values.mT if writer is gpt_oss else values).float().contiguous()
    save_file(exact, file)
    reference = type(model).from_pretrained(folder, dtype=torch.float32)
    # Its weights may be mapped from that file.
    file.unlink()
    save_file(stored, file)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    return reference.requires_grad_(False)
