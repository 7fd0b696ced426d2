"""Outputs come back bit for bit from their differences, even if the reader's reference differs a little."""

import numpy as np
import pytest

from moespec.conformance.cases import digest, suite
from moespec.conformance.certificate import differences as module
from moespec.conformance.certificate.differences import differences, restore
from moespec.conformance.problem import Problem
from moespec.spec.reference import reference
from moespec.spec.tensors import dtype_of, round_to

SMOOTH, MOVING = Problem("Combine", [{}], {}), Problem("Dispatch", [{}], {})


def use_reference(monkeypatch, array):
    monkeypatch.setattr(module, "reference", lambda *_: [{"out": array}])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "int64"])
def test_any_bits_survive(monkeypatch, dtype):
    rng, size = np.random.default_rng(0), dtype_of(dtype).itemsize
    base, noise = (np.frombuffer(rng.bytes(8000), f"u{size}") for _ in range(2))
    ends = np.array([0, 1, 2 ** (8 * size - 1) - 1, 2 ** (8 * size - 1), 2 ** (8 * size) - 1], base.dtype)
    base = np.concatenate([base, ends.repeat(5)])
    got = np.concatenate(
        [
            base[:-25] + (noise >> rng.integers(0, 8 * size + 1, len(noise)).astype(base.dtype)),
            np.tile(ends, 5),
        ]
    )
    use_reference(monkeypatch, base.view(dtype_of(dtype)))
    outputs = [{"out": got.view(dtype_of(dtype))}]
    assert digest(restore(MOVING, differences(MOVING, "dense", outputs))) == digest(outputs)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("error", [0, 1e-6, 1e-2])
def test_a_reader_whose_reference_rounds_otherwise_gets_the_same_bits(monkeypatch, dtype, error):
    rng = np.random.default_rng(0)
    grid = round_to(rng.normal(size=3000) * 10.0 ** rng.integers(-20, 1, 3000), dtype)
    above = (grid.view(f"u{grid.itemsize}") + 1).view(grid.dtype)
    ties = (grid.astype(float) + above.astype(float)) / 2
    true = np.concatenate([ties, np.zeros(100)])
    outputs = [{"out": round_to(true + error * rng.normal(size=len(true)), dtype)}]
    writers, *readers = (round_to(true + 1e-12 * rng.normal(size=len(true)), dtype) for _ in range(4))
    use_reference(monkeypatch, writers)
    stored = differences(SMOOTH, "dense", outputs)
    for theirs in readers:
        assert theirs.tobytes() != writers.tobytes()
        use_reference(monkeypatch, theirs)
        assert digest(restore(SMOOTH, stored)) == digest(outputs)


def test_the_sign_of_a_references_zero_does_not_matter(monkeypatch):
    outputs = [{"out": np.array([0.0, -0.0, np.nan], np.float32)}]
    use_reference(monkeypatch, outputs[0]["out"])
    stored = differences(MOVING, "dense", outputs)
    use_reference(monkeypatch, -outputs[0]["out"])
    assert digest(restore(MOVING, stored)) == digest(outputs)


def test_only_what_every_machine_computes_alike_goes_by_its_digest():
    for case in suite("quick", ops=["Combine", "TopKRouter"]):
        if not case.breaks:
            problem = Problem.of(case)
            stored = differences(problem, case.kind, reference(case.op, problem.inputs, case.attrs))
            assert (stored is None) == (case.op == "TopKRouter" or case.kind == "precision")
            assert (stored == [{}]) == case.exact


def test_outputs_of_another_shape_are_stored_whole(monkeypatch):
    use_reference(monkeypatch, np.ones(3, np.float32))
    assert differences(SMOOTH, "dense", [{"out": np.ones(4, np.float32)}]) is None
