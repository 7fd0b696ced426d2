"""A fault on one rank is a clear error on all of them."""

import ctypes
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import moespec
from moespec.distributed import Group, register_group
from moespec.runtime.library import c_library
from moespec.spec.counterexamples import counterexamples, example
from moespec.spec.registry import operator
from support.binding import experts_call, run_kernel
from support.ranks import HEADER_BYTES, OPENING_BYTES, Grid, Mailbox, ThreadEngine, dealt, int8_layer, spread

FFN, FIRST, SECOND = "DispatchFFNCombine", "AlltoAllAllGatherBatchMatMul", "BatchMatMulReduceScatterAlltoAll"
PARALLEL = "ExpertParallelExperts"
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


@pytest.mark.parametrize(
    ("placements", "words"),
    [
        (([0, 0, 1, 1], [1, 1, 0, 0]), "the digest of placement is"),
        (([0, 1, 1, 1], [0, 1, 1, 1]), "experts, and has L = 2"),
    ],
)
def test_a_misplaced_expert_is_refused_on_all_ranks_unless_they_differ_in_more(placements, words):
    inputs = dealt(experts_call(), [0, 0, 1, 1], [4, 5])
    inputs = [each | {"placement": np.int32(own)} for each, own in zip(inputs, placements, strict=True)]
    with Grid(2) as grid:
        with pytest.raises(moespec.ConstraintError) as expected:
            moespec.validate(PARALLEL, inputs, grid.attrs(PARALLEL))
        for error in grid.run(PARALLEL, inputs, {}):
            assert (error.constraint, words in error.detail) == (expected.value.constraint, True)
        for error in grid.run(PARALLEL, inputs, {}, odd_attrs={"activation": "relu"}):
            assert error.constraint == ranks_constraint(PARALLEL)


@pytest.fixture(scope="module")
def small_arena():
    """Options for a session whose kernels can have 2 MiB."""
    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", arena, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg(2 << 20, 0, 2 << 20, -1))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    return options


def call_of_size(op, rows):
    """Each rank's inputs, the attributes and the grid. A row is about 1 KiB."""
    if op == FFN:
        return spread(int8_layer(rows, 512, k=1), 2, [rows]), {"max_output_size": rows}, (2, 1)
    if op == PARALLEL:
        layer = experts_call(tokens=rows, width=256, experts=2, k=4)
        return dealt(layer, [0, 1], [rows, 0]), {}, (2, 1)
    shapes = {FIRST: [(2, rows // 2, 64), (1, 128, 256)], SECOND: [(1, rows, 8), (1, 8, 512)]}[op]
    inputs = {name: np.ones(shape, np.float16) for name, shape in zip(("x", "weight"), shapes, strict=True)}
    return [inputs] * 4, {"act_type": 3} if op == FIRST else {}, (2, 2)


@pytest.mark.parametrize("op", [PARALLEL, FFN, FIRST, SECOND])
def test_a_rank_that_runs_out_of_memory_at_any_point_tells_the_others(op, small_arena):
    def run_on(rank):
        model = moespec.make_model(op, inputs[rank], grid.attrs(op, rank) | attrs)
        options = small_arena if rank == grid.size - 1 else None
        return moespec.run(moespec.session(model, options, threads=1), inputs[rank])

    points = set()
    with Grid(*call_of_size(op, 8)[2]) as grid, ThreadPoolExecutor(grid.size) as pool:
        # The last call fits, and finds the group in order.
        for rows in (12000, 2400, 700, 8):
            inputs, attrs, _ = call_of_size(op, rows)
            grid.ep_engines[0].received.clear()
            *others, own = (each.exception() for each in [pool.submit(run_on, n) for n in range(grid.size)])
            if own is None:
                assert not any(others)
                continue
            assert all("memory" in str(error) and "(from rank 1 of group" in str(error) for error in others)
            points.add(len(grid.ep_engines[0].received))
    assert own is None
    assert len(points) >= (1 if op == SECOND else 2)  # That one takes nearly all its memory first.


# Places in what rank 1 receives from rank 0: which collective, and the byte of an int32 to overwrite.
@pytest.mark.parametrize(
    ("op", "collective", "byte", "value"),
    [
        (PARALLEL, 0, 8, 12),  # A parcel's size,
        (PARALLEL, 0, HEADER_BYTES, 2),  # an expert,
        (FFN, 2, HEADER_BYTES, 1000),  # a token,
        (FFN, 2, HEADER_BYTES + 4, -5),  # an expert,
        (FFN, 0, HEADER_BYTES, -1),  # and a count.
    ],
)
def test_damaged_parcels_are_refused_on_all_ranks(op, collective, byte, value):
    inputs, attrs, _ = call_of_size(op, 6)
    with Grid(2) as grid:
        engine = grid.ep_engines[1]
        exchange = engine.all_to_all

        def damaging(send, send_bytes, receive, receive_bytes):
            exchange(send, send_bytes, receive, receive_bytes)
            if len(engine.received) == collective + 1:
                receive[byte : byte + 4].view(np.int32)[0] = value

        engine.all_to_all = damaging
        assert all("has arrived damaged" in str(error) for error in grid.run(op, inputs, attrs))


class Echo:
    """Rank 0 of two, whose peer sends what it does."""

    rank, size = 0, 2

    def abandon(self, status=1):
        pass

    def all_to_all(self, send, send_bytes, receive, receive_bytes):
        receive[:] = send


def idle_call():
    return dealt(experts_call(experts=2), [0, 1], [0, 0])[0], {"group": "ep", "world_size": 2}


def test_a_size_beyond_its_envelope_ends_the_group():
    class Lying(Echo):
        def all_to_all(self, send, send_bytes, receive, receive_bytes):
            receive[:] = send
            receive[OPENING_BYTES + 8 : OPENING_BYTES + 16].view(np.int64)[0] = OPENING_BYTES

    with Group("ep", Lying()), pytest.raises(moespec.MoespecError, match="from rank 1 are damaged"):
        run_kernel(PARALLEL, *idle_call())


def test_ctrl_c_while_a_kernel_works_reaches_the_caller_and_is_never_taken_for_success():
    """The signal is then pending as the library calls Python, before any line of the engine runs."""
    inputs, attrs = idle_call()
    session = moespec.session(moespec.make_model(PARALLEL, inputs, attrs), threads=1)
    holds_the_group, is_sent = threading.Event(), threading.Event()

    class Slow(Echo):
        def all_to_all(self, *arguments):
            holds_the_group.set()
            is_sent.wait()
            super().all_to_all(*arguments)

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        is_sent.set()

    with Group("ep", Slow()), ThreadPoolExecutor(1) as pool:
        other = pool.submit(moespec.run, session, inputs)
        holds_the_group.wait()
        threading.Timer(
            0.2, interrupt
        ).start()  # By then this thread waits for the group, inside the library.
        with pytest.raises(KeyboardInterrupt):
            moespec.run(session, inputs)
        assert other.result()["out"].size == 0


def test_a_table_of_the_first_release_still_serves():
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    gather_type = ctypes.CFUNCTYPE(pointer, pointer, pointer, pointer, count)
    counts = ctypes.POINTER(count)
    exchange_type = ctypes.CFUNCTYPE(pointer, pointer, pointer, counts, pointer, counts)

    class Table(ctypes.Structure):
        _fields_ = (
            ("version", ctypes.c_uint32),
            ("rank", ctypes.c_int32),
            ("size", ctypes.c_int32),
            ("state", pointer),
            ("all_gather", gather_type),
            ("all_to_all", exchange_type),
        )

    def view(address, size):
        return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)

    def all_gather(_, send, receive, size):
        engine.all_gather(view(send, size), view(receive, 2 * size))

    def all_to_all(_, send, sent, receive, received):
        engine.all_to_all(view(send, sum(sent[:2])), sent[:2], view(receive, sum(received[:2])), received[:2])

    inputs, attrs, _ = call_of_size(FFN, 600)
    table = Table(1, 1, 2, None, gather_type(all_gather), exchange_type(all_to_all))
    with Grid(2) as grid:
        engine, expected = grid.ep_engines[1], grid.run(FFN, inputs, attrs)
        assert not c_library().MoespecRegisterGroup(b"from C", ctypes.byref(table))
        outputs = grid.run(FFN, inputs, attrs, odd_attrs={"group": "from C"})
        c_library().MoespecUnregisterGroup(b"from C")
    np.testing.assert_equal(outputs, expected)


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
