"""The operators on CUDA tensors, put together from the kernels.

Only an unpadded GateDispatchPartial, DispatchFFNCombine and ExpertParallelExperts wait for the device.
"""
