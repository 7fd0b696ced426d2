"""A checkpoint's `quantization_config`, and whatever it shows that cannot be exported."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from moespec.checkpoint_formats import (
    EXCLUSIONS,
    Scheme,
    Settings,
    UnknownFormatError,
    distinct,
    method_of,
    patterns_among,
    quantization_settings,
    schemes_of,
)
from moespec.confined.patterns import matches
from moespec.errors import MoespecError
from moespec.exporter.errors import ExportError
from .layouts import gptq_format

_COMPRESSED_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
)


@dataclass(frozen=True)
class Quantization:
    method: str
    settings: Settings
    schemes: list[Scheme]

    def schemes_for(self, layers: Sequence[str]) -> Iterator[list[Scheme] | None]:
        """For each layer, those that it may have, of which its tensors then tell. None if it is excluded.

        A config may use the loaded model's names, so a layer that it does not name may have any scheme.
        Exclusions count only where they are certain: most methods also list parts of names, each in its way.
        """
        listed = {name for key in EXCLUSIONS for name in self.settings.get(key) or ()}
        matched = matches([*(each.targets for each in self.schemes), patterns_among(listed)], layers)
        naming = defaultdict[str, list[int]](list)
        for number, scheme in enumerate(self.schemes):
            for module in scheme.modules:
                naming[module].append(number)
        any_scheme = distinct(sorted(self.schemes, key=lambda scheme: not scheme.is_default))
        for layer, numbers in zip(layers, matched, strict=True):
            if layer in listed or len(self.schemes) in numbers:
                yield None
                continue
            for holder in accumulate(layer.split("."), "{}.{}".format):
                numbers += naming.get(holder, ())
            yield distinct(self.schemes[number] for number in sorted(numbers)) or any_scheme

    def refuse_unless_kept(self) -> None:
        """In floats the export would be several times the checkpoint's size, so that has to be asked for."""
        if self.schemes and not any(map(_can_be_kept, self.schemes)):
            raise ExportError(
                f"the checkpoint has {self.schemes[-1]}, which no operator takes as they are; "
                "--dtype float32 exports their exact values, and --quantize rounds them again"
            )


def read_quantization(
    source: str, config: Settings, find: Callable[[str], Path | None]
) -> Quantization | None:
    """`config` is the checkpoint's config.json, and `find` gives a file beside it."""
    try:
        if (settings := quantization_settings(config, find)) is None:
            return None
        found = Quantization(method_of(settings), settings, schemes_of(settings))
        for obstacle in _obstacles(found):
            raise UnknownFormatError(obstacle)
        # A fault in a list of layers shows now, before any download.
        list(found.schemes_for([]))
    except UnknownFormatError as error:
        raise ExportError(f"{source} is quantised in a way that cannot be exported: {error}") from None
    except MoespecError as error:
        raise ExportError(f"cannot export {source}: {error}") from None
    except KeyError as error:
        raise ExportError(f"the quantization_config of {source} lacks {error}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise ExportError(
            f"the quantization_config of {source} has a value of the wrong kind: {error}"
        ) from None
    return found


def _can_be_kept(scheme: Scheme) -> bool:
    """A large block can become several smaller ones that repeat its scale."""
    rows, columns = scheme.block_rows, scheme.block_size
    smaller = [(1, 32)] * (scheme.weight_type == "int") + [(128, 128)]
    return scheme.is_standard or any(
        rows % down == columns % across == 0
        and replace(scheme, block_rows=down, block_size=across).is_standard
        for down, across in smaller
    )


def _obstacles(found: Quantization) -> Iterator[str]:
    settings = found.settings
    for scheme in found.schemes:
        if scheme.bits not in ((4,) if found.method == "awq" else (4, 8)):
            yield f"{found.method} with {scheme.bits} bits"
        if scheme.zero_points and scheme.weight_type != "int":
            yield f"{scheme}, with zero points"
    if found.method == "gptq":
        if gptq_format(settings) not in ("gptq", "gptq_v2"):
            yield f"gptq in the format {gptq_format(settings)!r}"
        if settings.get("pack_dtype") not in (None, "int32"):
            yield f"gptq packed in {settings['pack_dtype']}"
        yield from (f"gptq with its {key}" for key in ("adapter", "rotation") if settings.get(key))
    if found.method == "awq":
        for key in ("version", "format", "checkpoint_format"):
            if str(settings.get(key) or "gemm").lower() != "gemm":
                yield f"awq in the {key} {settings[key]!r}"
        if str(settings.get("backend")).lower() == "llm-awq":
            yield "awq for the backend 'llm-awq'"
    if found.method == "fp8" and settings.get("fmt") not in (None, "e4m3", "float8_e4m3fn"):
        yield f"fp8 in the fmt {settings['fmt']!r}"
    if found.method == "compressed-tensors":
        for holder in (settings, *(settings.get("config_groups") or {}).values()):
            if holder.get("format") not in (None, *_COMPRESSED_FORMATS):
                yield f"compressed-tensors in the format {holder['format']!r}"
        if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            yield f"compressed-tensors with the sparse format {sparse!r}"
        yield from _transforms_at_run_time(settings.get("transform_config") or {})


def _transforms_at_run_time(config: Settings) -> Iterator[str]:
    """The others are folded into the weights already."""
    for name, group in (config.get("config_groups") or {}).items():
        if any(each["location"] not in ("weight_input", "weight_output") for each in group["apply"]):
            yield f"compressed-tensors with the transform {name!r}, which turns activations at run time"
