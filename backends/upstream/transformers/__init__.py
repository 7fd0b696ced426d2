"""The experts and routers of transformers' model classes, and its expert parallelism, on the CPU.

Importing this package imports neither torch nor transformers, so that claims can be listed without them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING

from moespec.backends.torch import TorchDeviceBackend
from moespec.conformance import Attrs, Unavailable, all_dtypes

if TYPE_CHECKING:
    from moespec.kernels.tensors import TorchTensors

# These say what the classes that `experts.py` and `routers.py` choose from can compute between them.
_EXPERTS = (
    "weight_on_input == 0",
    "up_offset == 0 or up_offset == 1 and activation == 'silu' and limit_after_activation == 0",
    "up_offset == 1 or alpha == 1 and gating != 'interleaved' and not present(b1) and not present(b2)",
    "gate_softcap == 0 and up_softcap == 0 or gate_softcap > 0 and up_softcap > 0 and up_offset == 0",
    "not present(gamma) or gating == 'none' and activation == 'relu2'",
)
_ROUTERS = (
    "epsilon in (0, 1e-20) or epsilon == 1e-6 and score == 'sigmoid' and num_groups == 1",
    "not present(given_ids) or score != 'softmax' and normalize == 1 and epsilon != 1e-6",
    "all(given_ids >= 0)",
    "bias_on_logits == 0 or score == 'sigmoid' and scale == 1 and epsilon == 0",
    "score != 'sqrt_softplus' or normalize == 1 and num_groups == 1",
    "score != 'softmax' or not present(bias) or num_groups == 1",
    "score != 'softmax' or not present(bias) or normalize == 0 or scale == 1 and epsilon == 0",
    "num_groups == 1 or group_score == 'top2_sum' or score == 'softmax' and normalize == 0",
    "E >= 2 or score == 'softmax' and normalize == 0 or normalize == 1 and scale == 1 and epsilon == 0",
)
# It is applied only on two ranks or more, shards the experts evenly, and has no id for "no expert".
_EXCHANGE = (
    "world_size >= 2 and not present(placement) and E % world_size == 0",
    "bits == 0 and transport_scheme == 'none'",
    "all(ids >= 0)",
)
_ONE_DTYPE = "dtype(w1) == dtype(x)"
# torch's grouped_mm refuses rows that are no multiple of 16 bytes.
_ALIGNED = "H % 8 == 0 and I % 8 == 0 or dtype(w1) == 'float32' and H % 4 == 0 and I % 4 == 0"


class _TransformersBackend(TorchDeviceBackend):
    device = "cpu"
    opset = 2
    supports: Mapping[str, Sequence[str]] = all_dtypes(["Experts"], opset=2)
    options: Sequence[str] = ("stepwise_silu",)
    implementation: str | None = None
    """What a user passes as `experts_implementation`."""

    def __init__(self) -> None:
        super().__init__()
        try:
            from .experts import resolved
        except ImportError as error:
            raise Unavailable(
                f"transformers cannot be imported ({error}); run: pip install 'transformers>=5.27'"
            ) from error
        self.resolved = resolved(self.implementation)

    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        from .experts import experts
        from .routers import route

        return route(tensors, attrs) if op == "TopKRouter" else experts(tensors, attrs, self.resolved)

    def describe(self) -> Mapping[str, str]:
        own = {"transformers": version("transformers"), "experts_implementation": self.resolved}
        return {**super().describe(), **own}


class TransformersBackend(_TransformersBackend):
    """The routers, and the experts as they run by default, which on a CPU is `grouped_mm`."""

    name = "transformers"
    supports = all_dtypes(["TopKRouter", "Experts"], opset=2)
    limits = {"TopKRouter": _ROUTERS, "Experts": (*_EXPERTS, _ALIGNED)}
    options: Sequence[str] = ("stepwise_silu", "any_tie", "any_order", "rounded_weights")

    def describe(self) -> Mapping[str, str]:
        return {**super().describe(), "routers": "the given logits stand in for the projection"}


class SoftmaxRoutersBackend(TransformersBackend):
    """The routers of Mixtral, Qwen, gpt-oss and Granite, which get few of the cases of a wider claim."""

    name = "transformers-softmax-routers"
    supports = all_dtypes(["TopKRouter"], opset=2)
    limits = {
        "TopKRouter": (
            "score == 'softmax' and normalize == 1 and scale == 1 and epsilon == 0 and num_groups == 1",
            "not present(bias) and not present(given_ids)",
        )
    }
    options = ("any_tie", "rounded_weights")


class EagerBackend(_TransformersBackend):
    """Each class's own loop over its experts."""

    name = "transformers-eager"
    limits = {"Experts": (*_EXPERTS, _ONE_DTYPE)}
    implementation = "eager"


class BatchedBackend(_TransformersBackend):
    """`batched_mm`. It copies an expert's matrices for every slot, so memory limits its size."""

    name = "transformers-batched-mm"
    limits = {"Experts": (*_EXPERTS, _ONE_DTYPE, "T * k * N * H <= 2**27")}
    implementation = "batched_mm"


class AllReduceBackend(_TransformersBackend):
    """Expert parallelism as it runs at inference when the ranks share a batch."""

    name = "transformers-all-reduce"
    opset = 2
    supports = all_dtypes(["ExpertParallelExperts"], opset=2)
    limits = {"ExpertParallelExperts": (*_EXCHANGE, *_EXPERTS, _ALIGNED)}

    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        from .exchange import with_one_batch
        from .experts import experts_module

        module = experts_module(tensors, attrs, self.resolved)
        return {"out": with_one_batch(module, tensors, self.groups[attrs["group"]])}


class AllToAllBackend(_TransformersBackend):
    """Expert parallelism as it runs when each rank has its own batch."""

    name = "transformers-all-to-all"
    opset = 2
    supports = AllReduceBackend.supports
    limits = AllReduceBackend.limits

    def __init__(self) -> None:
        super().__init__()
        import torch.distributed as dist

        if dist.is_torchelastic_launched():
            # All ranks must make every group together, and later only those of a case are called.
            dist.init_process_group(self.torch_backend)
            self._alone, _ = dist.new_subgroups(1)

    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        from .exchange import with_own_tokens
        from .experts import experts_module

        module = experts_module(tensors, attrs, self.resolved)
        return {"out": with_own_tokens(module, tensors, self.groups[attrs["group"]], self._alone)}
