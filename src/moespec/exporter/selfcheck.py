"""Comparing an exported folder, as stock onnxruntime runs it, with the torch model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from moespec.generation.decoder import Decoder
from moespec.runtime.folder import MODEL_FILE, Manifest
from moespec.spec.tensors import Array
from . import genai
from .errors import ExportError, first_line
from .experts import expert_modules
from .likeness import require_likeness
from .matrices import Matrix
from .meter import Meter, Progress, silent
from .stock import rounds_activations, stock_session
from .ties import Margins
from .twin import Twin

# The steps of a run: a prompt, one token, several tokens, one token. None has the length that was traced.
_STEPS = (11, 1, 3, 1)
_PADDING = (0, 0, 4, 9)
_SPANS = [slice(*ends) for ends in pairwise([0, *accumulate(_STEPS)])]
_GENAI_SPANS = _SPANS[:2]


@dataclass(frozen=True)
class _Bound:
    tolerance: float
    summarise: Callable[[Array], Any]
    """A row's error, from those of its positions."""
    near_tie: float
    """The relative gap between two scores of a router that the graph's rounding can close."""


# float32 against float32, but for the order of sums.
_FLOAT = _Bound(1e-3, np.max, 1e-4)
# onnxruntime quantises the activations, which costs about 1% a product and changes some routing.
_QUANTISED = _Bound(0.2, np.median, 0.05)
# Between our two graphs. A quantised head may round otherwise for one position than for several.
_QUANTISED_HEAD_TOLERANCE = 0.05


@dataclass(frozen=True)
class Sample:
    """Fresh input, and the logits that torch gives for it in float32, in one pass without a cache."""

    ids: Array
    mask: Array
    original: Array
    stored: Array
    """With the weights rounded as the export stores them."""
    margins: Array
    """How near each token came to a tie in a router, with those weights."""


@dataclass(frozen=True)
class Check:
    """Relative L2 errors of the logits, in the worst row."""

    error: float
    """Against torch holding the weights as stored, with no activation rounded: what the graph adds."""
    total_error: float
    """Against torch holding the original weights. If quantised, at the median position, not the worst."""
    notes: list[str]


def draw_sample(
    twin: Twin, stored: Mapping[str, Matrix], manifest: Manifest, tell: Progress = silent
) -> Sample:
    ids = np.random.default_rng(0).integers(manifest.vocab_size, size=(len(_PADDING), sum(_STEPS)))
    mask = (np.arange(sum(_STEPS)) >= np.array(_PADDING)[:, None]).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)}
    passes = [(slice(None), slice(0, sum(_STEPS)))]
    if any(short < sum(_STEPS) for short in manifest.short_contexts):
        # The angles then depend on how long each row is at each step.
        passes = [(slice(row, row + 1), span) for row in range(len(ids)) for span in _SPANS]

    if stored:
        require_likeness(twin, stored, 4 if manifest.quantize == "int4" else 8, tell)
    layers = expert_modules(twin.model).values()
    meter = Meter(tell, "Running the torch model", len(layers) * len(passes) * (2 if stored else 1), False)
    for layer in layers:
        layer.register_forward_hook(lambda *_: meter.advance())

    def run(rounded: Mapping[str, Matrix]) -> tuple[Array, Array]:
        results: tuple[list[Array], list[Array]] = [], []
        for rows, span in passes:
            tensors = {name: torch.tensor(array[rows, : span.stop]) for name, array in inputs.items()}
            with twin.with_weights(rounded), Margins(*tensors["input_ids"].shape) as margins:
                logits = twin.model(**tensors, use_cache=False, return_dict=True).logits
            results[0].append(logits[:, span].flatten(0, 1).numpy())
            results[1].append(margins.smallest[:, span].flatten().numpy())
        all_logits, all_margins = map(np.concatenate, results)
        return all_logits.reshape(*ids.shape, -1), all_margins.reshape(ids.shape)

    original = run({})
    if np.isnan(original[0][mask == 1]).any():
        raise ExportError("the torch model itself gives NaN logits")
    return Sample(ids, mask, original[0], *(run(stored) if stored else original))


def check(folder: Path, manifest: Manifest, sample: Sample, tell: Progress = silent) -> Check:
    rounds, has_genai = rounds_activations(folder / MODEL_FILE), (folder / genai.MODEL_FILE).exists()
    steps = len(_SPANS) * (1 + rounds) + len(_GENAI_SPANS) * has_genai
    run = partial(_run, Meter(tell, "Checking the export against it", steps, in_bytes=False))
    logits = run(folder / MODEL_FILE, manifest, sample)
    bound = _QUANTISED if rounds else _FLOAT
    error, notes = _judge(logits, sample, bound)
    if rounds:
        # Rounded activations would hide a small fault, and it is the optimiser that brings them in.
        error, more = _judge(run(folder / MODEL_FILE, manifest, sample, optimise=False), sample, _FLOAT)
        notes += more
    if has_genai:
        _check_genai_graph(run, folder / genai.MODEL_FILE, manifest, sample, logits, rounds)
    rows = zip(_relative_errors(logits, sample.original), sample.mask == 1, strict=True)
    return Check(error, max(float(bound.summarise(errors[real])) for errors, real in rows), notes)


def _check_genai_graph(
    run: Callable[..., Array], path: Path, manifest: Manifest, sample: Sample, logits: Array, rounds: bool
) -> None:
    """It has the same arithmetic as `model.onnx`, which gave `logits`. genai pads a prompt on the right."""
    prompt, ids, mask = _STEPS[0], sample.ids.copy(), sample.mask.copy()
    for row, padding in enumerate(_PADDING):
        for array in (ids, mask):
            array[row, :prompt] = np.roll(array[row, :prompt], -padding)
    got = run(path, replace(manifest, in_place_states=[]), replace(sample, ids=ids, mask=mask), _GENAI_SPANS)
    error = _relative_errors(got, logits[:, prompt - 1 : prompt + 1]).max()
    if not error <= (_QUANTISED_HEAD_TOLERANCE if rounds else _FLOAT.tolerance):
        raise ExportError(
            f"the graph for onnxruntime-genai disagrees with {MODEL_FILE}: relative error {error:.1e} in the "
            "logits; --no-genai (genai=False) exports without it"
        )


def _judge(logits: Array, sample: Sample, bound: _Bound) -> tuple[float, list[str]]:
    """The worst error that counts, and a line for each row that is excused.

    A near tie lets a router choose otherwise, which spoils that position and every later one. So a row is
    excused only if torch met one at the very position where the row first goes wrong.
    """
    worst, excuses, passed = 0.0, [], set()
    all_errors = _relative_errors(logits, sample.stored)
    for row, padding in enumerate(_PADDING):
        errors, margins = all_errors[row, padding:], sample.margins[row, padding:]
        if (error := float(bound.summarise(errors))) <= bound.tolerance:
            worst = max(worst, error)
            passed.add(padding > 0)
            continue
        first = int(np.argmax(errors > bound.tolerance))
        if not (margins[first] <= bound.near_tie and np.isfinite(errors).all()):
            _refuse(error, bound)
        excuses.append(
            f"The self-check excused row {row} from position {padding + first}, where two scores of a router "
            f"differ by {margins[first]:.0e} of their size."
        )
    if passed != {False, True}:  # a full row and a padded one must vouch for the graph
        _refuse(float(all_errors[sample.mask == 1].max()), bound)
    return worst, excuses


def _refuse(error: float, bound: _Bound) -> NoReturn:
    raise ExportError(
        f"the exported graph disagrees with the torch model: relative error {error:.1e} "
        f"in the logits, where {bound.tolerance:g} is allowed"
    )


def _run(
    meter: Meter,
    path: Path,
    manifest: Manifest,
    sample: Sample,
    spans: Sequence[slice] = _SPANS,
    optimise: bool = True,
) -> Array:
    try:
        with stock_session(path, optimise) as session:
            decoder = Decoder(
                session, manifest.in_place_states, len(sample.ids), manifest=manifest, close_gaps=False
            )
            logits = []
            for new in spans:
                logits.append(decoder.step(sample.ids[:, new], sample.mask[:, new], keep=0))
                meter.advance()
        return np.hstack(logits)
    except Exception as error:  # onnxruntime's errors have no common base
        raise ExportError(f"the exported graph does not run: {first_line(error)}") from error


def _relative_errors(got: Array, expected: Array) -> Array:
    """For each position. Some models rule out unused tokens with a logit of -inf or thereabouts."""
    ruled_out = (expected < -1e30) & (got < -1e30)
    got, expected = (np.where(ruled_out, 0, x).astype(np.float64) for x in (got, expected))
    errors: Array = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1).clip(
        min=1e-30
    )
    return np.nan_to_num(errors, nan=np.inf)
