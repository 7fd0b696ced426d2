"""Loading a model from a checkpoint, and refusing early what cannot be exported."""

import re
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import meta_device_safe_creation_ops, no_tie_weights

from moespec.checkpoint_formats import CONFIG_KEYS
from moespec.documents import MAX_TYPED_BYTES, read_json
from moespec.generation.settings import parse_settings
from moespec.runtime.folder import SETTINGS_FILE
from .accounting import extras_among
from .errors import ExportError, first_line, while_loading
from .experts import expert_modules
from .fetching import BeforeDownload, fetch_tensors, find, read_for_transformers
from .meter import Progress
from .parameters import Weighted, bind
from .positions import refuse_vast_positions
from .quantized import Quantization, as_matrices, read_quantization

# transformers builds something for each of these as it reads a configuration, before any weight is looked at.
_COUNT_LIMITS = {re.compile(r"(n|num)_(\w+_)?layers?|depth"): 1024, re.compile("num_labels"): 100_000}
# Experts outside the common interface are modules each, and are refused only once the model is built.
_MAX_MODULES = 100_000
# Their tokenizers need their own code, but their models' code has no common experts interface. So each is
# always built as this type of transformers'.
_BUILT_IN = {"kimi_k2": "deepseek_v3", "kimi_k25": "kimi_k25", "kimi_linear": "kimi_linear"}


def load_outline(source: str, trust_remote_code: bool) -> PreTrainedModel:
    """The model without weights. Whatever its configuration can tell is told before any are fetched."""
    with while_loading(source):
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
    with while_loading(source):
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
    with while_loading(source):
        stored = fetch_tensors(source, getattr(outline.config, "transformers_weights", None), before, tell)
        if quantization is None:
            return bind(outline, stored, source, notes)
        tensors = as_matrices(stored, quantization, extras_among(stored), notes)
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
    loader, modules = _model_class(config), count(1)

    def count_module(*_: object) -> None:
        if next(modules) > _MAX_MODULES:
            raise ExportError(
                f"config.json makes a model with more modules than the limit of {_MAX_MODULES:,}"
            )

    # config.json may ask for kernels that are not installed, or that transformers would fetch.
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with (
        torch.device("meta"),
        no_tie_weights(),
        meta_device_safe_creation_ops(),
        register_module_module_registration_hook(count_module),
    ):
        model: PreTrainedModel = (
            loader.from_config(config, trust_remote_code=trust_remote_code, **plain)
            if loader is AutoModelForCausalLM
            else loader._from_config(config, **plain)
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
    settings = read_json(path, limit=MAX_TYPED_BYTES)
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
    refuse_vast_positions(model)


def _read_config(source: str, trust_remote_code: bool) -> PreTrainedConfig:
    if Path(source).is_file():
        raise ExportError(f"{source} is a file; give the folder that holds config.json, or a model id")
    try:
        path = find(source, "config.json", offline=False)
    except OSError as error:
        raise ExportError(
            f"{source} is neither a folder nor a model that can be fetched: {first_line(error)}"
        ) from error
    if path is None:
        raise ExportError(f"{source} has no config.json, so it is not a transformers checkpoint")
    _refuse_vast_counts(read_for_transformers(path), path)
    settings = PreTrainedConfig.get_config_dict(source)[0]
    config: PreTrainedConfig
    if built_in := _BUILT_IN.get(str(settings.get("model_type"))):
        settings.pop("auto_map", None)
        config = transformers.CONFIG_MAPPING[built_in].from_dict(settings | {"model_type": built_in})
    else:
        config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    return config


def _refuse_vast_counts(settings: dict[str, Any], path: Path) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            _refuse_vast_counts(value, path)
        for pattern, limit in _COUNT_LIMITS.items():
            if isinstance(value, int) and value > limit and pattern.fullmatch(key):
                raise ExportError(f"{key} is {value:,} in {path}, more than the limit of {limit:,}")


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
