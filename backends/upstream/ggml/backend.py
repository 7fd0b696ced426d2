"""The adapter and its claims."""

from collections.abc import Mapping

from moespec.conformance import Attrs, Backend, Tensors, all_dtypes
from .graph import THREADS, Cpu, Graph
from .library import library_path, load
from .operators import experts, ragged_product

_LAYER_LIMITS = (
    # Every id must name a matrix: there is no "no expert", and there are no shards.
    "all(ids >= 0)",
    "expert_start == 0 and E == L and not present(expert_map)",
    # The clamped SwiGLU of GPT-OSS always adds 1 to up, and is the only one with an alpha.
    "up_offset == 0 or up_offset == 1 and activation == 'silu' and limit_after_activation == 0",
    "alpha == 1 or up_offset == 1",
    "limit == 0 or up_offset == 1 or limit_after_activation == 1 and activation == 'silu'",
    "gating == 'none' or activation != 'relu2'",
    "gate_softcap == 0 and up_softcap == 0 and not present(gamma)",
)


def _format_limits(scales: str, zeros: str, whole_blocks: str) -> tuple[str, ...]:
    """Q8_0, Q4_0, MXFP4 and NVFP4. Each quantises the rows to Q8_0, which is activation_bits=8."""
    return (
        "activation_bits == 8 and activation_scheme == 'none'",
        "weight_type != 'e4m3' and block_rows == 1",
        f"weight_type != 'int' or block_size == 32 and dtype({scales}) == 'float16'",
        f"not present({zeros})",
        f"block_size != 16 or {whole_blocks}",
    )


class GgmlBackend(Backend):
    """The layer as llama.cpp builds it, in float32, and the grouped products on `ggml_mul_mat_id`."""

    name = "ggml"
    opset = 2
    supports = {
        "Experts": ["float32"],
        "QuantizedExperts": ["float32"],
        **all_dtypes(["RaggedMatMul"]),
        "QuantizedRaggedMatMul": ["float32"],
    }
    limits = {
        "Experts": _LAYER_LIMITS,
        "QuantizedExperts": (*_LAYER_LIMITS, *_format_limits("s1", "z1", "H % 64 == 0 and I % 64 == 0")),
        # It would round float32 rows to the weights' type.
        "RaggedMatMul": ("dtype(weights) == dtype(rows)",),
        "QuantizedRaggedMatMul": _format_limits("scales", "zeros", "K % 64 == 0"),
    }
    options = ["float16_scales"]

    def __init__(self) -> None:
        self._cpu = Cpu(load(library_path()))

    def run(self, op: str, inputs: Tensors, attrs: Attrs) -> Tensors:
        is_layer = "ids" in inputs
        # Each slot adds a view and a sum to the few dozen tensors of a layer.
        with Graph(self._cpu, 64 + (2 * inputs["ids"].shape[1] if is_layer else 0)) as graph:
            return {"out": (experts if is_layer else ragged_product)(graph, inputs, attrs)}

    def describe(self) -> Mapping[str, str]:
        ggml = self._cpu.ggml
        return {
            "device": ggml.backend_dev_description(self._cpu.device).decode(errors="replace").strip(),
            "ggml": ggml.version().decode(errors="replace"),
            "commit": ggml.commit().decode(errors="replace"),
            "instructions": " ".join(self._cpu.instruction_sets()) or "none of those that the adapter knows",
            "threads": str(THREADS),
        }
