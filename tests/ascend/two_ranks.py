"""Started by test_ascend.py on two ranks: DispatchFFNCombine through either signature of vllm-ascend."""

import sys

import pytest
import torch.distributed as dist

from moespec.conformance import Unsupported, assert_conforms
from moespec.spec.registry import operator
from support.ascend import StandInBackend
from support.bodies import random_call

OP = "DispatchFFNCombine"


def check(backend, tokens=(5, 5), omit=("x_active_mask",), **attrs):
    attrs |= {"world_size": 2, "group": "ep", "max_output_size": 100}
    # Half the scales are negative, which a sign-extended scale word gets wrong.
    calls = [
        random_call(OP, "bfloat16", omit=omit, seed=rank, sizes={"T": count, "N": 40}, attrs=attrs)
        for rank, count in enumerate(tokens)
    ]
    inputs = [tensors | {"expert_idx": tensors["expert_idx"].clip(0)} for tensors, _ in calls]
    outputs = [None, None]
    dist.all_gather_object(
        outputs, backend.run(OP, inputs[dist.get_rank()], operator(OP).with_defaults(attrs))
    )
    assert_conforms(OP, inputs, attrs, outputs)


def main(signature):
    StandInBackend.signature = signature
    backend = StandInBackend()
    dist.init_process_group("gloo")
    backend.groups = {"ep": dist.group.WORLD}
    check(backend)
    check(backend, transB=1)
    for later in ({"omit": ()}, {"swiglu_limit": 0.01}, {"tokens": (0, 7)}, {"tokens": (0, 0)}):
        if signature == "current":
            check(backend, **later)
        else:
            with pytest.raises(Unsupported, match="later vllm-ascend"):
                check(backend, **later)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
