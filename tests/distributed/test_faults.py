"""A fault on one rank is a clear error on all of them."""

import ctypes

import pytest

import moespec
from moespec.distributed import Group, register_group
from moespec.runtime.library import c_library
from moespec.spec.counterexamples import counterexamples, example
from moespec.spec.registry import operator
from support.ranks import Grid, Mailbox, ThreadEngine, int8_layer, spread

FFN, FIRST, SECOND = "DispatchFFNCombine", "AlltoAllAllGatherBatchMatMul", "BatchMatMulReduceScatterAlltoAll"
ROOMY = {"max_output_size": 1000}


def ranks_constraint(op):
    return next(each.id for each in operator(op).constraints if each.check == "ranks")


def test_a_bad_id_on_one_rank_stops_all_and_leaves_the_group_usable():
    inputs = spread(int8_layer(), 4)
    bad = [*inputs[:2], inputs[2] | {"expert_idx": inputs[2]["expert_idx"] + 8}, inputs[3]]
    with Grid(4) as grid:
        with pytest.raises(moespec.ConstraintError) as expected:
            moespec.validate(FFN, bad, grid.attrs(FFN) | ROOMY)
        errors = grid.run(FFN, bad, ROOMY)
        assert [error.constraint for error in errors] == [expected.value.constraint] * 4
        assert "from rank 2 of group 'ep0'" in errors[0].detail
        moespec.conformance.assert_conforms(
            FFN, inputs, grid.attrs(FFN) | ROOMY, grid.run(FFN, inputs, ROOMY)
        )


@pytest.mark.parametrize("op", [FIRST, SECOND])
def test_a_refusal_crosses_the_grid_to_ranks_that_share_no_group_with_it(op):
    inputs, _ = example(op)
    with Grid(2, 2) as grid:
        errors = grid.run(op, [inputs] * 4, {}, odd_attrs={"transpose_weight": 7})
    assert all("got transpose_weight = 7" in error.detail for error in errors)


@pytest.mark.parametrize("op", [FFN, FIRST, SECOND])
def test_ranks_that_disagree_on_sizes_break_the_constraint_that_python_names(op):
    (case,) = (each for each in counterexamples(op) if each.constraint == ranks_constraint(op))
    shape = (len(case.inputs), 1) if op == FFN else (case.attrs["ep_world_size"], case.attrs["tp_world_size"])
    with Grid(*shape) as grid:
        errors = grid.run(op, case.inputs, {k: v for k, v in case.attrs.items() if k not in grid.attrs(op)})
    assert [error.constraint for error in errors] == [case.constraint] * len(errors)


@pytest.mark.parametrize(
    ("odd_attrs", "words"),
    [
        ({"max_output_size": 10005}, "max_output_size is 1000 on rank 0 and 10005 on rank 1"),
        ({"swiglu_limit": 7.5}, "swiglu_limit is 0 on rank 0 and 7.5 on rank 1"),
        ({"world_size": 3}, "group 'ep1' has 2 ranks, not 3"),
    ],
)
def test_ranks_that_disagree_on_attributes_say_where(odd_attrs, words):
    with Grid(2) as grid:
        for error in grid.run(FFN, spread(int8_layer(), 2), ROOMY, odd_attrs):
            assert error.constraint == ranks_constraint(FFN)
            assert words in error.detail


def test_an_unknown_group_is_named_and_its_peers_give_up():
    inputs = spread(int8_layer(), 2)
    with Grid(2, timeout=0.2) as grid:
        waiting, lost = grid.run(FFN, inputs, ROOMY, odd_attrs={"group": "nowhere"})
        assert "no group named 'nowhere' is registered" in str(lost)
        assert "rank 0 of group 'ep0' lost contact" in str(waiting)
        # A late peer must not be paired with the next call.
        (again,) = grid.run(FFN, inputs[:1], ROOMY)
        assert "group 'ep0' cannot be used: an earlier call lost contact" in str(again)


def test_a_name_serves_one_group_at_a_time():
    engine = ThreadEngine(Mailbox(2), 0)
    with Group("ep", engine) as first, pytest.raises(moespec.MoespecError, match="the name is taken"):
        Group("ep", engine)
    with Group("ep", engine):
        first.close()  # Must not close its successor.
        with pytest.raises(moespec.MoespecError, match="the name is taken"):
            Group("ep", engine)


@pytest.mark.parametrize(
    ("name", "timeout", "words"),
    [("", 1, "cannot name a group"), ("ep", 0, "timeout must be"), ("ep", 1, "ProcessGroup, got object")],
)
def test_bad_registrations_are_explained(name, timeout, words):
    with pytest.raises(moespec.MoespecError, match=words):
        register_group(name, object(), timeout=timeout)


def test_a_table_from_the_future_is_refused():
    register = c_library().MoespecRegisterGroup
    register.restype = ctypes.c_char_p
    assert b"version" in register(b"ep", (ctypes.c_uint32 * 16)(2))
