"""The tensors of a sweep. The weights are drawn once, and every call takes its tokens from a small pool."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moespec.conformance.cases import digest
from moespec.conformance.cases.quantized_data import calibrated_scales, layer_of
from moespec.conformance.cases.random import Random
from moespec.conformance.cases.routing import routing_weights
from moespec.conformance.cases.values import biases, matrices
from moespec.spec.tensors import Array, Tensors, dtype_of
from .layer import Layer

ROUTINGS = ("even", "skewed")
_POOL_SIZES = (128, 2048)
_TOKENS_AN_EXPERT = 8
_LOUDEST = 8.0
# What a calibration would find for x and for h.
_PEAKS = {"a1": 5.0, "a2": 10.0}


@dataclass(frozen=True)
class Weights:
    layer: Layer
    seed: int

    @cached_property
    def tensors(self) -> Tensors:
        """They are read-only, which also tells the runner that a worker may keep them."""
        layer = self.layer
        layer.require_memory(copies=1)
        tensors = {name: np.empty(shape, dtype_of(dtype)) for name, (dtype, shape) in layer.weights.items()}
        for position, expert in enumerate(layer.local):
            for name, values in self._expert(Random(self.seed, "weights", expert)).items():
                tensors[name][position] = values
        for name in sorted(tensors.keys() & _PEAKS):
            random = Random(self.seed, "calibration", name)
            tensors[name][:] = calibrated_scales(random, layer.settings, len(layer.local), _PEAKS[name])
        for array in tensors.values():
            array.flags.writeable = False
        return tensors

    @cached_property
    def digest(self) -> str:
        return digest(self.tensors)

    def _expert(self, random: Random) -> Tensors:
        layer, drawn = self.layer, {}
        for number, shape in layer.matrices.items():
            if layer.op == "Experts":
                drawn["w" + number] = matrices(random, "normal", shape, layer.dtype)
            else:
                stored = layer_of(layer.settings, number, (1, *shape))
                values = stored.real(random, "normal")
                values |= stored.encoded(values)
                drawn |= {
                    name: values[name].reshape(form[1:]) for name, (_, form) in stored.signature().items()
                }
            if layer.expert_biases:
                drawn["b" + number] = biases(random, "normal", shape[:1])
        return drawn


def pool_size(layer: Layer) -> int:
    """Enough for each expert to have several tokens, and one of its own among those that are `reached`."""
    least, most = _POOL_SIZES
    return min(max(least, 2 * len(layer.local), _TOKENS_AN_EXPERT * len(layer.local) // layer.k), most)


def reached(layer: Layer) -> int:
    """How many of a pool's tokens, from the first, are sure to have a slot on this shard."""
    return pool_size(layer) * 3 // 4


def pool_tokens(layer: Layer, routing: str, random: Random) -> Tensors:
    size = pool_size(layer)
    # Gates of this deviation often pass the clamp. Those of the other pool show the activation's bend.
    deviation = min(max(layer.experts.get("limit", 0) / 2, 1), _LOUDEST) if routing == "skewed" else 1
    return {
        "x": random.normal((size, layer.H), deviation, layer.dtype),
        "ids": _ids(layer, routing, random).astype(np.int32),
        "weights": routing_weights(random, "positive", (size, layer.k)).astype(np.float32),
    }


def router_inputs(layer: Layer, routing: str, tokens: int, random: Random) -> Tensors:
    sigmoid = (layer.router or {}).get("score", "softmax") != "softmax"
    logits = random.normal((tokens, layer.E), 1.5)
    if routing == "skewed":
        # Some experts are favoured, and a token's logits may all be low, as in trained sigmoid routers.
        logits += random.normal((layer.E,), 2) - random.uniform(0, 18, (tokens, 1)).astype(np.float32)
    bias = {"bias": random.normal((layer.E,), 0.2 if sigmoid else 1 / layer.E)} if layer.router_bias else {}
    return {"logits": logits.astype(dtype_of(layer.logits)), **bias}


def _ids(layer: Layer, routing: str, random: Random) -> Array:
    """A top-k of random scores, with the slots in any order."""
    size, local = pool_size(layer), np.array(random.shuffled(layer.local))
    scores, sure = random.uniform(0, 1, (size, layer.E)), np.arange(reached(layer))
    if routing == "even":
        scores[sure, np.resize(local, len(sure))] = 2
    else:
        # Popularity falls with the rank, so that many experts get nothing. The most popular are local.
        favourites = local[: max(layer.k // 2, 1)].tolist()
        ranking = favourites + random.shuffled([each for each in range(layer.E) if each not in favourites])
        scores[:, ranking] /= np.arange(1, layer.E + 1)
        scores[sure, favourites[0]] = 2
    best = np.argsort(-scores, axis=1, kind="stable")[:, : layer.k]
    return np.take_along_axis(best, random.permutations(best.shape), axis=1)
