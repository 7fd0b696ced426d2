"""The correct backends."""

from importlib.util import find_spec

import numpy as np

from moespec.conformance.backend import Backend
from moespec.spec.reference import reference
from moespec.spec.registry import operators
from moespec.spec.tensors import Attrs, Tensors
from .collective_kernels import COLLECTIVE_KERNELS
from .kernels import KERNELS
from .styles import STYLES, Style


class CorrectBackend(Backend):
    """Every operator, in one style of arithmetic, with all ranks in this process."""

    def __init__(self, style: Style) -> None:
        self.style = style
        self.name = style.name
        self.supports = {op.name: op.dtypes for op in operators()}
        if style.tf32:
            self.supports = dict.fromkeys(
                ("RaggedMatMul", "Experts", "QuantizedExperts", "ExpertChoiceMoE"), ("float32",)
            )
        self.options = ("tf32",) if style.tf32 else ()

    def run_ranks(self, op: str, inputs: list[Tensors], attrs: Attrs) -> list[Tensors]:
        with np.errstate(all="ignore"):
            if op in COLLECTIVE_KERNELS:
                return COLLECTIVE_KERNELS[op](self.style, inputs, attrs)
            if op in KERNELS:
                return [KERNELS[op](self.style, inputs[0], attrs)]
        # The others have no arithmetic, and no freedom.
        return reference(op, inputs, attrs)


def correct_backends() -> list[CorrectBackend]:
    """Eight in NumPy, and one on torch's operators if torch is installed."""
    styles = list(STYLES)
    if find_spec("torch"):
        from .torch_style import TorchStyle

        styles.append(TorchStyle())
    return [CorrectBackend(style) for style in styles]
