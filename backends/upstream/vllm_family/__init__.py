"""What the adapters for vLLM and SGLang share, since the fused MoE of one descends from the other's."""

import importlib.metadata
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from moespec.backends.torch import TritonBackend
from moespec.conformance import Unavailable, all_dtypes

SUPPORTS = all_dtypes(["Experts", "QuantizedExperts"], opset=2)
# Both engines return before the kernels if there is no token, and have their norm elsewhere.
LAYER_LIMITS = ("T >= 1", "not present(gamma)")
PLAIN_ACTIVATION = "alpha == 1 and up_offset == 0 and limit == 0"
# The kernel for GPTQ and AWQ runs, not the main one. `weights.has_groups` says the same.
GROUPED = "(weight_type == 'int' and block_rows == 1 and (block_size > 0 or bits == 4 or present(z1)))"
FORMAT_LIMITS = (
    "weight_type == 'int' and activation_scheme == 'none' or weight_type == 'e4m3' and block_size != 32 "
    "and activation_scheme != 'none'",
    "weight_type != 'int' or block_rows != 128 or activation_bits == 8",
    "weight_type != 'e4m3' or block_rows == 128 or activation_scheme in ('fp8_static', 'fp8_token')",
    "activation_scheme != 'fp8_static' or A == 1",
    # To the kernel w1 is one matrix, so no block may hold rows of both gate and up.
    "block_rows != 128 or gating == 'none' or gating == 'concat' and I % 128 == 0",
    f"not {GROUPED} or not present(b1) and not present(b2) and H % 32 == I % 32 == 0",
    "bits == 8 or not present(z1) or all(z1 <= 15) and all(z2 <= 15)",
)


class FusedMoeBackend(TritonBackend):
    options: Sequence[str] = ("tf32", "fp8_accumulator")

    install: str
    """The command that installs enough of the package for the interpreter."""
    stand_ins: str
    """What runs in place of what, without a GPU."""

    def __init__(self) -> None:
        super().__init__()
        try:
            self.load()
        except ImportError as error:
            how = self.install if self.simulated else f"pip install {self.name}"
            raise Unavailable(f"{self.name} cannot be imported ({error}); install it with: {how}") from error
        if self.simulated:
            import torch

            # torch.empty then gives NaN, so a read of what was never written fails in every run.
            torch.use_deterministic_algorithms(True)
            # The interpreter adds in float32.
            self.options = ("tf32",)

    @abstractmethod
    def load(self) -> None:
        """Import the kernels and, if simulated, put the stand-ins in place."""

    def describe(self) -> Mapping[str, str]:
        stand_ins = {"stand-ins": self.stand_ins} if self.simulated else {}
        return {**super().describe(), self.name: importlib.metadata.version(self.name), **stand_ins}
