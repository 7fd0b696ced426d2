"""What `--quantize` makes of each matrix, and the nodes that compute with the result."""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any

import onnx_ir as ir
import torch

from . import turned
from .builder import MICROSOFT, Builder, operands
from .errors import ExportError
from .experts import ExpertLayer
from .matrices import Joined, Matrix
from .quantize import Quantizer, fitting_block
from .twin import Rounding, Twin
from .weights import DataFile, reshaped

# Narrower products are gates and the like: there is little to save, and they are sensitive.
_FEWEST_QUANTISED_OUTPUTS = 32
# MatMulNBits quantises its activations in the weights' blocks, and one outlier coarsens a whole block.
_DENSE_BLOCK_SIZE = 32


class Policy:
    """Stores the matrices that it quantises, and enters in `roundings` what that did to each."""

    def __init__(
        self,
        wanted: Quantizer,
        int8_activations: bool,
        build: Builder,
        twin: Twin,
        data: DataFile,
        roundings: MutableMapping[str, Rounding | Matrix],
    ) -> None:
        self._wanted, self._int8_activations = wanted, int8_activations
        self._build, self._twin, self._data, self._roundings = build, twin, data, roundings
        # A tied matrix, or a layer that runs twice, is stored once.
        self._quantized = cache(self._store_quantized)
        self._turned = cache(self._store_turned)

    def experts(self, name: str, layer: ExpertLayer) -> tuple[dict[str, ir.ExternalTensor], dict[str, Any]]:
        """The inputs of QuantizedExperts that hold the matrices, by name, and the format's attributes."""
        widths = layer.w2.shape[1:]
        if self._wanted.bits == 4 and any(width % 2 for width in widths):
            raise ExportError(f"int4 needs even widths, and the experts of {name} are {tuple(widths)}")
        quantizer = Quantizer(self._wanted.bits, fitting_block(self._wanted.block_size, *widths))
        inputs = {}
        for number, weight in ((1, layer.w1), (2, layer.w2)):
            values = self._twin.matrix_of(weight)
            inputs[f"w{number}"], inputs[f"s{number}"] = self._write_blocks(
                f"{name}.w{number}", values.mT if layer.transposed else values, quantizer
            )
            if parameter := self._twin.name_of(weight):
                rounding = _across_columns(quantizer.round) if layer.transposed else quantizer.round
                self._roundings[parameter] = rounding
        return inputs, {"bits": quantizer.bits, "block_size": quantizer.block_size}

    def projections(self, linears: Mapping[ir.Node, str]) -> Iterator[tuple[ir.Node, ir.Value]]:
        """The product, without its bias, of each layer that is quantised. The caller replaces the node.

        Layers that read the same activations become one product.
        """
        groups: dict[tuple[ir.Value, Quantizer], dict[ir.Node, str]] = {}
        for node, name in linears.items():
            if quantizer := self._quantizer_for(name):
                groups.setdefault((operands(node)[0], quantizer), {})[node] = name
        build = self._build
        for (_, quantizer), group in groups.items():
            # Lowering an earlier group may have replaced x.
            x, names = operands(next(iter(group)))[0], tuple(group.values())
            # Whole rows of bytes are fastest. They are finer than blocks of 4 bits, but not than blocks of 8.
            if quantizer.bits == 4 and self._int8_activations:
                parts = [turned.product(build, x, *self._turned(names))]
            else:
                parts = [self._block_product(x, names, Quantizer(8, quantizer.block_size))]
            if len(names) > 1:
                widths = build.integers(*(len(self._twin.matrix(name)) for name in names))
                parts = build.many("Split", [*parts, widths], len(names), axis=-1)
            yield from zip(group, parts, strict=True)

    def head(self, x: ir.Value, name: str) -> ir.Value | None:
        """The head mostly sees one token, and in blocks it can share its bytes with a tied embedding."""
        quantizer = self._quantizer_for(name)
        return self._block_product(x, (name,), quantizer) if quantizer else None

    def embedding(self, name: str, ids: ir.Value) -> ir.Value | None:
        if (quantizer := self._quantizer_for(name)) is None:
            return None
        codes, scales = map(self._build.initializer, self._quantized((name,), quantizer))
        attrs = {
            "bits": quantizer.bits,
            "block_size": quantizer.block_size,
            "gather_axis": 0,
            "quantize_axis": 1,
        }
        return self._build.many("GatherBlockQuantized", [codes, ids, scales], 1, domain=MICROSOFT, **attrs)[0]

    def _quantizer_for(self, name: str) -> Quantizer | None:
        shape = self._twin.matrix(name).shape
        if len(shape) != 2 or shape[0] < _FEWEST_QUANTISED_OUTPUTS:
            return None
        if shape[1] % math.lcm(_DENSE_BLOCK_SIZE, turned.GROUP):
            return None
        return Quantizer(self._wanted.bits, _DENSE_BLOCK_SIZE)

    def _block_product(self, x: ir.Value, names: tuple[str, ...], quantizer: Quantizer) -> ir.Value:
        codes, scales = self._quantized(names, quantizer)
        (rows, blocks), size = scales.shape.numpy(), quantizer.block_size
        blocked = reshaped(codes, f"{codes.name}.blocks", (rows, blocks, size * quantizer.bits // 8))
        inputs = [x, self._build.initializer(blocked), self._build.initializer(scales)]
        attrs = {"K": blocks * size, "N": rows, "bits": quantizer.bits, "block_size": size}
        if self._int8_activations:
            # Level 4 lets onnxruntime quantise the activations, without which it has no fast path.
            attrs["accuracy_level"] = 4
        return self._build("MatMulNBits", *inputs, domain=MICROSOFT, **attrs)

    def _store_quantized(
        self, names: tuple[str, ...], quantizer: Quantizer
    ) -> tuple[ir.ExternalTensor, ir.ExternalTensor]:
        self._roundings.update(dict.fromkeys(names, quantizer.round))
        return self._write_blocks("+".join(names), self._stacked(names), quantizer)

    def _store_turned(self, names: tuple[str, ...]) -> list[ir.Value]:
        """Codes [K, N] and scales [N] of a matrix [N, K]."""
        self._roundings.update(dict.fromkeys(names, turned.rounded))
        name = "+".join(names)
        pieces = [_encoded(name, piece, turned.encode) for piece in self._stacked(names).runs()]
        codes, scales = (torch.cat(parts) for parts in zip(*pieces, strict=True))
        return [
            self._build.initializer(self._data.add(f"{name}.columns", codes.T, torch.int8)),
            self._build.initializer(self._data.add(f"{name}.column_scales", scales)),
        ]

    def _write_blocks(
        self, name: str, matrix: Matrix, quantizer: Quantizer
    ) -> tuple[ir.ExternalTensor, ir.ExternalTensor]:
        """Codes and scales."""
        scales: list[torch.Tensor] = []

        def encoded(piece: torch.Tensor) -> torch.Tensor:
            codes, piece_scales = _encoded(name, piece, quantizer.encode)
            scales.append(piece_scales)
            return codes

        *leading, width = matrix.shape
        shape, write = (*leading, width * quantizer.bits // 8), self._data.write
        codes = write(f"{name}.codes", torch.uint8, shape, map(encoded, matrix.runs()))
        return codes, write(f"{name}.scales", torch.float32, (*leading, scales[0].shape[-1]), scales)

    def _stacked(self, names: tuple[str, ...]) -> Matrix:
        return Joined([self._twin.matrix(name) for name in names])


def _encoded(
    name: str, rows: torch.Tensor, encode: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = encode(rows.float())
    if not scales.isfinite().all():
        raise ExportError(f"{name} has values that are not finite, so it cannot be quantised")
    return codes, scales


def _across_columns(rounding: Rounding) -> Rounding:
    return lambda values: rounding(values.mT).mT
