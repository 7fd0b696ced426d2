"""A fault: one small change to a correct kernel, and the backend that has it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from moespec.conformance.cases.search import Space
from moespec.conformance.stepwise import CorrectBackend, Kernel
from moespec.conformance.stepwise.styles import FLOAT32, Style
from moespec.spec.constraints import holds
from moespec.spec.tensors import Attrs, Tensors

Change: TypeAlias = Callable[[type[Kernel]], type[Kernel]]
# Its first argument is the kernel.
Step: TypeAlias = Callable[..., Any]


class PlantedCrash(Exception):
    """Raised by a fault that is a crash. Any other exception is a mistake in the catalogue, not a catch."""


@dataclass(frozen=True)
class Fault:
    """``when`` confines the fault to some calls, in the constraint language. ``source`` is where it was seen.

    ``tier`` is the first that can show it. ``varies`` is an attribute that two calls must differ in.
    An ``invalid`` fault strikes calls that break a constraint. One ``of_state`` needs more than a plain call.
    """

    label: str
    what: str
    kernel: type[Kernel]
    change: Change
    when: str = ""
    source: str = ""
    tier: str = "full"
    varies: str = ""
    invalid: bool = False
    of_state: bool = False

    @property
    def name(self) -> str:
        return f"{self.kernel.op}/{self.label}"

    def applies(self, inputs: Mapping[str, Any], attrs: Attrs) -> bool:
        return not self.when or holds(self.when, self.kernel.op, inputs, attrs)

    def can_occur(self, space: Space) -> bool:
        """Whether it can strike a valid call of its operator that some claims admit."""
        conditions = [self.when] if self.when else []
        if self.varies and (example := space.example(*conditions)):
            conditions.append(f"{self.varies} != {example[self.varies]!r}")
        return not self.invalid and space.admits(*conditions)


class FaultyBackend(CorrectBackend):
    def __init__(self, fault: Fault, style: Style = FLOAT32) -> None:
        super().__init__(style)
        self._fault, self._faulty = fault, fault.change(fault.kernel)

    @property
    def has_state(self) -> bool:
        return self._fault.of_state or bool(self._memory)

    def kernel_for(self, op: str, inputs: Tensors, attrs: Attrs) -> type[Kernel]:
        strikes = op == self._fault.kernel.op and self._fault.applies(inputs, attrs)
        return self._faulty if strikes else super().kernel_for(op, inputs, attrs)


def around(step: str, wrapper: Step) -> Change:
    """``wrapper(kernel, correct, *arguments)`` takes the step's place, and may call the correct one."""

    def change(kernel: type[Kernel]) -> type[Kernel]:
        correct = getattr(kernel, step)

        def faulty(self: Kernel, *arguments: Any) -> Any:
            return wrapper(self, correct.__get__(self), *arguments)

        return type(kernel.__name__, (kernel,), {step: faulty})

    return change


def instead(step: str, replacement: Step) -> Change:
    """``replacement(kernel, *arguments)`` takes the step's place."""
    return around(step, lambda kernel, correct, *arguments: replacement(kernel, *arguments))


def after(step: str, spoil: Step) -> Change:
    """``spoil(kernel, result)`` takes the place of the step's result."""
    return around(step, lambda kernel, correct, *arguments: spoil(kernel, correct(*arguments)))


def output(name: str, spoil: Step) -> Change:
    """``spoil(kernel, array)`` takes the place of an output on every rank, and is cast to its dtype."""

    def spoil_all(kernel: Kernel, ranks: list[Tensors]) -> list[Tensors]:
        return [
            {
                key: spoil(kernel, array).astype(array.dtype) if key == name else array
                for key, array in rank.items()
            }
            for rank in ranks
        ]

    return after("run_ranks", spoil_all)


def assuming(**attrs: Any) -> Change:
    """The kernel takes these attributes for granted, whatever it is told."""

    def run(kernel: Kernel, correct: Step) -> Any:
        kernel.attrs = {**kernel.attrs, **attrs}
        return correct()

    return around("run_ranks", run)


def ignoring(name: str) -> Change:
    """The kernel never looks at an optional input."""

    def run(kernel: Kernel, correct: Step) -> Any:
        for rank in kernel.ranks:
            rank.pop(name, None)
        return correct()

    return around("run_ranks", run)


def both(first: Change, second: Change) -> Change:
    return lambda kernel: second(first(kernel))
