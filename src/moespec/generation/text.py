"""From a prompt to streamed text."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import onnxruntime

from moespec.errors import MoespecError
from moespec.runtime import session
from .decoder import Decoder
from .folder import DATA_FILE, MODEL_FILE, read_manifest
from .prompting import Vocabulary
from .sampling import Sampler

# Attention's scratch memory grows with the tokens fed at once, so a long prompt goes in pieces.
_PREFILL_TOKENS = 1024


@dataclass
class Generation:
    """One run, filled in as it goes."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    """Spent on every token but the first, which the prefill gives."""


class TextModel:
    """An exported folder, run with our kernels or, with `kernels=False`, by stock onnxruntime."""

    def __init__(
        self, folder: str | os.PathLike[str], *, threads: int | None = None, kernels: bool = True
    ) -> None:
        if threads is not None and threads < 1:
            raise MoespecError(f"threads must be at least 1, not {threads}")
        self._folder = Path(folder)
        self._threads, self._kernels = threads, kernels
        self.manifest = read_manifest(self._folder)
        for name in (MODEL_FILE, DATA_FILE):
            if not (self._folder / name).is_file():
                raise MoespecError(f"{self._folder} has lost its {name}")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._folder)

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        path = self._folder / MODEL_FILE
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # every error is also raised
        options.intra_op_num_threads = self._threads or 0
        try:
            if self._kernels:
                return session(path, options=options)
            return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except MoespecError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            message = f"onnxruntime cannot load {path}: {' '.join(str(error).split())}"
            if (tried := self.manifest.versions.get("onnxruntime")) != onnxruntime.__version__:
                message += f" (this is onnxruntime {onnxruntime.__version__}, and the export ran on {tried})"
            raise MoespecError(message) from None

    def decoder(self, batch: int = 1) -> Decoder:
        """A fresh cache for `batch` sequences."""
        return Decoder(self.session, self.manifest.in_place_states, batch)

    def tokens(self, run: Generation, max_new_tokens: int, sampler: Sampler | None = None) -> Iterator[int]:
        """Continue `run` until an end token (recorded, not yielded) or either limit on length."""
        sequence, limit = [*run.prompt, *run.tokens], self.manifest.max_positions
        if not sequence:
            raise MoespecError("the prompt is empty")
        if limit is not None:
            if len(run.prompt) > limit:
                raise MoespecError(f"the prompt has {len(run.prompt)} tokens, and the model takes {limit}")
            max_new_tokens = min(max_new_tokens, limit + 1 - len(sequence))
        choose, decoder = sampler or Sampler(), self.decoder()
        short = self.manifest.short_context
        for _ in range(max_new_tokens):
            start = time.perf_counter()
            if short is not None and decoder.length <= short < len(sequence):
                # The graph tells a long sequence by the positions of a step, so the first must be long too.
                decoder = self.decoder()
                logits = decoder.step([sequence[: short + 1]])
            for first in range(decoder.length, len(sequence), _PREFILL_TOKENS):
                logits = decoder.step([sequence[first : first + _PREFILL_TOKENS]])
            token = choose(logits[0, -1])
            if run.tokens:
                run.decode_seconds += time.perf_counter() - start
            else:
                run.prefill_seconds = time.perf_counter() - start
            run.tokens.append(token)
            sequence.append(token)
            if token in self.manifest.eos_token_ids:
                return
            yield token
