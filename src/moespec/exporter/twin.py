"""A float32 copy of a model that leaves the matrices where they are.

Everything the exporter does to a model, it does to a twin. So the caller's model is never touched,
and only the matrix in use is ever converted.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedConfig, PreTrainedModel

from .matrices import InMemory, Matrix

Rounding = Callable[[torch.Tensor], torch.Tensor]

_aten = torch.ops.aten


class Twin:
    """`model` has the original's modules and vectors. Its matrices are placeholders, never read."""

    def __init__(self, original: PreTrainedModel) -> None:
        self._originals = dict(original.named_parameters())
        self._names: dict[int, str] = {}
        copies: dict[int, Any] = {id(buffer): _widen(buffer).clone() for buffer in original.buffers()}
        for name, parameter in self._originals.items():
            if parameter.is_floating_point() and sum(size > 1 for size in parameter.shape) >= 2:
                # Untouched memory costs only address space.
                data = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
                self._names[data.data_ptr()] = name
            else:
                data = _widen(parameter).clone()
            copies[id(parameter)] = torch.nn.Parameter(data, requires_grad=False)
        self.model: PreTrainedModel = copy.deepcopy(original, copies).eval()
        for module in self.model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                _ask_for_plain_forward(config)

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """The name of the matrix that `tensor` stands for, if it is a placeholder."""
        return self._names.get(tensor.data_ptr())

    def matrix(self, name: str) -> Matrix:
        return InMemory(self._originals[name])

    def matrix_of(self, tensor: torch.Tensor) -> Matrix:
        """The values of any parameter of the twin, whether or not it is a placeholder."""
        name = self.name_of(tensor)
        return InMemory(tensor) if name is None else self.matrix(name)

    def original(self, name: str) -> torch.Tensor:
        return self._originals[name].detach()

    def values_of(self, tensor: torch.Tensor) -> torch.Tensor:
        name = self.name_of(tensor)
        return tensor if name is None else self.original(name)

    def with_weights(self, roundings: Mapping[str, Rounding | Matrix] | None = None) -> TorchDispatchMode:
        """A context in which the twin computes, with the named matrices rounded as given."""
        return _RealWeights(self, roundings or {})


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _ask_for_plain_forward(config: PreTrainedConfig) -> None:
    config._attn_implementation = "eager"
    config._experts_implementation = "eager"
    for switch in ("output_router_logits", "output_attentions", "output_hidden_states"):
        if getattr(config, switch, False):
            setattr(config, switch, False)


class _RealWeights(TorchDispatchMode):
    """Puts the real matrix in place of each placeholder, for one operation."""

    def __init__(self, twin: Twin, roundings: Mapping[str, Rounding | Matrix]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._twin, self._roundings = twin, roundings

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.topk.default:
            return _stable_topk(*args, **(kwargs or {}))
        picks_rows = func is _aten.embedding.default or (func is _aten.select.int and args[1] == 0)
        if picks_rows and (name := self._twin.name_of(args[0])):
            # One expert, or a few embeddings: convert those alone.
            stored = self._roundings.get(name)
            if isinstance(stored, Matrix):
                if func is _aten.select.int:
                    return stored[args[2]].read().float()
                return func(stored.read().float(), *args[1:])
            source = self._twin.original(name)
            rest = tree_map_only(torch.Tensor, lambda index: index.to(source.device), args[1:])
            return self._convert(name, func(source, *rest))
        args, kwargs = tree_map_only(torch.Tensor, self._resolve, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _resolve(self, tensor: torch.Tensor) -> torch.Tensor:
        name = self._twin.name_of(tensor)
        return tensor if name is None else self._convert(name, self._twin.original(name))

    def _convert(self, name: str, values: torch.Tensor) -> torch.Tensor:
        values = _widen(values)
        if isinstance(stored := self._roundings.get(name), Matrix):
            return stored.read().float()
        return stored(values) if stored else values


def _stable_topk(
    values: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """torch leaves the order of ties open. ONNX gives them to the lower index."""
    ordered, indices = values.sort(dim=dim, descending=largest, stable=True)
    return ordered.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous()
