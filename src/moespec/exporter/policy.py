"""What `--quantize` makes of each matrix."""

from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import onnx_ir as ir
import torch

from moespec.checkpoint_formats import INTEGER_BLOCKS
from moespec.quantizer.integers import expert_codes, fitting_block, nearest_bytes, rounded_to_bytes
from .codes import Encoded
from .converted import ByRows
from .errors import ExportError
from .experts import ExpertLayer
from .matrices import Coding, Joined, Matrix
from .twin import Twin
from .weights import DataFile

# Narrower products are gates and the like: there is little to save, and they are sensitive.
FEWEST_QUANTISED_OUTPUTS = 32
# By the experts' bits. Activations are quantised in the weights' blocks, and one outlier coarsens a block.
_DENSE_BLOCK_SIZES = {8: 32, 4: 64}
# The codes are found for the rounded scale, so it costs no accuracy.
_SCALE_TYPE = torch.bfloat16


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
        layers: Sequence[str],
        twin: Twin,
        data: DataFile,
        stored: MutableMapping[str, Matrix],
    ) -> None:
        self._wanted, self._twin, self._data, self._stored = wanted, twin, data, stored
        count = len(layers) if wanted.finer_ends else 0
        self._finer_layers = {*layers[: count // 8], *layers[count - count // 4 : count]}
        # A tied matrix, or a layer that runs twice, is stored once.
        self.dense = cache(self._store_dense)

    def experts(self, name: str, layer: ExpertLayer) -> tuple[dict[str, ir.ExternalTensor], dict[str, Any]]:
        """The inputs of QuantizedExperts that hold the matrices, by name, and the format's attributes."""
        bits, widths = self._wanted.bits, layer.w2.shape[1:]
        if bits == 4 and any(width % 2 for width in widths):
            raise ExportError(f"int4 needs even widths, and the experts of {name} are {tuple(widths)}")
        wanted = INTEGER_BLOCKS[0] if name in self._finer_layers else self._wanted.block_size
        attrs = {"bits": bits, "block_size": fitting_block(wanted, *widths)}

        def encoded(number: int, stack: Matrix) -> Iterator[dict[str, torch.Tensor]]:
            for codes, scales in expert_codes(
                lambda expert: _finite(f"{name}.w{number}", stack[expert].read()),
                len(stack),
                **attrs,
                gating=layer.attrs["gating"] if number == 1 else None,
                known={expert: both[number - 1] for expert, both in layer.sinks.items()},
                byte_scale_type=_SCALE_TYPE,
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

    def quantises(self, name: str) -> bool:
        """Of a matrix outside the experts."""
        shape = self._twin.matrix(name).shape
        return len(shape) == 2 and shape[0] >= FEWEST_QUANTISED_OUTPUTS and shape[1] % INTEGER_BLOCKS[0] == 0

    def _store_dense(self, names: tuple[str, ...]) -> tuple[ir.ExternalTensor, ir.ExternalTensor]:
        """Codes [N, K] and scales [N, blocks] of the matrices' rows, one after another."""
        name, matrices = "+".join(names), [self._twin.matrix(name) for name in names]
        matrix = Joined(matrices)
        size = fitting_block(_DENSE_BLOCK_SIZES[self._wanted.bits], matrix.shape[1])
        rounded = partial(rounded_to_bytes, block_size=size, scale_type=_SCALE_TYPE)
        for own_name, own in zip(names, matrices, strict=True):
            self._stored[own_name] = ByRows(own, own.shape, torch.float32, rounded)
        scales: list[torch.Tensor] = []

        def encoded(rows: torch.Tensor) -> torch.Tensor:
            codes, own_scales = nearest_bytes(_finite(name, rows), size, _SCALE_TYPE)
            scales.append(own_scales)
            return codes

        write = self._data.write
        codes = write(f"{name}.codes", torch.uint8, matrix.shape, map(encoded, matrix.runs()))
        return codes, write(f"{name}.scales", _SCALE_TYPE, (len(matrix), scales[0].shape[1]), scales)


def _finite(name: str, rows: torch.Tensor) -> torch.Tensor:
    if not torch.stack(rows.aminmax()).float().isfinite().all():
        raise ExportError(f"{name} has values that are not finite, so it cannot be quantised")
    return rows
