"""A linear layer as one product of bytes, with a scale for each token and for each row of weights.

onnxruntime multiplies whole rows of bytes about twice as fast as the blocks of MatMulNBits. One
outlier would coarsen a whole row, so the activations and the weights are first turned by one orthogonal
matrix, which spreads each value over its group and leaves their product as it was.
"""

from functools import reduce

import numpy as np
import onnx_ir as ir
import torch

from .builder import MICROSOFT, Builder, fixed_size

GROUP = 32
_LEVELS = 127
# Hadamard's matrix, which is its own inverse.
_TURN = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5).astype(np.float32) / np.float32(GROUP**0.5)


def _turned(rows: torch.Tensor) -> torch.Tensor:
    return torch.matmul(rows.reshape(-1, GROUP), torch.from_numpy(_TURN)).reshape(rows.shape)


def encode(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 codes [N, K] of the turned rows, and float32 scales [N]."""
    turned = _turned(rows)
    # Without VNNI, x86 adds two neighbouring products in 16 bits. They fit if the codes sum to 128 or less.
    sums = turned[:, 0::2] + turned[:, 1::2]
    scales = torch.maximum(turned.abs().amax(1), sums.abs().amax(1)) / _LEVELS
    return turned.div_(scales.where(scales != 0, 1)[:, None]).round_().to(torch.int8), scales


def rounded(rows: torch.Tensor) -> torch.Tensor:
    """The values that the codes of `rows` stand for."""
    codes, scales = encode(rows)
    return _turned(codes * scales[:, None])


def product(op: Builder, x: ir.Value, codes: ir.Value, scales: ir.Value) -> ir.Value:
    """x times the matrix that `codes` [K, N] and `scales` stand for."""
    assert x.shape is not None
    kept, channels = [0] * (len(x.shape) - 1), fixed_size(codes, 0)
    groups = op("Reshape", x, op.integers(*kept, channels // GROUP, GROUP))
    turned = op("Reshape", op("MatMul", groups, op.constant(_TURN)), op.integers(*kept, channels))
    peaks = op("ReduceMax", op("Abs", turned), op.integers(-1))
    step, middle = op.constant(np.array(1 / _LEVELS, np.float32)), op.constant(np.array(128, np.uint8))
    # A row of zeros gets arbitrary codes, and its peak then makes the result zero.
    levels = op("QuantizeLinear", op("Div", turned, peaks), step, middle)
    return op("Mul", op("MatMulIntegerToFloat", levels, codes, step, scales, middle, domain=MICROSOFT), peaks)
