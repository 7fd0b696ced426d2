"""The layer as PyTorch runs it, and as transformers exports it to standard ONNX."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from moespec.spec.tensors import Array
from .layer import Layer, Projection
from .machine import Machine
from .onnx_contenders import Contender, open_model

# From rows sorted by expert, their weights and each expert's count to the weighted results, added to `out`.
_Experts = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]


def loop(layer: Layer, folder: Path, machine: Machine) -> Contender:
    first, second = weights_of(layer)

    def experts(
        x: torch.Tensor, tokens: torch.Tensor, shares: torch.Tensor, counts: torch.Tensor, out: torch.Tensor
    ) -> None:
        end = 0
        for expert, count in enumerate(counts.tolist()):
            end += count
            if count:
                own = tokens[end - count : end]
                y = functional.linear(_swiglu(functional.linear(x[own], first[expert])), second[expert])
                out.index_add_(0, own, y * shares[end - count : end])

    return _routed(layer, experts, first.dtype, machine)


def grouped(layer: Layer, folder: Path, machine: Machine) -> Contender:
    first, second = weights_of(layer)

    def experts(
        x: torch.Tensor, tokens: torch.Tensor, shares: torch.Tensor, counts: torch.Tensor, out: torch.Tensor
    ) -> None:
        ends = counts.cumsum(0, dtype=torch.int32)
        h = _swiglu(functional.grouped_mm(x[tokens], first.mT, offs=ends))
        out.index_add_(0, tokens, functional.grouped_mm(h, second.mT, offs=ends) * shares)

    return _routed(layer, experts, first.dtype, machine)


def unrolled_export(layer: Layer, folder: Path, machine: Machine) -> Contender:
    """One Gather and MatMul an expert, from transformers' own exporter."""
    from transformers import Qwen3MoeConfig
    from transformers.exporters.configs import OnnxConfig
    from transformers.exporters.exporter_onnx import OnnxExporter
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    hidden, inner, count, slots = layer.shape
    config: Any = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=inner, num_experts=count)
    config._experts_implementation = "grouped_mm"

    class Routed(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.config, self.experts = config, Qwen3MoeExperts(config)
            self.experts.gate_up_proj.data, self.experts.down_proj.data = weights_of(layer)

        def forward(self, x: torch.Tensor, logits: torch.Tensor) -> Any:
            best = logits.topk(slots)
            return self.experts(x, best.indices, best.values.softmax(1))

    example = {"x": torch.ones(3, hidden), "logits": torch.ones(3, count)}
    free = {name: {0: torch.export.Dim.DYNAMIC} for name in example}
    exporter: Any = OnnxExporter()
    with _silence():
        settings = OnnxConfig(dynamic=True, dynamic_shapes=free)
        program, *_ = exporter.export_program(Routed().eval(), example, settings)
        exporter.save_program(program, folder / "model.onnx")
    return open_model(folder / "model.onnx", machine)


@lru_cache(maxsize=1)
def weights_of(layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
    """One copy for all contenders: the caches are flushed before each call, so none helps another."""

    def stacked(projection: Projection) -> torch.Tensor:
        as_bytes = torch.from_numpy(projection.stacked(projection.stored).view(np.uint8))
        return as_bytes.view(getattr(torch, layer.format.dtype))

    return stacked(layer.first), stacked(layer.second)


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter's progress and warnings would land in the middle of the table."""
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _swiglu(z: torch.Tensor) -> torch.Tensor:
    gate, up = z.chunk(2, dim=1)
    return functional.silu(gate) * up


def _routed(layer: Layer, experts: _Experts, dtype: torch.dtype, machine: Machine) -> Contender:
    torch.set_num_threads(machine.threads)

    def run(x: Array, logits: Array) -> Array:
        with torch.inference_mode():
            best = torch.from_numpy(logits).topk(layer.shape.slots)
            ids = best.indices.reshape(-1)
            order = ids.argsort()
            shares = best.values.softmax(1).reshape(-1, 1)[order].to(dtype)
            out = torch.zeros(x.shape, dtype=dtype)
            counts = ids.bincount(minlength=layer.shape.experts)
            experts(torch.from_numpy(x).to(dtype), order // layer.shape.slots, shares, counts, out)
            return out.float().numpy()

    return run
