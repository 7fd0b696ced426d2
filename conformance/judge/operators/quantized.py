"""The operands of the operators on quantised weights."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from moespec.conformance.judge.arithmetic import Arithmetic
from moespec.conformance.judge.bounded import LARGE_ELEMENTS
from moespec.conformance.judge.call import JudgedCall, Liberties
from moespec.conformance.judge.codes import Codes, Remainders, scaled
from moespec.conformance.judge.estimate import Estimate
from moespec.conformance.judge.float_types import FLOAT32, is_power_of_two
from moespec.conformance.judge.matrices import Matrices
from moespec.conformance.judge.ways import Way, Weighting
from moespec.spec import elements
from moespec.spec.activation_schemes import SCHEMES, ActivationScheme
from moespec.spec.tensors import Array, Attrs
from moespec.spec.weight_formats import QuantizedMatrices

_E4M3 = "float8_e4m3fn"


@dataclass(frozen=True)
class Activations:
    """The rows of one product. ``calibrated`` has a scale for each expert, or one for all."""

    attrs: Attrs
    layer: int
    calibrated: Array | None

    @property
    def scheme(self) -> ActivationScheme:
        return SCHEMES[self.attrs["activation_scheme"]]

    @property
    def has_scheme(self) -> bool:
        return self.attrs.get("activation_scheme") in SCHEMES

    def operand(self, arithmetic: Arithmetic, rows: Estimate, experts: Array) -> Estimate:
        """What float rows have become when they meet the weights."""
        if self.has_scheme:
            return arithmetic.quantize(rows, self.scheme, self._scales(experts), "xh"[self.layer - 1])
        if self.attrs.get("activation_bits"):
            block = self.attrs["block_size"] or rows.value.shape[1]
            return arithmetic.coarsen(rows, block, f"int8 {self.layer}")
        return rows

    def remainders(self, arithmetic: Arithmetic, rows: Estimate, experts: Array) -> Remainders:
        return Codes(rows, self.scheme, self._scales(experts), arithmetic.way).remainders()

    def decoded(self, arithmetic: Arithmetic, codes: Array, stored: Array | None, experts: Array) -> Estimate:
        """Rows that arrive as codes."""
        levels = elements.decode(codes, self.scheme.element)
        width = levels.shape[1]
        block = np.arange(width) // (self.scheme.block or width)
        given = arithmetic.read(np.ones((len(codes), 1), np.float32) if stored is None else _values(stored))
        scales = given.value * self._scales(experts)[:, None]
        # The product of the two scales may flush too.
        lost = np.where((given.bound > 0) | (np.abs(scales) < FLOAT32.tiny), 1.0, 0.0)[:, block]
        value = levels * scales[:, block]
        rows = Estimate(value, lost * np.abs(value), lost * value**2)
        return arithmetic.round_operand(scaled(rows, is_power_of_two(scales)[:, block]))

    def _scales(self, experts: Array) -> Array:
        if self.calibrated is None:
            return np.ones(len(experts))
        return np.asarray(self.calibrated[experts % len(self.calibrated)], np.float64)


def liberties(call: JudgedCall, rows: Array, calibrated: Array | None) -> Liberties:
    """``rows`` and ``calibrated`` are those of the first product."""
    attrs = call.attrs
    if not (scheme := SCHEMES.get(attrs.get("activation_scheme", "none"))):
        small = sum(array.size for array in call.inputs.values()) <= LARGE_ELEMENTS
        may_help = attrs.get("activation_bits") and rows.dtype != np.float16
        return Liberties(cures=("float16_scales",) if may_help and small else ())
    run = min(scheme.block or math.inf, attrs["block_size"] or math.inf) if scheme.element == _E4M3 else 0
    cures = ["fp8_accumulator"] if run else []
    if rows.dtype == np.uint8:
        return Liberties((), run, tuple(cures))
    weightings = [Weighting()]
    if attrs.get("weight_on_input"):
        weightings.append(Weighting("codes"))
        if rows.dtype != np.float32:
            weightings += [Weighting("x", *rounds) for rounds in ((True, True), (False, True), (True, False))]
    elif "ids" in call.inputs and "gamma" not in call.inputs:
        cures.append("early_weight")
        weightings += [Weighting("h")] * ("early_weight" in call.options)
    has_ties = "peak" not in scheme.rules and (calibrated is None or is_power_of_two(calibrated).any())
    ways = product(weightings, range(len(scheme.rules)), (0, 1, -1) if has_ties else (0,))
    cures += ["tf32"] * (rows.dtype == np.float32)
    step = float(elements.spacing(np.ones(()), scheme.element)) if "ids" in call.inputs else 0
    return Liberties([Way(*way) for way in ways], run, tuple(cures), step)


def weighted(arithmetic: Arithmetic, rows: Estimate, weights: Array) -> Estimate:
    """x times the weights, if it is then quantised. The way says what rounds, so little is left in doubt."""
    weighting, weight = arithmetic.way.weighting, arithmetic.read(weights[:, None])
    weight = weight.surely_in(arithmetic.storage) if weighting.rounds_weight else weight
    value = rows.value * weight.value
    bound = rows.bound * weight.reach + np.abs(rows.value) * weight.bound
    bound += np.abs(np.where(np.abs(value) < FLOAT32.tiny, 0, FLOAT32.nearest(value)) - value)
    result = Estimate(value, bound, bound**2).within(arithmetic.storage, np.abs(value) + weight.reach)
    return result.surely_in(arithmetic.storage) if weighting.rounds_product else result


def dequantized(arithmetic: Arithmetic, call: JudgedCall, stored: QuantizedMatrices) -> Matrices:
    form = stored.form
    of_row = form.scale_rows(stored.codes.shape[1], stored.gating)

    def slab(expert: int, results: slice) -> Estimate:
        levels, scales = stored.blocks(expert, results)[0], _values(stored.scales[expert, of_row[results]])
        if "float" in form.element:
            whole = stored.tensor_scale(expert, results) if form.tensor_scale else None
            weights = arithmetic.dequantize_floats(levels, scales, whole)
        else:
            weights = arithmetic.dequantize(levels, scales)
        return weights[:, : stored.columns]

    def offsets(expert: int, results: slice) -> Array:
        blocks = expert, of_row[results]
        zeros = elements.middle(form.element) if stored.zeros is None else stored.zeros[blocks]
        sizes = np.abs(stored.scales[blocks].astype(np.float64)) * zeros
        return np.asarray(sizes.repeat(form.block_columns or stored.columns, axis=1)[:, : stored.columns])

    splits = call.suite > 1 and call.attrs["activation_bits"] and "float" not in form.element
    varied = form.block_rows == 1 and not form.tensor_scale
    return Matrices(stored.codes.shape[1], slab, varied, offsets if splits else None)


def _values(scales: Array) -> Array:
    """Stored scales in a float type. An E4M3 scale with its sign bit set specifies nothing."""
    if scales.itemsize > 1:
        return scales
    values = elements.scale_values(scales)
    return np.where(np.signbit(values), np.float32(np.nan), values)
