"""Fuzzes the constraint language, in which vendors write their limits.

A well-formed expression must have the value that Python gives it. Damaged text must have some value or raise
ExpressionError. Either must take little time and memory.
"""

import argparse
import random
import re
import resource
import signal
import sys
import time
import traceback
from collections import Counter
from typing import Any, NamedTuple, NoReturn

import numpy as np

from moespec.errors import ExpressionError
from moespec.spec.call import call_with_arrays
from moespec.spec.counterexamples import example
from moespec.spec.expressions import parse
from moespec.spec.registry import operators
from moespec.spec.schema import Operator
from moespec.spec.tensors import Tensors

NUMBERS = ["0", "1", "2", "3", "-1", "64", "0.1", "-2.5", "1e18", "1e-320", "2**31", "2**63", "-2**63"]
STRINGS = ["''", "'silu'", "'float32'", "'é'"]
SCRAPS = [
    *"()[]{},:.@#\\\n\t\0'\"=<>!+-*/%~é\ud800",
    *(
        "**",
        "//",
        "1_0",
        "1j",
        "0x",
        "9" * 99,
        "1e999",
        "None",
        "True",
        "...",
        "f'{T}'",
        "b''",
        "'\\N{",
        ":=",
    ),
    *(
        " if ",
        " else ",
        " not ",
        " in ",
        " is ",
        " for ",
        "lambda ",
        "await ",
        "all(",
        "sum(",
        "len(",
        "min(",
    ),
]


class Term(NamedTuple):
    """An expression, and the Python that means the same."""

    text: str
    python: str


def join(form: str, *terms: Term, python: str | None = None) -> Term:
    return Term(form.format(*(t.text for t in terms)), (python or form).format(*(t.python for t in terms)))


class Grammar:
    def __init__(self, rng: random.Random, op: Operator) -> None:
        self.rng = rng
        self.names = {kind: [n for n in op.scope if op.scope[n] == kind] for kind in ("number", "string")}
        self.tensors = list(op.inputs)
        # Inside all(), the tensors whose elements it walks.
        self.walked: list[str] = []

    def word(self, choices: list[str]) -> Term:
        word = self.rng.choice(choices)
        return Term(word, word)

    def fact(self, function: str) -> Term:
        tensor = self.rng.choice(self.tensors)
        return Term(f"{function}({tensor})", f"{function}_of({tensor!r})")

    def string(self, depth: int) -> Term:
        if depth > 0 and self.rng.random() < 0.3:
            return join("({} if {} else {})", self.string(0), self.number(depth - 1), self.string(0))
        return self.fact("dtype") if self.rng.random() < 0.3 else self.word(STRINGS + self.names["string"])

    def number(self, depth: int) -> Term:
        rng = self.rng
        if depth <= 0:
            if rng.random() < 0.1:
                return self.fact(rng.choice(["present", "rank", "sum"]))
            return self.word(rng.choice([NUMBERS, self.walked or self.names["number"]]))
        if not self.walked and rng.random() < 0.25:
            return self.every(depth)
        if rng.random() < 0.1:
            form = rng.choice(["({} == {})", "({} in ({},))", "len({})"])
            return join(form, self.string(depth), self.string(0), python=form.replace("len", "length"))
        order = rng.choice(["==", "!=", "<", "<=", ">", ">="])
        form = rng.choice(
            [
                *(f"({{}}{sign}{{}})" for sign in ("+", "-", "*", "//", "%", " and ", " or ", order)),
                *("(-{})", "(not {})", "min({},{})", "max({},{})", "({} if {} else {})"),
                *(f"({{}}{order}{{}}<{{}})", "({} in({},{},{}))", "({} not in[{}])"),
            ]
        )
        # One operand goes deep, so that the text stays within the limit on its length.
        depths = [depth - 1, *(rng.randrange(min(depth, 2)) for _ in range(form.count("{}") - 1))]
        rng.shuffle(depths)
        return join(
            form, *map(self.number, depths), python=f"bool{form}" if form[4:7] in ("and", "or ") else form
        )

    def every(self, depth: int) -> Term:
        self.walked = self.rng.sample(self.tensors, self.rng.choice([1, 1, 2]))
        names, condition = self.walked, self.number(depth - 1)
        self.walked = []
        python = f"all([{condition.python} for {', '.join(names)}, in elements({names})])"
        return Term(f"all({condition.text})", python)

    def tower(self) -> str:
        """One form inside itself, which shows work that multiplies with the depth."""
        frame = self.number(1).text
        hole = self.rng.choice(list(re.finditer(r"[\w.']+", frame)))
        levels = min(36, 490 // len(frame))
        return frame[: hole.start()] * levels + hole[0] + frame[hole.end() :] * levels


def damaged(rng: random.Random, text: str) -> str:
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(text))
        piece = rng.choice([rng.choice(SCRAPS), text[rng.randint(0, start) : start], ""])
        text = text[:start] + piece * rng.choice([1, 1, 1, 2, 50]) + text[start + rng.randrange(4) :]
    return text


def draw_inputs(rng: random.Random, op: Operator) -> tuple[Tensors, dict[str, Any]]:
    inputs, attrs = example(op.name, rng.choice(op.dtypes))
    shape = rng.choice([None, (3,), (0,)])
    for name, array in list(inputs.items()):
        values = [0, 0, 1, 2, 127, -1, 2**31 - 1] if array.dtype.kind in "biu" else [0, 1, 0.1, -3, 6e4]
        size = shape or array.shape
        inputs[name] = np.reshape(rng.choices(values, k=int(np.prod(size))), size).astype(array.dtype)
        if rng.random() < 0.05:
            del inputs[name]
    if rng.random() < 0.02:
        # A column and a row, which NumPy would broadcast to a table of 16 GB.
        inputs = {name: np.ones((1, 2**16)[:: rng.choice([1, -1])], a.dtype) for name, a in inputs.items()}
    return inputs, attrs


def python_value(term: Term, op: Operator, inputs: Tensors, attrs: dict[str, Any]) -> Any:
    """None where Python has no answer, as for an absent input or a division by zero."""
    call = call_with_arrays(op, inputs, attrs)

    def elements(names: list[str]) -> Any:
        if len({inputs[name].shape for name in names}) > 1:
            raise LookupError
        return zip(*(inputs[name].ravel().tolist() for name in names), strict=True)

    names: dict[str, Any] = {name: value for name in op.scope if (value := call.value(name)) is not None}
    names |= {
        "present_of": inputs.__contains__,
        "rank_of": lambda name: inputs[name].ndim,
        "dtype_of": lambda name: inputs[name].dtype.name,
        "sum_of": lambda name: sum(inputs[name].ravel().tolist()),
        "length": lambda text: len(text.encode()),
        "elements": elements,
    }
    try:
        return eval(term.python, names)
    except (ArithmeticError, LookupError, NameError):
        return None


def trial(rng: random.Random, text: str, term: Term | None, op: Operator) -> str:
    try:
        expression = parse(text, op.scope)
    except ExpressionError as error:
        if term is not None and not re.search("at most|too deeply", str(error)):
            raise
        return "refused"
    inputs, attrs = draw_inputs(rng, op)
    value = call_with_arrays(op, inputs, attrs).evaluate(expression)
    assert isinstance(value, int | float | None), repr(value)
    small = all(0 < array.size < 1000 for array in inputs.values())
    if (
        term is None
        or value is None
        or not small
        or (expected := python_value(term, op, inputs, attrs)) is None
    ):
        return "unknown" if value is None else "evaluated"
    assert value == expected or (value != value and expected != expected), f"{value}, not {expected}"
    return "equal to Python"


def too_slow(*_: object) -> NoReturn:
    raise TimeoutError("more than 2 s of CPU time")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="CPU time")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    signal.signal(signal.SIGPROF, too_slow)
    rng, outcomes = random.Random(options.seed), Counter[str]()
    while time.process_time() < options.seconds and outcomes["faults"] < 20:
        op = rng.choice(operators())
        grammar = Grammar(rng, op)
        term = grammar.number(rng.choice([1, 2, 3, 4, 6, 12, 30]))
        text = rng.choice([term.text, term.text, damaged(rng, term.text), grammar.tower()])
        signal.setitimer(signal.ITIMER_PROF, 2)
        try:
            outcomes[trial(rng, text, term if text == term.text else None, op)] += 1
        except Exception:
            outcomes["faults"] += 1
            print(f"{op.name}: {text!a}\n{traceback.format_exc(limit=-1)}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"{time.process_time():.0f} s of CPU time: {dict(outcomes)}")
    return 1 if outcomes["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
