"""From a checkpoint's ``quantization_config`` to the format of its experts."""

import re
from dataclasses import dataclass, field, replace

from moespec.checkpoint_formats import EXCLUSIONS, Scheme, Settings, UnknownFormatError, schemes_of
from moespec.errors import MoespecError
from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.tensors import Attrs
from moespec.spec.weight_formats import FORMAT_ATTRS, weight_format

_ROUTED_EXPERTS = re.compile(r"(?<!shared_)expert")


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
    try:
        schemes = schemes_of(settings)
    except UnknownFormatError as error:
        return Format(untested=str(error))
    named = [each for each in schemes if any(map(_ROUTED_EXPERTS.search, (*each.targets, *each.modules)))]
    found = [_format(scheme) for scheme in named or schemes if named or scheme.is_default]
    if not found or any(each != found[0] for each in found):
        raise _ambiguous("has no one group for the routed experts")
    for key in (*EXCLUSIONS, "dynamic") if found[0].weights else ():
        if any(map(_ROUTED_EXPERTS.search, settings.get(key) or ())):
            raise _ambiguous(f"names routed experts under '{key}'")
    return found[0]


def _format(scheme: Scheme) -> Format:
    if not scheme.is_standard:
        return Format(untested=str(scheme))
    if scheme.weight_type == "int" and scheme.block_rows == 1:
        attrs: Attrs = {"bits": scheme.bits, "block_size": scheme.block_size}
    else:
        attrs = FORMAT_ATTRS[weight_format(scheme.attrs).name]
    found = Format(attrs, scales=scheme.scales, zero_points=scheme.zero_points)
    # activation_bits permits a scale for no more inputs than share a scale of the weights.
    if scheme.activations == "int8_token" and not scheme.block_size:
        return replace(found, activations={"activation_bits": 8})
    if scheme.activations in SCHEMES.keys() - {"int8_token"}:
        return replace(found, activations={"activation_scheme": scheme.activations})
    return replace(found, untested=scheme.activations and f"{scheme.activations} activations")


def _ambiguous(why: str) -> MoespecError:
    return MoespecError(f"its quantization_config {why}, so their format is not certain; give a copy that is")
