"""ExpertParallelExperts: spec/operators/ExpertParallelExperts.md."""

from typing import Any

import numpy as np

from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.placement import holders, local_indices
from moespec.spec.tensors import Tensors
from .experts import add_float_experts
from .quantized_experts import add_quantized_experts
from .unspecified import TokenSums


def expert_parallel_experts(ranks: list[Tensors], **attrs: Any) -> list[Tensors]:
    tokens = {name: np.concatenate([rank[name] for rank in ranks]) for name in ("x", "ids", "weights")}
    count, width = tokens["x"].shape
    sums = TokenSums(count, width, tokens["x"].dtype)
    if scheme := SCHEMES.get(attrs["transport_scheme"]):
        x = tokens["x"].astype(np.float64)
        # An infinity would saturate, and the token's result would look specified.
        tokens["x"] = scheme.coarsened(np.where(np.isinf(x), np.nan, x))

    holder = holders(sum(len(rank["w1"]) for rank in ranks), len(ranks), ranks[0].get("placement"))
    add = add_quantized_experts if attrs["bits"] else add_float_experts
    for number, rank in enumerate(ranks):
        add(sums, **rank | tokens, **attrs, expert_map=local_indices(holder, number), expert_start=0)
    ends = np.cumsum([len(rank["x"]) for rank in ranks])
    return [{"out": out} for out in np.split(sums.result(), ends[:-1])]
