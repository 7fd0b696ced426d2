"""Getting a model and its tokenizer, and refusing early what cannot be exported."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import meta_device_safe_creation_ops, no_tie_weights

from moespec.checkpoint_formats import CONFIG_KEYS
from moespec.documents import parse_json, read_json
from moespec.errors import MoespecError
from moespec.generation.settings import parse_settings
from moespec.runtime.folder import SETTINGS_FILE
from .accounting import extras_among
from .errors import ExportError, first_line
from .experts import expert_modules
from .fetching import BeforeDownload, fetch_tensors, find
from .meter import Progress
from .parameters import Weighted, bind
from .quantized import Quantization, logical, read_quantization

# A checkpoint with any of these has a tokenizer.
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "tekken.json",
    "tokenizer.model",
    "tiktoken.model",
)
_WITHOUT_TOKENIZER = "--no-tokenizer (tokenizer=False) exports without it"
# A model is built before its weights are looked at, and each layer takes time and memory.
_MAX_LAYERS = 1024
# Their tokenizers need their own code, but their models' code has no common experts interface. So each is
# always built as this type of transformers'.
_BUILT_IN = {"kimi_k2": "deepseek_v3", "kimi_k25": "kimi_k25", "kimi_linear": "kimi_linear"}
_LAYER_COUNT = re.compile(r"(n|num)_(\w+_)?layers?|depth")


def load_outline(source: str, trust_remote_code: bool) -> PreTrainedModel:
    """The model without weights. Whatever its configuration can tell is told before any are fetched."""
    with _explained(source):
        config = _read_config(source, trust_remote_code)
        # The model is built as if it were in floats, and the export's config.json says nothing else.
        _forget_quantization(config)
        if find(source, "adapter_config.json", offline=False):
            raise ExportError(f"{source} has an adapter; merge it into the model, and save that")
        outline = _build(config, trust_remote_code)
        _refuse_other_kinds(outline)
        outline.generation_config = _generation_config(source)
    return outline


def load_quantization(source: str) -> Quantization | None:
    with _explained(source):
        config = PreTrainedConfig.get_config_dict(source)[0]
        return read_quantization(source, config, lambda name: find(source, name, offline=False))


def load_weights(
    source: str,
    outline: PreTrainedModel,
    quantization: Quantization | None,
    before: BeforeDownload,
    notes: list[str],
    tell: Progress,
) -> Weighted:
    """No matrix is read."""
    with _explained(source):
        stored = fetch_tensors(source, getattr(outline.config, "transformers_weights", None), before, tell)
        if quantization is None:
            return bind(outline, stored, source, notes)
        tensors = logical(stored, quantization, extras_among(stored), notes)
        weighted = bind(outline, tensors, source, notes)
    # A copy in floats may still have the config of its original.
    has_codes = any(stored.get(name) is not tensor for name, tensor in tensors.items())
    return replace(weighted, quantized_by=quantization.method) if has_codes else weighted


def _forget_quantization(config: PreTrainedConfig) -> None:
    for key in CONFIG_KEYS:
        vars(config).pop(key, None)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            _forget_quantization(part)


def _build(config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    loader = _model_class(config)
    with torch.device("meta"), no_tie_weights(), meta_device_safe_creation_ops():
        model: PreTrainedModel = (
            loader.from_config(config, trust_remote_code=trust_remote_code)
            if loader is AutoModelForCausalLM
            else loader._from_config(config)
        )
    return model


def _generation_config(source: str) -> GenerationConfig:
    if (settings := read_generation_settings(source, offline=False)) is not None:
        return GenerationConfig.from_dict(settings)
    # Older checkpoints keep these settings in config.json.
    return GenerationConfig.from_pretrained(source, config_file_name="config.json", _from_model_config=True)


def read_generation_settings(source: str, offline: bool) -> dict[str, Any] | None:
    """transformers takes a file that it cannot read for one that is not there, and loses the end tokens."""
    if (path := find(source, SETTINGS_FILE, offline)) is None:
        return None
    settings = parse_json(path.read_bytes(), path, None)
    parse_settings(settings, path)
    return settings


def refuse_unfit(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise ExportError(f"expected a transformers model, a model id or a folder; got {name}")
    _refuse_quantised(model.config)
    _refuse_other_kinds(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ExportError(f"some weights of {name} are not in memory; load it without offloading")


def _refuse_other_kinds(model: PreTrainedModel) -> None:
    expert_modules(model)
    if model.config.is_encoder_decoder or not model.can_generate():
        raise ExportError(
            f"{type(model).__name__} is not a causal language model; load it with AutoModelForCausalLM"
        )


def find_tokenizer(source: str, trust_remote_code: bool, offline: bool) -> Any:
    """The tokenizer saved with a model, or None if it has none. One that does not load is an error."""
    try:
        with _explained(f"the tokenizer of {source}"):
            if not any(find(source, name, offline) for name in _TOKENIZER_FILES):
                return None
            _refuse_unreadable_json(source, _TOKENIZER_FILES, offline)
            _refuse_unreadable_template(source, offline)
            tokenizer = _load_tokenizer(source, trust_remote_code, offline)
            # A multimodal model may keep its template where only its processor looks.
            if tokenizer.chat_template is None and (path := find(source, "chat_template.json", offline)):
                tokenizer.chat_template = read_json(path).get("chat_template")
        # Given no vocabulary, transformers makes a tokenizer of the special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ExportError(
                f"the tokenizer of {source} has settings but no vocabulary, such as tokenizer.json"
            )
    except MoespecError as error:
        raise ExportError(f"{error}; {_WITHOUT_TOKENIZER}") from error
    if isinstance(tokenizer.chat_template, str):
        # transformers would start every prompt with an editor's mark.
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
    return tokenizer


def _refuse_unreadable_template(source: str, offline: bool) -> None:
    if path := find(source, "chat_template.jinja", offline):
        try:
            path.read_text("utf-8")
        except UnicodeDecodeError:
            raise ExportError(f"{path} is not UTF-8") from None


def _load_tokenizer(source: str, trust_remote_code: bool, offline: bool) -> Any:
    try:
        return AutoTokenizer.from_pretrained(
            source, trust_remote_code=trust_remote_code, local_files_only=offline
        )
    except Exception as error:
        # For some models transformers passes over the tokenizer's own code, and fails at something else.
        settings = find(source, "tokenizer_config.json", offline)
        if not trust_remote_code and settings and read_json(settings).get("auto_map"):
            raise _needs_trust(f"the tokenizer of {source}") from error
        raise


def _needs_trust(what: str) -> ExportError:
    return ExportError(
        f"{what} needs code of its own; read that code, then pass --trust-remote-code to run it"
    )


def _refuse_unreadable_json(source: str, names: Iterable[str], offline: bool) -> None:
    """transformers' own errors name no file, or no place in it."""
    for name in names:
        if name.endswith(".json") and (path := find(source, name, offline)):
            parse_json(data := path.read_bytes(), path, None)
            if json.detect_encoding(data) != "utf-8":
                raise ExportError(
                    f"{path} has a byte order mark or is UTF-16, and transformers reads neither; "
                    "save it as plain UTF-8"
                )


def _read_config(source: str, trust_remote_code: bool) -> PreTrainedConfig:
    path = Path(source)
    if path.is_file():
        raise ExportError(f"{source} is a file; give the folder that holds config.json, or a model id")
    if path.is_dir() and not (path / "config.json").is_file():
        raise ExportError(f"{source} has no config.json, so it is not a transformers checkpoint")
    if path.is_dir():
        _refuse_unreadable_json(source, ["config.json"], offline=True)
    try:
        settings = PreTrainedConfig.get_config_dict(source)[0]
        _refuse_too_deep(settings, source)
        config: PreTrainedConfig
        if built_in := _BUILT_IN.get(str(settings.get("model_type"))):
            settings.pop("auto_map", None)
            config = transformers.CONFIG_MAPPING[built_in].from_dict(settings | {"model_type": built_in})
        else:
            config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except OSError as error:
        if path.is_dir():
            raise
        raise ExportError(
            f"{source} is neither a folder nor a model that can be fetched: {first_line(error)}"
        ) from error
    return config


def _refuse_too_deep(settings: dict[str, Any], source: str) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            _refuse_too_deep(value, source)
        elif _LAYER_COUNT.fullmatch(key) and isinstance(value, int) and value > _MAX_LAYERS:
            raise ExportError(
                f"{key} is {value:,} in the config.json of {source}, more than the limit of {_MAX_LAYERS:,}"
            )


def _model_class(config: PreTrainedConfig) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", {}
    ):
        return AutoModelForCausalLM
    for name in config.architectures or ():
        if name.endswith(("ForCausalLM", "ForConditionalGeneration")) and hasattr(transformers, name):
            return getattr(transformers, name)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    raise ExportError(f"a model of type {config.model_type!r} is not a causal language model")


def _refuse_quantised(config: PreTrainedConfig) -> None:
    for holder in (config, config.get_text_config()):
        if settings := getattr(holder, "quantization_config", None):
            method = settings.get("quant_method") if isinstance(settings, dict) else settings.quant_method
            raise ExportError(
                f"the model was loaded quantised ({getattr(method, 'value', method)}); "
                "pass its folder or its id instead, so that its codes are read as they are stored"
            )


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except MoespecError:
        raise
    except Exception as error:  # a checkpoint can be damaged in ways that each library names differently
        if "trust_remote_code" in str(error):
            raise _needs_trust(source) from error
        raise ExportError(f"cannot load {source}: {first_line(error)}") from error
