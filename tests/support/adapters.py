"""Adapters that misbehave, each in one way. Workers load them from this file."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from moespec.conformance import Backend, Unavailable, Unsupported

HOSTILE = "<script>alert(1)</script>]]>&\x1b[31m[bold red]\x00\ud800"


def leave_pid(pid=None):
    """Let the test find the processes that must be gone afterwards."""
    if folder := os.environ.get("ADAPTER_PIDS"):
        Path(folder, str(pid or os.getpid())).touch()


class Right(Backend):
    """The least that an adapter can be."""

    name = "right"
    supports = {"Combine": ["float32"]}

    def run(self, op, inputs, attrs):
        rows, weights, index = inputs["rows"], inputs["weights"], inputs["index"]
        out = np.zeros((len(index), rows.shape[1]))
        for token, slot in zip(*np.nonzero((index >= 0) & (weights != 0)), strict=True):
            with np.errstate(all="ignore"):
                out[token] += np.float64(weights[token, slot]) * rows[index[token, slot]]
        return {"out": out.astype(rows.dtype)}


class Scripted(Right):
    """Misbehaves as the attribute `act` says, so that one worker can show many faults."""

    def run(self, op, inputs, attrs):
        leave_pid()
        good = super().run(op, inputs, attrs)
        return getattr(self, attrs.get("act", "behave"))(inputs, good)

    def behave(self, inputs, good):
        if getattr(self, "spoilt", False):
            raise RuntimeError("an earlier error is still pending")
        return good

    def segfault(self, inputs, good):
        ctypes.string_at(0)

    def abort(self, inputs, good):
        os.abort()

    def exit(self, inputs, good):
        sys.exit(0)

    def hang(self, inputs, good):
        leave_pid(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        ctypes.PyDLL(None).sleep(600)

    def gorge(self, inputs, good):
        self.hoard = np.ones(600 << 20, np.uint8)
        time.sleep(600)

    def chatter(self, inputs, good):
        print("x" * 1_000_000)
        os.write(1, b"\xff\x00 last words\n")
        return good

    def spoil(self, inputs, good):
        self.spoilt = True
        raise RuntimeError("illegal memory access")

    def leak(self, inputs, good):
        self.leaked = [*getattr(self, "leaked", ()), np.ones(4 << 20, np.uint8)]
        return good

    def annotate(self, inputs, good):
        error = ValueError("the cause")
        error.__notes__ = ["while tuning"]
        raise error

    def bury(self, inputs, good):
        print("noise\n" * 3000, "ptxas fatal: the first cause", "\nnoise" * 30000)
        raise ValueError("at 1:1\n" + "a line of source\n" * 500 + "the last cause")

    def decline(self, inputs, good):
        raise Unsupported("not today")

    def scribble(self, inputs, good):
        inputs["weights"][...] = 7
        return good

    def nothing(self, inputs, good):
        return None

    def a_list(self, inputs, good):
        return {"out": good["out"].tolist()}

    def objects(self, inputs, good):
        return {"out": good["out"].astype(object)}

    def enormous(self, inputs, good):
        return {"out": np.broadcast_to(np.float32(0), (1 << 20, 1 << 20))}

    def other_key(self, inputs, good):
        return {"y": good["out"]}

    def other_shape(self, inputs, good):
        return {"out": good["out"][None]}

    def other_dtype(self, inputs, good):
        return {"out": good["out"].astype(np.float64)}


class LosesLastColumn(Right):
    name = "loses-last-column"

    def run(self, op, inputs, attrs):
        outputs = super().run(op, inputs, attrs)
        if outputs["out"].shape[1] > 2:
            outputs["out"][:, -1] = 0
        return outputs


class Picky(Right):
    """Two limits that it does not claim, and a fault."""

    supports = {"Combine": ["float32", "float16"]}

    def run(self, op, inputs, attrs):
        if inputs["rows"].shape[1] % 4:
            raise ValueError(f"rows of shape {inputs['rows'].shape} are not aligned")
        if (inputs["index"] < 0).any():
            raise Unsupported("no slot may be empty")
        return super().run(op, inputs | {name: inputs[name][:, :4] for name in ("index", "weights")}, attrs)


class WrongOnRandomData(Right):
    """Right only where the rows fit in float16, as those of an exact case do."""

    def run(self, op, inputs, attrs):
        return super().run(op, {**inputs, "rows": inputs["rows"].astype("f2").astype("f4")}, attrs)


class CachesByShape(Right):
    def __init__(self):
        self.cache = {}

    def run(self, op, inputs, attrs):
        rows = self.cache.setdefault(inputs["rows"].shape, inputs["rows"])
        return super().run(op, {**inputs, "rows": rows}, attrs)


class WrongTheSecondTime(Right):
    def __init__(self):
        self.seen = set()

    def run(self, op, inputs, attrs):
        key = b"".join(array.tobytes() for array in inputs.values())
        out = super().run(op, inputs, attrs)["out"] * (2 if key in self.seen else 1)
        self.seen.add(key)
        return {"out": out}


class ClaimsToRefuse(Right):
    refuses_invalid = True

    def run(self, op, inputs, attrs):
        return {"out": np.zeros((1, 1), np.float32)}


class Declines(Right):
    def run(self, op, inputs, attrs):
        raise Unsupported("not today")


class Crashes(Right):
    def run(self, op, inputs, attrs):
        os._exit(7)


class Stalls(Right):
    """Right for a few calls, then never again."""

    calls = 0

    def run(self, op, inputs, attrs):
        self.calls += 1
        if self.calls > 8:
            leave_pid()
            time.sleep(600)
        return super().run(op, inputs, attrs)


class Hangs(Right):
    def run(self, op, inputs, attrs):
        leave_pid()
        Scripted().hang(None, None)


class Hostile(Right):
    name = HOSTILE

    def run(self, op, inputs, attrs):
        raise ValueError(HOSTILE)

    def describe(self):
        return {HOSTILE: HOSTILE}


class ClaimsMore(Right):
    supports = {"Combine": ["float32"], "Experts": ["float32"]}
    limits = {"Experts": ["H == 12345"]}


class Simulated(Right):
    simulated = True


class Idle(Backend):
    name = "idle"


class NoDevice(Right):
    def __init__(self):
        raise Unavailable("no Foo device was found; pip install foo-driver")


class CrashesOnStart(Right):
    def __init__(self):
        os.abort()


class BuriesItsCause(Right):
    def __init__(self):
        print("noise\n" * 300, "libfoo.so: cannot open shared object file", "\nnoise" * 300, flush=True)
        os._exit(1)


class OverRanks(Backend):
    """BatchMatMulReduceScatterAlltoAll from collectives alone, which needs the right `groups`."""

    name = "over-ranks"
    supports = {"BatchMatMulReduceScatterAlltoAll": ["float16"]}

    def gather(self, group, value):
        return group.allgather(value)

    def position(self, group):
        return group.rank

    def run(self, op, inputs, attrs):
        import moespec

        leave_pid()
        ep, tp = self.groups[attrs["group_ep"]], self.groups[attrs["group_tp"]]
        rank = self.position(ep) * attrs["tp_world_size"] + self.position(tp)
        self.trouble(rank, attrs.pop("act", ""))
        everyone = [each for row in self.gather(ep, self.gather(tp, inputs)) for each in row]
        return moespec.reference(op, everyone, attrs)[rank]

    def trouble(self, rank, act):
        if rank == 2 and act:
            getattr(Scripted(), act)(None, None)


class OverTorchRanks(OverRanks):
    launcher = "torch"

    def gather(self, group, value):
        import torch.distributed

        gathered = [None] * group.size()
        torch.distributed.all_gather_object(gathered, value, group)
        return gathered

    def position(self, group):
        return group.rank()
