"""Started by test_torch_ops.py on two ranks: what ExpertParallelExperts does beyond the suite's cases."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import moespec
import moespec.torch
from moespec.conformance import assert_conforms
from moespec.distributed import register_group
from moespec.kernels import plain
from moespec.kernels.tensors import to_numpy, to_torch
from moespec.spec.registry import operator
from moespec.torch import library
from support.bodies import random_call

OP, ATTRS = "ExpertParallelExperts", {"world_size": 2, "group": "ep", "num_experts": 8}
expert_parallel_experts = torch.ops.moespec.expert_parallel_experts


def inputs_of(rank):
    return random_call(OP, "bfloat16", seed=rank, sizes={"T": 9 * rank}, attrs=ATTRS)[0]


def own_tensors():
    return {name: to_torch(array) for name, array in inputs_of(dist.get_rank()).items()}


def check(run):
    outputs = [None, None]
    dist.all_gather_object(outputs, {"out": to_numpy(run(own_tensors()))})
    assert_conforms(OP, [inputs_of(0), inputs_of(1)], ATTRS, outputs)


def as_on_cuda(tensors, **attrs):
    """The plain kernels stand in for Triton's, with which they share the exchange."""
    with mock.patch.object(library.triton, "run", plain.run):
        return library.run_on_cuda(operator(OP), tensors, ATTRS | attrs)["out"]


def check_that_all_ranks_refuse_together():
    rank, tensors = dist.get_rank(), own_tensors()
    turned = np.roll(np.arange(8, dtype=np.int32) // 4, rank)
    stray = "invalid input on rank 1" if rank == 0 else "names an expert"
    uneven = "invalid input on rank 1" if rank == 0 else "rank 1 is given 3 experts"
    for changes, attrs, words in [
        ({"ids": tensors["ids"] + 8}, {}, stray),
        ({"weights": tensors["weights"].double() if rank else tensors["weights"]}, {}, "rank 1|float64"),
        ({}, {"limit": float(rank)}, "ranks 0 and 1 differ"),
        ({"placement": to_torch(turned)}, {}, "same placement.*ranks 0 and 1 differ"),
        ({"ids": tensors["ids"].clamp(max=6)}, {"num_experts": 7}, uneven),
    ]:
        with pytest.raises(moespec.MoespecError, match=words):
            as_on_cuda(tensors | changes, **attrs)


def dropping_an_empty_result(tensors):
    """Rank 0 has no tokens, but the other needs its experts."""
    out = expert_parallel_experts(**tensors, **ATTRS)
    return out if len(out) else tensors["x"] + 1


def main():
    dist.init_process_group("gloo")
    with register_group("ep", dist.group.WORLD):
        check(lambda tensors: expert_parallel_experts(**tensors, **ATTRS))
        check(torch.compile(dropping_an_empty_result, backend="aot_eager", fullgraph=True))
        check_that_all_ranks_refuse_together()
        check(as_on_cuda)
    with register_group(own_name := f"rank{dist.get_rank()}", dist.group.WORLD):
        check(lambda tensors: as_on_cuda(tensors, group=own_name))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
