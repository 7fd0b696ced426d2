"""Rotary scaling, and how far positions reach. The reference is torch on one row, without a cache."""

import dataclasses

import numpy as np
import pytest

import moespec
from moespec.generation import Decoder, Generation, TextModel, text

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from moespec.exporter import positions  # noqa: E402
from support.tiny_models import tiny_model  # noqa: E402

TOKENS = np.random.default_rng(0).integers(1, 96, 70).tolist()
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
DYNAMIC = PLAIN | {"rope_type": "dynamic", "factor": 2.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def longrope(short, pairs=8):
    factors = {"short_factor": [1.5] * pairs, "long_factor": [4.0] * pairs}
    return PLAIN | {"rope_type": "longrope", "original_max_position_embeddings": short, **factors}


def by_layer(full, sliding, length=64):
    ropes = {"full_attention": dict(full), "sliding_attention": dict(sliding)}
    return tiny_model(
        "mellum", layer_types=list(ropes), rope_parameters=ropes, max_position_embeddings=length
    )


def assert_matches(model, logits, tokens):
    with torch.no_grad():
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0, -len(logits) :]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.fixture(scope="module")
def model():
    return by_layer(longrope(24), DYNAMIC)


@pytest.fixture(scope="module")
def export(model, tmp_path_factory):
    return TextModel(moespec.export(model, tmp_path_factory.mktemp("longrope")).folder, threads=1)


def test_rope_types_given_by_layer_type(export):
    assert (export.manifest.short_context, export.manifest.max_positions) == (24, 64)


@pytest.mark.parametrize("steps", [[20, *[1] * 10], [20, 10, 1], [24, 1], [25, 1], [64]])
@pytest.mark.parametrize("piece", [None, 7])
def test_a_sequence_grows_past_the_short_context(model, export, steps, piece):
    decoder = Decoder(export.session, export.manifest.in_place_states, manifest=export.manifest, piece=piece)
    for end, length in zip(np.cumsum(steps), steps, strict=True):
        logits = decoder.step([TOKENS[end - length : end]], keep=0)[0]
        assert len(logits) == length
        assert_matches(model, logits, TOKENS[:end])


@pytest.mark.parametrize("length", [23, 40])  # one grows past the short context, and one starts beyond it
def test_generation_follows_angles_that_change_with_the_length(model, export, monkeypatch, length):
    monkeypatch.setattr(text, "_PREFILL_TOKENS", 16)
    run, seen = Generation(TOKENS[:length]), []
    list(export.tokens(run, 4, lambda logits: seen.append(logits) or int(logits.argmax())))
    assert len(seen) == 4
    for count, logits in enumerate(seen):
        assert_matches(model, logits[None], run.prompt + run.tokens[:count])


def test_a_short_row_beside_a_long_one_is_as_it_is_alone(model, export):
    """The middle row becomes long on the way."""
    ids, padding = np.array([TOKENS[:34]] * 3), np.array([[0], [8], [22]])
    mask, decoder = np.arange(34) >= padding, export.decoder(batch=3)
    for new in (slice(0, 30), slice(30, 32), slice(32, 33), slice(33, 34)):
        for logits, [pad] in zip(decoder.step(ids[:, new], mask[:, new]), padding, strict=True):
            assert_matches(model, logits, TOKENS[pad : new.stop])


def test_padding_between_a_rows_tokens_is_not_counted_by_a_window(model, export):
    first, decoder = [*range(1, 7)], export.decoder(batch=2)
    decoder.step([first, first])
    logits = decoder.step([[50, 51, 52, 53], [0, 54, 0, 55]], [[1, 1, 1, 1], [0, 1, 0, 1]], keep=0)
    assert_matches(model, logits[0], [*first, 50, 51, 52, 53])
    assert_matches(model, logits[1, 1::2], [*first, 54, 55])
    assert_matches(model, decoder.step([[9], [9]])[1], [*first, 54, 55, 9])


def test_the_graph_itself_refuses_such_padding_once_the_window_would_count_it(model, export):
    unaware = Decoder(export.session, close_gaps=False)
    unaware.step([[1, 2, 0]], [[1, 1, 0]])
    assert_matches(model, unaware.step([[0, 3, 4]], [[0, 1, 1]])[0], [1, 2, 3, 4])
    with pytest.raises(moespec.MoespecError, match="bad input: this model would count padding between"):
        unaware.step([[5]])


def test_format_1_refuses_such_a_batch(export):
    decoder = Decoder(export.session, batch=2, manifest=dataclasses.replace(export.manifest, version=1))
    with pytest.raises(moespec.MoespecError, match="export it again"):
        decoder.step([TOKENS[:30]] * 2, np.arange(30) >= np.array([[0], [20]]))


def test_a_long_cache_is_not_rewound_into_a_short_one(model, export):
    decoder = export.decoder()
    decoder.step([TOKENS[:30]])
    decoder.rewind_to(TOKENS[:10])
    assert_matches(model, decoder.step([TOKENS[decoder.length : 10]])[0], TOKENS[:10])


def test_the_graph_itself_refuses_a_stale_cache(export):
    unaware = Decoder(export.session)
    unaware.step([TOKENS[:24]])
    with pytest.raises(moespec.MoespecError, match="bad input: a sequence grew past 24 tokens"):
        unaware.step([[1]])


def test_yarn_runs_to_the_length_that_its_factor_gives(tmp_path):
    model = tiny_model("mixtral", num_hidden_layers=1, max_position_embeddings=16, rope_parameters=dict(YARN))
    export = TextModel(moespec.export(model, tmp_path, genai=False).folder, threads=1)
    assert_matches(model, export.decoder().step([TOKENS[:64]], keep=0)[0], TOKENS[:64])
    assert len(list(export.tokens(Generation(TOKENS[:40]), 2))) == 2
    with pytest.raises(moespec.MoespecError, match="the model takes 64"):
        next(export.tokens(Generation(TOKENS[:65]), 1))
    assert not {"genai_config.json", "genai.onnx", "libmoespec.so"} & {
        path.name for path in tmp_path.iterdir()
    }


@pytest.mark.parametrize(
    ("full", "sliding", "limit", "short"),
    [
        (PLAIN, PLAIN, 32, []),
        (YARN, PLAIN, 64, []),
        (YARN | {"factor": 1.5}, PLAIN, 32, []),
        (PLAIN | {"rope_type": "linear", "factor": 3.0}, PLAIN, 96, []),
        (YARN, DYNAMIC, 32, []),
        (longrope(24) | {"factor": 2.0}, longrope(20), 48, [20, 24]),
    ],
)
def test_the_limit_follows_the_scaling(full, sliding, limit, short):
    model = by_layer(full, sliding, length=32)
    assert (positions.position_limit(model), positions.short_contexts(model)) == (limit, short)


@pytest.mark.parametrize(("family", "pairs"), [("mixtral", 8), ("deepseek_v2", 4)])  # real and complex
def test_tables_hold_each_rows_own_angles(family, pairs):
    model = tiny_model(family, rope_parameters=longrope(24, pairs), max_position_embeddings=64)
    rotary, ids = model.model.rotary_emb, torch.tensor([[22, 23], [23, 24]])
    alone = [rotary(torch.zeros(1), row[None]) for row in ids]
    positions.tabulate_rotary_embeddings(model)
    together = rotary(torch.zeros(1), ids)
    for row, expected in enumerate(alone):
        got = [part[row, None] for part in together] if isinstance(together, tuple) else together[row, None]
        torch.testing.assert_close(got, expected)
