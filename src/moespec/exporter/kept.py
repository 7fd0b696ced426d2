"""Products that keep a checkpoint's own codes."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import onnx_ir as ir
import torch

from .builder import MICROSOFT, Builder
from .codes import packed, weight_type
from .matrices import Coding, Joined, Matrix
from .policy import FEWEST_QUANTISED_OUTPUTS
from .recoding import common_coding, present, recoded
from .rows import as_matrix
from .twin import Twin
from .weights import DataFile

# Activations are quantised in the weights' blocks, so a dense layer's are not made longer than these.
# They are also the blocks with which stock onnxruntime makes a MatMulNBits of the product.
_DENSE_BLOCKS = [(1, size) for size in (128, 64, 32)]

Product = Callable[[ir.Value, ir.Value, ir.Value | None], ir.Value]
"""Of rows that are sorted by expert, their counts and a bias. A dense layer is one expert."""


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

    def ragged(self, name: str, matrices: Sequence[Matrix], coding: Coding) -> Product:
        parts, rows = self.store(name, matrices, "none", coding), len(matrices[0])
        inputs = {"weights": parts["codes"], "scales": parts["scales"], "zeros": parts.get("zeros")}
        inputs["tensor_scale"] = parts.get("tensor_scales")
        attrs = dict(coding.attrs)
        # FP8 has no use for the permission.
        if self._may_round(rows) and weight_type(coding) != "e4m3":
            attrs["activation_bits"] = 8

        def product(x: ir.Value, counts: ir.Value, bias: ir.Value | None) -> ir.Value:
            given = {"rows": x, "counts": counts, "bias": bias, **inputs}
            return as_matrix(self._build.ours("QuantizedRaggedMatMul", given, **attrs), rows)

        return product

    def dense_coding(self, names: tuple[str, ...]) -> Coding | None:
        """The format of these matrices joined. None if no operator takes them as they are."""
        matrix = self._joined(names)
        if matrix.ndim != 2:
            return None
        coding = common_coding([(matrix, "none")])
        if (
            coding
            and weight_type(coding) == "int"
            and (coding.attrs["bits"] == 4 or self._may_round(len(matrix)))
        ):
            return common_coding([(matrix, "none")], _DENSE_BLOCKS) or coding
        return coding

    def can_join(self, names: tuple[str, ...]) -> bool:
        """Not if they have a tensor scale each, or a block would hold rows of two."""
        return all(self.dense_coding((name,)) == self.dense_coding(names) for name in names)

    def _linear(self, names: tuple[str, ...]) -> Product:
        name, matrix, coding = "+".join(names), self._joined(names), self.dense_coding(names)
        assert coding is not None
        return self._nbits(name, matrix, coding) or self.ragged(name, [matrix], coding)

    def _nbits(self, name: str, matrix: Matrix, coding: Coding) -> Product | None:
        """For 4 bits by float32. Without our library, our operator would decode the matrix at each step."""
        is_taken = weight_type(coding) == "int" and coding.attrs["bits"] == 4 and coding.attrs["block_size"]
        if not is_taken or self._may_round(len(matrix)):
            return None
        op, parts = self._build, present(name, recoded(matrix, "none", coding), coding)
        parts["codes"] = parts["codes"].unflatten(1, (parts["scales"].shape[1], -1))
        if (zeros := parts.get("zeros")) is not None:
            # It packs them as it does the codes, so it cannot take GPTQ's 16.
            if zeros.amax() > 15:
                return None
            parts["zeros"] = packed(torch.nn.functional.pad(zeros, (0, zeros.shape[1] % 2)), 4)
        attrs = {**coding.attrs, "K": matrix.shape[1], "N": len(matrix)}
        inputs = {
            part: op.initializer(self._data.write(f"{name}.{part}", values.dtype, values.shape, [values]))
            for part, values in parts.items()
        }
        if parts["scales"].dtype != torch.float32:
            inputs["scales"] = op("Cast", inputs["scales"], to=ir.DataType.FLOAT)

        def product(x: ir.Value, _: ir.Value, bias: ir.Value | None) -> ir.Value:
            out = op("MatMulNBits", x, *inputs.values(), domain=MICROSOFT, **attrs)
            return out if bias is None else op("Add", out, bias)

        return product

    def _joined(self, names: tuple[str, ...]) -> Matrix:
        matrices = list(map(self._twin.matrix, names))
        return Joined(matrices) if len(names) > 1 else matrices[0]

    def _may_round(self, rows: int) -> bool:
        return self._int8_activations and rows >= FEWEST_QUANTISED_OUTPUTS
