"""Failures are grouped by what sets them apart, and chance sets nothing apart."""

import random
import shlex
from dataclasses import replace
from functools import cache

import pytest

from moespec.conformance.cases import suite
from moespec.conformance.claims import Claims
from moespec.conformance.diagnosis import failure_groups
from moespec.conformance.results import CaseResult, Result
from support.runner import certify, moespec, report_of

PASSED = Result("passed")
WRONG = Result("failed", "wrong", "out[0]: expected 1, got 2")


def raises(message="AssertionError"):
    return Result("failed", "exception", message)


@cache
def cases_of(op, tier):
    return [case for case in suite(tier, 0, [op], opset=2) if not case.breaks]


def groups_of(*rules, op="Experts", tier="full"):
    """A rule is a condition or a function of the case, and its result. The first that applies decides."""

    def applies(rule, case):
        return rule(case) if callable(rule) else not case.keeps_to(f"not ({rule})")

    cases = cases_of(op, tier)
    results = [next((result for rule, result in rules if applies(rule, case)), PASSED) for case in cases]
    return failure_groups(cases, list(map(CaseResult.of, cases, results)), 2)


def coin(share, seed=0):
    return lambda case: random.Random(f"{seed}{case.id}").random() < share


@pytest.mark.parametrize(
    ("op", "limits"),
    [
        ("Experts", ["H % 8 == 0"]),
        ("Experts", ["H % 8 == 0", "I % 8 == 0"]),
        ("Experts", ["k <= 8"]),
        ("Experts", ["T != 0"]),
        ("Experts", ["T * k <= 1024"]),
        ("Experts", ["activation in ('gelu', 'silu')"]),
        ("Experts", ["dtype(w1) == dtype(x)", "limit == 0"]),
        ("Experts", ["not present(b1) or gating != 'interleaved'"]),
        ("Experts", ["activation == 'silu'", "gating == 'concat'", "not present(b2)", "H % 16 == 0"]),
        ("Combine", ["H % (4 if dtype(rows) == 'float32' else 8) == 0"]),
        ("TopKRouter", ["2**30 % E == 0"]),
        ("DispatchFFNCombine", ["world_size <= 2"]),
    ],
)
def test_a_bare_assertion_is_told_its_limits(op, limits):
    [group] = groups_of((lambda case: not case.keeps_to(*limits), raises()), op=op)
    assert sorted(group.limits) == sorted(limits)
    assert "and none of the" in group.finding
    Claims.declared({"name": "x", "opset": 2, "supports": {}, "limits": {op: group.limits}}, "the advice")


def test_a_dtype_is_taken_out_of_supports():
    [group] = groups_of(("dtype(x) == 'float16' or k > 8", raises()))
    assert (group.dtypes, group.limits) == (["float16"], ["k <= 8"])


def test_checks_are_found_one_after_another_though_no_case_passes():
    first, second, last = sorted(
        groups_of(
            ("H % 8 != 0", raises("ValueError: a")),
            ("present(b1)", Result("not_run", "unsupported", "Unsupported: b")),
            ("True", raises("ValueError: c")),
        ),
        key=lambda group: group.title[-1],
    )
    assert (first.limits, second.limits, last.limits) == (["H % 8 == 0"], ["not present(b1)"], [])
    assert "no case that passed" in last.finding


def test_an_error_is_one_whatever_figures_call_and_rank_it_names():
    cases = cases_of("Experts", "full")
    results = []
    for number, case in enumerate(cases):
        shape, activation = (3,) * (1 + number % 3), case.attrs.get("activation", "silu")
        result = raises(f"rank {number % 2}: ValueError: {case.dtype} {shape}, {activation}")
        if case.keeps_to("T != 1"):
            cut = f"with the case's 70 tokens cut to 1: {result.message}"
            result = replace(result, message=cut, failed_call="fewer") if number % 9 == 0 else PASSED
        results.append(CaseResult.of(case, result))
    assert [group.condition for group in failure_groups(cases, results, 2)] == ["T == 1"]


def test_two_faults_are_two_groups_and_get_no_advice():
    sometimes = coin(0.85)
    groups = groups_of(
        ("activation == 'gelu_tanh'", WRONG),
        (lambda case: not case.keeps_to("not present(b2) or H <= 32") and sometimes(case), WRONG),
    )
    found = {group.condition: group for group in groups}
    assert found.keys() == {"activation == 'gelu_tanh'", "present(b2) and H > 32"}
    assert "but so do" in found["present(b2) and H > 32"].finding
    assert not any(group.advice or group.limits for group in groups)


def test_no_limit_is_advised_that_would_hide_a_wrong_result():
    rare = coin(0.01)
    groups = groups_of((rare, WRONG), ("H % 8 != 0", raises()))
    assert (groups[0].condition, groups[0].limits) == ("H % 8 != 0", [])
    assert "would hide a faulty result" in groups[0].advice


@pytest.mark.parametrize(
    "result", [raises("RuntimeError: an illegal memory access"), Result("failed", "crash")]
)
def test_damage_is_no_limit(result):
    [group] = groups_of(("H % 8 != 0", result))
    assert (group.condition, group.advice) == ("H % 8 != 0", "")


def test_a_fault_that_shows_now_and_then_is_told_where():
    rare = coin(0.2)
    [group] = groups_of((lambda case: case.dtype == "float16" and rare(case), raises()))
    assert (group.condition, group.advice) == ("dtype(x) == 'float16'", "")


def test_a_stray_pass_is_counted_and_not_explained_away():
    unaligned = [case for case in cases_of("Experts", "full") if not case.keeps_to("H % 8 == 0")]
    stray = unaligned[100]
    [group] = groups_of((lambda case: case is stray, PASSED), ("H % 8 != 0", raises()))
    assert (group.limits, "but so does 1 of" in group.finding) == (["H % 8 == 0"], True)


def test_values_alone():
    [group] = groups_of((lambda case: case.recipe["tokens"] == "loud", raises()))
    assert "the values matter" in group.finding
    assert not group.advice


def test_what_the_cases_leave_open_is_said():
    [group] = groups_of(("H > 4096", raises()))
    sizes = {case.calls()[0].value("H") for case in cases_of("Experts", "full")}
    below, above = max(size for size in sizes if size <= 4096), min(size for size in sizes if size > 4096)
    assert f"No case tries H between {below} and {above}." in group.finding


@pytest.mark.parametrize(("op", "tier"), [("Combine", "full"), ("Experts", "quick")])
def test_chance_is_no_finding(op, tier):
    for seed in range(12):
        groups = groups_of((coin((0.03, 0.5, 0.9)[seed % 3], seed), raises()), op=op, tier=tier)
        assert not any(group.condition or group.advice for group in groups)


def test_messages_that_all_differ_make_one_group():
    cases = cases_of("Combine", "full")
    results = [CaseResult.of(case, raises(f"KeyError: {case.id}")) for case in cases]
    assert len(failure_groups(cases, results, 2)) == 1


def test_a_run_says_it_all_and_its_pages_agree(tmp_path):
    chosen = ("--op", "Combine", "--case", "*/tiles-*", "--case", "*/batch_few*", "--case", "*/batch_one*")
    ran = certify("Picky", tmp_path / "whole", *chosen, "--shrink", "600")
    assert "Every one has H % 4 != 0, and none of the" in ran.out
    assert 'add to limits["Combine"]: "H % 4 == 0"' in ran.out
    assert 'add to limits["Combine"]: "all(index >= 0)"' in ran.out
    assert "Every one has k > 4" in ran.out
    assert (ran.out.count("add to limits"), ran.out.count(", shrunk:")) == (2, 3)
    shrunk = {
        case["cause"]: case["shrunk"] for case in report_of(tmp_path / "whole")["cases"] if "shrunk" in case
    }
    assert "H=4 T=1 k=5" in shrunk["wrong"]
    replay = next(line for line in ran.out.splitlines() if "moespec replay" in line)
    assert moespec(*shlex.split(replay)[1:]).status == 1

    def findings(page):
        return [
            line
            for line in page.read_text().splitlines()
            if line.startswith(("<h4>", "<p>Every", '<p class="advice'))
        ]

    shards = [tmp_path / name for name in "ab"]
    for number, folder in enumerate(shards, 1):
        certify("Picky", folder, *chosen, "--shrink", "0", "--shard", f"{number}/2")
    moespec("merge", *shards, "--out", tmp_path / "merged")
    moespec("verify", tmp_path / "whole", "--html", tmp_path / "verified.html")
    moespec("compare", tmp_path / "whole", "--out", tmp_path / "compared.html")
    expected = findings(tmp_path / "whole/report.html")
    assert "<code>k &gt; 4</code>" in "".join(expected)
    for page in ("merged/report.html", "verified.html", "compared.html"):
        assert findings(tmp_path / page) == expected
