"""Decoding follows generation_config.json as transformers does."""

import json
from collections import Counter

import numpy as np
import pytest

from moespec import MoespecError
from moespec.generation import Generation, Sampler, TextModel
from moespec.generation.settings import parse_settings

PROMPT = [5, 9, 2, 9, 7]


def generated(model, count=12, *sampler, **options):
    return list(model.tokens(Generation(PROMPT), count, *sampler, **options))


def by_transformers(torch_model, count=12, **settings):
    import torch

    ids = torch.tensor([PROMPT])
    options = {"max_new_tokens": count, "output_scores": True, "return_dict_in_generate": True}
    output = torch_model.generate(ids, attention_mask=torch.ones_like(ids), **options, **settings)
    return output.sequences[0, len(PROMPT) :].tolist(), output.scores[0][0].softmax(-1).numpy()


@pytest.mark.parametrize(
    "settings_for",
    [
        lambda greedy: {"repetition_penalty": 3.0},
        lambda greedy: {"repetition_penalty": 0.3},
        lambda greedy: {"suppress_tokens": greedy[:3]},
        lambda greedy: {"begin_suppress_tokens": greedy[:1]},
        lambda greedy: {"bad_words_ids": [greedy[1:3], [greedy[7]]]},
        lambda greedy: {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        lambda greedy: {"repetition_penalty": 0.3, "no_repeat_ngram_size": 1},
        lambda greedy: {"eos_token_id": [greedy[1]], "min_new_tokens": 4},
        lambda greedy: {"eos_token_id": [greedy[1]], "min_length": 7},
    ],
)
def test_penalties_and_suppressed_tokens(torch_model, copy, edit, settings_for):
    greedy = generated(TextModel(copy))
    settings = settings_for(greedy)
    edit(copy / "generation_config.json", **settings)
    edit(copy / "moespec.json", eos_token_ids=settings.get("eos_token_id", []))
    for sampler in (None, Sampler(temperature=0)):
        list(TextModel(copy).tokens(run := Generation(PROMPT), 12, sampler))
        assert greedy != run.tokens == by_transformers(torch_model, **settings)[0]


@pytest.mark.parametrize(
    "settings",
    [
        {},  # transformers then keeps 50 tokens
        {"temperature": 0.6, "top_k": 20, "top_p": 0.8},
        {"top_k": 0, "min_p": 0.2},
        {"top_k": 0, "typical_p": 0.5},
        {"top_k": 0, "epsilon_cutoff": 0.01},
        {"top_k": 0, "eta_cutoff": 0.05},
        {"temperature": 1.5, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.9, "epsilon_cutoff": 0.02},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_model_that_samples_draws_as_in_transformers(torch_model, copy, edit, settings):
    edit(copy / "generation_config.json", do_sample=True, **settings)
    model = TextModel(copy)
    tokens, weights = model.sampler().candidates(model.decoder().step([PROMPT])[0, 0])
    _, expected = by_transformers(torch_model, 1, do_sample=True, **settings)
    assert 1 < len(tokens) == np.count_nonzero(expected) < len(expected)
    np.testing.assert_allclose(weights / weights.sum(), expected[tokens], rtol=1e-3)


def test_options_override_the_models_settings(exported, copy, edit, command):
    def text(folder, *options):
        return command("generate", folder, "Hello", "--max-new-tokens", 20, "--seed", 0, *options)[1]

    greedy = text(exported)
    edit(copy / "generation_config.json", temperature=2.0, top_p=0.001)
    assert text(copy) == greedy  # it does not sample
    edit(copy / "generation_config.json", do_sample=True)
    assert text(copy) == greedy != text(copy, "--top-p", 1) == text(copy, "--top-p", 1)
    edit(copy / "generation_config.json", top_p=1.0)
    assert text(copy) != greedy == text(copy, "--temperature", 0) == text(copy, "--top-k", 1)
    assert generated(TextModel(copy), 30) != generated(TextModel(exported), 30)
    edit(copy / "generation_config.json", repetition_penalty=0.3)
    assert text(copy, "--temperature", 0) != greedy == text(copy, "--top-k", 1, "--repetition-penalty", 1)


def test_top_k_or_top_p_makes_a_greedy_model_sample(copy, edit, command):
    def run(*options):
        return command("generate", copy, "Hello", "--max-new-tokens", 20, "--seed", 0, *options)

    greedy = run()[1]
    for cut in (["--top-k", 40], ["--top-p", 0.9]):
        assert greedy != run(*cut)[1] == run(*cut, "--temperature", 1)[1]
    _, out, err = run("--top-k", 40, "--temperature", 0)
    assert out == greedy
    assert "do nothing" in err
    edit(copy / "generation_config.json", temperature=3.0)
    assert run("--top-k", 40)[1] == run("--top-k", 40, "--temperature", 3)[1]


def test_a_setting_that_is_not_applied_is_named(copy, edit, command):
    edit(copy / "generation_config.json", num_beams=4, guidance_scale=1.0)
    assert "asks for num_beams, which" in command("generate", copy, "Hello", "--max-new-tokens", 1)[2]


@pytest.mark.parametrize(
    ("document", "top_k"),
    [({"top_k": -1}, 0), ({"top_k": 20.0}, 20), ({"top_k": None}, 50), ({"top_p": 0}, 1)],
)
def test_other_spellings_of_a_setting(document, top_k):
    assert repr(parse_settings({"do_sample": True} | document, "").top_k) == str(top_k)


@pytest.mark.parametrize(
    "text",
    [
        '{"do_sample": "false"}',
        '{"temperature": NaN}',
        '{"top_k": 2.5}',
        '{"eos_token_id": "</s>"}',
        '{"repetition_penalty": 0}',
        '{"bad_words_ids": [3]}',
    ],
)
def test_a_bad_setting_is_named_with_its_file(text):
    [name] = document = json.loads(text)
    with pytest.raises(MoespecError, match=f"the file: {name} must be"):
        parse_settings(document, "the file")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_sampling_follows_the_distribution(options, expected):
    sampler, logits = Sampler(**options, seed=0), np.log(np.float32([0.1, 0.4, 0.2, 0.3]))
    counts = Counter(sampler(logits) for _ in range(4000))
    assert set(counts) == set(np.flatnonzero(expected))
    np.testing.assert_allclose([counts[token] / 4000 for token in range(4)], expected, atol=0.03)


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"temperature": np.nan}, {"top_k": -1}, {"top_p": 0}]
)
def test_bad_sampling_options(options):
    with pytest.raises(MoespecError):
        Sampler(**options)
