"""What a checkpoint's ``quantization_config`` says of its matrices, in the terms of spec/quantization.md."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from moespec.documents import read_json
from moespec.errors import MoespecError
from moespec.spec.tensors import Attrs
from moespec.spec.weight_formats import FORMAT_ATTRS, weight_format

Settings: TypeAlias = Mapping[str, Any]
INTEGER_BLOCKS = (32, 64, 128, 256)
"""The standard's values of `block_size` for int4 and int8, besides 0 for a whole row."""
EXCLUSIONS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")
"""The keys under which the methods list the layers that they left in floats."""
# Each may be tried for every layer.
_MAX_SCHEMES = 4096


class UnknownFormatError(MoespecError):
    """A known method, with weights of a kind that is not. The message is that kind."""


@dataclass(frozen=True)
class Scheme:
    """How some of a checkpoint's matrices are stored. The standard need not have a format for it."""

    weight_type: str
    bits: int
    block_rows: int = 1
    block_size: int = 0
    scales: str | None = None
    """Their usual dtype, or None for the model's."""
    zero_points: bool = False
    scattered: bool = False
    """A table assigns the inputs to the groups: act-order."""
    activations: str = ""
    """The name of an activation scheme, or a description if the standard has none for them."""
    targets: tuple[str, ...] = ()
    """Regular expressions for the start of the layers' names."""
    modules: frozenset[str] = frozenset()
    """Whole names of layers, or of modules that hold them. A config may list every matrix of every expert."""

    @property
    def is_default(self) -> bool:
        """It names no layer, so it is for all that no other scheme names."""
        return not (self.targets or self.modules)

    @property
    def attrs(self) -> Attrs:
        return {name: getattr(self, name) for name in ("weight_type", "bits", "block_rows", "block_size")}

    @property
    def is_standard(self) -> bool:
        if self.weight_type == "int" and self.block_rows == 1:
            return self.bits in (4, 8) and self.block_size in (0, *INTEGER_BLOCKS) and not self.scattered
        return not self.zero_points and any(self.attrs == _listed(name).attrs for name in FORMAT_ATTRS)

    def __str__(self) -> str:
        kind = f"{'int' if self.weight_type == 'int' else 'fp'}{self.bits} weights"
        if self.scattered:
            return f"{kind} with scattered groups (act-order)"
        if self.block_rows == 0:
            return f"{kind} with one scale"
        size = self.block_size or "a row"
        return f"{kind} in blocks of {size if self.block_rows == 1 else f'{self.block_rows} x {size}'}"


# Older checkpoints state their format only in a file of its own.
_FILES: dict[str, Callable[[Settings], Settings]] = {
    "quantize_config.json": lambda document: {"quant_method": "gptq", **document},
    "hf_quant_config.json": lambda document: {
        "quant_method": "modelopt",
        **document.get("quantization", document),
    },
    "quant_config.json": lambda document: {"quant_method": "awq", **document},
}
CONFIG_KEYS = ("quantization_config", "compression_config")


def quantization_settings(config: Settings, beside: Callable[[str], Path | None]) -> Settings | None:
    """`config` is a config.json, and `beside` finds a file of the same checkpoint."""
    for holder in (config, config.get("text_config") or {}):
        for key in CONFIG_KEYS:
            if settings := holder.get(key):
                # ModelOpt has not always named itself, and has sometimes put its own file here.
                settings = {**settings, **(settings.get("quantization") or {})}
                return {"quant_method": "modelopt", **settings} if "quant_algo" in settings else settings
    for file, settings_of in _FILES.items():
        if path := beside(file):
            return settings_of(read_json(path))
    return None


def method_of(settings: Settings) -> str:
    method = str(settings.get("quant_method")).lower()
    method = _OTHER_NAMES.get(method, method)
    if method not in _METHODS:
        raise MoespecError(
            f"its quant_method is {settings.get('quant_method')!r}; the known ones are {', '.join(_METHODS)}"
        )
    return method


def schemes_of(settings: Settings) -> list[Scheme]:
    """A missing key raises KeyError, and a value of the wrong type TypeError or AttributeError."""
    schemes = _METHODS[method_of(settings)](settings)
    for scheme in schemes:
        sizes = scheme.bits, scheme.block_rows, scheme.block_size
        if not all(type(size) is int and 0 <= size < 2**31 for size in sizes):
            raise TypeError(f"bits and block sizes of {sizes}")
    if len(distinct(schemes)) > _MAX_SCHEMES:
        raise MoespecError(f"its quantization_config has more formats than the limit of {_MAX_SCHEMES:,}")
    return schemes


def distinct(schemes: Iterable[Scheme]) -> list[Scheme]:
    """Each way of storing once, in order, and without the layers that it is for."""
    return list(dict.fromkeys(replace(each, targets=(), modules=frozenset()) for each in schemes))


def _listed(name: str, activations: str = "") -> Scheme:
    attrs: dict[str, Any] = {"weight_type": "int", **FORMAT_ATTRS[name]}
    return Scheme(**attrs, scales=weight_format(attrs).scales[0], activations=activations)


def _fp8(settings: Settings) -> list[Scheme]:
    rows, columns = settings.get("weight_block_size") or (0, 0)
    is_e8m0 = bool(rows) and settings.get("scale_fmt") == "ue8m0"
    activations = "fp8_block_pow2" if is_e8m0 else "fp8_block" if rows else "fp8_token"
    if settings.get("activation_scheme") == "static":
        activations = "fp8_static"
    fp8 = Scheme("e4m3", 8, rows, columns, "uint8" if is_e8m0 else "float32", activations=activations)
    experts = settings.get("expert_dtype") or settings.get("store_dtype") or "fp8"
    if experts not in ("fp8", "fp4", "mxfp4"):
        raise UnknownFormatError(f"experts in {experts}")
    # The config does not say how the activations of FP4 experts are quantised.
    fp4 = replace(_listed("mxfp4", "fp8"), targets=(r".*\.experts\.",))
    return [fp8] if experts == "fp8" else [fp4, fp8]


_MODELOPT = {
    "FP8": _listed("fp8_tensor", "fp8_static"),
    "FP8_PB_WO": _listed("fp8_block"),
    "FP8_PER_CHANNEL_PER_TOKEN": _listed("fp8_row", "fp8_token"),
    "MXFP8": _listed("mxfp8", "mxfp8"),
    "NVFP4": _listed("nvfp4", "nvfp4"),
    "W4A16_NVFP4": _listed("nvfp4"),
    "W8A16_FP8": _listed("fp8_tensor"),
}


def _modelopt(settings: Settings) -> list[Scheme]:
    def scheme(algorithm: str) -> Scheme:
        if algorithm.upper() not in _MODELOPT:
            raise UnknownFormatError(f"{algorithm} weights")
        return _MODELOPT[algorithm.upper()]

    if settings["quant_algo"] == "MIXED_PRECISION" and (layers := settings.get("quantized_layers")):
        names: dict[Scheme, list[str]] = {}
        for name, layer in layers.items():
            names.setdefault(scheme(layer["quant_algo"]), []).append(name)
        return [replace(each, modules=frozenset(modules)) for each, modules in names.items()]
    # With none, only the cache is quantised.
    return [] if settings["quant_algo"] is None else [scheme(settings["quant_algo"])]


# By the type, num_bits, strategy and group_size of compressed-tensors, with the value of `dynamic`.
_COMPRESSED_ACTIVATIONS = {
    ("float 8 tensor", False): "fp8_static",
    ("float 8 token", True): "fp8_token",
    ("float 8 group 128", True): "fp8_block",
    ("float 8 group 32", True): "mxfp8",
    ("float 4 group 32", True): "mxfp4",
    ("float 4 tensor_group 16", "local"): "nvfp4",
    ("int 8 token", True): "int8_token",
}
_COMPRESSED_ELEMENTS = {("float", 8): "e4m3", ("float", 4): "e2m1"}
_COMPRESSED_SCALES = {
    "float 8 group 32": "uint8",
    "float 4 group 32": "uint8",
    "float 4 tensor_group 16": "float8_e4m3fn",
}


def _compressed_tensors(settings: Settings) -> list[Scheme]:
    groups = (settings.get("config_groups") or {}).values()
    return [_compressed_group(group) for group in groups if group.get("weights")]


def _compressed_group(group: Settings) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    bits, size = weights["num_bits"], max(weights.get("group_size") or 0, 0)
    element = "int" if weights["type"] == "int" else _COMPRESSED_ELEMENTS.get((weights["type"], bits))
    blocks = {"tensor": (0, 0), "channel": (1, 0), "group": (1, size), "tensor_group": (1, size)}
    block = weights["block_structure"] if weights["strategy"] == "block" else blocks.get(weights["strategy"])
    if element is None or block is None:
        raise UnknownFormatError(f"weights of the kind '{_kind(weights)}'")
    activations = ""
    if inputs:
        kind = _kind(inputs) if inputs.get("symmetric", True) else f"asymmetric {_kind(inputs)}"
        activations = _COMPRESSED_ACTIVATIONS.get((kind, inputs.get("dynamic", False)), kind)
    rows, columns = block
    targets = () if "Linear" in group["targets"] else group["targets"]
    return Scheme(
        element,
        bits,
        rows,
        columns,
        scales=_COMPRESSED_SCALES.get(_kind(weights)),
        zero_points=not weights.get("symmetric", True),
        scattered=bool(size) and weights.get("actorder") in ("group", "dynamic", True),
        activations=activations,
        targets=patterns_among(targets),
        modules=frozenset(name for name in targets if not name.startswith("re:")),
    )


def patterns_among(names: Iterable[str]) -> tuple[str, ...]:
    """compressed-tensors marks its regular expressions."""
    return tuple(name.removeprefix("re:") for name in names if name.startswith("re:"))


def _kind(arguments: Settings) -> str:
    size = {"block": "block_structure", "group": "group_size", "tensor_group": "group_size"}.get(
        arguments["strategy"]
    )
    return " ".join(str(arguments[key]) for key in ("type", "num_bits", "strategy", size) if key)


def _gptq(settings: Settings) -> list[Scheme]:
    def scheme(own: Settings, *targets: str) -> Scheme:
        bits, size = own["bits"], max(own["group_size"], 0)
        # Groups that were fixed before the inputs were ordered stay in their places.
        scattered = bool(size and own.get("desc_act") and not own.get("static_groups"))
        return Scheme("int", bits, 1, size, "float16", not own.get("sym", True), scattered, targets=targets)

    rules = (settings.get("dynamic") or {}).items()
    keys = settings.keys() & {"bits", "group_size", "desc_act", "static_groups", "sym"}
    shared = {key: settings[key] for key in keys}
    return [
        *(scheme(shared | own, rule.removeprefix("+:")) for rule, own in rules if rule[:2] != "-:"),
        scheme(settings),
    ]


def _awq(settings: Settings) -> list[Scheme]:
    # AutoAWQ's own file has other names for the first two.
    bits = settings.get("w_bit") or settings["bits"]
    size = settings.get("q_group_size") or settings["group_size"]
    return [Scheme("int", bits, 1, max(size, 0), "float16", settings.get("zero_point", True))]


_METHODS: dict[str, Callable[[Settings], list[Scheme]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda _: [_listed("fp8_row", "fp8_token")],
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: [_listed("mxfp4")],
}
_OTHER_NAMES = {"compressed_tensors": "compressed-tensors", "modelopt_fp4": "modelopt"}
