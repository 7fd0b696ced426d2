"""A large call's shortcut has three witnesses and a sample. It must fail no kernel that conforms."""

import numpy as np
import pytest

from moespec.conformance.judge import bounded, judge
from moespec.conformance.judge.call import JudgedCall
from moespec.conformance.judge.operators import CHECKS
from moespec.conformance.stepwise import CorrectBackend
from moespec.conformance.stepwise.styles import Style
from moespec.conformance.sweep.sample import _PoolResults
from support.calls import make_call

SOME_ROUNDINGS = Style("some roundings", frozenset({"z", "h", "y", "dequantised"}))


@pytest.fixture(autouse=True)
def every_call_is_large(monkeypatch):
    monkeypatch.setattr(bounded, "LARGE_ELEMENTS", 0)


def broken_rules(op, call, factor=1):
    """Each with the limit that it applied, for a kernel whose routing weights are off by ``factor``."""
    (inputs,), attrs = call
    spoilt = inputs | {"weights": inputs["weights"] * np.float32(factor)}
    outputs = CorrectBackend(SOME_ROUNDINGS).run_ranks(op, [spoilt], attrs)
    return {failure.rule: failure.bound for failure in judge(op, *call, outputs).failures}


@pytest.mark.parametrize("weight", [0.74999, 0.75001])
def test_an_unrounded_weight_may_send_every_tie_one_way(weight):
    call = make_call("Combine", "bfloat16", T=256, H=512, k=1)
    call[0][0]["weights"][:] = weight
    assert not broken_rules("Combine", call)
    assert broken_rules("Combine", call, 0.996)


def test_roundings_whose_factors_cancel_need_not_all_be_made():
    # In bfloat16 a weight of 1/3 rounds up, and a limit of 0.7 rounds down.
    call = make_call(
        "QuantizedExperts", "bfloat16", T=1024, H=256, I=128, E=2, weights="equal", limit=0.7, seed=5
    )
    assert not broken_rules("QuantizedExperts", call)
    assert "scale down" in broken_rules("QuantizedExperts", call, 0.98)


def test_a_factor_that_the_sample_cannot_show_is_left_to_all_the_witnesses(monkeypatch):
    monkeypatch.setattr(bounded, "SAMPLE_ELEMENTS", 0)
    call = make_call("Experts", "bfloat16", T=2048, H=32, I=64, E=2)
    as_large = broken_rules("Experts", call, 0.997)["scale down"]
    monkeypatch.setattr(bounded, "LARGE_ELEMENTS", np.inf)
    assert broken_rules("Experts", call, 0.997)["scale down"] == as_large


def test_a_pool_gives_the_shortcut_the_same_limits_when_its_results_are_kept():
    op = "QuantizedExperts"
    call = make_call(op, "bfloat16", T=64, H=1024, I=512, E=2, weights="equal", limit=0.7)
    (outputs,) = CorrectBackend(SOME_ROUNDINGS).run_ranks(op, *call)
    outputs = [{"out": (outputs["out"].astype(np.float32) * 0.985).astype(outputs["out"].dtype)}]
    direct = judge(op, *call, outputs).failures
    assert "scale down" in {failure.rule for failure in direct}
    pool = _PoolResults(*CHECKS[op](JudgedCall(*call, False, frozenset(), 2)))
    for _ in range(2):
        with np.errstate(all="ignore"):
            failures = pool.check_of(np.arange(64)).judge(outputs).failures
        assert [each.bound for each in failures] == pytest.approx([each.bound for each in direct])
