"""From a prompt to streamed text."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import onnxruntime
from onnx import ModelProto

from moespec.errors import MoespecError
from moespec.files import file_digest
from moespec.runtime.attention import CacheType, with_own_attention
from moespec.runtime.folder import MODEL_FILE, Manifest, read_manifest
from moespec.runtime.recurrence import with_own_recurrence
from moespec.runtime.sessions import session_of_checked
from moespec.runtime.sources import checked_source, rewritten_source
from moespec.spec.onnx.files import load_model
from moespec.spec.onnx.soundness import require_sound
from .decoder import Decoder
from .prompting import Vocabulary
from .sampling import Sampler
from .settings import Settings, check_settings, read_settings

StopReason = Literal["end_token", "max_new_tokens", "context_full"]

# The mask, and a ring that holds a window, grow with the tokens fed at once, so a long prompt goes in pieces.
_PREFILL_TOKENS = 1024


@dataclass
class Generation:
    """One run, filled in as it goes."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    """Spent on every token but the first, which the prefill gives."""
    cached: int = 0
    """Tokens of the prompt that were in the cache already."""
    stop_reason: StopReason | None = None


class TextModel:
    """An exported folder, run with our kernels or, with `kernels=False`, by stock onnxruntime.

    The kernels are the installed ones. A folder may come from anyone, so its own library is never loaded.
    `cache` is how they store keys and values: by default as int16 if the export rounds its activations.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        threads: int | None = None,
        kernels: bool = True,
        cache: CacheType | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise MoespecError(f"threads must be at least 1, not {threads}")
        if cache not in (None, *get_args(CacheType)):
            raise MoespecError(f"cache must be one of {', '.join(get_args(CacheType))}; got {cache!r}")
        if cache == "int16" and not kernels:
            raise MoespecError("an int16 cache needs our kernels")
        self._folder = Path(folder)
        self._threads, self._kernels = threads, kernels
        self.manifest = read_manifest(self._folder)
        # Format 1 does not say, and rounds them if it is quantised.
        rounds = self.manifest.activations == "int8" or (
            self.manifest.version == 1 and self.manifest.quantize
        )
        self._cache: CacheType = cache or ("int16" if rounds else "float32")
        if (graph := self._folder / MODEL_FILE).is_file():
            _require_undamaged(graph, self.manifest)
        checked_source(graph)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._folder, self.manifest.eos_token_ids)

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self._folder)

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        return self._new_session()

    def _new_session(self) -> onnxruntime.InferenceSession:
        path = self._folder / MODEL_FILE
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # every error is also raised
        options.intra_op_num_threads = self._threads or 0
        try:
            if self._kernels:
                return session_of_checked(rewritten_source(self._graph(), path, options), options)
            return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except MoespecError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            message = f"onnxruntime cannot load {path}: {' '.join(str(error).split())}"
            if (tried := self.manifest.versions.get("onnxruntime")) != onnxruntime.__version__:
                message += f" (this is onnxruntime {onnxruntime.__version__}, and the export ran on {tried})"
            raise MoespecError(message) from None

    def _graph(self) -> ModelProto:
        """What our kernels run, without its external data."""
        model = with_own_recurrence(load_model(self._folder / MODEL_FILE))
        return with_own_attention(model, self.manifest.in_place_states, self._cache)

    def decoder(self, batch: int = 1) -> Decoder:
        """A fresh cache for `batch` sequences."""
        states = self.manifest.in_place_states
        return Decoder(self.session, states, batch, manifest=self.manifest, piece=_PREFILL_TOKENS)

    def sampler(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Sampler:
        """One with the model's own settings, but for those that are given.

        `top_k` or `top_p` makes a greedy model sample, unless `temperature` is 0.
        """
        if temperature is None and (top_k is not None or top_p is not None):
            temperature = self.settings.sampling_temperature
        own = _overridden(self.settings, temperature=temperature, top_k=top_k, top_p=top_p)
        return Sampler(
            own.temperature,
            own.top_k,
            own.top_p,
            seed,
            min_p=own.min_p,
            typical_p=own.typical_p,
            epsilon_cutoff=own.epsilon_cutoff,
            eta_cutoff=own.eta_cutoff,
        )

    def tokens(
        self,
        run: Generation,
        max_new_tokens: int,
        sampler: Sampler | None = None,
        *,
        repetition_penalty: float | None = None,
        decoder: Decoder | None = None,
    ) -> Iterator[int]:
        """Continue `run` until an end token (recorded, not yielded) or either limit on length.

        The model's penalties and suppressed tokens apply under any sampler. A `decoder` from an earlier run
        saves reading again what the two sequences start with.
        """
        sequence = [*run.prompt, *run.tokens]
        limit, ends = self.manifest.max_positions, self.manifest.eos_token_ids
        if not sequence:
            raise MoespecError("the prompt is empty")
        if limit is not None and len(run.prompt) > limit:
            raise MoespecError(f"the prompt has {len(run.prompt)} tokens, and the model takes {limit}")
        settings = _overridden(self.settings, repetition_penalty=repetition_penalty)
        choose, decoder = sampler or self.sampler(), decoder or self.decoder()
        decoder.rewind_to(sequence)
        run.cached, run.stop_reason = min(decoder.length, len(run.prompt)), None
        for _ in range(max_new_tokens):
            if limit is not None and len(sequence) > limit:
                run.stop_reason = "context_full"
                return
            start = time.perf_counter()
            logits = decoder.step([sequence[decoder.length :]])[0, -1]
            token = choose(settings.adjust(logits, sequence, len(run.tokens), ends))
            if run.tokens:
                run.decode_seconds += time.perf_counter() - start
            else:
                run.prefill_seconds = time.perf_counter() - start
            run.tokens.append(token)
            sequence.append(token)
            if token in ends:
                run.stop_reason = "end_token"
                return
            yield token
        run.stop_reason = "max_new_tokens"


def _require_undamaged(graph: Path, manifest: Manifest) -> None:
    """The graph holds the small weights and the places of the large ones, so damage may give wrong text."""
    expected = manifest.digests.get(MODEL_FILE)
    if expected and (graph.stat().st_size != expected.size or file_digest(graph) != expected.sha256):
        raise MoespecError(f"{graph} is damaged or was edited; copy or export the folder again")
    require_sound(load_model(graph))


def _overridden(settings: Settings, **options: Any) -> Settings:
    given = {name: value for name, value in options.items() if value is not None}
    check_settings(**given)
    return replace(settings, **given)
