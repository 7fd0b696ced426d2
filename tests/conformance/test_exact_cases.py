"""An exact case has one conforming result. A kernel that takes every liberty at random must still give it."""

import math
from dataclasses import replace

import numpy as np
import pytest

from moespec.conformance.cases import suite
from moespec.conformance.stepwise import KERNELS
from moespec.conformance.stepwise.styles import FLOAT32
from moespec.spec.reference import reference
from moespec.spec.registry import operator
from support.claims import inside

# Well above what the specification allows exp, sigmoid, tanh, erf and division.
ALLOWANCE = 2.0**-17
ARITHMETIC = [
    op for op in KERNELS if op not in ("TopKRouter", "RandomRouting", "GateDispatchPartial", "Dispatch")
]


def quantum(values):
    """For each row, the largest power of two that divides all of it."""
    mantissa, exponent = np.frexp(np.where(np.isfinite(values), values, 0).astype(np.float64))
    integers = np.abs(np.ldexp(mantissa, 53).astype(np.int64))
    lowest = np.ldexp((integers & -integers).astype(np.float64), exponent - 53)
    return np.where(lowest == 0, np.inf, lowest).min(axis=-1, initial=np.inf)


class Liberties:
    random = np.random.default_rng(0)

    def nudged(self, values):
        return (values * (1 + ALLOWANCE * self.random.uniform(-1, 1, values.shape))).astype(np.float32)

    def intermediate(self, values, site=""):
        """Each element rounds or not, and a tie goes either way."""
        off_the_tie = values.astype(np.float64) * (1 + 2.0**-23 * self.random.choice((-1, 1), values.shape))
        rounded = values if self.narrow == np.float32 else off_the_tie.astype(np.float32).astype(self.narrow)
        return np.where(self.random.random(values.shape) < 0.5, values, rounded.astype(np.float32))

    def store(self, values):
        return super().store(self.intermediate(values))

    def dot(self, rows, matrix):
        """Terms that cancel give one sum in every order only if their magnitudes fit float32."""
        magnitudes = np.abs(rows).astype(np.float64) @ np.abs(matrix).T
        one_sign = magnitudes == np.abs(rows.astype(np.float64) @ matrix.T)
        fits = magnitudes <= 2.0**24 * np.outer(quantum(rows), quantum(matrix))
        assert (fits | (one_sign & (self.dtype != np.float32))).all()
        if self.dtype == np.float32:
            assert np.array_equal(rows, rows.astype(np.float16)), "TF32 would round these"
        return super().dot(rows, matrix)

    def total(self, terms):
        total = np.zeros_like(terms.sum(axis=1))
        for slot in self.random.permutation(terms.shape[1]):
            total = self.intermediate(total + terms[:, slot])
        return total

    def activate(self, z, name, alpha=1.0):
        activated = super().activate(z, name, alpha)
        return activated if name in ("relu", "relu2") else self.nudged(activated)

    def step(self, rows):
        step = self.nudged(super().step(rows))
        return self.intermediate(step) if "bits" in self.attrs and "ids" in self.inputs else step

    def peaks(self, blocks):
        """In place of the allowances of the scale and of the quotient."""
        return self.nudged(super().peaks(blocks))

    def activation_block(self, width):
        widest = super().activation_block(width)
        return self.random.choice([size for size in (1, 2, 16, 32, widest) if widest % size == 0])

    def product(self, codes, rank, layer, expert):
        product = super().product(codes, rank, layer, expert)
        assert np.array_equal(product, product.astype(np.float16)), "c1 and c2 may round to float16"
        return product


# Between them, these make each choice that a scheme leaves.
SCHEME_STYLES = [
    replace(FLOAT32, mx_rule="floor", code_ties="away", peak_floor=2**-9, weighs_codes=True),
    replace(FLOAT32, mx_rule="nearest", code_ties="zero", quotients="reciprocal", scales_after=True),
]


def differing_outputs(case, liberties=Liberties):
    inputs, attrs = case.inputs(), operator(case.op).with_defaults(case.attrs)
    golden, kernel = reference(case.op, inputs, attrs), type("Liberal", (liberties, KERNELS[case.op]), {})
    styles = [FLOAT32, *SCHEME_STYLES * (attrs.get("activation_scheme", "none") != "none")]
    styles += [replace(FLOAT32, weighs_hidden=True, sums_by_rank=True)] * ("transport_scheme" in attrs)
    with np.errstate(all="ignore"):
        results = [kernel(inputs, attrs, style, {}).run_ranks() for style in styles]
    pairs = [pair for ranks in results for pair in zip(ranks, golden, strict=True)]
    return sorted({name for got, wanted in pairs for name in wanted if (got[name] != wanted[name]).any()})


@pytest.mark.parametrize("op", ARITHMETIC)
def test_no_permitted_rounding_changes_an_exact_result(op):
    # These groups are the data of the others at thousands of tokens, which take minutes here.
    cases = [case for case in suite("full", ops=[op], opset=2) if case.exact]
    cases = [
        case for case in cases if not case.group.endswith(("tuned", "rows", "2_huge")) or "_to192" in case.id
    ]
    assert cases
    assert [case.id for case in cases if differing_outputs(case)] == []


@pytest.mark.parametrize(
    ("op", "limit"),
    [
        ("Experts", "activation == 'gelu' and present(b1) and k in (2, 4) and H % 8 == 0"),
        ("Experts", "activation == 'relu2' and weight_on_input and gating == 'concat' and I % 8 == 0"),
        ("QuantizedExperts", "activation_bits == 8 and block_size == 32 and alpha == 1.702 and limit != 0"),
        ("Combine", "k >= 3"),
        ("DispatchFFNCombine", "k == 8 and H % 8 == 0 and present(x_active_mask)"),
        ("AlltoAllAllGatherBatchMatMul", "act_type != 0 and present(bias) and tp_world_size >= 4"),
    ],
)
def test_a_moved_exact_case_is_still_exact(op, limit):
    cases = [case for case in inside(op, limit, dtypes=("bfloat16",)) if case.exact and "-moved" in case.id]
    small = [
        case for case in cases if max(math.prod(shape) for _, shape in case.signatures()[0].values()) < 50_000
    ]
    assert len(small) > 10
    assert [case.id for case in small if differing_outputs(case)] == []


@pytest.mark.parametrize(
    ("op", "limit"),
    [
        ("QuantizedExperts", "block_size == 16 and activation_scheme == 'nvfp4' and present(expert_map)"),
        ("QuantizedRaggedMatMul", "present(zeros) and activation_scheme == 'fp8_token'"),
    ],
)
def test_an_exact_case_that_is_moved_into_a_scheme_is_still_exact(op, limit):
    cases = inside(op, limit, dtypes=("float16",), tier="quick", opset=2)
    moved = [case for case in cases if case.exact and "-moved" in case.id]
    assert len(moved) > 1
    assert [case.id for case in moved if differing_outputs(case)] == []


def test_the_liberties_do_change_a_dense_result():
    case = next(
        case for case in suite("full", ops=["Combine"]) if case.id.startswith("Combine/dense/bfloat16")
    )
    assert differing_outputs(case) == ["out"]


@pytest.mark.parametrize(
    "op", ["RaggedMatMul", "Combine", "Experts", "QuantizedExperts", "DispatchFFNCombine"]
)
def test_exact_results_are_not_mostly_zero(op):
    cases = [case for case in suite("full", ops=[op]) if case.exact and "/tiles" in case.id]
    shares = [
        np.mean(reference(op, case.inputs(), case.attrs)[0]["out"] != 0) for case in cases if case.ranks == 1
    ]
    assert np.mean(shares) > 0.5
