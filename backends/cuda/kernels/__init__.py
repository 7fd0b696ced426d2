"""Triton kernels, each next to the function that launches it. These rules hold for all of them.

- Tensors are contiguous, and any offset that grows with a tensor's size is 64 bits wide.
- Grids have one axis, because the other two stop at 65,535 programs.
- No program reads or writes what another program of the same launch writes. There are no atomics,
  so results repeat bit for bit.
- Attributes and sizes are run-time arguments. Only tiles, dtypes and alignment cause a compilation.
- An id, index or count out of range is skipped or clamped, and never used as an address.
"""
