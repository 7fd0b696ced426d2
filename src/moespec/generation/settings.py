"""How a model asks to be decoded: its `generation_config.json`, read as transformers reads it."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from moespec.documents import MAX_TYPED_BYTES, read_json
from moespec.errors import FormatError, MoespecError
from moespec.runtime.folder import SETTINGS_FILE
from moespec.spec.tensors import Array
from moespec.text import shorten


@dataclass(frozen=True)
class Settings:
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    sampling_temperature: float = 1.0
    """For a greedy model that is told to sample."""
    unsupported: Sequence[str] = ()
    """The names of those that the file sets and that are not applied."""

    def adjust(self, logits: Array, sequence: list[int], generated: int, ends: Collection[int]) -> Array:
        """Penalise and rule out tokens. The last `generated` tokens of `sequence` follow its prompt."""
        logits = logits.copy()
        if self.repetition_penalty != 1:
            seen, penalty = logits[sequence], self.repetition_penalty
            logits[sequence] = np.where(seen < 0, seen * penalty, seen / penalty)

        banned = [*self.suppress_tokens, *(() if generated else self.begin_suppress_tokens)]
        if len(sequence) < self.min_length or generated < self.min_new_tokens:
            banned += ends
        for *start, last in self.bad_words_ids:
            if sequence[-len(start) :] == start if start else last not in ends:
                banned.append(last)
        if 0 < (size := self.no_repeat_ngram_size) <= len(sequence):
            runs = np.lib.stride_tricks.sliding_window_view(sequence, size)
            banned += runs[(runs[:, :-1] == runs[-1, 1:]).all(axis=1), -1].tolist()
        logits[[token for token in banned if 0 <= token < logits.size]] = -np.inf
        return logits


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= sys.float_info.max


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_tokens(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(token) is int for token in value)


Rule = tuple[str, Callable[[Any], bool]]
_COUNT: Rule = ("a whole number, 0 or more", _is_count)
_TOKENS: Rule = ("a list of token ids", _is_tokens)
_SHARE: Rule = ("from 0 to 1", lambda value: _is_number(value) and value <= 1)
_MASS: Rule = ("above 0 and at most 1", lambda value: _is_number(value) and 0 < value <= 1)
_RULES: dict[str, Rule] = {
    "do_sample": ("true or false", lambda value: isinstance(value, bool)),
    "eos_token_id": ("a token id or a list of them", lambda value: type(value) is int or _is_tokens(value)),
    "temperature": ("0 or more, and finite", _is_number),
    "top_k": _COUNT,
    "top_p": _MASS,
    "min_p": _SHARE,
    "typical_p": _MASS,
    "epsilon_cutoff": _SHARE,
    "eta_cutoff": _SHARE,
    "repetition_penalty": ("above 0, and finite", lambda value: _is_number(value) and value > 0),
    "no_repeat_ngram_size": _COUNT,
    "min_length": _COUNT,
    "min_new_tokens": _COUNT,
    "suppress_tokens": _TOKENS,
    "begin_suppress_tokens": _TOKENS,
    "bad_words_ids": (
        "a list of lists of token ids",
        lambda value: isinstance(value, list) and all(word and _is_tokens(word) for word in value),
    ),
}
# Each with the value at which it does nothing.
_UNSUPPORTED = {
    "num_beams": 1, "guidance_scale": 1, "encoder_repetition_penalty": 1, "penalty_alpha": 0,
    "constraints": None, "dola_layers": None, "exponential_decay_length_penalty": None, "top_h": None,
    "force_words_ids": None, "forced_bos_token_id": None, "forced_eos_token_id": None,
    "sequence_bias": None, "stop_strings": None, "watermarking_config": None,
}  # fmt: skip
# What transformers takes when a model samples and says no more.
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}


def check_settings(**given: Any) -> None:
    for name, value in given.items():
        wanted, holds = _RULES[name]
        if not holds(value.item() if isinstance(value, np.generic) else value):
            raise MoespecError(f"{name} must be {wanted}; got {shorten(repr(value), 100)}")


def parse_settings(document: Mapping[str, Any], source: object) -> Settings:
    given = {name: document[name] for name in _RULES if document.get(name) is not None}
    if given.get("top_k") == -1:  # vLLM's word for all, which some models publish
        given["top_k"] = 0
    if given.get("top_p") == 0:  # transformers then keeps the likeliest token
        given |= {"top_k": 1, "top_p": 1.0}
    for name, value in given.items():
        if _RULES[name] is _COUNT and isinstance(value, float) and value.is_integer():
            given[name] = int(value)
    try:
        check_settings(**given)
    except MoespecError as error:
        raise FormatError(f"{source}: {error}") from None
    given.pop("eos_token_id", None)
    given["sampling_temperature"] = given.get("temperature") or 1.0
    given = _SAMPLING_DEFAULTS | given if given.pop("do_sample", False) else given | {"temperature": 0.0}
    unsupported = [name for name, idle in _UNSUPPORTED.items() if document.get(name) not in (None, idle)]
    return Settings(**given, unsupported=unsupported)


def read_settings(folder: Path) -> Settings:
    path = folder / SETTINGS_FILE
    return parse_settings(read_json(path, limit=MAX_TYPED_BYTES), path) if path.exists() else Settings()
