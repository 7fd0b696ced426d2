"""Checking GPU kernels without a GPU: a stricter interpreter, and a compiler that launches nothing.

Triton is an interpreter or a compiler for the life of a process, so each runs in a process of its own.
"""

import functools
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from moespec.backends.cuda import CudaInterpreterBackend
from moespec.backends.torch import TorchBackend
from moespec.spec.registry import operator
from moespec.spec.tensors import dtype_of

# Tokens, H, I and E of a layer that ends inside each of the product's tiles.
TILE_EDGES = {
    "one token": (1, 160, 48, 3),
    "unsorted": (3, 160, 48, 30),
    "16 rows": (12, 160, 48, 4),
    "64 rows": (90, 80, 80, 3),
    "128 rows": (200, 1040, 144, 2),
    "unaligned": (40, 33, 35, 2),
}


def layer(dtype, tokens, hidden, inner, experts):
    random = np.random.default_rng(0)

    def normal(*shape):
        return (random.normal(size=shape) * (shape[-1] ** -0.5 if len(shape) == 3 else 1)).astype(
            dtype_of(dtype)
        )

    return {
        "x": normal(tokens, hidden),
        "ids": random.integers(-1, experts, (tokens, 2), dtype=np.int32),
        "weights": random.random((tokens, 2), dtype=np.float32),
        "w1": normal(experts, 2 * inner, hidden),
        "w2": normal(experts, hidden, inner),
    }


def own_process():
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


def moespec(*arguments, **environment):
    command = [sys.executable, "-m", "moespec", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


class StrictInterpreterBackend(CudaInterpreterBackend):
    """Fails on what a GPU punishes and the interpreter forgives, and rounds as badly as a GPU may."""

    def __init__(self):
        super().__init__()
        _make_strict()


class _Memory:
    """The tensors of one launch. Each is either read or written, and no element is written twice."""

    def __init__(self, arguments):
        tensors = [each for each in arguments if hasattr(each, "data_ptr") and each.numel()]
        self.spans = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]
        self.uses = {}
        self.written = [np.empty(0, np.uint64)]

    def touch(self, pointers, mask, use):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        span = next((span for span in self.spans if span[0] <= low and high < span[1]), None)
        assert span, f"a {use} is out of bounds"
        assert self.uses.setdefault(span, use) == use, "race: a tensor is both read and written"
        if use == "store":
            self.written.append(addresses)

    def finish(self):
        written = np.concatenate(self.written)
        assert len(np.unique(written)) == len(written), "race: an element is written twice"


def _toward_zero(values):
    nearest = values.astype(np.float32)
    return np.where(np.abs(nearest) > np.abs(values), np.nextafter(nearest, np.float32(0)), nearest)


def _hopper_fp8_dot(a, b):
    """32 products and the running sum are aligned to the largest and cut to 14 bits, and so is their sum."""
    result = np.zeros((len(a), b.shape[1]), np.float32)
    live = np.ix_(a.any(axis=1) | np.isnan(b).any(), b.any(axis=0) | np.isnan(a).any())
    a, b, running = a[live[0][:, 0]].T[:, :, None], b[:, None, live[1][0]], result[live]
    for first in range(0, len(b), 32):
        terms = np.concatenate([running[None], a[first : first + 32] * b[first : first + 32]])
        unit = np.ldexp(np.float32(1), np.frexp(np.abs(terms).max(axis=0))[1] - 14)
        running = ((np.trunc(terms / unit).sum(axis=0) * unit).view(np.int32) & -(1 << 10)).view(np.float32)
    result[live] = running
    return result


@functools.cache
def _make_strict():
    import torch
    import triton.language as tl
    from triton.runtime import interpreter

    # torch.empty now gives NaN or the largest integer, so reading what was never written shows.
    # The public function also imports torch's compiler, which takes every worker a second.
    torch._C._set_deterministic_algorithms(True)
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    launch, dot = interpreter.GridExecutor.__call__, builder.create_dot
    load, store = builder.create_masked_load, builder.create_masked_store
    memory = None

    def checked_launch(self, *args, **kwargs):
        nonlocal memory
        memory = _Memory([*args, *kwargs.values()])
        launch(self, *args, **kwargs)
        memory.finish()

    def checked_load(self, pointers, mask, other, *rest):
        memory.touch(pointers, mask, "load")
        loaded = load(self, pointers, mask, other, *rest)
        if other is None:
            # Masked lanes without `other` hold anything on a GPU, and zero in the interpreter.
            junk = np.full(loaded.data.itemsize, 0x7F, np.uint8).view(loaded.data.dtype)
            loaded.data = np.where(mask.data, loaded.data, junk)
        return loaded

    def checked_store(self, pointers, values, mask, *rest):
        memory.touch(pointers, mask, "store")
        return store(self, pointers, values, mask, *rest)

    def tensor_core_dot(self, a, b, total, precision, *rest):
        if a.dtype == tl.int8 or (a.dtype == tl.float32 and precision.name == "IEEE"):
            return dot(self, a, b, total, precision, *rest)
        is_fp8 = a.dtype.is_fp8()
        a, b = (self.cast_impl(each, tl.float32).data for each in (a, b))
        if is_fp8:
            assert len(b) <= 128
            assert not total.data.any(), "a sum stays on the FP8 tensor cores for more than one step"
            return handle(_hopper_fp8_dot(a, b), tl.float32)
        if precision.name == "TF32":
            a, b = ((each.view(np.int32) & -(1 << 13)).view(np.float32) for each in (a, b))
        result = total.data
        # Tensor cores add 16 products at a time, and truncate.
        for first in range(0, len(b), 16):
            result = _toward_zero(
                result + a[:, first : first + 16].astype(np.float64) @ b[first : first + 16]
            )
        return handle(result, tl.float32)

    interpreter.GridExecutor.__call__ = checked_launch
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    builder.create_dot = tensor_core_dot
    builder.create_exp = lambda _, x: handle(np.exp2(x.data * np.float32(np.log2(np.e))), tl.float32)


def interpret(op, inputs, attrs, options=(), hopper=True):
    backend = StrictInterpreterBackend()
    backend.options = options
    with mock.patch("moespec.kernels.triton.tiles.is_hopper", return_value=hopper):
        return backend.run(op, inputs, operator(op).with_defaults(attrs))


def interpret_on_zeros(*call):
    import torch

    with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        return interpret(*call)


def run_on_a_grid_of_one(op, inputs, transposed):
    """The outputs of the Triton kernels and of the plain ones."""
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    attrs = {"group_ep": "all", "group_tp": "all", "ep_world_size": 1, "tp_world_size": 1}
    backends = StrictInterpreterBackend(), TorchBackend("cpu")
    for backend in backends:
        backend.groups = {"all": dist.group.WORLD}
    return [backend.run(op, inputs, attrs | {"transpose_weight": transposed}) for backend in backends]


def call_interpreted_kernels(name, *arguments):
    from support import interpreted_kernels

    return getattr(interpreted_kernels, name)(*arguments)


def run_planted_fault(fault):
    import torch

    StrictInterpreterBackend()
    from support.faulty_kernel import copy

    copy[(2,)](torch.ones(16), torch.empty(16), FAULT=fault)


def interpret_far_offsets():
    """Use the last rows of tensors of more than 2^31 elements, whose other pages are never touched."""
    import torch

    StrictInterpreterBackend()
    from moespec.kernels.triton import run

    def vast(last, count):
        tensor = torch.from_numpy(np.empty((count, *last.shape), last.numpy().dtype))
        tensor[-1] = last
        return tensor

    def outputs(experts, rows):
        generator = torch.Generator().manual_seed(0)
        x, w = (torch.randn(size, 256, generator=generator).half() / 8 for size in (1, 256))
        weights, matrices = torch.ones(1, 1), vast(w, experts)
        ids, index = (torch.tensor([[count - 1]], dtype=torch.int32) for count in (experts, rows))
        layer = {"x": x, "ids": ids, "weights": weights, "w1": matrices, "w2": matrices}
        codes = vast((w * 64).to(torch.float8_e4m3fn).view(torch.uint8), experts)
        scales = vast(torch.full((2, 2), 1 / 64), experts)
        fp8_layer = layer | {"w1": codes, "w2": codes, "s1": scales, "s2": scales}
        fp8 = {"gating": "none", "bits": 8, "weight_type": "e4m3", "block_rows": 128, "block_size": 128}
        return [
            *(
                run("QuantizedExperts", fp8_layer, fp8 | {"activation_scheme": scheme})["out"].numpy()
                for scheme in ("none", "fp8_block")
            ),
            run("Experts", layer, {"gating": "none"})["out"].numpy(),
            run("Combine", {"rows": vast(x[0], rows), "weights": weights, "index": index}, {})["out"].numpy(),
        ]

    return outputs(2**15 + 1, 2**23 + 1), outputs(1, 1)


@dataclass(frozen=True)
class Launch:
    kernel: str
    digest: str
    shared_bytes: int
    spilled_bytes: int
    instructions: frozenset[str]
    continues_sum: tuple[bool, ...]
    """For each of Hopper's FP8 instructions, whether it adds to its accumulator or overwrites it."""


def compile_call(architecture, op, signature, attrs, tf32=False):
    """Compile what the operator launches, given {name: (dtype, shape)}, for sm_<architecture>.

    The tensors are meta tensors, which have no values: anything that would wait for the device raises.
    """
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    import torch
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    from moespec.kernels.tensors import float32_precision
    from moespec.kernels.triton import tiles

    launches, run = [], jit.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        assert len(grid) == 1
        assert grid[0] < 2**31
        launches.append(_describe(run(self, *args, grid=grid, warmup=True, **kwargs)))

    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    tensors = {
        name: torch.empty(shape, dtype=getattr(torch, str(dtype)), device="meta")
        for name, (dtype, shape) in signature.items()
    }
    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
        mock.patch.object(tiles, "is_hopper", return_value=architecture == 90),
        float32_precision(tf32=tf32),
    ):
        _without_exchange(op, tensors, operator(op).with_defaults(attrs))
    return launches


def _without_exchange(op, tensors, attrs):
    """Sizes that an exchange would bring are not known on meta tensors, so call the local steps directly."""
    from moespec.kernels.triton import run
    from moespec.kernels.triton.operators.collectives import _LOCAL as local

    if op == "DispatchFFNCombine":
        index, _ = local.sort(tensors["expert_idx"], len(tensors["weight1"]))
        codes, scales = local.quantize(tensors["x"].repeat(index.shape[1], 1))
        local.combine(local.int8_ffn(codes, scales, index.flatten(), tensors, attrs), tensors["probs"], index)
    elif op == "ExpertParallelExperts":
        index, _ = local.sort(tensors["ids"], attrs["world_size"])
        # As there, a rank computes only if it has experts, and tokens have come to it.
        if len(tensors["w1"]) and len(index):
            call = tensors | {"expert_map": index.new_empty(attrs["world_size"] * len(tensors["w1"]))}
            shares = local.experts(
                call, attrs | {"expert_start": 0, "num_experts": 0}, tensors["weights"].dtype
            )
            local.combine(shares, tensors["weights"], index)
    elif operator(op).is_distributed:
        weight = tensors["weight"].mT if attrs["transpose_weight"] else tensors["weight"]
        local.bmm(weight.new_empty(len(weight), tensors["x"].shape[1], weight.shape[1]), weight)
    else:
        run(op, tensors, attrs)


@functools.cache
def _describe(compiled):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    opcodes = re.findall(r"^\s*(?:@!?%?\w+\s+)?([a-z][a-z0-9_.]+)", compiled.asm["ptx"], re.MULTILINE)
    # The operand after the two matrices is a predicate, or 0 to ignore what the accumulator holds.
    flags = re.findall(r"wgmma\.mma_async\S+e4m3 .*, (\S+), 1, 1;", compiled.asm["ptx"])
    continues = tuple(flag != "0" for flag in flags)
    stack = int(re.search(r"STACK:(\d+)", usage)[1])
    return Launch(
        compiled.name, compiled.hash, compiled.metadata.shared, stack, frozenset(opcodes), continues
    )


def kernel_names():
    """Every function in the kernels' source that is launched on a grid."""
    import moespec.kernels.triton as package

    sources = (path.read_text() for path in Path(package.__file__).parent.glob("*.py"))
    return {name for source in sources for name in re.findall(r"^    (_\w+)\[", source, re.MULTILINE)}
