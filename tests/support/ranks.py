"""Ranks as threads of one process, and the layer that the distributed tests share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

import moespec
from moespec.distributed import Group
from support.binding import run_kernel

PATIENCE = 120
HEADER_BYTES = 32
OPENING_BYTES = HEADER_BYTES + 8000


class Mailbox:
    def __init__(self, size, timeout=PATIENCE):
        self.barrier = threading.Barrier(size, timeout=timeout)
        self.parts = [None] * size


class ThreadEngine:
    def __init__(self, mailbox, rank):
        self.mailbox, self.rank, self.size = mailbox, rank, len(mailbox.parts)
        self.received = []
        """The bytes that came in each collective."""

    def abandon(self, status=1):
        pass

    def all_gather(self, send, receive):
        self.all_to_all(np.tile(send, self.size), [send.size] * self.size, receive, [send.size] * self.size)

    def all_to_all(self, send, send_bytes, receive, receive_bytes):
        self.mailbox.parts[self.rank] = np.split(send, np.cumsum(send_bytes)[:-1])
        self.mailbox.barrier.wait()
        arrived = [parts[self.rank] for parts in self.mailbox.parts]
        assert [part.size for part in arrived] == list(receive_bytes)
        receive[:] = np.concatenate(arrived)
        self.received.append(receive.size)
        self.mailbox.barrier.wait()


class Grid(ExitStack):
    """ep x tp ranks. The process has one registry of groups, so each rank has its own names for them."""

    def __init__(self, ep, tp=1, timeout=PATIENCE):
        super().__init__()
        self.ep, self.tp, self.size = ep, tp, ep * tp
        ep_boxes = [Mailbox(ep, timeout) for _ in range(tp)]
        tp_boxes = [Mailbox(tp, timeout) for _ in range(ep)]
        self.ep_groups, self.ep_engines, self.tp_engines = [], [], []
        for rank in range(self.size):
            e, t = divmod(rank, tp)
            self.ep_engines.append(ThreadEngine(ep_boxes[t], e))
            self.ep_groups.append(self.enter_context(Group(f"ep{rank}", self.ep_engines[-1])))
            self.tp_engines.append(ThreadEngine(tp_boxes[e], t))
            self.enter_context(Group(f"tp{rank}", self.tp_engines[-1]))

    def attrs(self, op, rank=0):
        if op in ("DispatchFFNCombine", "ExpertParallelExperts"):
            return {"group": f"ep{rank}", "world_size": self.ep}
        return {
            "group_ep": f"ep{rank}",
            "group_tp": f"tp{rank}",
            "ep_world_size": self.ep,
            "tp_world_size": self.tp,
        }

    def run(self, op, inputs, attrs, odd_attrs=None, **settings):
        """Each rank's outputs, or its exception. `odd_attrs` changes the attributes of the last rank."""

        def one_rank(rank):
            own = self.attrs(op, rank) | attrs | (odd_attrs if odd_attrs and rank == self.size - 1 else {})
            return run_kernel(op, inputs[rank], own, **settings)

        with ThreadPoolExecutor(self.size) as pool:
            futures = [pool.submit(one_rank, rank) for rank in range(len(inputs))]
        return [future.exception() or future.result() for future in futures]


def run_on_ranks(op, inputs, attrs, **settings):
    """Each rank's outputs, or its exception. A list of one runs alone, whatever the attributes say."""
    if len(inputs) == 1:
        try:
            return [run_kernel(op, inputs[0], attrs, **settings)]
        except moespec.MoespecError as error:
            return [error]
    unnamed = {name: value for name, value in attrs.items() if not name.startswith("group")}
    with Grid(attrs.get("ep_world_size", len(inputs)), attrs.get("tp_world_size", 1)) as grid:
        return grid.run(op, inputs, unnamed, **settings)


def int8_layer(tokens=37, width=42, inner=24, experts=8, k=3, dtype=np.float16):
    """The inputs of DispatchFFNCombine for one rank that holds everything."""
    random = np.random.default_rng(0)
    return {
        "x": random.normal(size=(tokens, width)).astype(dtype),
        "weight1": random.integers(-127, 128, (experts, width, 2 * inner), np.int8),
        "weight2": random.integers(-127, 128, (experts, inner, width), np.int8),
        "expert_idx": random.integers(-1, experts, (tokens, k), np.int32),
        "scale1": random.uniform(1e-3, 2e-3, (experts, 2 * inner)).astype(np.float32),
        "scale2": random.uniform(1e-3, 2e-3, (experts, width)).astype(np.float32),
        "probs": random.random((tokens, k), np.float32),
        "x_active_mask": random.random(tokens) < 0.9,
    }


def spread(layer, ranks, token_cuts=None):
    """The same layer as a list of inputs, with its experts and tokens dealt to the ranks."""
    of_experts = ("weight1", "weight2", "scale1", "scale2")
    parts = {
        name: np.array_split(array, ranks if name in of_experts or token_cuts is None else token_cuts)
        for name, array in layer.items()
    }
    return [{name: each[rank].copy() for name, each in parts.items()} for rank in range(ranks)]


def dealt(layer, holders, tokens):
    """A call of Experts or QuantizedExperts as each rank's inputs. Rank r gets `tokens[r]` tokens."""
    ends = np.cumsum(tokens)
    return [
        {
            name: array[end - count : end]
            if name in ("x", "ids", "weights")
            else array[np.equal(holders, rank)]
            for name, array in layer.items()
        }
        for rank, (count, end) in enumerate(zip(tokens, ends, strict=True))
    ]
