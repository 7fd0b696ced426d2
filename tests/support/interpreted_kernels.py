"""Small Triton kernels, each beside what torch gives. Importing this repairs the process's interpreter."""

import operator
from functools import partial

from moespec.backends.torch import repair_triton_interpreter

repair_triton_interpreter()

import torch  # noqa: E402
import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402


@triton.jit
def _on_squares(first, second, out, BODY: tl.constexpr):
    place = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    result = BODY(tl.load(first + place), tl.load(second + place))
    tl.store(out + place, tl.broadcast_to(result, 16, 16))


@triton.jit
def _larger(a, b):
    return tl.where(a > b, a, b)


def _through(dtype):
    return lambda a, _: (a.float() * 400).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _cut(values, bits):
    return (values.view(torch.int32) & -(1 << bits)).view(torch.float32)


def _indices(a, b, to, quotient, remainder):
    """Signed, mixed and overflowing integers. A repeated operation takes a shorter way."""
    for _ in range(2):
        narrow, wide = to(a * 100, "int32"), to(b * 100, "int64") * 2 + 1
        wrapped = narrow * 2**30 + 1 > 0
        mixed = quotient(narrow, wide) * 1000 + remainder(narrow - 3, wide) + quotient(narrow, 7)
        result = mixed * to(wrapped & (narrow <= wide), "int32") - remainder(wide * 2**30, 1001)
    return result


BF16, F32 = torch.bfloat16, torch.float32
# The operands' dtype, Triton's expression and torch's. The operands are such that no float32 sum rounds.
CHECKS = {
    "arithmetic": (BF16, lambda a, b: (a + b) * a - b, lambda a, b: (a + b) * a - b),
    "constants": (
        BF16,
        lambda a, b: -a * 3.0 + tl.full((16, 16), 0.5, tl.bfloat16),
        lambda a, b: -a * 3 + 0.5,
    ),
    "comparison": (BF16, lambda a, b: tl.where(a < b, a, b), torch.minimum),
    "maximum": (BF16, lambda a, b: tl.maximum(a, b), torch.maximum),
    "fma": (BF16, lambda a, b: tl.fma(a, b, a), lambda a, b: (a.float() * b + a).bfloat16()),
    "clamp": (BF16, lambda a, b: tl.clamp(a, -tl.abs(b), tl.abs(b)), lambda a, b: a.clamp(-b.abs(), b.abs())),
    "dot": (BF16, lambda a, b: tl.dot(a, b), lambda a, b: a.float() @ b.float()),
    "sum": (BF16, lambda a, b: tl.sum(a, 1, keep_dims=True), lambda a, b: a.sum(1, keepdim=True)),
    "sum of all": (BF16, lambda a, b: tl.sum(a), lambda a, b: a.sum()),
    "running sum": (
        BF16,
        lambda a, b: tl.cumsum(a, 1).to(a.dtype),
        lambda a, b: a.float().cumsum(1).to(BF16),
    ),
    "running product": (
        BF16,
        lambda a, b: tl.cumprod(tl.where(a < b, -2.0, 0.5).to(a.dtype), 1, reverse=True),
        lambda a, b: torch.where(a < b, -2.0, 0.5).flip(1).cumprod(1).flip(1),
    ),
    "least": (
        BF16,
        lambda a, b: tl.min(a, 1, return_indices=True)[0][:, None],
        lambda a, b: a.amin(1)[:, None],
    ),
    "argmax": (BF16, lambda a, b: tl.argmax(a, 1)[:, None], lambda a, b: a.argmax(1, keepdim=True)),
    "own reduction": (BF16, lambda a, b: tl.reduce(a, 0, _larger)[None, :], lambda a, b: a.amax(0)),
    "to an integer": (BF16, lambda a, b: a.to(tl.int32), lambda a, b: a.int()),
    "to bfloat16": (F32, lambda a, b: a.to(tl.bfloat16), lambda a, b: a.bfloat16()),
    "toward zero": (F32, lambda a, b: a.to(tl.bfloat16, "rtz"), lambda a, b: _cut(a, 16)),
    "to e4m3": (F32, lambda a, b: (a * 400).to(tl.float8e4nv), _through(torch.float8_e4m3fn)),
    "to e5m2": (F32, lambda a, b: (a * 400).to(tl.float8e5), _through(torch.float8_e5m2)),
    "tf32": (F32, lambda a, b: tl.dot(a, _identity()), lambda a, b: _cut(a, 13)),
    "ieee": (F32, lambda a, b: tl.dot(a, _identity(), input_precision="ieee"), lambda a, b: a),
    "NaN in a clamp": (F32, lambda a, b: tl.clamp(a * float("nan"), 1.0, 2.0), lambda a, b: a * 0 + 1),
    "indices": (
        F32,
        lambda a, b: _indices(a, b, lambda x, to: x.to(getattr(tl, to)), operator.floordiv, operator.mod),
        lambda a, b: _indices(
            a,
            b,
            lambda x, to: x.to(getattr(torch, to)),
            partial(torch.div, rounding_mode="trunc"),
            torch.fmod,
        ),
    ),
    "tanh": (F32, lambda a, b: libdevice.tanh(a), lambda a, b: a.double().tanh().float()),
    "rint": (BF16, lambda a, b: libdevice.rint(a.to(tl.float32)), lambda a, b: a.round()),
}


def _identity():
    return (tl.arange(0, 16)[:, None] == tl.arange(0, 16)[None, :]).to(tl.float32)


def results():
    return {name: _got_and_expected(*check) for name, check in CHECKS.items()}


def _got_and_expected(dtype, ours, theirs):
    values = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)) * 2
    a, b = ((values * 32).round() / 32).to(dtype) if dtype == BF16 else values
    out = torch.empty(16, 16)
    _on_squares[(1,)](a, b, out, BODY=ours)
    return out.numpy(), theirs(a, b).float().expand(16, 16).numpy()


@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], key=["count"])
@triton.jit
def _add_up(values, totals, count, BLOCK: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(totals + place % 3, tl.load(values + place, mask=place < count), mask=place < count)


def atomic_totals(count):
    """The sums of ones in three places, and the block size that the autotuner took."""
    totals = torch.zeros(3, dtype=BF16)
    _add_up[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](torch.ones(count, dtype=BF16), totals, count)
    return totals.tolist(), _add_up.best_config.kwargs["BLOCK"]
