import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from moespec import MoespecError
from moespec.cli.commands.generate import printed
from moespec.generation import Decoder, Generation, TextModel


def test_the_command_gives_the_text_of_transformers_without_importing_it(checkpoint, exported):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Grüß Gott"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(checkpoint).generate(**inputs, max_new_tokens=20)
    expected = tokenizer.decode(output[0, inputs.input_ids.shape[1] :])

    program = "import sys; sys.modules.update(torch=None, transformers=None)\n"
    program += "from moespec.cli.main import main; main()"
    arguments = ["generate", exported, "Grüß Gott", "--system", "Be brief", "--max-new-tokens", "20"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, check=True)
    assert result.stdout.decode() == printed(expected) + "\n"
    assert re.fullmatch(
        r"prompt: \d+ tokens, .*; generated: 20 tokens, [\d.]+ tokens/s; stopped at --max-new-tokens\n",
        result.stderr.decode(),
    )


def test_an_answer_is_printed_as_it_is_but_for_control_characters():
    text = "1\u202f000\xa0€ \U0001f469\u200d\U0001f4bb \u0645\u06cc\u200c\u0631\u3000\t\r\n"
    assert printed(text + "\x1b[2J\x9b\0") == text + r"\x1b[2J\x9b\x00"


def test_a_graph_with_one_byte_changed_is_refused(copy):
    data = bytearray((copy / "model.onnx").read_bytes())
    data[len(data) // 2] ^= 1
    (copy / "model.onnx").write_bytes(data)
    with pytest.raises(MoespecError, match="damaged or was edited"):
        TextModel(copy)


def test_a_graph_without_a_digest_is_still_checked(copy, edit):
    edit(copy / "moespec.json", version=1, digests={})
    graph = copy / "model.onnx"
    graph.write_bytes(graph.read_bytes().replace(b"batch", b"b\xf6tch"))
    with pytest.raises(MoespecError, match=r"damaged.*not UTF-8"):
        TextModel(copy)


def test_a_cache_kept_in_place_equals_one_that_is_copied(exported):
    model = TextModel(exported)
    assert len(model.manifest.in_place_states) == 2
    in_place, copied = model.decoder(batch=2), Decoder(model.session, batch=2)
    random = np.random.default_rng(0)
    for length in (3, 1, 300, 1):  # the third outgrows the buffers
        ids = random.integers(200, size=(2, length))
        last, every = in_place.step(ids), copied.step(ids, keep=0)
        assert (last.shape[1], every.shape[1]) == (1, length)
        np.testing.assert_allclose(last, every[:, -1:], atol=1e-4)


def test_generation_stops_at_an_end_token_and_at_the_last_position(exported):
    model = TextModel(exported)
    prompt = [1 + index % 200 for index in range(1497)]  # fed in two pieces
    tokens = list(model.tokens(run := Generation(prompt), 100))
    assert (len(tokens), run.stop_reason) == (4, "context_full")
    assert tokens[0] == Decoder(model.session).step([prompt]).argmax()
    model.manifest = dataclasses.replace(model.manifest, eos_token_ids=[tokens[0]])
    assert (list(model.tokens(run := Generation(prompt), 100)), run.stop_reason) == ([], "end_token")


@pytest.mark.parametrize("keep", [0, 1, 6, 99])
def test_a_step_in_pieces_equals_one_that_is_whole(exported, keep):
    session, ids = TextModel(exported).session, np.arange(28).reshape(2, 14)
    mask = np.arange(14) >= np.array([[0], [7]])
    whole, pieces = (Decoder(session, batch=2, piece=piece) for piece in (None, 4))
    for new in (slice(0, 9), slice(9, 14)):
        expected, got = (each.step(ids[:, new], mask[:, new], keep) for each in (whole, pieces))
        real = mask[:, new][:, -keep:]
        np.testing.assert_allclose(got[real], expected[real], atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "match"), [([], "empty"), ([1] * 1501, "takes 1500"), ([999], "vocabulary")]
)
def test_a_bad_prompt(exported, prompt, match):
    with pytest.raises(MoespecError, match=match):
        next(TextModel(exported).tokens(Generation(prompt), 1))


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"ids": [1, 2]}, "shape"),
        ({"ids": [[1], [2]]}, "shape"),
        ({"ids": [[]]}, "shape"),
        ({"ids": [[1.5]]}, "integers"),
        ({"ids": [[-1]]}, "vocabulary"),
        ({"ids": [[257]]}, "vocabulary"),
        ({"ids": [[1, 2]], "mask": [[1]]}, "mask"),
        ({"ids": [[1, 2]], "mask": [[1, 2]]}, "mask"),
        ({"ids": [[1, 2]], "keep": -1}, "keep"),
        ({"ids": [[1] * 1501]}, "takes 1500"),
    ],
)
def test_a_bad_step_leaves_the_cache_as_it_was(exported, arguments, match):
    decoder = TextModel(exported).decoder()
    with pytest.raises(MoespecError, match=match):
        decoder.step(**arguments)
    assert decoder.length == 0


def test_a_run_goes_on_where_it_stopped(exported):
    model, run = TextModel(exported), Generation([5, 9, 2])
    assert [*model.tokens(run, 3), *model.tokens(run, 4)] == list(model.tokens(Generation([5, 9, 2]), 7))


def test_a_character_is_streamed_whole(exported):
    vocabulary = TextModel(exported).vocabulary
    prompt, answer = (vocabulary.encode(text, chat=False) for text in ("né", "a🙂é!"))
    assert list(vocabulary.stream(prompt, answer)) == ["a", "🙂", "é", "!"]


@pytest.mark.parametrize(
    ("name", "content", "match"),
    [
        ("moespec.json", None, "not a finished export"),
        ("moespec.json", "{", "not JSON at line 1"),
        ("moespec.json", {"version": 3}, "format version 3.*upgrade moespec"),
        ("moespec.json", {"version": "1"}, "at version"),
        ("moespec.json", {"files": ["../elsewhere"]}, "at files"),
        ("moespec.json", {"files": ["a/../../elsewhere"]}, "at files"),
        ("moespec.json", {"digests": {}}, "at digests"),
        ("generation_config.json", '{"top_k": 5,}', "generation_config.json is not JSON"),
        ("generation_config.json", {"top_p": "0.9"}, "generation_config.json: top_p must be"),
        ("generation_config.json", {"repetition_penalty": 10**400}, "repetition_penalty must be"),
        ("generation_config.json", 2**20 + 1, "more than its limit"),
        ("chat_template.jinja", 2**20 + 1, "more than its limit"),
        ("tokenizer.json", 2**27 + 1, "more than its limit"),
        (
            "tokenizer.json",
            {"normalizer": {"type": "Precompiled", "precompiled_charsmap": ""}},
            "cannot be read",
        ),
        ("tokenizer.json", {"model": {"type": "WordLevel", "vocab": {}, "unk_token": "?"}}, "cannot encode"),
        ("model.onnx", 2**30, "damaged or was edited"),
        ("model.onnx.data", None, "lost its model.onnx.data"),
        ("model.onnx.data", "cut short", "cannot load"),
        ("tokenizer.json", None, "without a tokenizer"),
        ("chat_template.jinja", "{{ ''.__class__.__mro__ }}", "chat template failed.*unsafe"),
        ("chat_template.jinja", "{{ 'a' * 2**31 }}", "limit of 1,073,741,824 bytes of memory"),
        ("chat_template.jinja", "{{ 'a'.ljust(2**23 + 1) }}", "prompt is longer than its limit"),
    ],
)
def test_a_damaged_folder(exported, tmp_path, name, content, match):
    path = shutil.copytree(exported, tmp_path / "copy") / name
    if content is None:
        path.unlink()
    elif isinstance(content, int):
        os.truncate(path, content)
    else:
        path.write_text(
            content if isinstance(content, str) else json.dumps(json.loads(path.read_text()) | content)
        )

    def generate():
        model = TextModel(path.parent)
        return list(model.tokens(Generation(model.vocabulary.encode("hello")), 1))

    with pytest.raises(MoespecError, match=match):
        generate()
