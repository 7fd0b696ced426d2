"""Dispatch: spec/operators/Dispatch.md."""

import numpy as np

from moespec.spec.tensors import Array, Tensors


def dispatch(x: Array, ids: Array, *, num_experts: int) -> Tensors:
    experts = ids.reshape(-1)
    used = np.flatnonzero(experts >= 0)
    slot_of_row = used[np.argsort(experts[used], kind="stable")]

    rows = np.zeros((ids.size, x.shape[1]), x.dtype)
    rows[: len(used)] = x[slot_of_row // ids.shape[1]]
    index = np.full(ids.size, -1, np.int32)
    index[slot_of_row] = np.arange(len(used))
    counts = np.bincount(experts[used], minlength=num_experts).astype(np.int64)
    return {"rows": rows, "index": index.reshape(ids.shape), "counts": counts}
