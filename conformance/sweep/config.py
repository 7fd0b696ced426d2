"""Reading a model's MoE layer from its config. No weight is read, and no code of the model's runs."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moespec.checkpoint_formats import quantization_settings
from moespec.documents import read_json
from moespec.errors import MoespecError
from moespec.spec.registry import operator
from moespec.spec.tensors import largest
from moespec.text import shorten
from .families import ACTIVATIONS, FAMILIES, Family, Key
from .formats import Format, expert_format
from .layer import ROUTER, Layer

_CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MOE_KEY = re.compile("expert|moe")


def read_layer(
    source: str,
    *,
    dtype: str | None = None,
    quantization: str = "all",
    expert_shard: tuple[int, int] = (1, 1),
    tensor_parallel: int = 1,
) -> Layer:
    """``source`` is a folder, a config file or a hub id. ``dtype`` takes the place of the config's.

    ``quantization`` says how much of the checkpoint's is kept: all, weights or none.
    """
    name, path, beside = _locate(source)
    outer = read_json(path)
    try:
        text = outer.get("text_config") or {}
        config = outer | {key: value for key, value in text.items() if value is not None}
        found = _describe(config, _family(config), _format(config, beside).only(quantization), dtype)
    except MoespecError as error:
        raise _refusal(source, str(error)) from None
    except KeyError as error:
        raise _refusal(source, f"its description of the format lacks {error}") from None
    except (TypeError, AttributeError, ValueError, ArithmeticError, RecursionError) as error:
        raise _refusal(source, f"its config has a value of the wrong type or size ({error})") from None
    parts = {"expert_shard": [*expert_shard], "tensor_parallel": tensor_parallel}
    return Layer.from_json({"name": shorten(name, 200), **found, **parts})


def _refusal(source: str, why: str) -> MoespecError:
    return MoespecError(shorten(f"{source} cannot be tested: {why}"))


def _locate(source: str) -> tuple[str, Path, Callable[[str], Path | None]]:
    """The model's name, its config, and the way to its other files. A certificate names no whole path."""
    if os.path.exists(source):
        config = Path(source, _CONFIG) if os.path.isdir(source) else Path(source)
        if config.name != _CONFIG:
            return config.stem, config, lambda _: None
        return config.parent.resolve().name, config, lambda file: next(config.parent.glob(file), None)
    if not _HUB_ID.fullmatch(source) or source.endswith(".json"):
        raise MoespecError(f"{source!r} is neither a folder, a config file nor a hub id such as OWNER/NAME")
    if (fetched := _fetch(source, _CONFIG)) is None:
        raise MoespecError(f"{source} is no folder, and its {_CONFIG} could not be fetched from the hub")
    return source, fetched, partial(_fetch, source)


def _fetch(model: str, file: str) -> Path | None:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise MoespecError(
            f"{model} is no folder, and a hub id needs `pip install huggingface_hub`; or give its {_CONFIG}"
        ) from None
    try:
        return Path(hf_hub_download(model, file))
    except EntryNotFoundError:
        return None
    except Exception as error:  # The hub's client and its HTTP library have no common base.
        why = " ".join(str(error).split())
        raise MoespecError(
            shorten(f"{model} is no folder, and its {file} could not be fetched: {why}")
        ) from None


def _family(config: Mapping[str, Any]) -> Family:
    kind = config.get("model_type")
    if kind is None:
        raise MoespecError("its config has no model_type")
    if kind not in FAMILIES:
        if not _names_experts(config):
            raise MoespecError(f"it is a dense model: its config, of the type {kind!r}, names no experts")
        raise MoespecError(f"the family {kind!r} is not known. These are: {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    if (experts := _value(config, Key(family.E.names, 0))) in (0, 1):
        raise MoespecError(
            f"it is a dense model: its config gives {experts} for {' or '.join(family.E.names)}"
        )
    for key, values in family.assumes.items():
        if config.get(key) not in (None, *values):
            raise MoespecError(f"its {key} is {config[key]!r}, and {kind} is known only with {values[0]!r}")
    return family


def _names_experts(config: Mapping[str, Any]) -> bool:
    return any(
        _names_experts(value) if isinstance(value, dict) else value and _MOE_KEY.search(key)
        for key, value in config.items()
    )


def _format(config: Mapping[str, Any], beside: Callable[[str], Path | None]) -> Format:
    settings = quantization_settings(config, beside)
    return Format() if settings is None else expert_format(settings)


def _describe(config: Mapping[str, Any], family: Family, form: Format, dtype: str | None) -> dict[str, Any]:
    dtype = dtype or config.get("dtype") or config.get("torch_dtype") or family.dtype
    if dtype is None:
        raise MoespecError("its config names no dtype; add --dtype")
    experts = _attrs(config, "Experts", family.experts)
    if (activation := experts.get("activation", "silu")) not in ACTIVATIONS:
        raise MoespecError(f"no operator has its activation {activation!r}")
    router = None if family.router is None else _attrs(config, ROUTER, family.router)
    if router:
        key, value = family.grouped_if or ("", None)
        # To keep every group is to have none.
        if config.get(key) != value or router.get("num_groups") == router.get("top_groups"):
            router = {name: each for name, each in router.items() if "group" not in name}
        if not router.get("normalize"):
            router.pop("epsilon", None)
    return {
        "family": config["model_type"],
        "dtype": dtype,
        **{size: _value(config, getattr(family, size)) for size in "HIEk"},
        "experts": {
            **experts,
            "activation": ACTIVATIONS[activation],
            **form.weights,
            **form.activations,
        },
        "scales": form.scales or dtype,
        "zero_points": form.zero_points,
        "expert_biases": family.expert_biases,
        "router": router,
        "router_bias": _value(config, family.router_bias),
        "logits": "float32" if family.float32_logits else dtype,
        "untested_format": shorten(form.untested, 200),
    }


def _attrs(config: Mapping[str, Any], op: str, row: Mapping[str, Any]) -> dict[str, Any]:
    attrs = {name: _value(config, value) for name, value in row.items()}
    for name, value in attrs.items():
        if isinstance(value, bool):
            attrs[name] = int(value)
        elif operator(op).attributes[name].type == "number" and abs(value) <= largest(np.float32):
            attrs[name] = float(np.float32(value))
    return attrs


def _value(config: Mapping[str, Any], key: object) -> Any:
    if not isinstance(key, Key):
        return key
    value = next((config[name] for name in key.names if config.get(name) is not None), key.default)
    if value is None:
        raise MoespecError(f"its config lacks {' or '.join(key.names)}")
    if isinstance(value, list):
        if len(set(value)) != 1:
            raise MoespecError(
                f"its layers differ in {key.names[0]}; give a copy of the config with one value"
            )
        return value[0]
    return value
