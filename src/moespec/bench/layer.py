"""The layer that is timed: its sizes, its weights in each format, its inputs and its true result."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from moespec.spec import elements
from moespec.spec.tensors import Array, dtype_of
from moespec.spec.weight_formats import FORMAT_ATTRS, QuantizedMatrices, WeightFormat, weight_format


class Shape(NamedTuple):
    hidden: int
    inner: int
    experts: int
    slots: int


SHAPES = {
    "tiny": Shape(128, 128, 8, 2),
    "granite": Shape(1024, 512, 32, 8),
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4),
}


@dataclass(frozen=True)
class Precision:
    """A weight format, and the arithmetic that goes with it."""

    peers: tuple[str, ...]
    """Those that are as accurate as we are in this format."""
    dtype: str = "float32"
    codes: str = ""
    """The name of a quantised format."""
    block: int = 0
    """For int8 and int4."""
    int8_activations: bool = False
    zeros: bool = False

    @property
    def attrs(self) -> dict[str, Any]:
        chosen = {"block_size": self.block, "activation_bits": 8 * self.int8_activations}
        return chosen | dict(FORMAT_ATTRS[self.codes])

    @property
    def bits(self) -> int:
        return weight_format(self.attrs).bits if self.codes else 0

    @property
    def scale_type(self) -> str:
        """Checkpoints with zero points have 16-bit scales."""
        return "float16" if self.zeros else weight_format(self.attrs).scales[0]

    def fits(self, shape: Shape) -> bool:
        """Whether the matrices are whole blocks."""
        columns = weight_format(self.attrs).block_columns if self.codes else 0
        return not columns or shape.hidden % columns == shape.inner % columns == 0

    @property
    def arithmetic(self) -> str:
        """The fastest that this format's accuracy allows."""
        if self.int8_activations:
            return f"int{self.bits}"
        return "bfloat16" if self.dtype == "bfloat16" else "float32"

    @property
    def bytes_per_weight(self) -> float:
        if not self.bits:
            return dtype_of(self.dtype).itemsize
        codec = weight_format(self.attrs)
        block = codec.block_rows * codec.block_columns
        return self.bits / 8 + ((dtype_of(self.scale_type).itemsize + self.zeros) / block if block else 0)


FORMATS = {
    "float32": Precision(("ort-moe", "torch-loop", "torch-grouped", "unrolled-export")),
    "bfloat16": Precision(("torch-loop", "torch-grouped"), "bfloat16"),
    "int8": Precision(("ort-qmoe", "ggml"), codes="int8", block=128, int8_activations=True),
    "int4": Precision(("ort-qmoe", "ggml"), codes="int4", block=128, int8_activations=True),
    "float16": Precision(("ort-moe",), "float16"),
    "int8-block32": Precision(("ort-qmoe", "ggml"), codes="int8", block=32, int8_activations=True),
    "int4-block32": Precision(("ort-qmoe", "ggml"), codes="int4", block=32, int8_activations=True),
    # With blocks, QMoE quantises the activations of 8-bit weights whatever it is asked.
    "int8-float": Precision(("ort-qmoe",), codes="int8"),
    "int4-float": Precision(("ort-qmoe",), codes="int4", block=128),
    "int8-zeros": Precision((), codes="int8", block=128, int8_activations=True, zeros=True),
    "int4-zeros": Precision((), codes="int4", block=128, int8_activations=True, zeros=True),
    "int4-block32-zeros": Precision((), codes="int4", block=32, int8_activations=True, zeros=True),
    "fp8": Precision((), codes="fp8_block", int8_activations=True),
    "mxfp8": Precision((), codes="mxfp8", int8_activations=True),
    "mxfp4": Precision(("ggml",), codes="mxfp4", int8_activations=True),
    "nvfp4": Precision((), codes="nvfp4", int8_activations=True),
    "fp8-float": Precision((), codes="fp8_block"),
    "mxfp8-float": Precision((), codes="mxfp8"),
    "mxfp4-float": Precision((), codes="mxfp4"),
}


class Projection:
    """One matrix [N, K] an expert. Their rows repeat a small random matrix, which is quick to draw.

    Every contender copies them apart, so no two experts share memory when they are timed.
    """

    def __init__(
        self, width: int, depth: int, experts: int, form: Precision, random: np.random.Generator
    ) -> None:
        self._width, self._experts = width, experts
        codec = weight_format(form.attrs) if form.codes else None
        # Each expert starts a block of rows later than the last. The periods are prime, so gate is never up.
        self._step = codec.block_rows if codec else 1
        period = 251 if self._step == 1 else 7 * self._step
        drawn = random.standard_normal((period, depth), np.float32) * np.float32(depth**-0.5)
        self.stored: Array = drawn.astype(dtype_of(form.dtype))
        self._exact: Array = self.stored.astype(np.float64)
        self.scales: Array = np.empty(0, np.float32)
        self.zeros: Array | None = None
        self.tensor_scale: float | None = None
        if codec:
            self._quantize(drawn, codec, form, random)

    def _quantize(
        self, drawn: Array, codec: WeightFormat, form: Precision, random: np.random.Generator
    ) -> None:
        blocks = elements.in_blocks(drawn, codec.block_columns)
        peaks = np.abs(blocks).reshape(-1, self._step, *blocks.shape[1:]).max(axis=(1, 3))
        steps = peaks / np.float32(elements.top(codec.element))
        if codec.tensor_scale:
            self.tensor_scale = float(steps.max() / np.float32(elements.top(form.scale_type)))
        self.scales = elements.stored_scales(steps / (self.tensor_scale or 1), form.scale_type)
        steps = codec.spread(elements.scale_values(self.scales), drawn.shape) * (self.tensor_scale or 1)
        self.stored = codec.encode(elements.nearest(drawn / steps, codec.element))
        if form.zeros:
            self.zeros = (elements.middle(codec.element) + random.integers(-1, 2, peaks.shape)).astype(
                np.uint8
            )
        zeros = None if self.zeros is None else self.zeros[np.newaxis]
        matrices = QuantizedMatrices(codec, self.stored[np.newaxis], self.scales[np.newaxis], zeros)
        self._exact = matrices.weights(0) * (self.tensor_scale or 1)

    def times(self, vector: Array, expert: int) -> Array:
        """In float64, from the weights as they are stored."""
        return np.asarray((self._exact @ vector)[self._rows_of(expert, len(self._exact))])

    def each(self, rows: Array, *, interleave: bool = False) -> Iterator[Array]:
        """Each expert's part of an array that has a row for each row, or for each block of rows."""
        for expert in range(self._experts):
            own = self._rows_of(expert, len(rows))
            yield rows[own.reshape(2, -1).T.reshape(-1) if interleave else own]

    def stacked(self, rows: Array) -> Array:
        own = np.stack([self._rows_of(expert, len(rows)) for expert in range(self._experts)])
        return np.asarray(rows[own])

    def _rows_of(self, expert: int, period: int) -> Array:
        in_each = len(self.stored) // period
        return (expert * self._step // in_each + np.arange(self._width // in_each)) % period


class Layer:
    """Top-k of a softmax, renormalised, and SwiGLU experts."""

    def __init__(self, shape: Shape, form: Precision) -> None:
        random = np.random.default_rng(0)
        self.shape, self.format = shape, form
        self.first = Projection(2 * shape.inner, shape.hidden, shape.experts, form, random)
        self.second = Projection(shape.hidden, shape.inner, shape.experts, form, random)

    def draw(self, tokens: int, random: np.random.Generator, *, skewed: bool = False) -> tuple[Array, Array]:
        """Tokens and logits. Skewed routing follows Zipf's law, with other favourites at each call."""
        x = random.standard_normal((tokens, self.shape.hidden), np.float32)
        logits = random.gumbel(size=(tokens, self.shape.experts))
        if skewed:
            logits -= np.log(1 + random.permutation(self.shape.experts))
        return x, logits.astype(np.float32)

    def chosen(self, logits: Array) -> Array:
        return np.argsort(-logits, axis=1)[:, : self.shape.slots]

    def true_result(self, x: Array, logits: Array) -> Array:
        """In float64, from the weights as they are stored."""
        result = np.zeros(x.shape)
        for token, experts in enumerate(self.chosen(logits)):
            shares = np.exp(logits[token, experts].astype(np.float64))
            for expert, share in zip(experts, shares / shares.sum(), strict=True):
                gate, up = np.split(self.first.times(x[token], expert), 2)
                h = gate / (1 + np.exp(-gate)) * up
                result[token] += share * self.second.times(h, expert)
        return result
