"""What a call's attributes say about its codes: spec/quantization.md, restated for these kernels."""

from typing import Literal, NamedTuple

from moespec.spec.tensors import Attrs

# The largest level of each float type of codes.
TOP = {"e4m3": 448.0, "e2m1": 6.0}
# A smaller peak counts as this one, so that no scale is zero or subnormal.
LEAST_PEAK = 2.0**-117


class Scheme(NamedTuple):
    element: str
    block: int
    """0 for a whole row."""
    rule: Literal["one", "peak", "up", "e4m3"]
    """How a block's scale follows from its peak."""


SCHEMES = {
    "fp8_static": Scheme("e4m3", 0, "one"),
    "fp8_token": Scheme("e4m3", 0, "peak"),
    "fp8_block": Scheme("e4m3", 128, "peak"),
    "fp8_block_pow2": Scheme("e4m3", 128, "up"),
    "mxfp8": Scheme("e4m3", 32, "up"),
    "mxfp4": Scheme("e2m1", 32, "up"),
    "nvfp4": Scheme("e2m1", 16, "e4m3"),
    "int8_token": Scheme("int8", 0, "peak"),
}


def weight_element(attrs: Attrs) -> str:
    """int8, int4, e4m3 or e2m1."""
    return f"int{attrs['bits']}" if attrs["weight_type"] == "int" else str(attrs["weight_type"])


def codes_per_byte(element: str) -> int:
    return 2 if element in ("int4", "e2m1") else 1
