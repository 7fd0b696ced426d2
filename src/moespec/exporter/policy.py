"""What `--quantize` makes of each matrix, and the nodes that compute with the result."""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import onnx_ir as ir
import torch

from moespec.quantizer.integers import (
    BLOCK_SIZES,
    expert_codes,
    fitting_block,
    nearest_bytes,
    rounded_to_bytes,
)
from . import turned
from .builder import MICROSOFT, Builder, operands
from .codes import Encoded
from .converted import ByRows
from .errors import ExportError
from .experts import ExpertLayer
from .matrices import Coding, Joined, Matrix
from .twin import Twin
from .weights import DataFile, reshaped

# Narrower products are gates and the like: there is little to save, and they are sensitive.
_FEWEST_QUANTISED_OUTPUTS = 32
# By the experts' bits. MatMulNBits quantises its activations in the weights' blocks, and one outlier
# coarsens a whole block.
_DENSE_BLOCK_SIZES = {8: 32, 4: 64}


@dataclass(frozen=True)
class Quantizer:
    """What is asked for the experts. Every other matrix gets 8 bits."""

    bits: int
    block_size: int
    finer_ends: bool = False
    """Whether the first eighth of the layers and the last quarter, which cost most, get blocks of 32."""


class Policy:
    """Stores the matrices that it quantises, and enters in `stored` the values that each then has."""

    def __init__(
        self,
        wanted: Quantizer,
        int8_activations: bool,
        layers: Sequence[str],
        build: Builder,
        twin: Twin,
        data: DataFile,
        stored: MutableMapping[str, Matrix],
    ) -> None:
        self._wanted, self._int8_activations = wanted, int8_activations
        self._build, self._twin, self._data, self._stored = build, twin, data, stored
        count = len(layers) if wanted.finer_ends else 0
        self._finer_layers = {*layers[: count // 8], *layers[count - count // 4 : count]}
        # A tied matrix, or a layer that runs twice, is stored once.
        self._blocks = cache(self._store_blocks)
        self._turned = cache(self._store_turned)

    def experts(self, name: str, layer: ExpertLayer) -> tuple[dict[str, ir.ExternalTensor], dict[str, Any]]:
        """The inputs of QuantizedExperts that hold the matrices, by name, and the format's attributes."""
        bits, widths = self._wanted.bits, layer.w2.shape[1:]
        if bits == 4 and any(width % 2 for width in widths):
            raise ExportError(f"int4 needs even widths, and the experts of {name} are {tuple(widths)}")
        wanted = BLOCK_SIZES[0] if name in self._finer_layers else self._wanted.block_size
        attrs = {"bits": bits, "block_size": fitting_block(wanted, *widths)}

        def encoded(number: int, stack: Matrix) -> Iterator[dict[str, torch.Tensor]]:
            for codes, scales in expert_codes(
                lambda expert: _finite(f"{name}.w{number}", stack[expert].read()),
                len(stack),
                **attrs,
                gating=layer.attrs["gating"] if number == 1 else None,
                known={expert: both[number - 1] for expert, both in layer.sinks.items()},
            ):
                yield {"codes": codes, "scales": scales}

        inputs = {}
        for number, weight in ((1, layer.w1), (2, layer.w2)):
            stack = self._twin.matrix_of(weight).mT if layer.transposed else self._twin.matrix_of(weight)
            written = self._data.add_stacks(f"{name}.w{number}", len(stack), encoded(number, stack))
            inputs[f"w{number}"], inputs[f"s{number}"] = written.values()
            if parameter := self._twin.name_of(weight):
                codes, scales = map(self._data.read_back, written.values())
                values = Encoded(stack.shape, Coding(attrs, scales.dtype), codes, scales)
                self._stored[parameter] = values.mT if layer.transposed else values
        return inputs, attrs

    def projections(self, linears: Mapping[ir.Node, str]) -> Iterator[tuple[ir.Node, ir.Value]]:
        """The product, without its bias, of each layer that is quantised. The caller replaces the node.

        Layers that read the same activations become one product.
        """
        groups: dict[ir.Value, dict[ir.Node, str]] = {}
        for node, name in linears.items():
            if self._is_quantised(name):
                groups.setdefault(operands(node)[0], {})[node] = name
        build = self._build
        for group in groups.values():
            # Lowering an earlier group may have replaced x.
            x, names = operands(next(iter(group)))[0], tuple(group.values())
            # Whole rows of bytes are fastest. Their greater error is lost beside that of 4-bit experts.
            if self._wanted.bits == 4 and self._int8_activations:
                parts = [turned.product(build, x, *self._turned(names))]
            else:
                parts = [self._block_product(x, names)]
            if len(names) > 1:
                widths = build.integers(*(len(self._twin.matrix(name)) for name in names))
                parts = build.many("Split", [*parts, widths], len(names), axis=-1)
            yield from zip(group, parts, strict=True)

    def head(self, x: ir.Value, name: str) -> ir.Value | None:
        """The head mostly sees one token, and in blocks it can share its bytes with a tied embedding."""
        return self._block_product(x, (name,)) if self._is_quantised(name) else None

    def embedding(self, name: str, ids: ir.Value) -> ir.Value | None:
        if not self._is_quantised(name):
            return None
        codes, scales = map(self._build.initializer, self._blocks((name,)))
        attrs = {"bits": 8, "block_size": self._block_size(name), "gather_axis": 0, "quantize_axis": 1}
        return self._build.many("GatherBlockQuantized", [codes, ids, scales], 1, domain=MICROSOFT, **attrs)[0]

    def _is_quantised(self, name: str) -> bool:
        shape, unit = self._twin.matrix(name).shape, math.lcm(BLOCK_SIZES[0], turned.GROUP)
        return len(shape) == 2 and shape[0] >= _FEWEST_QUANTISED_OUTPUTS and shape[1] % unit == 0

    def _block_size(self, name: str) -> int:
        return fitting_block(_DENSE_BLOCK_SIZES[self._wanted.bits], self._twin.matrix(name).shape[1])

    def _block_product(self, x: ir.Value, names: tuple[str, ...]) -> ir.Value:
        codes, scales = self._blocks(names)
        (rows, blocks), size = scales.shape.numpy(), self._block_size(names[0])
        blocked = reshaped(codes, f"{codes.name}.blocks", (rows, blocks, size))
        inputs = [x, self._build.initializer(blocked), self._build.initializer(scales)]
        attrs = {"K": blocks * size, "N": rows, "bits": 8, "block_size": size}
        if self._int8_activations:
            # Level 4 lets onnxruntime quantise the activations, without which it has no fast path.
            attrs["accuracy_level"] = 4
        return self._build("MatMulNBits", *inputs, domain=MICROSOFT, **attrs)

    def _store_blocks(self, names: tuple[str, ...]) -> tuple[ir.ExternalTensor, ir.ExternalTensor]:
        """Codes [N, K] and scales [N, blocks]."""
        size = self._block_size(names[0])
        name, matrix = self._joined(names, partial(rounded_to_bytes, block_size=size))
        scales: list[torch.Tensor] = []

        def encoded(rows: torch.Tensor) -> torch.Tensor:
            codes, own_scales = nearest_bytes(_finite(name, rows), size)
            scales.append(own_scales)
            return codes

        write = self._data.write
        codes = write(f"{name}.codes", torch.uint8, matrix.shape, map(encoded, matrix.runs()))
        return codes, write(f"{name}.scales", torch.float32, (len(matrix), scales[0].shape[1]), scales)

    def _store_turned(self, names: tuple[str, ...]) -> list[ir.Value]:
        """Codes [K, N] and scales [N] of a matrix [N, K]."""
        name, matrix = self._joined(names, lambda rows: turned.rounded(rows.float()))
        pieces = [turned.encode(_finite(name, rows).float()) for rows in matrix.runs()]
        codes, scales = (torch.cat(parts) for parts in zip(*pieces, strict=True))
        return [
            self._build.initializer(self._data.add(f"{name}.columns", codes.T, torch.int8)),
            self._build.initializer(self._data.add(f"{name}.column_scales", scales)),
        ]

    def _joined(
        self, names: tuple[str, ...], rounded: Callable[[torch.Tensor], torch.Tensor]
    ) -> tuple[str, Matrix]:
        """The name and the rows of one product. Each matrix is entered as `rounded` leaves it."""
        matrices = [self._twin.matrix(name) for name in names]
        for name, matrix in zip(names, matrices, strict=True):
            self._stored[name] = ByRows(matrix, matrix.shape, torch.float32, rounded)
        return "+".join(names), Joined(matrices)


def _finite(name: str, rows: torch.Tensor) -> torch.Tensor:
    if not torch.stack(rows.aminmax()).float().isfinite().all():
        raise ExportError(f"{name} has values that are not finite, so it cannot be quantised")
    return rows
