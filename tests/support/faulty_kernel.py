"""A copy by two programs, with faults that the plain interpreter would let pass."""

import triton
import triton.language as tl


@triton.jit
def copy(source, target, FAULT: tl.constexpr):
    place = tl.program_id(0) * 8 + tl.arange(0, 8)
    values = tl.load(source + place + (1 if FAULT == "overrun" else 0))
    if FAULT == "neighbour":
        values += tl.load(target + 15 - place)
    tl.store(target + (place % 8 if FAULT == "collision" else place), values)
