"""RandomRouting: spec/operators/RandomRouting.md."""

from moespec.spec.tensors import Array, Tensors


def random_routing(prob: Array, topk_value: Array, topk_idx: Array) -> Tensors:
    out = topk_idx.copy()
    if out.shape[1] > 1:
        # In the inputs' own type, so the doubled value may overflow. A NaN compares false.
        doubled = topk_value[:, 1] + topk_value[:, 1]
        out[doubled < prob, 1] = -1
    return {"out": out}
