"""Tile shapes. They are chosen from shapes alone, so that nothing is tuned or read back at run time."""

import functools
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def cdiv(size: int, block: int) -> int:
    """triton.cdiv takes microseconds, and at one token the host is the bottleneck."""
    return -(-size // block)


def matmul_tile(
    rows_per_expert: float, depth: int, operand: torch.Tensor, *, aligned: bool, crowded: bool
) -> Tile:
    """All but the largest fit the 99 KiB of shared memory that every GPU since sm_80 gives a program.

    A `crowded` product needs registers for more than its sums: to decode weights, for a scale in each
    column of an FP8 tile, or for soft caps.
    """
    if operand.dtype == torch.float8_e4m3fn:
        return _fp8_tile(rows_per_expert, aligned=aligned, crowded=crowded)
    if not aligned:
        # Loads go element by element and cannot be pipelined, so a larger tile would only spill registers.
        return Tile(32, 64, 32, 8, 2)
    size = operand.element_size()
    if rows_per_expert <= 12:
        # Reading the weights is the cost: narrow tiles spread it over the GPU, deep ones keep it in flight.
        return Tile(16, 64, 32, 4, 3) if size == 4 else Tile(16, 64, 256 // size, 4, 4)
    if size == 4:
        return Tile(64, 64, 32, 8, 3)
    if rows_per_expert <= 64:
        return Tile(64, 128, 128 // size, 8 if crowded else 4, 4)
    if size == 1 or crowded or not is_hopper(operand.device):
        return Tile(128, 128, 128 // size, 8, 3)
    if depth >= 1024:
        # One program fills a multiprocessor and nothing hides its start and end, so its loop must be long.
        return Tile(128, 256, 64, 8, 4)
    return Tile(128, 128, 64, 4, 3)


def _fp8_tile(rows_per_expert: float, *, aligned: bool, crowded: bool) -> Tile:
    """Hopper's FP8 instruction takes 64 rows at least. A step's sum and the total both need registers."""
    if not aligned:
        return Tile(64, 32, 32, 4, 2)
    if rows_per_expert <= 64:
        return Tile(64, 64 if crowded or rows_per_expert <= 12 else 128, 128, 4, 4)
    return Tile(128, 64 if crowded else 128, 128, 8, 3)


def whole_row_tile(width: int) -> dict[str, int]:
    """For kernels in which a program walks the whole of its rows. A scheme's block divides the columns."""
    return (
        {"ROWS": 8, "COLUMNS": 512, "num_warps": 8}
        if width > 128
        else {"ROWS": 32, "COLUMNS": 128, "num_warps": 8}
    )


def row_tile(width: int) -> dict[str, int]:
    """For kernels that stream rows: 16 bytes a thread in 16-bit types, with few lanes idle on narrow rows."""
    return {"ROWS": 1, "COLUMNS": 1024} if width > 256 else {"ROWS": 16, "COLUMNS": 64}


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """The interpreter counts as one, so that it runs the largest tile too."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9
