"""The operators on CUDA tensors, put together from the kernels.

Only two things wait for the device: the number of rows of an unpadded GateDispatchPartial, and the
sizes of DispatchFFNCombine's exchange.
"""
