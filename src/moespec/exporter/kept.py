"""Linear layers that keep a checkpoint's own codes."""

from functools import cache

import onnx_ir as ir
import torch

from moespec.checkpoint_formats import INTEGER_BLOCKS
from moespec.spec.registry import operator
from .builder import MICROSOFT, Builder
from .codes import packed, weight_type
from .matrices import Coding
from .recoding import common_coding, present, recoded
from .twin import Twin
from .weights import DataFile

_RAGGED = operator("QuantizedRaggedMatMul")
# Narrower products are gates and the like, which rounded activations would disturb.
_FEWEST_ROUNDING_OUTPUTS = 32
# MatMulNBits quantises its activations in the weights' blocks, and one outlier coarsens a whole block.
_NBITS_BLOCKS = [(1, size) for size in (*reversed(INTEGER_BLOCKS[:3]), 16)]

_Stored = tuple[str, dict[str, ir.Value], Coding]


class KeptProducts:
    def __init__(self, build: Builder, twin: Twin, data: DataFile, int8_activations: bool) -> None:
        self._build, self._twin, self._data, self._int8_activations = build, twin, data, int8_activations
        # A layer that runs twice is stored once.
        self._stored = cache(self._store)

    def product(self, x: ir.Value, name: str) -> ir.Value | None:
        """None if no operator takes the matrix as it is."""
        if (stored := self._stored(name)) is None:
            return None
        op, (op_type, inputs, coding), (rows, columns) = self._build, stored, self._twin.matrix(name).shape
        may_round = self._int8_activations and rows >= _FEWEST_ROUNDING_OUTPUTS
        if op_type == "MatMulNBits":
            # onnxruntime widens the scales once, as it loads the model.
            scales = op("Cast", inputs["scales"], to=ir.DataType.FLOAT)
            zeros = [inputs["zeros"]] if coding.has_zeros else []
            attrs = {**coding.attrs, "K": columns, "N": rows} | ({"accuracy_level": 4} if may_round else {})
            return op(op_type, x, inputs["codes"], scales, *zeros, domain=MICROSOFT, **attrs)

        # With this permission, stock onnxruntime would fold integer codes into a larger copy.
        attrs = {**coding.attrs} | (
            {"activation_bits": 8} if may_round and weight_type(coding) == "e2m1" else {}
        )
        flat = op("Reshape", x, op.integers(-1, columns))
        optional = [None, inputs.get("zeros"), inputs.get("tensor_scales")]
        while optional and optional[-1] is None:
            optional.pop()
        operands = flat, inputs["codes"], inputs["scales"], op("Shape", flat, end=1), *optional
        out = op(op_type, *operands, domain=_RAGGED.domain, **attrs)
        out.dtype, out.shape = ir.DataType.FLOAT, ir.Shape([None, rows])
        return op("Reshape", out, op("Concat", op("Shape", x, end=-1), op.integers(rows), axis=0))

    def _store(self, name: str) -> _Stored | None:
        matrix = self._twin.matrix(name)
        if matrix.ndim != 2:
            return None
        if (coding := common_coding([(matrix, "none")], _NBITS_BLOCKS)) and weight_type(coding) == "int":
            parts = present(name, recoded(matrix, "none", coding), coding)
            if (blocked := _for_nbits(parts, coding.attrs["bits"])) is not None:
                tensors = {
                    part: self._data.add(f"{name}.{part}", each, each.dtype) for part, each in blocked.items()
                }
                return "MatMulNBits", self._initializers(tensors), coding
        if (coding := common_coding([(matrix, "none")])) is None:
            return None
        parts = present(name, recoded(matrix, "none", coding), coding)
        if "tensor_scales" in parts:
            parts["tensor_scales"] = parts["tensor_scales"][0]
        return _RAGGED.name, self._initializers(self._data.add_stacks(name, 1, [parts])), coding

    def _initializers(self, tensors: dict[str, ir.ExternalTensor]) -> dict[str, ir.Value]:
        return {part: self._build.initializer(tensor) for part, tensor in tensors.items()}


def _for_nbits(parts: dict[str, torch.Tensor], bits: int) -> dict[str, torch.Tensor] | None:
    """It packs its zero points as it does its codes, so it cannot take GPTQ's 16."""
    blocked = parts | {"codes": parts["codes"].unflatten(1, (parts["scales"].shape[1], -1))}
    if (zeros := parts.get("zeros")) is not None and bits == 4:
        if zeros.amax() > 15:
            return None
        blocked["zeros"] = packed(torch.nn.functional.pad(zeros, (0, zeros.shape[1] % 2)), bits)
    return blocked
