"""One runtime with one model, in a process of its own, which whole_model.py drives by lines of JSON.

Another release's Python runs this file too, so it uses nothing of moespec but `TextModel`.
"""

import ctypes
import json
import os
import sys
import time
from abc import ABC, abstractmethod
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Ids = list[int]
Logits = npt.NDArray[np.float32]
SEED = 128
"""Where a runtime's cache can only be copied, this many tokens are read and then repeated."""


class Runtime(ABC):
    """Making one imports its packages, which do not count as the model's memory."""

    @abstractmethod
    def load(self, model: str, threads: int) -> dict[str, Any]:
        """Returns what the report says of the runtime and the model."""

    @abstractmethod
    def start(self, positions: int) -> None:
        """Begins an empty sequence, which will have at most `positions`."""

    @abstractmethod
    def start_at(self, depth: int, positions: int, seed: Ids) -> int:
        """Begins a sequence whose cache holds `depth` positions already, and returns the cache's bytes."""

    @abstractmethod
    def step(self, ids: Ids, keep: int = 1) -> Logits:
        """Returns the logits of the last `keep` tokens."""

    def rate(self, pieces: list[Ids]) -> float:
        start = time.perf_counter()
        for ids in pieces:
            self.step(ids)
        return sum(map(len, pieces)) / (time.perf_counter() - start)

    def loss(self, pieces: list[Ids], following: Ids) -> float:
        """The mean negative log-likelihood of the token that follows each of `pieces`' tokens."""
        losses: list[float] = []
        for ids in pieces:
            for row in self.step(ids, len(ids)):
                shifted = row - row.max()
                losses.append(float(np.log(np.exp(shifted).sum()) - shifted[following[len(losses)]]))
        return sum(losses) / len(losses)


class Export(Runtime):
    def __init__(self, kernels: bool) -> None:
        from moespec.generation import TextModel

        self._open, self._kernels = TextModel, kernels

    def load(self, model: str, threads: int) -> dict[str, Any]:
        self._model = self._open(model, threads=threads, kernels=self._kernels)
        return {
            "version": f"moespec {version('moespec')}, onnxruntime {version('onnxruntime')}",
            "weight_bytes": sum(path.stat().st_size for path in Path(model).glob("model.onnx*")),
        }

    def start(self, positions: int) -> None:
        self._decoder: Any = self._model.decoder()

    def start_at(self, depth: int, positions: int, seed: Ids) -> int:
        self.start(positions)
        decoder = self._decoder
        if hasattr(decoder, "skip"):
            decoder.skip(depth)
            return int(decoder.cache_bytes)
        # Release 0.1.0. Pages that were never written are all one page, which would stay in the CPU's cache.
        decoder._reserve(depth)
        for buffer in decoder._buffers.values():
            buffer[:, :, :depth] = 0.01
        decoder._ids = decoder._mask = np.ones((1, depth), np.int64)
        return sum(buffer.nbytes for buffer in decoder._buffers.values())

    def step(self, ids: Ids, keep: int = 1) -> Logits:
        logits: Logits = self._decoder.step([ids], keep=keep)[0]
        return logits


class Transformers(Runtime):
    def __init__(self) -> None:
        import torch
        import transformers

        self._torch, self._transformers = torch, transformers

    def load(self, model: str, threads: int) -> dict[str, Any]:
        self._torch.set_num_threads(threads)
        self._torch.set_grad_enabled(False)
        self._transformers.logging.disable_progress_bar()
        models = self._transformers.AutoModelForCausalLM
        self._model = models.from_pretrained(model, dtype=self._torch.bfloat16)
        return {
            "version": f"transformers {version('transformers')}, torch {version('torch')}",
            "weight_bytes": sum(each.nbytes for each in self._model.parameters()),
        }

    def start(self, positions: int) -> None:
        self._cache: Any = self._transformers.DynamicCache(config=self._model.config)

    def start_at(self, depth: int, positions: int, seed: Ids) -> int:
        self.start(positions)
        self.step(seed)
        for layer in self._cache.layers:
            layer.keys, layer.values = (
                each.repeat(1, 1, depth // SEED, 1) for each in (layer.keys, layer.values)
            )
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self._cache.layers)

    def step(self, ids: Ids, keep: int = 1) -> Logits:
        output = self._model(self._torch.tensor([ids]), cache=self._cache, logits_to_keep=keep)
        logits: Logits = output.logits[0].float().numpy()
        return logits


class LlamaCpp(Runtime):
    """Through a build of llama_shim.cc."""

    def __init__(self, shim: str) -> None:
        self._shim = ctypes.CDLL(shim)
        self._shim.shim_start.restype = ctypes.c_bool
        self._shim.shim_step.restype = ctypes.POINTER(ctypes.c_float)
        self._shim.shim_repeat.restype = ctypes.c_int64

    def load(self, model: str, threads: int) -> dict[str, Any]:
        self._threads, self._vocabulary = threads, self._call("load", os.fsencode(model))
        return {"weight_bytes": Path(model).stat().st_size}

    def start(self, positions: int) -> None:
        self._call("start", self._threads, positions, False)

    def start_at(self, depth: int, positions: int, seed: Ids) -> int:
        self._call("start", self._threads, positions, True)
        self.step(seed)
        return int(self._call("repeat", depth // SEED))

    def step(self, ids: Ids, keep: int = 1) -> Logits:
        logits = self._call("step", (ctypes.c_int32 * len(ids))(*ids), len(ids), keep)
        return np.ctypeslib.as_array(logits, (keep, self._vocabulary))

    def _call(self, name: str, *arguments: object) -> Any:
        if not (result := getattr(self._shim, f"shim_{name}")(*arguments)):
            sys.exit(f"shim_{name} failed")
        return result


def main() -> None:
    kind, *settings = sys.argv[1:]
    # What the runtimes print must not mix with the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    runtime: Runtime
    if kind == "shim":
        runtime = LlamaCpp(*settings)
    else:
        runtime = Transformers() if kind == "transformers" else Export(kernels=kind == "moespec")
    print(json.dumps("ready"), file=answers, flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        result = getattr(runtime, method)(*arguments)
        print(json.dumps(None if method == "step" else result), file=answers, flush=True)


if __name__ == "__main__":
    main()
