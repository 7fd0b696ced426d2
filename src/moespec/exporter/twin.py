"""A float32 copy of a model that leaves the matrices where they are.

Everything the exporter does to a model, it does to a twin. So the caller's model is never touched,
and only the matrix in use is ever read.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedConfig, PreTrainedModel

from .matrices import InMemory, Matrix
from .parameters import Weighted

Lookup = Callable[[Any], Matrix | None]

_aten = torch.ops.aten


class Twin:
    """`model` has the original's modules and vectors. Its matrices are placeholders, never read."""

    def __init__(self, original: Weighted) -> None:
        self._matrices = original.matrices
        self._names: dict[int, str] = {}
        copies: dict[int, Any] = {id(buffer): _widen(buffer).clone() for buffer in original.model.buffers()}
        for name, parameter in original.model.named_parameters():
            if name in self._matrices:
                # One element, whose address tells the placeholders apart.
                data = torch.zeros((), dtype=torch.float32, device="cpu").expand(parameter.shape)
                self._names[data.data_ptr()] = name
            else:
                data = _widen(parameter).clone()
            copies[id(parameter)] = torch.nn.Parameter(data, requires_grad=False)
        self.model: PreTrainedModel = copy.deepcopy(original.model, copies).eval()
        for module in self.model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                _ask_for_plain_forward(config)

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """The name of the matrix that `tensor` stands for, if it is a placeholder."""
        return self._names.get(tensor.data_ptr())

    def matrix(self, name: str) -> Matrix:
        return self._matrices[name]

    def matrix_of(self, tensor: torch.Tensor) -> Matrix:
        """The values of any parameter of the twin, whether or not it is a placeholder."""
        name = self.name_of(tensor)
        return InMemory(tensor) if name is None else self.matrix(name)

    @contextmanager
    def with_weights(self, stored: Mapping[str, Matrix] | None = None) -> Iterator[None]:
        """A context in which the twin computes, with other values for the matrices in `stored`."""

        def lookup(tensor: Any) -> Matrix | None:
            name = self.name_of(tensor) if isinstance(tensor, torch.Tensor) else None
            return None if name is None else (stored or {}).get(name, self.matrix(name))

        with _LinearInRuns(lookup), _RealWeights(lookup):
            yield


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _ask_for_plain_forward(config: PreTrainedConfig) -> None:
    config._attn_implementation = "eager"
    config._experts_implementation = "eager"
    config.return_dict = True
    for switch in ("output_router_logits", "output_attentions", "output_hidden_states"):
        if getattr(config, switch, False):
            setattr(config, switch, False)


class _LinearInRuns(TorchFunctionMode):
    """An output head takes gigabytes in float32, so a linear layer is read a few rows at a time."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) == 3:
            x, weight, bias = args
            with _disable_current_modes():
                if (matrix := self._lookup(weight)) is not None:
                    # Small results kept among the runs would stop malloc from using their memory again.
                    product, done = x.new_empty(*x.shape[:-1], len(matrix)), 0
                    for rows in matrix.runs():
                        product[..., done : (done := done + len(rows))] = func(x, rows.float())
                    return product if bias is None else product + bias
        return func(*args, **(kwargs or {}))


class _RealWeights(TorchDispatchMode):
    """Puts the real matrix in place of each placeholder, for one operation."""

    def __init__(self, lookup: Lookup) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._lookup = lookup

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.topk.default:
            return _stable_topk(*args, **(kwargs or {}))
        # One expert, or a few embeddings: read those alone.
        if func is _aten.select.int and args[1] == 0 and (stack := self._lookup(args[0])) is not None:
            return stack[args[2]].read().float()
        if func is _aten.embedding.default and (table := self._lookup(args[0])) is not None:
            ids, places = args[1].unique(return_inverse=True)
            return torch.cat([table.read(slice(row, row + 1)).float() for row in ids.tolist()])[places]
        args, kwargs = tree_map_only(torch.Tensor, self._resolve, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _resolve(self, tensor: torch.Tensor) -> torch.Tensor:
        matrix = self._lookup(tensor)
        return tensor if matrix is None else matrix.read().float().contiguous()


def _stable_topk(
    values: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """torch leaves the order of ties open. ONNX gives them to the lower index."""
    ordered, indices = values.sort(dim=dim, descending=largest, stable=True)
    return ordered.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous()
