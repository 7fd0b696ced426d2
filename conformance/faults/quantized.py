"""Planting one fault in both operators on quantised weights."""

from moespec.conformance.stepwise.kernels.quantized import QuantizedExperts, QuantizedRaggedMatMul
from .fault import Change, Fault

_NAMES = {
    QuantizedExperts: {"s": "s1", "z": "z1", "K": "H", "N": "I", "floats": "True", "F": "dtype(x)"},
    QuantizedRaggedMatMul: {
        "s": "scales",
        "z": "zeros",
        "K": "K",
        "N": "N",
        "floats": "dtype(rows) != 'uint8'",
        "F": "(out_type if dtype(rows) == 'uint8' else dtype(rows))",
    },
}


def in_both(label: str, what: str, change: Change, when: str, source: str = "") -> list[Fault]:
    """In ``when``, {s} and {z} are the scales and zero points, {K} and {N} two widths, {F} the result's type,
    and {floats} says that the kernel is the one to quantise the rows.
    """
    return [
        Fault(label, what, kernel, change, when.format(**names), source) for kernel, names in _NAMES.items()
    ]
