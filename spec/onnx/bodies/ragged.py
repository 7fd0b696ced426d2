"""Bodies of the products of rows that are sorted by expert."""

from collections.abc import Callable

from moespec.spec.onnx.model import element_type
from moespec.spec.tensors import Attrs
from .builder import FLOAT, Builder, Value
from .layers import float_layer, fusable_product, is_fusable, quantized_layer
from .schemes import SCHEMES, calibrated_scale
from .slots import Take, over_runs, run_starts


def ragged_mat_mul(
    g: Builder, attrs: Attrs, rows: Value, weights: Value, counts: Value, bias: Value | None = None
) -> list[Value]:
    layer = float_layer(g, weights, bias, transposed=attrs["transB"])
    width, flat = weights.size(1 if attrs["transB"] else 2), _unpadded(g, attrs, rows)

    def by_expert() -> Value:
        return _products(g, attrs, rows, counts, width, lambda each, take: layer(take(flat).to(FLOAT), each))

    def all_at_once() -> Value:
        """A runtime widens a constant matrix once, when it loads the model."""
        return layer(_once_checked(rows, counts), g.Identity(0))

    return [
        g.CastLike(by_expert() if attrs["padded"] else _if_alone(g, weights, all_at_once, by_expert), rows)
    ]


def quantized_ragged_mat_mul(
    g: Builder,
    attrs: Attrs,
    rows: Value,
    weights: Value,
    scales: Value,
    counts: Value,
    bias: Value | None = None,
    zeros: Value | None = None,
    tensor_scale: Value | None = None,
    row_scales: Value | None = None,
    input_scale: Value | None = None,
) -> list[Value]:
    """``attrs`` also has ``rows_are_codes``."""
    scheme, are_codes = SCHEMES.get(attrs["activation_scheme"]), attrs["rows_are_codes"]
    as_written = rows.is_uint8() if are_codes else g.Not(rows.is_uint8())
    counts = counts + g.require(as_written, f"this body is for rows of {'codes' if are_codes else 'floats'}")
    if row_scales is not None:
        # Slice does not take E4M3, which is the type of those that come with a calibrated scale.
        row_scales = _unpadded(g, attrs, row_scales.to(FLOAT) if input_scale is not None else row_scales)

    def by_expert() -> Value:
        layer = quantized_layer(g, attrs, weights, scales, zeros, tensor_scale, bias)
        flat = _unpadded(g, attrs, rows)

        def compute(expert: Value, take: Take) -> Value:
            own, calibrated = take(flat), calibrated_scale(g, input_scale, expert)
            if scheme is None:
                return layer(own.to(FLOAT), expert)
            if are_codes:
                return layer(scheme.decoded(g, own, row_scales and take(row_scales), calibrated), expert)
            return layer(scheme.coarsened(g, own.to(FLOAT), calibrated), expert)

        return _products(g, attrs, rows, counts, weights.size(1), compute)

    def all_at_once() -> Value:
        return fusable_product(g, attrs, _once_checked(rows, counts), weights, scales, zeros, bias)

    if is_fusable(g, attrs) and not attrs["padded"]:
        out = _if_alone(g, weights, all_at_once, by_expert)
    else:
        out = by_expert()
    return [out.to(element_type(attrs["out_type"])) if are_codes else g.CastLike(out, rows)]


def _if_alone(g: Builder, weights: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """With one expert, the product is that of a dense layer."""
    return g.branch(g.Equal(weights.size(0), 1), then, otherwise)


def _once_checked(rows: Value, counts: Value) -> Value:
    """A lone expert's count matters only for its check, since the rows beyond it may give anything."""
    return rows.to(FLOAT) + counts[0].to(FLOAT).taint()


def _unpadded(g: Builder, attrs: Attrs, rows: Value) -> Value:
    """As a matrix, in which each expert's rows follow one another."""
    return g.Flatten(rows, axis=2) if attrs["padded"] else rows


def _products(
    g: Builder,
    attrs: Attrs,
    rows: Value,
    counts: Value,
    width: Value,
    compute: Callable[[Value, Take], Value],
) -> Value:
    """In float32 and in the layout of ``rows``, with zeros where no expert owns the row."""
    if not attrs["padded"]:
        row = g.arange(rows.size(0))
        return over_runs(g, counts, width, compute)[g.Where(row < g.ReduceSum(counts), row + 1, 0)]
    place = g.arange(rows.size(1))
    products = over_runs(g, counts, width, compute, starts=g.arange(rows.size(0)) * rows.size(1))
    return products[g.Where(place < counts.column(), run_starts(g, counts).column() + place + 1, 0)]
