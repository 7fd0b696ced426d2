"""From a checkpoint's ``quantization_config`` to the format of its experts, by ``quant_method``."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from moespec.errors import MoespecError
from moespec.spec.tensors import Attrs
from moespec.spec.weight_formats import FORMAT_ATTRS, weight_format

Settings: TypeAlias = Mapping[str, Any]
_ROUTED_EXPERTS = re.compile(r"(?<!shared_)expert")
_EXCLUSIONS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert", "dynamic")
_INTEGER_BLOCKS = (0, 32, 64, 128, 256)


@dataclass(frozen=True)
class Format:
    """``weights`` and ``activations`` are attributes of QuantizedExperts. Float weights have none."""

    weights: Attrs = field(default_factory=dict)
    activations: Attrs = field(default_factory=dict)
    scales: str | None = None
    """Their dtype, or None for the model's."""
    zero_points: bool = False
    untested: str = ""
    """What the checkpoint has beyond this."""

    def only(self, part: str) -> "Format":
        """``part`` is all, weights or none."""
        if part == "none" and self.weights:
            return Format(untested=f"{weight_format(self.weights).name} weights")
        if part == "weights" and self.activations:
            scheme = self.activations.get("activation_scheme", "int8")
            return replace(self, activations={}, untested=f"{scheme} activations")
        return self


def expert_format(settings: Settings) -> Format:
    method = settings.get("quant_method")
    if method not in _METHODS:
        raise MoespecError(f"its quant_method is {method!r}; the known ones are {', '.join(_METHODS)}")
    found = _METHODS[method](settings)
    for key in _EXCLUSIONS if found.weights else ():
        if any(map(_ROUTED_EXPERTS.search, settings.get(key) or ())):
            raise _ambiguous(f"names routed experts under '{key}'")
    return found


def _listed(name: str, scheme: str | None = None) -> Format:
    attrs = FORMAT_ATTRS[name]
    return Format(attrs, {"activation_scheme": scheme} if scheme else {}, weight_format(attrs).scales[0])


def _integers(bits: int, block: int, symmetric: bool, scattered: bool, scales: str | None) -> Format:
    block = max(block, 0)
    if scattered and block:
        return Format(untested=f"int{bits} weights with scattered groups")
    if bits not in (4, 8) or block not in _INTEGER_BLOCKS:
        return Format(untested=f"int{bits} weights in blocks of {block or 'a row'}")
    return Format({"bits": bits, "block_size": block}, scales=scales, zero_points=not symmetric)


def _fp8(settings: Settings) -> Format:
    block, stored = (
        settings.get("weight_block_size"),
        settings.get("expert_dtype") or settings.get("store_dtype"),
    )
    if block not in (None, [128, 128]) or stored not in (None, "fp8"):
        return Format(untested=f"{stored or 'FP8'} weights, with FP8 in blocks of {block}")
    if settings.get("activation_scheme") == "static":
        return _listed("fp8_block" if block else "fp8_tensor", "fp8_static")
    if block and settings.get("scale_fmt") == "ue8m0":
        return replace(_listed("fp8_block", "fp8_block_pow2"), scales="uint8")
    return _listed("fp8_block", "fp8_block") if block else _listed("fp8_tensor", "fp8_token")


_MODELOPT = {
    "FP8": _listed("fp8_tensor", "fp8_static"),
    "FP8_PER_CHANNEL_PER_TOKEN": _listed("fp8_row", "fp8_token"),
    "MXFP8": _listed("mxfp8", "mxfp8"),
    "NVFP4": _listed("nvfp4", "nvfp4"),
    "W4A16_NVFP4": _listed("nvfp4"),
}

# By compressed-tensors' type, num_bits, strategy, and group_size or block_structure.
_COMPRESSED_WEIGHTS = {
    "float 8 tensor": replace(_listed("fp8_tensor"), scales=None),
    "float 8 channel": replace(_listed("fp8_row"), scales=None),
    "float 8 block [128, 128]": replace(_listed("fp8_block"), scales=None),
    "float 8 group 32": _listed("mxfp8"),
    "float 4 group 32": _listed("mxfp4"),
    "float 4 tensor_group 16": _listed("nvfp4"),
}
# The same, with the value of `dynamic`.
_COMPRESSED_SCHEMES = {
    ("float 8 tensor", False): "fp8_static",
    ("float 8 token", True): "fp8_token",
    ("float 8 group 128", True): "fp8_block",
    ("float 8 group 32", True): "mxfp8",
    ("float 4 group 32", True): "mxfp4",
    ("float 4 tensor_group 16", "local"): "nvfp4",
}


def _compressed_tensors(settings: Settings) -> Format:
    groups = settings["config_groups"].values()
    named = [group for group in groups if any(map(_ROUTED_EXPERTS.search, group["targets"]))]
    found = [_compressed_group(group) for group in named or groups if named or "Linear" in group["targets"]]
    if not found or any(each != found[0] for each in found):
        raise _ambiguous("has no one group for the routed experts")
    return found[0]


def _compressed_group(group: Settings) -> Format:
    weights, inputs = group["weights"], group.get("input_activations")
    if weights["type"] == "int" and weights["strategy"] in ("channel", "group"):
        block = weights["group_size"] if weights["strategy"] == "group" else 0
        scattered = weights.get("actorder") in ("group", "dynamic", True)
        found = _integers(weights["num_bits"], block, weights["symmetric"], scattered, None)
    else:
        found = _COMPRESSED_WEIGHTS.get(
            _kind(weights), Format(untested=f"weights of the kind '{_kind(weights)}'")
        )
    if not inputs or not found.weights:
        return found
    kind = _kind(inputs), inputs.get("dynamic", False)
    if kind in _COMPRESSED_SCHEMES:
        return replace(found, activations={"activation_scheme": _COMPRESSED_SCHEMES[kind]})
    # activation_bits permits a scale for no more inputs than share a scale of the weights.
    if kind == ("int 8 token", True) and inputs["symmetric"] and not found.weights.get("block_size"):
        return replace(found, activations={"activation_bits": 8})
    return replace(found, untested=f"activations of the kind '{kind[0]}'")


def _kind(arguments: Settings) -> str:
    size = {"block": "block_structure", "group": "group_size", "tensor_group": "group_size"}.get(
        arguments["strategy"]
    )
    return " ".join(str(arguments[key]) for key in ("type", "num_bits", "strategy", size) if key)


def _ambiguous(why: str) -> MoespecError:
    return MoespecError(f"its quantization_config {why}, so their format is not certain; give a copy that is")


_METHODS: dict[str, Callable[[Settings], Format]] = {
    "awq": lambda s: _integers(s["bits"], s["group_size"], not s["zero_point"], False, "float16"),
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda _: _listed("fp8_row", "fp8_token"),
    "fp8": _fp8,
    "gptq": lambda s: _integers(s["bits"], s["group_size"], s["sym"], s["desc_act"], "float16"),
    "modelopt": lambda s: _MODELOPT.get(s["quant_algo"], Format(untested=f"{s['quant_algo']} weights")),
    "mxfp4": lambda _: _listed("mxfp4"),
}
