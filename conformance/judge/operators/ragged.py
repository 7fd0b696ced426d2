"""RaggedMatMul and QuantizedRaggedMatMul."""

from collections.abc import Callable

import numpy as np

from moespec.conformance.judge.arithmetic import Arithmetic
from moespec.conformance.judge.call import JudgedCall
from moespec.conformance.judge.columns import FEWEST_COLUMNS, Influence, lost_column
from moespec.conformance.judge.comparisons import Check
from moespec.conformance.judge.estimate import Estimate
from moespec.conformance.judge.evidence import Evidence
from moespec.conformance.judge.matrices import Matrices
from moespec.conformance.judge.quantization import error_influence, kept_remainders
from moespec.conformance.judge.verdict import Failure
from moespec.conformance.judge.witnesses import ideal
from moespec.spec.tensors import Array, dtype_of
from moespec.spec.weight_formats import QuantizedMatrices
from .quantized import Activations, dequantized, liberties
from .slots import bias_rows, stored_matrices


def ragged_mat_mul(call: JudgedCall) -> list[Check]:
    weights = call.inputs["weights"] if call.attrs["transB"] else call.inputs["weights"].swapaxes(1, 2)
    return _products(call, lambda arithmetic: stored_matrices(arithmetic, weights), *weights.shape[1:])


def quantized_ragged_mat_mul(call: JudgedCall) -> list[Check]:
    stored = QuantizedMatrices.of(call.inputs, call.attrs)
    width = stored.codes.shape[1]
    return _products(call, lambda arithmetic: dequantized(arithmetic, call, stored), width, stored.columns)


def _products(
    call: JudgedCall, matrices: Callable[[Arithmetic], Matrices], width: int, depth: int
) -> list[Check]:
    """Each row that an expert owns is a token."""
    inputs, attrs = call.inputs, call.attrs
    rows, counts = inputs["rows"], inputs["counts"]
    ends, count, are_codes = np.cumsum(counts), int(counts.sum()), rows.dtype == np.uint8
    places = np.flatnonzero(np.arange(rows.shape[1]) < counts[:, None]) if attrs["padded"] else None
    activations = Activations(attrs, 1, inputs.get("input_scale"))

    def owned(array: Array, tokens: Array) -> Array:
        return np.asarray(
            array[tokens] if places is None else array[np.divmod(places[tokens], rows.shape[1])]
        )

    def model(arithmetic: Arithmetic, block: slice) -> list[Estimate]:
        tokens = np.arange(block.start, block.stop)
        experts = np.searchsorted(ends, tokens, side="right")
        if are_codes:
            scales = owned(inputs["row_scales"], tokens) if "row_scales" in inputs else None
            operand = activations.decoded(arithmetic, owned(rows, tokens), scales, experts)
        else:
            operand = activations.operand(arithmetic, arithmetic.read(owned(rows, tokens)), experts)
        bias = bias_rows(arithmetic, inputs.get("bias"), experts)
        return [arithmetic.dot(operand, experts, matrices(arithmetic), bias)]

    def probe(evidence: Evidence, tokens: Array) -> Failure | None:
        arithmetic, golden = evidence.arithmetic, evidence.golden
        experts, given = np.searchsorted(ends, tokens, side="right"), arithmetic.read(owned(rows, tokens))
        if activations.has_scheme:
            if (of_out := error_influence(evidence)) is None:
                return None
            influence = of_out.before(matrices(ideal(arithmetic)), experts, depth)
            remainders = activations.remainders(arithmetic, given, experts)
            return kept_remainders(evidence, "the rows", given.value, remainders, influence, 0 * experts)[1]
        size = np.linalg.norm(golden.value, axis=1, keepdims=True)
        judged = size[:, 0] > 0
        of_out = Influence((evidence.got - golden.value) / size, np.ones_like(golden.value)).times(1 / size)
        influence = of_out[judged].before(matrices(ideal(arithmetic)), experts[judged], depth)
        return lost_column(evidence, 1, given.value[judged], influence, attrs["block_size"] or depth)

    quantizes, coarse = activations.has_scheme and not are_codes, attrs.get("activation_bits")
    return [
        call.bounded(
            "out",
            np.empty(0, dtype_of(attrs["out_type"])) if are_codes else rows,
            model,
            count=count,
            cost=max(width, depth),
            weights=width * depth,
            depth=0 if quantizes or coarse else depth,
            probe=probe if quantizes or (coarse and depth >= FEWEST_COLUMNS) else None,
            places=places,
            liberties=liberties(call, rows, activations.calibrated),
        )
    ]
