"""The recurrent kernel at sizes that fill no vector. tests/export/test_recurrence.py has the hard values."""

import numpy as np
import pytest

from moespec.runtime.recurrence import with_own_recurrence
from moespec.runtime.rewriting import INTERNAL_DOMAIN
from support.recurrence import assert_close, corner_calls, gated, linear_attention, one_node, run, selective


def test_every_corner_is_right():
    for op_type, feeds, expected in corner_calls():
        assert_close(run(one_node(op_type, INTERNAL_DOMAIN, feeds), feeds), expected)


@pytest.mark.parametrize(
    ("changes", "op_type"),
    [
        ({}, "GatedRecurrence"),
        ({"scale": 0.0}, "LinearAttention"),
        ({"update_rule": "delta"}, "LinearAttention"),
        ({"update_rule": "gated"}, "LinearAttention"),  # which ignores the beta that it is given
        ({"q_num_heads": 8}, "LinearAttention"),
    ],
)
def test_only_what_the_kernel_computes_is_given_to_it(changes, op_type):
    assert with_own_recurrence(linear_attention(gated(), **changes)).graph.node[0].op_type == op_type


@pytest.mark.parametrize(("op_type", "feeds"), [("GatedRecurrence", gated()), ("SelectiveScan", selective())])
def test_every_misshapen_input_is_refused(op_type, feeds):
    for name, x in feeds.items():
        for other in (
            x.astype(np.float16),
            x[..., :0],
            x[None],
            *(x.repeat(3, axis) for axis in range(x.ndim)),
        ):
            changed = feeds | {name: other}
            with pytest.raises(Exception, match=r"Message: \w+ must be|Type Error"):
                run(one_node(op_type, INTERNAL_DOMAIN, changed), changed)
