"""An export in real onnxruntime-genai. test_families.py runs caches of other shapes there."""

import json
import re
import runpy
from pathlib import Path

import pytest

from moespec.generation import Chat, TextModel
from moespec.generation.settings import parse_settings
from moespec.runtime.folder import read_manifest
from support.blocks import programs
from support.pages import ROOT

pytest.importorskip("onnxruntime_genai")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from moespec.exporter import genai
from support.genai import genai_error, generator

Conversation = runpy.run_path(str(ROOT / "examples" / "genai_chat.py"))["Conversation"]


def after_three_tokens(folder, overlay=None, **search):
    run = generator(folder, overlay, **search)
    run.append_tokens([5, 9, 2])
    for _ in range(3):
        run.generate_next_token()
    return run


def test_it_gives_the_logits_of_torch_on_our_kernels(torch_model, exported):
    assert genai_error(torch_model, exported) < 1e-4
    run = generator(exported)
    run.append_tokens([5, 9, 2])
    assert run.get_output("logits").shape == (1, 1, 257)
    assert str(exported.resolve() / "libmoespec.so") in Path("/proc/self/maps").read_text()


def test_a_shared_buffer_gives_the_same_tokens(exported):
    shared = after_three_tokens(exported, past_present_share_buffer=True, max_length=32)
    assert shared.get_sequence(0).tolist() == after_three_tokens(exported).get_sequence(0).tolist()


def test_the_two_calls_that_would_spoil_the_cache_are_errors(exported):
    run = after_three_tokens(exported)
    last = int(run.get_sequence(0)[-1])
    with pytest.raises(RuntimeError, match="bad input: attention_mask must have a column"):
        run.append_tokens([7, 8])
    ended = after_three_tokens(exported, {"model": {"eos_token_id": [last]}})
    assert ended.is_done()
    with pytest.raises(RuntimeError, match=re.escape("bad input: get_logits() was called after")):
        ended.get_logits()


@pytest.mark.parametrize("ends", [False, True])
def test_the_example_holds_the_same_chat_as_moespec(copy, edit, ends):
    """The first answer is cut short, or stops at an end token. Both keep the cache."""
    # A random model writes bytes that are no UTF-8, so those tokens get names that read back the same.
    tokenizer, ordinary = json.loads((copy / "tokenizer.json").read_text()), ("Ċ", "Ġ")
    vocabulary, [start] = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    names = {key: f"<{index}>" for key, index in vocabulary.items() if not (key.isascii() or key in ordinary)}
    added = [start | {"id": vocabulary[key], "content": name} for key, name in names.items()]
    tokenizer["model"]["vocab"] = {names.get(key, key): index for key, index in vocabulary.items()}
    edit(copy / "tokenizer.json", model=tokenizer["model"], added_tokens=[start, *added])
    template = copy / "chat_template.jinja"
    # genai's own engine for templates cannot index a string.
    template.write_text(template.read_text().replace("role[0]", "role").replace("a:", "assistant:"))
    if ends:
        list((probe := Chat(TextModel(copy))).reply("Hello", 4))
        config = json.loads((copy / "genai_config.json").read_text())["model"]
        edit(copy / "genai_config.json", model=config | {"eos_token_id": probe.last.tokens[-1:]})
        edit(copy / "moespec.json", eos_token_ids=probe.last.tokens[-1:])

    ours, theirs = Chat(TextModel(copy)), Conversation(str(copy))
    first_generator = theirs.generator
    for text in ("Hello", "And?"):
        assert "".join(theirs.reply(text, 6)) == "".join(ours.reply(text, 6))
        assert text != "Hello" or (ours.last.stop_reason == "end_token") == ends
    assert theirs.generator is first_generator


def test_the_program_in_the_readme_of_the_folder(exported, capsys):
    program = programs(exported / "README.md")[-1]
    exec(program.replace("FOLDER", str(exported)).replace("print(tokenizer.decode", "print(len"), names := {})
    assert names["prompt"].tolist() == TextModel(exported).vocabulary.encode(
        "The capital of France is", False
    )
    assert int(capsys.readouterr().out) == len(names["prompt"]) + 16


def test_genai_takes_the_models_settings(copy):
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.1}
    genai.write_files(copy, read_manifest(copy), genai.CacheShape(1, 2, 16), parse_settings(settings, ""), -1)
    search = json.loads((copy / "genai_config.json").read_text())["search"]
    assert (settings | {"top_k": 257}).items() <= search.items()
    runs = [after_three_tokens(copy, random_seed=seed).get_sequence(0).tolist() for seed in (1, 2)]
    assert runs[0] != runs[1]
