"""Products that keep a checkpoint's own codes."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import onnx_ir as ir
import torch

from .builder import MICROSOFT, Builder
from .codes import packed, weight_type
from .matrices import Coding, Matrix
from .recoding import common_coding, present, recoded
from .twin import Twin
from .weights import DataFile

# Narrower products are gates and the like, which rounded activations would disturb.
_FEWEST_ROUNDING_OUTPUTS = 32
# MatMulNBits quantises its activations in the weights' blocks, so they are not made longer than this.
_NBITS_BLOCKS = [(1, size) for size in (128, 64, 32, 16)]

Product = Callable[[ir.Value], ir.Value]
RaggedProduct = Callable[[ir.Value, ir.Value], ir.Value]
"""Of rows that are sorted by expert, and their counts."""


class Kept:
    def __init__(self, build: Builder, twin: Twin, data: DataFile, int8_activations: bool) -> None:
        self._build, self._twin, self._data, self._int8_activations = build, twin, data, int8_activations
        # A layer that runs twice is stored once.
        self.linear = cache(self._linear)

    def store(
        self, name: str, matrices: Sequence[Matrix], gating: str, coding: Coding, is_first: bool = False
    ) -> dict[str, ir.Value]:
        """Each part of `Coded` as a stack. Only an expert's first matrix has an axis of tensor scales."""

        def pieces() -> Iterator[dict[str, torch.Tensor]]:
            for matrix in matrices:
                parts = present(name, recoded(matrix, gating, coding), coding)
                if "tensor_scales" in parts and not is_first:
                    parts["tensor_scales"] = parts["tensor_scales"][0]
                yield parts

        stacks = self._data.add_stacks(name, len(matrices), pieces())
        return {part: self._build.initializer(tensor) for part, tensor in stacks.items()}

    def ragged(self, name: str, matrices: Sequence[Matrix], coding: Coding) -> RaggedProduct:
        parts, rows = self.store(name, matrices, "none", coding), len(matrices[0])
        inputs = {"weights": parts["codes"], "scales": parts["scales"], "zeros": parts.get("zeros")}
        inputs["tensor_scale"] = parts.get("tensor_scales")
        attrs = dict(coding.attrs)
        # FP8 has no use for the permission. With it, stock onnxruntime copies a lone matrix of integers.
        kind = weight_type(coding)
        if self._may_round(rows) and (kind == "e2m1" or (kind == "int" and len(matrices) > 1)):
            attrs["activation_bits"] = 8

        def product(x: ir.Value, counts: ir.Value) -> ir.Value:
            out = self._build.ours("QuantizedRaggedMatMul", {"rows": x, "counts": counts, **inputs}, **attrs)
            out.dtype, out.shape = ir.DataType.FLOAT, ir.Shape([None, rows])
            return out

        return product

    def _linear(self, name: str) -> Product | None:
        """None if no operator takes the matrix as it is."""
        op, matrix = self._build, self._twin.matrix(name)
        if matrix.ndim != 2:
            return None
        if by_nbits := self._nbits(name, matrix):
            return by_nbits
        if (coding := common_coding([(matrix, "none")])) is None:
            return None
        ragged, (rows, columns) = self.ragged(name, [matrix], coding), matrix.shape

        def product(x: ir.Value) -> ir.Value:
            flat = op("Reshape", x, op.integers(-1, columns))
            shape = op("Concat", op("Shape", x, end=-1), op.integers(rows), axis=0)
            return op("Reshape", ragged(flat, op("Shape", flat, end=1)), shape)

        return product

    def _nbits(self, name: str, matrix: Matrix) -> Product | None:
        """onnxruntime's own operator, which is fast without our library too."""
        coding = common_coding([(matrix, "none")], _NBITS_BLOCKS)
        if coding is None or weight_type(coding) != "int":
            return None
        if coding.attrs["bits"] == 8 and not self._may_round(len(matrix)):
            # It would decode the whole matrix at every step, even beside our library.
            return None
        op, parts = self._build, present(name, recoded(matrix, "none", coding), coding)
        parts["codes"] = parts["codes"].unflatten(1, (parts["scales"].shape[1], -1))
        if (zeros := parts.get("zeros")) is not None and coding.attrs["bits"] == 4:
            # It packs them as it does the codes, so it cannot take GPTQ's 16.
            if zeros.amax() > 15:
                return None
            parts["zeros"] = packed(torch.nn.functional.pad(zeros, (0, zeros.shape[1] % 2)), 4)
        attrs = {**coding.attrs, "K": matrix.shape[1], "N": len(matrix)}
        if self._may_round(len(matrix)):
            # Its int8 kernels pack the scales with the codes, and give nonsense unless they are constant.
            # The result of a Cast is so only where the session folds constants.
            attrs["accuracy_level"], parts["scales"] = 4, parts["scales"].float()
        inputs = {
            part: op.initializer(self._data.write(f"{name}.{part}", values.dtype, values.shape, [values]))
            for part, values in parts.items()
        }
        if parts["scales"].dtype != torch.float32:
            inputs["scales"] = op("Cast", inputs["scales"], to=ir.DataType.FLOAT)
        return lambda x: op("MatMulNBits", x, *inputs.values(), domain=MICROSOFT, **attrs)

    def _may_round(self, rows: int) -> bool:
        return self._int8_activations and rows >= _FEWEST_ROUNDING_OUTPUTS
