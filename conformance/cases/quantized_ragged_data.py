"""The inputs of QuantizedRaggedMatMul. Rows are drawn as floats, and `encode` turns them into codes."""

import math

import numpy as np

from moespec.spec import elements
from moespec.spec.activation_schemes import ActivationScheme
from moespec.spec.tensors import Array, Tensors
from . import formats, quantized_data, ragged, scheme_data
from .case import Signature
from .conditions import Point
from .factors import round_up
from .generator import Settings
from .integers import Pairing, nonzero_integers
from .quantized_data import E4M3, Stored, every_code, scheme_of, stored_scales
from .random import Random
from .values import biases, one_hot, tokens

_LARGEST_ROW = 3


def signature(s: Settings, rank: int) -> Signature:
    scheme, axes, K = scheme_of(s), ragged.leading(s), s["K"]
    width = K * elements.bits_of(scheme.element) // 8 if scheme and _are_codes(s) else K
    found: Signature = {"rows": (s["dtype"], (*axes, width)), **_stored(s).signature()}
    found["counts"] = ("int64", (s["E"],))
    if s["bias"]:
        found["bias"] = (_out_type(s), (s["E"], s["N"]))
    if scheme and scheme.scale and _are_codes(s):
        found["row_scales"] = (scheme.scale, (*axes, _blocks(scheme, K)))
    return found | quantized_data.calibrated_signature(s, s["E"], "input_scale")


def draw(s: Settings, rank: int, random: Random) -> Tensors:
    counts, scheme = ragged.counts(s, random), scheme_of(s)
    if s["matrix"] != "integers":
        values = _real(s, random)
    elif scheme and not _are_codes(s):
        values = _anchored(s, random, scheme)
    else:
        values = _integers(s, random, scheme)
    rows = values["rows"].astype(np.float32)
    rows[ragged.unowned(s, counts)] = np.nan
    return values | {"rows": rows, "counts": counts}


def encode(s: Settings, values: Tensors) -> Tensors:
    values, scheme = values | _stored(s).encoded(values), scheme_of(s)
    if not scheme or not _are_codes(s):
        return values
    rows, bad = values["rows"].astype(np.float64), ~np.isfinite(values["rows"])
    rows[bad] = 0
    if "row_scales" in values:
        levels, scales = rows, values["row_scales"]
    else:
        calibrated = values.get("input_scale", np.ones(1)).astype(np.float32)
        levels, scales = scheme.quantize(rows / _for_each_row(s, calibrated, values["counts"]))
    codes = elements.encode(levels, scheme.element)
    # A bad value becomes a NaN code if the type has one, and its block's scale becomes NaN.
    if scheme.element == E4M3:
        codes[bad] = 0x7F
    scales = np.where(elements.in_blocks(bad, scheme.block).any(axis=-1), np.nan, scales)
    return values | {"rows": codes, "row_scales": stored_scales(scales, scheme.scale or "float32")}


def finish(s: Settings, random: Random) -> None:
    ragged.finish(s, random)
    step = formats.width_step(s)
    s["K"] = round_up(s["K"], step)
    # Small calls grow, or blocks could seldom be told from rows.
    if formats.has_partial_blocks(s) and s["R"] < 1024 and s["E"] < 64 and max(s["K"], s["N"]) < 1024:
        for name in ("K", "N") if s.get("block_rows") == 128 else ("K",):
            s[name] += random.pick((0, 128, 128, 128)) * (s[name] <= 128)
    elif s["K"] == step > 2:
        s["K"] *= 2
    if not _are_codes(s):
        s.pop("out_type", None)


def place(point: Point) -> Settings:
    return {"K": point["B"] * 8 // point["bits"], **quantized_data.settings_at(point, "scales", "zeros")}


def rescale(old: Point, new: Point) -> Point:
    """B is K in bytes."""
    return {"B": -(-old["B"] * new["bits"] // old["bits"])} if new["bits"] != old["bits"] else {}


def needs(s: Settings) -> list[str]:
    found = [*ragged.needs(s), *quantized_data.needs(s, "scales", "zeros")]
    if s["matrix"] == "integers":
        found += ["activation_bits == 0", scheme_data.ROUNDS_AWAY.format("rows")]
    if s["matrix"] == "every_scale" or any(abs(each) > 8 for each in s.get("exponents", {}).values()):
        found.append("dtype(rows) != 'float16' and out_type != 'float16'")
    return found


def _are_codes(s: Settings) -> bool:
    return bool(s["dtype"] == "uint8")


def _out_type(s: Settings) -> str:
    return str(s["out_type"] if _are_codes(s) else s["dtype"])


def _stored(s: Settings) -> Stored:
    return Stored(s, ("weights", "scales", "zeros", "tensor_scale"), (s["E"], s["N"], s["K"]))


def _blocks(scheme: ActivationScheme, width: int) -> int:
    return -(-width // (scheme.block or width))


def _for_each_row(s: Settings, calibrated: Array, counts: Array) -> Array:
    rows = np.arange(math.prod(ragged.leading(s)))
    owners = rows // max(s["R"], 1) if s["padded"] else np.searchsorted(counts.cumsum(), rows, "right")
    return np.asarray(calibrated[owners % len(calibrated), None])


def _real(s: Settings, random: Random) -> Tensors:
    shape, scheme = (math.prod(ragged.leading(s)), s["K"]), scheme_of(s)
    values = {
        "rows": tokens(random, s["tokens"], shape, _out_type(s)),
        "bias": biases(random, s["matrix"], (s["E"], s["N"])),
        **_stored(s).real(random, s["matrix"]),
    }
    if scheme and scheme.calibrated:
        peak = math.ldexp(3.5, s.get("exponents", {}).get("rows", 0))
        values["input_scale"] = quantized_data.calibrated_scales(random, s, s["E"], peak)
    if scheme and _are_codes(s) and s["matrix"] == "every_code":
        # The scales of rows that arrive as codes need follow no rule.
        codes = every_code(
            random, (shape[0], shape[1] * elements.bits_of(scheme.element) // 8), scheme.element
        )
        values["rows"] = elements.decode(codes, scheme.element)
        blocks, top = (shape[0], _blocks(scheme, shape[1])), elements.top(scheme.element)
        sizes = random.powers_of_two(-2, 2, blocks) * (
            64 if scheme.calibrated else 2.0 ** -math.frexp(top)[1]
        )
        values["row_scales"] = sizes * (1 if scheme.scale == "uint8" else random.uniform(1, 1.5, blocks))
    return values


def _integers(s: Settings, random: Random, scheme: ActivationScheme | None) -> Tensors:
    """As those of RaggedMatMul, but small enough for any type of code."""
    R, K, N, E = math.prod(ragged.leading(s)), s["K"], s["N"], s["E"]
    columns, background = Pairing.draw(random, K), 3 if s["bits"] == 4 else 12
    rows = columns.inputs(random, (R,), -_LARGEST_ROW, _LARGEST_ROW)
    weights = columns.weights(random, nonzero_integers(random, 3, (E, N)), _LARGEST_ROW, background)
    values = {"rows": rows, "bias": random.integers(-7, 7, (E, N))}
    if scheme:
        factors = random.powers_of_two(0, 1 if scheme.scale else 0, (R, _blocks(scheme, K)))
        values["rows"] = rows * factors.repeat(scheme.block or K, axis=1)[:, :K]
        values["row_scales"] = 1 / factors
        values["input_scale"] = random.powers_of_two(-2, 2, (E if s["per_expert"] else 1,))
    elif K >= 8:
        # Codes are too small to upset a float16 accumulator, so one pair of inputs is large.
        first, second = np.flatnonzero(columns.pair == 0)
        rows[:, [first, second]] *= 1024
        weights[..., first], weights[..., second] = 3, -3
    return values | _stored(s).exact(random, weights)


def _anchored(s: Settings, random: Random, scheme: ActivationScheme) -> Tensors:
    """Each result shows one quantised value."""
    K, N, E = s["K"], s["N"], s["E"]
    weights = one_hot(random, (E, N, K)) * nonzero_integers(random, 3, (E, N, 1)).astype(np.int8)
    return {
        "rows": scheme_data.Anchored.draw(random, scheme, math.prod(ragged.leading(s)), K).values,
        "bias": np.zeros((E, N)),
        "input_scale": scheme_data.calibrated_scales(random, scheme, E if s["per_expert"] else 1),
        **_stored(s).exact(random, weights),
    }
