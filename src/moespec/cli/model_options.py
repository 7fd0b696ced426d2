"""The options of `moespec certify --model`."""

from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from moespec.errors import MoespecError

if TYPE_CHECKING:
    from moespec.conformance.selection import Selection

_PANEL = "One real model"


class Dtype(StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


class Quantization(StrEnum):
    all = "all"
    weights = "weights"
    none = "none"


ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="ID|FOLDER|FILE",
        help="Test this model's MoE layer in place of the suite. Only its config is read.",
        rich_help_panel=_PANEL,
    ),
]
ExpertShardOption = Annotated[
    str | None,
    typer.Option(
        metavar="i/n", help="Hold the i-th of n parts of the experts, from 1.", rich_help_panel=_PANEL
    ),
]
TensorParallelOption = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Divide each expert's inner width by N.", rich_help_panel=_PANEL),
]
DtypeOption = Annotated[
    Dtype | None, typer.Option(help="The type to use in place of the config's.", rich_help_panel=_PANEL)
]
QuantizationOption = Annotated[
    Quantization | None,
    typer.Option(help="How much of the checkpoint's format to test (all).", rich_help_panel=_PANEL),
]


def with_model(
    selection: "Selection",
    model: str | None,
    expert_shard: str | None,
    parts: int | None,
    dtype: Dtype | None,
    quantization: Quantization | None,
) -> "Selection":
    """The selection as it is, or of the model's cases."""
    from moespec.conformance.selection import parse_shard
    from moespec.conformance.sweep.config import read_layer

    if model is None:
        if (expert_shard, parts, dtype, quantization) != (None,) * 4:
            raise MoespecError("--expert-shard, --tensor-parallel, --dtype and --quantization need --model")
        return selection
    shard = (1, 1) if expert_shard is None else parse_shard(expert_shard)
    layer = read_layer(
        model,
        dtype=dtype and dtype.value,
        quantization=quantization or "all",
        expert_shard=shard,
        tensor_parallel=parts or 1,
    )
    # The runner holds the weights, and so does the worker.
    layer.require_memory(copies=2)
    # Real sizes need the large tier's limits on time and memory.
    return replace(selection, model=layer.to_json(), tier="quick" if selection.tier == "quick" else "large")
