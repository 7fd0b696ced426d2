"""Started by test_ascend.py on two ranks: torch_npu's exchange, and each signature of vllm-ascend's."""

import itertools
import sys

import pytest
import torch.distributed as dist

from moespec.conformance import Unsupported, assert_conforms
from moespec.spec.registry import operator
from support.ascend import SIGNATURES, StandInBackend
from support.bodies import random_call

OP = "DispatchFFNCombine"
A2 = 220


def check(backend, tokens=(5, 5), omit=("x_active_mask",), **attrs):
    attrs |= {"world_size": 2, "group": "ep", "max_output_size": 100}
    # Half the scales are negative, which a sign-extended scale word gets wrong.
    calls = [
        random_call(OP, "bfloat16", omit=omit, seed=rank, sizes={"T": count, "N": 40}, attrs=attrs)
        for rank, count in enumerate(tokens)
    ]
    inputs = [tensors | {"expert_idx": tensors["expert_idx"].clip(0)} for tensors, _ in calls]
    assert_both_conform(backend, OP, inputs, attrs)


def check_the_exchange(backend):
    op, attrs = "ExpertParallelExperts", {"world_size": 2, "group": "ep", "num_experts": 8}
    inputs = [random_call(op, "bfloat16", seed=rank, attrs=attrs)[0] for rank in range(2)]
    assert_both_conform(backend, op, inputs, attrs)


def assert_both_conform(backend, op, inputs, attrs):
    outputs, own = [None, None], backend.run(op, inputs[dist.get_rank()], operator(op).with_defaults(attrs))
    dist.all_gather_object(outputs, own)
    assert_conforms(op, inputs, attrs, outputs)


def main():
    backend = StandInBackend()
    dist.init_process_group("gloo")
    backend.groups = {"ep": dist.group.WORLD}
    check_the_exchange(backend)
    masked = [{"omit": ()}, {"tokens": (0, 7)}, {"tokens": (0, 0)}]
    since = {"0.15": [{}, {"transB": 1}], "0.19.1": masked, "0.20.2": [{"swiglu_limit": 0.01}]}
    for release, (needed, calls) in itertools.product(SIGNATURES, since.items()):
        backend.release = release
        for call in calls:
            if release >= needed:
                check(backend, **call)
                continue
            with pytest.raises(Unsupported, match=f"vllm-ascend {needed if release >= '0.15' else '0.15'}"):
                check(backend, **call)

    sys.modules["torch_npu"].npu.get_soc_version = lambda: A2
    with pytest.raises(Unsupported, match="only for an Atlas A3"):
        check(backend)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
