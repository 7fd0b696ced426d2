"""The layer that is timed: its sizes, its weights in each format, its inputs and its true result."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moespec.spec.tensors import Array, dtype_of
from moespec.spec.weight_formats import QuantizedMatrices, weight_format


class Shape(NamedTuple):
    hidden: int
    inner: int
    experts: int
    slots: int


SHAPES = {
    "tiny": Shape(128, 128, 8, 2),
    "granite": Shape(1024, 512, 32, 8),
    "qwen3-30b": Shape(2048, 768, 128, 8),
}


@dataclass(frozen=True)
class Precision:
    """A weight format, and the arithmetic that goes with it."""

    peers: tuple[str, ...]
    """Those that are as accurate as we are in this format."""
    dtype: str = "float32"
    bits: int = 0
    block: int = 0
    int8_activations: bool = False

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
        return self.bits / 8 + (4 / self.block if self.block else 0)


FORMATS = {
    "float32": Precision(("ort-moe", "torch-loop", "torch-grouped", "unrolled-export")),
    "bfloat16": Precision(("torch-loop", "torch-grouped"), "bfloat16"),
    "int8": Precision(("ort-qmoe",), bits=8, block=128, int8_activations=True),
    "int4": Precision(("ort-qmoe",), bits=4, block=128, int8_activations=True),
    "float16": Precision(("ort-moe",), "float16"),
    "int8-block32": Precision(("ort-qmoe",), bits=8, block=32, int8_activations=True),
    "int4-block32": Precision(("ort-qmoe",), bits=4, block=32, int8_activations=True),
    # With blocks, QMoE quantises the activations of 8-bit weights whatever it is asked.
    "int8-float": Precision(("ort-qmoe",), bits=8),
    "int4-float": Precision(("ort-qmoe",), bits=4, block=128),
}


class Projection:
    """One matrix [N, K] an expert. They are windows on one random matrix, which is quick to draw.

    Every contender copies them apart, so no two experts share memory when they are timed.
    """

    def __init__(
        self, width: int, depth: int, experts: int, form: Precision, random: np.random.Generator
    ) -> None:
        self._width, self._experts = width, experts
        drawn = random.standard_normal((width + experts, depth), np.float32) * np.float32(depth**-0.5)
        self.stored: Array = drawn.astype(dtype_of(form.dtype))
        self.exact: Array = self.stored.astype(np.float64)
        self.scales: Array = np.empty(0, np.float32)
        if form.bits:
            blocks = drawn.reshape(len(drawn), -1, form.block or depth)
            self.scales = np.abs(blocks).max(axis=2) / np.float32(2 ** (form.bits - 1) - 1)
            codec = weight_format({"bits": form.bits, "block_size": form.block})
            self.stored = codec.encode(np.rint(blocks / self.scales[..., np.newaxis]).reshape(drawn.shape))
            self.exact = QuantizedMatrices(codec, self.stored[np.newaxis], self.scales[np.newaxis]).weights(0)

    def of_expert(self, rows: Array, expert: int) -> Array:
        return rows[expert : expert + self._width]

    def each(self, rows: Array, *, interleave: bool = False) -> Iterator[Array]:
        """Each expert's part of `stored` or `scales`, with gate and up rows alternating if asked."""
        order = np.arange(self._width).reshape(2, -1).T.reshape(-1) if interleave else slice(None)
        return (self.of_expert(rows, expert)[order] for expert in range(self._experts))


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
                gate, up = np.split(self.first.of_expert(self.first.exact, expert) @ x[token], 2)
                h = gate / (1 + np.exp(-gate)) * up
                result[token] += share * (self.second.of_expert(self.second.exact, expert) @ h)
        return result
