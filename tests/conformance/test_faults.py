"""The fault catalogue and its campaign. CI runs all of it with `moespec faults`."""

from functools import cache

import numpy as np
import pytest
from typer.testing import CliRunner

from moespec.cli.main import build_app
from moespec.conformance import calibration, faults
from moespec.conformance.cases import digest, suite
from moespec.conformance.faults import Fault, FaultyBackend, catalogue, hunt, possible
from moespec.conformance.faults.defects import crash, truncated
from moespec.conformance.faults.fault import after, instead
from moespec.conformance.faults.realistic import UNLIMITED, realistic_claims
from moespec.conformance.stepwise import KERNELS, CorrectBackend
from moespec.conformance.stepwise.kernels.dispatch import Combine
from moespec.conformance.stepwise.styles import FLOAT32, LOW_PRECISION
from moespec.errors import MoespecError
from moespec.spec.constraints import check_expression
from moespec.spec.registry import operators
from moespec.spec.tensors import BFLOAT16
from support.in_process import check_backend

ANY = realistic_claims()[UNLIMITED]


@cache
def combine_cases():
    return suite("quick", ops=["Combine"])


def finding_of(change):
    return hunt([Fault("planted", "", Combine, change)], combine_cases(), ANY)[0]


def faults_command(*arguments):
    return CliRunner().invoke(build_app(), ["faults", *arguments])


@pytest.mark.parametrize("style", [FLOAT32, LOW_PRECISION], ids=lambda style: style.name)
def test_the_kernels_are_correct_without_a_fault(style):
    backend = CorrectBackend(style)
    backend.refuses_invalid = True
    results = list(check_backend(backend, suite("quick", opset=backend.opset)))
    assert {result.op for result in results} == {op.name for op in operators()}
    assert [(result.id, result.message) for result in results if result.status != "passed"] == []


def test_every_fault_is_well_formed():
    names = [fault.name for fault in catalogue()]
    assert len(set(names)) == len(names) > 300
    assert {fault.kernel.op for fault in catalogue()} == set(KERNELS)
    for fault in catalogue():
        assert issubclass(fault.change(fault.kernel), fault.kernel)
        assert fault.what.endswith(".")
        if fault.when:
            check_expression(fault.when, fault.kernel.op)


@pytest.mark.parametrize(
    ("claims", "name", "occurs"),
    [
        ("swiglu-128", "Experts/lost-tail-1024", True),
        ("swiglu-128", "Experts/lost-tail-16", False),
        ("swiglu-128", "Experts/tanh-gelu", False),
        ("swiglu-128", "Combine/row-0-skipped", False),
        ("swiglu-256", "Experts/ids-in-8-bits", False),
        ("geglu-64", "Experts/tanh-gelu", True),
        ("geglu-64", "Experts/ignores-activation", True),
        ("geglu-64", "Experts/caches-without-activation", False),
        ("pipeline-64", "Experts/caches-without-activation", True),
        ("gpt-oss-block-32", "QuantizedExperts/one-token-ignores-limit", True),
        ("int4-block-128", "QuantizedExperts/activations-always-int8", True),
        ("int4-block-128", "QuantizedExperts/zero-points-plus-1", False),
        ("awq-int4", "QuantizedExperts/zero-points-plus-1", True),
        ("fp8-block-128", "QuantizedExperts/blocks-run-on-into-up", False),
        ("nvfp4-64", "QuantizedExperts/first-experts-calibration", True),
    ],
)
def test_a_fault_can_occur_only_where_the_claims_leave_it_room(claims, name, occurs):
    faults = [fault for fault in catalogue() if fault.name == name]
    assert (len(faults), possible(faults, realistic_claims()[claims])) == (1, faults * occurs)


def test_the_command_scores_a_fault_inside_claims():
    result = faults_command(
        "--claims", "geglu-64", "--fault", "Experts/ignores-activation", "--tier", "quick"
    )
    assert (result.exit_code, "-moved" in result.output) == (0, True)
    assert "Inside geglu-64, it caught 1 of the 1 faults" in result.output
    assert "no claims are called 'geglu'" in str(faults_command("--claims", "geglu").exception)


def test_a_fault_that_only_low_precision_hides_survives(monkeypatch):
    zeros = after("total", lambda kernel, total: total * (kernel.style is LOW_PRECISION))
    monkeypatch.setattr(faults, "catalogue", lambda: (Fault("zeros", "Zeros.", Combine, zeros),))
    result = faults_command("--op", "Combine", "--tier", "quick", "--seeds", "0")
    assert (result.exit_code, "SURVIVED in low-precision" in result.output) == (1, True)


def test_a_false_alarm_on_any_seed_fails_the_command(monkeypatch):
    seen = []

    class WrongOnce(CorrectBackend):
        def run_ranks(self, op, inputs, attrs):
            seen.append(digest(inputs))
            return [{}] if len(seen) == 6 else super().run_ranks(op, inputs, attrs)

    monkeypatch.setattr(calibration, "correct_backends", lambda: [WrongOnce()])
    result = faults_command("--op", "RandomRouting", "--tier", "quick", "--seeds", "2")
    assert (result.exit_code, len(set(seen))) == (1, 6)
    assert "and 2 seeds: 1." in result.output


def test_a_fault_that_only_a_repeated_call_shows_is_caught_although_it_says_nothing_of_state():
    strided = after("total", lambda k, total: total * k.inputs["rows"].flags.c_contiguous)
    assert "with strided rows" in finding_of(strided).message


def test_a_change_that_conforms_survives():
    finding = finding_of(instead("total", lambda kernel, terms: terms[:, ::-1].sum(axis=1)))
    assert (finding.caught, finding.case) == (False, "")


def test_a_mistake_in_a_faults_own_code_is_no_catch():
    finding = finding_of(instead("total", lambda kernel, terms: terms.misspelt))
    assert not finding.caught
    assert "misspelt" in finding.message
    assert finding_of(instead("total", crash)).caught


def test_a_failure_of_the_correct_kernel_is_no_catch(monkeypatch):
    monkeypatch.setattr(Combine, "weigh", lambda kernel, rows, weights: rows)
    finding = finding_of(after("total", lambda kernel, total: total))
    assert not finding.caught
    assert "without the fault" in finding.mistake


def test_a_step_that_does_not_exist_is_an_error():
    with pytest.raises(AttributeError, match="tottal"):
        after("tottal", crash)(Combine)


def test_allclose_sees_a_gross_fault_and_misses_a_fine_one():
    planted = [
        Fault("planted", "", Combine, after("total", lambda k, out, e=e: out * e)) for e in (1.5, 1.0001)
    ]
    gross, _, fine, _ = hunt(
        planted, [case for case in suite("full", ops=["Combine"]) if case.group == "mix"], ANY
    )
    assert (gross.caught, gross.caught_by_allclose) == (True, True)
    assert (fine.caught, fine.caught_by_allclose) == (True, False)


def test_truncation_goes_toward_zero():
    values = np.array([1.0078, -1.0078, 3.0, 0.0], np.float32)
    assert truncated(values, BFLOAT16).tolist() == [1.0, -1.0, 3.0, 0.0]


def test_the_command_scores_an_operator():
    result = faults_command("--op", "RandomRouting")
    count = sum(fault.kernel.op == "RandomRouting" for fault in catalogue())
    assert result.exit_code == 0, result.output
    assert f"The suite caught {count} of {count} faults;" in result.output
    assert "and 1 seed: 0." in result.output


def test_the_command_explains_a_chosen_fault():
    result = faults_command("--fault", "kept-ids-zeroed", "--op", "RandomRouting")
    assert result.exit_code == 0
    assert "Seen in: Paddle" in result.output
    assert "RandomRouting/exact/" in result.output


def test_the_command_fails_on_a_survivor(monkeypatch):
    harmless = Fault("harmless", "Nothing.", Combine, after("total", lambda kernel, total: total))
    monkeypatch.setattr(faults, "catalogue", lambda: (harmless,))
    result = faults_command("--op", "Combine", "--tier", "quick", "--seeds", "0")
    assert result.exit_code == 1
    assert "SURVIVED" in result.output


def test_the_command_fails_on_a_false_alarm(monkeypatch):
    zeros = Fault("zeros", "Zeros.", Combine, after("total", lambda kernel, total: 0 * total))
    monkeypatch.setattr(faults, "catalogue", lambda: (zeros,))
    monkeypatch.setattr(calibration, "correct_backends", lambda: [FaultyBackend(zeros)])
    result = faults_command("--op", "Combine", "--tier", "quick")
    assert "caught 1 of 1" in result.output
    assert result.exit_code == 1


def test_the_command_names_a_fault_that_does_not_exist():
    result = faults_command("--fault", "no-such-fault", "--tier", "quick", "--op", "Combine")
    assert isinstance(result.exception, MoespecError)
    assert "no-such-fault" in str(result.exception)
