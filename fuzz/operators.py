"""Fuzzes the C++ operators' shapes, attributes and index data, with the specification as the oracle.

    .ci/with-sanitizer address python fuzz/operators.py --seconds 600

A call that `moespec.validate` refuses must be refused on every rank, quickly, under the same constraint's id.
Any other must pass `assert_conforms`, and give the same bits from a packed copy of its weights.
internal_operators.py has the rules for the operators outside the standard.

Each round depends on its number alone, so `--round N` repeats one. At the end it lists the formats and
schemes that no valid call has reached.
"""

import argparse
import signal
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import internal_operators

import moespec
from moespec.conformance import ConformanceWarning, InconclusiveError, assert_conforms
from moespec.spec.call import call_with_arrays
from moespec.spec.constraints import violations, world_size
from moespec.spec.registry import operator, operators
from moespec.spec.tensors import Attrs, Tensors
from moespec.spec.weight_formats import FORMAT_ATTRS, weight_format
from support.layers import WEIGHT_INPUTS
from support.random_calls import damage, output_elements, pick, valid_calls
from support.ranks import run_on_ranks

VALID_CALLS_A_ROUND = 12
MOST_ELEMENTS = 2_000_000
MOST_FINDINGS = 20
# Both in processor time, which a busy machine does not stretch.
REFUSAL_SECONDS = 2  # For each rank, its session included.
CALL_SECONDS = 300  # With its judging, which may take far longer than the call.


NAMES = [*(op.name for op in operators()), *internal_operators.OPERATORS]
SCHEME_ATTRIBUTES = ("activation_scheme", "transport_scheme")


def operator_of(number: int) -> str:
    return NAMES[number % len(NAMES)]


def is_packable(op: str, attrs: Attrs) -> bool:
    """Whether the weights may meet int8 activations."""
    has_int8_rows = attrs.get("activation_bits") == 8 or attrs.get("activation_scheme") == "int8_token"
    return has_int8_rows or op == "DispatchFFNCombine"


def features_of(op: str, inputs: Tensors, attrs: Attrs) -> set[str]:
    """What a valid call reaches of `all_features`."""
    attrs = operator(op).with_defaults(attrs)
    found = {f"{name}={attrs[name]}" for name in SCHEME_ATTRIBUTES if name in attrs}
    if attrs.get("bits"):
        found |= {weight_format(attrs).name} | ({"zero points"} if {"z1", "zeros"} & inputs.keys() else set())
        found |= {f"{each} with int8 activations" for each in found if is_packable(op, attrs)}
    return {f"{op}: {each}" for each in found} & all_features(op)


def all_features(op: str) -> set[str]:
    if op in internal_operators.OPERATORS or "weight_type" not in (attributes := operator(op).attributes):
        return set()
    stored = [*FORMAT_ATTRS, "zero points"]
    schemes = [
        f"{name}={value}"
        for name in SCHEME_ATTRIBUTES
        if name in attributes
        for value in attributes[name].schema["enum"]
    ]
    return {
        f"{op}: {each}" for each in (*stored, *(f"{name} with int8 activations" for name in stored), *schemes)
    }


def draw(number: int) -> Iterator[tuple[str, list[Tensors], Attrs, int]]:
    """A round's calls: the operator, each rank's inputs, the attributes and the number of threads."""
    random = np.random.default_rng(number)
    op = operator_of(number)
    most_elements = int(MOST_ELEMENTS ** (1 - 0.4 * random.random() ** 0.5))  # Mostly small, and so quick.
    for inputs, valid in islice(valid_calls(random, op, most_elements=most_elements), VALID_CALLS_A_ROUND):
        threads = pick(random, (1, 2, 3, 7))
        yield op, inputs, valid, threads
        attrs, victim = dict(valid), pick(random, inputs)
        for _ in range(pick(random, (1, 1, 2, 3))):
            damage(random, operator(op).attributes, victim, attrs)
        # Damaged attributes may ask for any grid, so the rank runs alone.
        yield op, inputs if repr(attrs) == repr(valid) else [victim], attrs, threads


def check(op: str, inputs: list[Tensors], attrs: Attrs, threads: int) -> list[str]:
    """What to count: "skipped", "refused" and the constraint, or "accepted" and what the call reached."""
    broken = violations(op, inputs if len(inputs) > 1 else inputs[0], attrs)
    if not broken and output_elements(call_with_arrays(operator(op), inputs[0], attrs)) > 10 * MOST_ELEMENTS:
        return ["skipped"]
    started = time.process_time()
    results = run_on_ranks(op, inputs, attrs, threads=threads)
    seconds = time.process_time() - started
    if broken:
        found = [each.constraint if isinstance(each, moespec.ConstraintError) else each for each in results]
        assert found == [broken[0].constraint] * len(inputs), f"expected {broken[0]}, got {results}"
        assert seconds < REFUSAL_SECONDS * len(inputs), f"refusing took {seconds:.1f} s"
        return ["refused", broken[0].constraint]
    if world_size(op, attrs) != len(inputs):
        assert "no group named" in str(results[0]), f"expected a missing group, got {results[0]}"
        return ["skipped"]
    assert all(isinstance(each, dict) for each in results), f"a valid call gave {results}"
    with warnings.catch_warnings(action="ignore", category=ConformanceWarning), suppress(InconclusiveError):
        assert_conforms(op, inputs, attrs, results)
    counted = ["accepted"]
    if any(np.any(each["out"]) for each in results if "out" in each):  # Otherwise no product may have run.
        counted += features_of(op, inputs[0], attrs)
    if is_packable(op, attrs):
        constants = WEIGHT_INPUTS & inputs[0].keys()
        packed = run_on_ranks(op, inputs, attrs, threads=threads % 3 + 1, constants=constants)
        assert all(isinstance(each, dict) for each in packed), f"with constant weights it gave {packed}"
        assert bits_of(packed) == bits_of(results), "packed weights give other bits"
        counted.append("packed")
    return counted


def bits_of(results: list[Tensors]) -> list[bytes]:
    """One NaN is as good as another."""
    values = (each["out"].astype(np.float32) for each in results)
    return [np.where(np.isnan(each), np.float32("nan"), each).tobytes() for each in values]


def play(number: int, *, verbose: bool = False) -> Counter[str]:
    """Counts the round's outcomes, and its milliseconds of processor time. A hang ends the process."""

    def begin(op: str, inputs: list[Tensors], attrs: Attrs, threads: int) -> None:
        signal.setitimer(signal.ITIMER_PROF, CALL_SECONDS)
        if verbose:
            ranks = (
                ", ".join(f"{name} {x.dtype}{list(x.shape)}" for name, x in each.items()) for each in inputs
            )
            print(op, attrs, f"on {threads} threads", *ranks, sep="\n  ", flush=True)

    started, op = time.process_time(), operator_of(number)
    outcomes: Counter[str] = Counter()
    if op in internal_operators.OPERATORS:
        random = np.random.default_rng(number)
        for _ in range(VALID_CALLS_A_ROUND):
            outcomes.update(internal_operators.outcomes(random, op, begin))
    else:
        for call in draw(number):
            begin(*call)
            outcomes.update(check(*call))
    return outcomes + Counter(milliseconds=round(1000 * (time.process_time() - started)))


def campaign(first: int, seconds: float, ops: list[str]) -> bool:
    """Plays rounds in a child process, which a sanitizer's report ends. True if it found nothing."""
    totals: Counter[str] = Counter()
    child = ProcessPoolExecutor(1)
    for played, number in enumerate((each for each in count(first) if operator_of(each) in ops), 1):
        try:
            totals += child.submit(play, number).result()
        except Exception as error:
            totals["found"] += 1
            print(f"FOUND in round {number}: {type(error).__name__}: {str(error)[:600]}", flush=True)
            if isinstance(error, BrokenProcessPool):
                child = ProcessPoolExecutor(1)
        is_over = totals["milliseconds"] >= 1000 * seconds or totals["found"] >= MOST_FINDINGS
        if is_over or played % 24 == 0:
            constraints = sum("." in outcome for outcome in totals)
            print(
                f"Rounds {first} to {number}, {totals['milliseconds'] // 1000} s: {totals['accepted']} calls "
                f"accepted ({totals['packed']} also with constant weights), {totals['refused']} refused "
                f"({constraints} constraints), {totals['survived']} damaged but run, "
                f"{totals['skipped']} skipped, {totals['found']} found.",
                flush=True,
            )
        if is_over:
            child.shutdown()
            break
    for feature in sorted(each for op in ops for each in all_features(op) if not totals[each]):
        print(f"Not reached: {feature}")
    return not totals["found"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=600, help="of processor time")
    parser.add_argument("--first", type=int, default=0, help="the first round's number")
    parser.add_argument("--round", type=int, help="play this round alone, and show its calls")
    parser.add_argument("--op", action="append", choices=NAMES, help="only this operator; may be repeated")
    arguments = parser.parse_args()
    if arguments.round is not None:
        play(arguments.round, verbose=True)
    elif not campaign(arguments.first, arguments.seconds, arguments.op or NAMES):
        sys.exit(1)


if __name__ == "__main__":
    main()
