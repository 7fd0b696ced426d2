"""Correct backends that differ as much as the specification lets them, and how the judge treats them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from moespec.spec.registry import operator
from .backend import Backend
from .cases import Case, digest
from .judge import Expectation, Verdict
from .stepwise import CorrectBackend
from .stepwise.styles import STYLES

_NEED_A_SCHEME = {"fp8_accumulator", "early_weight"}
# Enough for the full tier's largest output, whose golden result then takes half a gigabyte.
_KEPT_ELEMENTS = 2**25


def correct_backends() -> list[CorrectBackend]:
    """Those in NumPy, and two on torch's operators if torch is installed."""
    styles = list(STYLES)
    if find_spec("torch"):
        from .stepwise.torch_style import TorchRouterStyle, TorchStyle

        styles += [TorchStyle(), TorchRouterStyle()]
    return [CorrectBackend(style) for style in styles]


@dataclass
class Score:
    """How near one correct backend came to failing. ``false_alarms`` should stay empty."""

    backend: str
    cases: int = 0
    false_alarms: tuple[str, ...] = ()
    error_over_bound: float = 0.0
    statistic_over_limit: float = 0.0

    def add(self, case: Case, verdict: Verdict) -> None:
        self.cases += 1
        self.false_alarms += tuple(f"{case.id}: {failure}" for failure in verdict.failures[:1])
        self.error_over_bound = max(self.error_over_bound, verdict.error_over_bound)
        self.statistic_over_limit = max(self.statistic_over_limit, verdict.statistic_over_limit)


def calibrate(cases: Iterable[Case], backends: Sequence[Backend] | None = None) -> list[Score]:
    """Run the cases, of any number of seeds, on the correct backends. Negative cases are left out."""
    backends = correct_backends() if backends is None else backends
    scores = [Score(backend.name) for backend in backends]
    for case in cases:
        if case.kind == "negative":
            continue
        inputs, attrs = case.inputs(), operator(case.op).with_defaults(case.attrs)
        # Backends with the same options share the float64 work, and those with the same outputs the verdict.
        expectations: dict[tuple[str, ...], Expectation] = {}
        verdicts: dict[tuple[str, ...], Verdict] = {}
        for backend, score in zip(backends, scores, strict=True):
            if case.dtype not in backend.supports.get(case.op, ()):
                continue
            if attrs.get("activation_scheme") == "none" and _NEED_A_SCHEME & set(backend.options):
                continue  # It would cost a golden result of its own, and show nothing new.
            if "float16_scales" in backend.options and not attrs.get("activation_bits"):
                continue
            options, outputs = tuple(backend.options), backend.run_ranks(case.op, inputs, attrs)
            if options not in expectations:
                expectations[options] = Expectation(
                    case.op, inputs, attrs, case.exact, options, kept_elements=_KEPT_ELEMENTS
                )
            if (key := (digest(outputs), *options)) not in verdicts:
                verdicts[key] = expectations[options].judge(outputs)
            score.add(case, verdicts[key])
    return scores
