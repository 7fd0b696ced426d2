"""The operators on torch tensors: `plain` in torch's own operators, and `triton` for NVIDIA GPUs.

Each has a function for each operator, from the tensors, the attributes with their defaults and, on several
ranks, the process groups, to the outputs. `OPSET` is the latest opset whose features they implement.
Importing these three packages imports neither torch nor Triton.
"""
