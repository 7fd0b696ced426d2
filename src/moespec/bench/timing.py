"""Times the contenders of one shape and format against each other."""

import importlib
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from moespec.errors import MoespecError
from .layer import FORMATS, SHAPES, Layer
from .machine import Machine
from .onnx_contenders import Contender, PeerUnavailable, other_build

OURS = "moespec"

# Name -> module, function, and the packages that it needs.
CONTENDERS = {
    OURS: ("onnx_contenders", "moespec", ()),
    "ort-moe": ("onnx_contenders", "contrib", ()),
    "ort-qmoe": ("onnx_contenders", "contrib", ()),
    "ggml": ("ggml_contender", "mul_mat_id", ()),
    "torch-loop": ("torch_contenders", "loop", ("torch",)),
    "torch-grouped": ("torch_contenders", "grouped", ("torch",)),
    "unrolled-export": ("torch_contenders", "unrolled_export", ("torch", "transformers", "onnxscript")),
}

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 61
_LARGEST_ERROR = 0.05  # int8 activations cost about 0.02.


@dataclass(frozen=True)
class Cell:
    shape: str
    format: str
    tokens: int
    skewed: bool
    threads: int
    bytes: float
    """Of the weights of the experts that got a token, on average."""
    operations: float
    seconds: dict[str, list[float]]
    errors: dict[str, float]
    """Each contender's relative L2 distance from the true result."""
    beside: dict[str, list[float]] = field(default_factory=dict)
    """The seconds, in the same rounds, of our kernels in other formats and of other builds of them."""

    def median(self, name: str = OURS) -> float:
        return statistics.median(self.seconds[name])

    def peers(self) -> list[str]:
        """The fastest comes first."""
        return sorted((name for name in self.seconds if name != OURS), key=self.median)

    def speed_up(self) -> float:
        return self.median(self.peers()[0]) / self.median()

    def ratio(self, name: str) -> float:
        """The time of one of `beside` over ours, round by round, which cancels a machine's slow spells."""
        pairs = zip(self.beside[name], self.seconds[OURS], strict=True)
        return statistics.median(other / ours for other, ours in pairs)

    def share_of_roofline(self, ceilings: dict[str, float]) -> float:
        arithmetic = ceilings[FORMATS[self.format].arithmetic]
        return max(self.bytes / ceilings["read"], self.operations / arithmetic) / self.median()


def missing_packages(contender: str) -> list[str]:
    return [package for package in CONTENDERS[contender][2] if importlib.util.find_spec(package) is None]


def time_cells(
    shape: str,
    form: str,
    peers: Sequence[str],
    token_counts: Sequence[int],
    machine: Machine,
    *,
    skewed: bool,
    budget: float,
    other_formats: Sequence[str] = (),
    other_builds: Sequence[Path] = (),
) -> Iterator[Cell]:
    """One cell for each count of tokens, of about `budget` seconds."""
    layer = Layer(SHAPES[shape], FORMATS[form])
    random = np.random.default_rng(1)
    expert_weights = 3 * layer.shape.hidden * layer.shape.inner
    entries = {name: (layer, partial(_build, name)) for name in (OURS, *peers)}
    beside = {name: (Layer(layer.shape, FORMATS[name]), partial(_build, OURS)) for name in other_formats}
    beside |= {str(path): (layer, partial(other_build, path)) for path in other_builds}
    with tempfile.TemporaryDirectory(prefix="moespec-bench-") as folder:
        contenders, errors = {}, {}
        for name, (own, build) in (entries | beside).items():
            machine.unpin()
            try:
                contenders[name] = build(own, Path(tempfile.mkdtemp(dir=folder)), machine)
            except PeerUnavailable as reason:
                print(f"Not timed: {name} in {form}, as {reason}.")
            else:
                errors[name] = checked_error(name, contenders[name], own)
        machine.pin()
        for run in contenders.values():
            _touch_every_expert(run, layer, random)
        for tokens in token_counts:
            machine.sample_ceilings()
            seconds, hit = _take_turns(contenders, layer, tokens, skewed, budget, machine, random)
            size = hit * expert_weights * layer.format.bytes_per_weight
            operations = 2 * tokens * layer.shape.slots * expert_weights
            others = {name: seconds.pop(name) for name in beside if name in seconds}
            yield Cell(
                shape, form, tokens, skewed, machine.threads, size, operations, seconds, errors, others
            )


def _build(name: str, layer: Layer, folder: Path, machine: Machine) -> Contender:
    module, function, _ = CONTENDERS[name]
    build: Callable[..., Contender] = getattr(importlib.import_module(f".{module}", __package__), function)
    return build(layer, folder, machine)


def checked_error(name: str, run: Contender, layer: Layer) -> float:
    inputs = layer.draw(3, np.random.default_rng(2))
    truth = layer.true_result(*inputs)
    error = float(np.linalg.norm(run(*inputs) - truth) / np.linalg.norm(truth))
    if not error < _LARGEST_ERROR:
        raise MoespecError(f"{name} is wrong by {error:.2g} of the result, so its time means nothing")
    return error


def _touch_every_expert(run: Contender, layer: Layer, random: np.random.Generator) -> None:
    """Weights are mapped from files, and no timed call should pay for a page fault."""
    experts, slots = layer.shape.experts, layer.shape.slots
    logits = (np.arange(experts) - np.arange(0, experts, slots)[:, np.newaxis]) % experts
    run(layer.draw(len(logits), random)[0], logits.astype(np.float32))


def _take_turns(
    contenders: dict[str, Contender],
    layer: Layer,
    tokens: int,
    skewed: bool,
    budget: float,
    machine: Machine,
    random: np.random.Generator,
) -> tuple[dict[str, list[float]], float]:
    """The seconds of each call, and the mean number of experts hit. The first round only warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    hit: list[int] = []
    deadline = time.monotonic() + budget
    while len(hit) <= _FEWEST_ROUNDS or (len(hit) <= _MOST_ROUNDS and time.monotonic() < deadline):
        x, logits = layer.draw(tokens, random, skewed=skewed)
        hit.append(len(np.unique(layer.chosen(logits))))
        for name in random.permutation(list(contenders)):
            machine.flush()
            if tokens == 1:
                # As within a model, the threads are awake and the code is warm. The experts are others.
                contenders[name](x, -logits)
            start = time.perf_counter()
            contenders[name](x, logits)
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}, statistics.mean(hit[1:])
