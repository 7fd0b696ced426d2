"""Getting a model and its tokenizer, and refusing early what cannot be exported."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from .errors import ExportError, first_line
from .experts import expert_modules


@contextmanager
def quiet() -> Iterator[None]:
    """The libraries talk about their own internals, and print whole graphs when they fail."""
    disabled, bars = logging.root.manager.disable, transformers.logging.is_progress_bar_enabled()
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
        if bars:
            transformers.logging.enable_progress_bar()


def load_model(source: str, trust_remote_code: bool) -> PreTrainedModel:
    """Whatever the configuration alone can tell is told before any weights are fetched."""
    with _explained(source):
        config = _load_config(source, trust_remote_code)
        _refuse_quantised(config)
        loader = _model_class(config)
        with torch.device("meta"):
            if loader is AutoModelForCausalLM:
                outline = loader.from_config(config, trust_remote_code=trust_remote_code)
            else:
                outline = loader(config)
        expert_modules(outline)
        model, report = loader.from_pretrained(
            source, dtype="auto", trust_remote_code=trust_remote_code, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise ExportError(
            f"the checkpoint {source} lacks {len(missing)} of its weights, such as {missing[0]}"
        )
    assert isinstance(model, PreTrainedModel)
    return model


def refuse_unfit(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise ExportError(f"expected a transformers model, a model id or a folder; got {name}")
    _refuse_quantised(model.config)
    expert_modules(model)
    if model.config.is_encoder_decoder or not model.can_generate():
        raise ExportError(f"{name} is not a causal language model; load it with AutoModelForCausalLM")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ExportError(f"some weights of {name} are not in memory; load it without offloading")


def find_tokenizer(source: str, trust_remote_code: bool, offline: bool) -> Any:
    """The tokenizer saved with a model, or None if there is none that loads."""
    if not source:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source, trust_remote_code=trust_remote_code, local_files_only=offline
        )
    except Exception:  # each tokenizer class has its own way to miss a file
        return None
    # Given no files, transformers makes a tokenizer of the special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1 else None


def _load_config(source: str, trust_remote_code: bool) -> PreTrainedConfig:
    path = Path(source)
    if path.is_file():
        raise ExportError(f"{source} is a file; give the folder that holds config.json, or a model id")
    if path.is_dir() and not (path / "config.json").is_file():
        raise ExportError(f"{source} has no config.json, so it is not a transformers checkpoint")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except OSError as error:
        if path.is_dir():
            raise
        raise ExportError(
            f"{source} is neither a folder nor a model that can be fetched: {first_line(error)}"
        ) from error
    return config


def _model_class(config: PreTrainedConfig) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", {}
    ):
        return AutoModelForCausalLM
    for name in config.architectures or ():
        if name.endswith(("ForCausalLM", "ForConditionalGeneration")) and hasattr(transformers, name):
            return getattr(transformers, name)
    raise ExportError(f"a model of type {config.model_type!r} is not a causal language model")


def _refuse_quantised(config: PreTrainedConfig) -> None:
    for holder in (config, config.get_text_config()):
        if settings := getattr(holder, "quantization_config", None):
            method = settings.get("quant_method") if isinstance(settings, dict) else settings.quant_method
            raise ExportError(
                f"the checkpoint is already quantised ({getattr(method, 'value', method)}); "
                "export one with float32, bfloat16 or float16 weights"
            )


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except Exception as error:  # a checkpoint can be damaged in ways that each library names differently
        if "trust_remote_code" in str(error):
            raise ExportError(
                f"{source} needs code of its own; read that code, then pass --trust-remote-code to run it"
            ) from error
        raise ExportError(f"cannot load {source}: {first_line(error)}") from error
