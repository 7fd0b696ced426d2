"""From a checkpoint's ``quantization_config`` to the format of its experts, by ``quant_method``."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from moespec.errors import MoespecError
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs

Settings: TypeAlias = Mapping[str, Any]
Format: TypeAlias = Attrs | str
"""The attributes of QuantizedExperts, or the name of a format that no opset has yet."""

_ROUTED_EXPERTS = re.compile(r"(?<!shared_)expert")
_EXCLUSIONS = ("ignore", "modules_to_not_convert", "dynamic")


def expert_format(settings: Settings) -> Format:
    method = settings.get("quant_method")
    if method not in _METHODS:
        raise MoespecError(f"its quant_method is {method!r}; the known ones are {', '.join(_METHODS)}")
    found = _METHODS[method](settings)
    for key in () if isinstance(found, str) else _EXCLUSIONS:
        if any(map(_ROUTED_EXPERTS.search, settings.get(key) or ())):
            raise _ambiguous(f"names routed experts under '{key}'")
    return found


def _gptq(settings: Settings) -> Format:
    return _integers(settings["bits"], settings["group_size"], settings["sym"], settings["desc_act"])


def _compressed_tensors(settings: Settings) -> Format:
    groups = settings["config_groups"].values()
    named = [group for group in groups if any(map(_ROUTED_EXPERTS.search, group["targets"]))]
    schemes = [_scheme(group) for group in named or groups if named or "Linear" in group["targets"]]
    if not schemes or any(each != schemes[0] for each in schemes):
        raise _ambiguous("has no one group for the routed experts")
    return schemes[0]


def _scheme(group: Settings) -> Format:
    weights, inputs = group["weights"], group.get("input_activations")
    bits, strategy = weights["num_bits"], weights["strategy"]
    if weights["type"] != "int":
        return f"FP{bits}"
    if strategy not in ("channel", "group"):
        return f"int{bits} with a scale for each {strategy}"
    block = weights["group_size"] if strategy == "group" else 0
    found = _integers(
        bits, block, weights["symmetric"], weights.get("actorder") in ("group", "dynamic", True)
    )
    if not inputs or isinstance(found, str):
        return found
    # activation_bits permits a scale for no more inputs than share a scale of the weights.
    permitted = {"type": "int", "num_bits": 8, "symmetric": True, "dynamic": True, "strategy": "token"}
    if block or any(inputs.get(key) != value for key, value in permitted.items()):
        return f"int{bits} with a quantisation of activations that is not activation_bits=8"
    return {**found, "activation_bits": 8}


def _integers(bits: int, block: int, symmetric: bool, scattered: bool) -> Format:
    block, attributes = max(block, 0), operator("QuantizedExperts").attributes
    if not symmetric:
        return f"int{bits} with zero points"
    if scattered and block:
        return f"int{bits} with scattered groups"
    if bits not in attributes["bits"].schema["enum"] or block not in attributes["block_size"].schema["enum"]:
        return f"int{bits} in blocks of {block or 'a row'}"
    return {"bits": bits, "block_size": block}


def _ambiguous(why: str) -> MoespecError:
    return MoespecError(f"its quantization_config {why}, so their format is not certain; give a copy that is")


# When an opset gains a format, its row returns attributes in place of a name.
_METHODS: dict[str, Callable[[Settings], Format]] = {
    "awq": lambda settings: _integers(
        settings["bits"], settings["group_size"], not settings["zero_point"], scattered=False
    ),
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda _: "FP8",
    "fp8": lambda _: "FP8",
    "gptq": _gptq,
    "modelopt": lambda settings: f"{settings['quant_algo']} of ModelOpt",
    "mxfp4": lambda _: "MXFP4",
}
