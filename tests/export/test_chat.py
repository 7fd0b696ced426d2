"""Messages, special tokens, and a cache that is kept from turn to turn."""

import io
import json
import re
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from moespec import MoespecError
from moespec.confined import chat_template, process
from moespec.generation import Chat, Decoder, Generation, TextModel, Vocabulary

MESSAGES = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Grüß Gott"},
    {"role": "assistant", "content": "Servus"},
    {"role": "user", "content": "Wie bitte?"},
]


@pytest.fixture
def letters(copy, edit):
    """The export, made to write ASCII letters alone, which are spelled the same when they are read again."""
    allowed = TextModel(copy).vocabulary.encode("abcdefghijklmnopqrstuvwxyz", chat=False)
    edit(copy / "generation_config.json", suppress_tokens=sorted(set(range(257)) - set(allowed)))
    return copy


def answer_afresh(model, messages):
    run = Generation(model.vocabulary.encode(messages))
    return "".join(model.vocabulary.stream(run.prompt, model.tokens(run, 8)))


def test_messages_and_tools_are_encoded_as_by_transformers(checkpoint, copy):
    from transformers import AutoTokenizer

    tokenizer, tools = AutoTokenizer.from_pretrained(checkpoint), [{"name": "größe"}]
    plain = tokenizer.chat_template
    tokenizer.chat_template = {"default": plain, "tool_use": "{{ tools | tojson }}" + plain}
    tokenizer.save_pretrained(copy)
    for given in (None, tools):
        expected = tokenizer.apply_chat_template(MESSAGES, tools=given, add_generation_prompt=True)
        assert Vocabulary(copy).encode(MESSAGES, tools=given) == expected.input_ids


@pytest.mark.parametrize(
    "messages",
    [
        [],
        ["Hello"],
        [{"role": "user", "text": "Hello"}],
        {"role": "user"},
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}],
        [{"role": "user", "content": "Hello", "name": object()}],
    ],
)
def test_bad_messages(exported, messages):
    with pytest.raises(MoespecError, match="message"):
        Vocabulary(exported).encode(messages)


def test_tokenizers_with_its_new_api_is_refused(exported, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(MoespecError, match="pip install 'tokenizers<1'"):
        Vocabulary(exported)


def test_a_role_that_the_template_leaves_out_is_named(copy):
    messages = [{"role": "User", "content": "Hello"}]
    assert Vocabulary(copy).encode(messages) == Vocabulary(copy).encode("<s>U:Hello\na:", chat=False)
    (copy / "chat_template.jinja").write_text(
        "{% for m in messages if m.role == 'user' %}{{ m }}{% endfor %}"
    )
    with pytest.raises(MoespecError, match="leaves out messages of the role 'User'"):
        Vocabulary(copy).encode(messages)


def test_parts_of_text_are_one_string(exported):
    parts = [{"type": "text", "text": text} for text in ("Hel", "lo")]
    vocabulary = Vocabulary(exported)
    assert vocabulary.encode([{"role": "user", "content": parts}]) == vocabulary.encode("Hello")


def test_a_template_that_never_ends_is_stopped_and_the_next_one_runs(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(chat_template, "_MAX_SECONDS", 0.05)
        with pytest.raises(MoespecError, match=r"more than its limit of 0\.05 seconds"):
            chat_template.render(
                "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", {}, 9
            )
    assert chat_template.render("{{ word }}\r\n!", {"word": "grüß\n"}, 9) == "grüß\n\n!"


def test_a_process_that_was_killed_between_two_turns_is_replaced(monkeypatch, tmp_path):
    assert chat_template.render("a", {}, 9) == "a"
    for worker in process._idle:
        worker.kill()
        worker.wait()
    # The new one takes no module from the current folder, and `sys.path` may hold more than strings.
    (tmp_path / "json.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", ["", *sys.path, tmp_path / "absent"])
    assert chat_template.render("b", {}, 9) == "b"


def test_a_frozen_application_does_not_start_itself_again(monkeypatch):
    monkeypatch.setattr("sys.frozen", True, raising=False)
    monkeypatch.setattr(process, "_take", lambda: pytest.fail("it asked for a process"))
    assert chat_template.render("{{ word }}!", {"word": "a"}, 9) == "a!"
    with pytest.raises(MoespecError, match=r"chat template failed.*unsafe"):
        chat_template.render("{{ ''.__class__.__mro__ }}", {}, 9)


def test_files_as_an_editor_saves_them(copy):
    expected, template = Vocabulary(copy).encode(MESSAGES), copy / "chat_template.jinja"
    for path in (copy / "tokenizer.json", template):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert Vocabulary(copy).encode(MESSAGES) == expected
    template.write_text(template.read_text("utf-8"), "utf-16")
    with pytest.raises(MoespecError, match="save it as UTF-8"):
        Vocabulary(copy)


@pytest.mark.parametrize("arguments", [[], ["-"], ["--messages", "long.json"]])
def test_the_command_refuses_a_long_prompt(exported, command, monkeypatch, tmp_path, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long.json").write_bytes(data := b"a" * (2**23 + 1))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    code, _, err = command("generate", exported, *arguments)
    assert (code, "its limit of 8,388,608" in err) == (2, True)


def test_special_tokens_are_streamed_but_for_the_end_token(copy, edit):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(copy / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|tool_call|>", "<|end|>"])
    tokenizer.save(str(copy / "tokenizer.json"))
    edit(copy / "moespec.json", eos_token_ids=[tokenizer.token_to_id("<|end|>")])
    vocabulary = TextModel(copy).vocabulary
    tokens = vocabulary.encode("<|tool_call|>[]<|end|>", chat=False)
    assert list(vocabulary.stream(vocabulary.encode("Hello"), tokens)) == ["<|tool_call|>", "[", "]"]


def test_a_chat_reads_only_what_is_new(letters):
    model = TextModel(letters)
    chat = Chat(model, MESSAGES[:1])
    first, seen = "".join(chat.reply("Hello", 8)), len(chat.last.prompt) + 7
    second = "".join(chat.reply("And?", 8))
    assert [message["content"] for message in chat.messages] == ["Be brief", "Hello", first, "And?", second]
    assert (chat.last.cached, chat.last.stop_reason) == (seen, "max_new_tokens")
    assert second == answer_afresh(model, chat.messages[:-1])

    chat.messages[1:] = [{"role": "user", "content": "Help"}]
    assert "".join(chat.reply(None, 8)) == answer_afresh(model, chat.messages[:2])
    assert chat.last.cached == len(model.vocabulary.encode("<s>s:Be brief\nu:Hel", chat=False))


def test_a_turn_that_fails_is_forgotten_and_one_cut_short_is_kept(letters):
    chat = Chat(TextModel(letters))
    with pytest.raises(MoespecError, match="the model takes 1500"):
        list(chat.reply("a" * 2000))
    pieces = chat.reply("Hello")
    piece = next(pieces)
    pieces.close()
    assert [message["content"] for message in chat.messages] == ["Hello", piece]


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize(
    ("sequence", "kept"), [([1, 2, 9, 9], 2), ([1, 2, 3], 2), ([9], 0), ([1, 2, 3, 4, 5], 4)]
)
def test_a_rewound_cache_equals_a_fresh_one(exported, in_place, sequence, kept):
    model = TextModel(exported)
    decoder = model.decoder() if in_place else Decoder(model.session)
    decoder.step([[1, 2, 3, 4]])
    decoder.rewind_to(sequence)
    assert decoder.length == kept
    np.testing.assert_allclose(decoder.step([sequence[kept:]]), model.decoder().step([sequence]), atol=1e-4)


@pytest.mark.parametrize(
    ("answer", "fields"),
    [
        (
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Hi",
            {"thinking": "Hm", "content": "Hi"},
        ),
        ("<|channel|>analysis<|message|>Cut sh", {"thinking": "Cut sh", "content": ""}),
        ("<|channel|>final<|message|>Hi", {"content": "Hi"}),
    ],
)
def test_an_answer_in_channels_is_kept_as_its_template_takes_it(exported, answer, fields):
    model = TextModel(exported)
    chat, tokens = Chat(model), model.vocabulary.encode(answer, chat=False)
    script = iter(tokens)
    assert "".join(chat.reply("Hello", len(tokens), lambda logits: next(script))) == answer
    assert chat.messages[-1] == {"role": "assistant", **fields}


def test_a_recurrent_state_is_kept_or_made_anew():
    """The graph stands for a model whose one state is the sum of the tokens so far."""
    graph = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        sums (int64[B, S] input_ids, int64[B, T] attention_mask, int64[B, S] position_ids,
              float[B, 1] "past_key_values.0.conv0")
        => (float[B, 1, 9] logits, float[B, 1] "present.0.conv0") {
            tokens = Cast<to = 1>(input_ids)
            new = ReduceSum(tokens)
            "present.0.conv0" = Add("past_key_values.0.conv0", new)
            shape = Constant<value_ints = [1, 1, 9]>()
            logits = Expand("present.0.conv0", shape)
        }""")
    decoder = Decoder(onnxruntime.InferenceSession(graph.SerializeToString()))
    for sequence, kept in (([1, 2], 0), ([1, 2, 3], 2), ([1, 2, 4, 5], 0)):
        decoder.rewind_to(sequence)
        assert (decoder.length, decoder.step([sequence[kept:]])[0, 0, 0]) == (kept, sum(sequence))


def test_the_command_without_a_prompt_is_a_chat(letters, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\ufeffHello\r\n\nAnd?".encode())))
    code, out, err = command("generate", letters, "--system", "Be brief", "--max-new-tokens", 8)
    chat = Chat(TextModel(letters), MESSAGES[:1])
    assert (code, out.splitlines()) == (0, ["".join(chat.reply(text, 8)) for text in ("Hello", "And?")])
    assert re.search(rf"\({chat.last.cached} cached\).*stopped at --max-new-tokens\n$", err)

    (letters / "chat_template.jinja").unlink()
    assert command("generate", letters)[2].startswith("moespec: a chat needs the model's chat template")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_takes_a_file_of_messages(letters, command, tmp_path, encoding):
    path, expected = tmp_path / "messages.json", answer_afresh(TextModel(letters), MESSAGES) + "\n"
    for messages, prompt in ((MESSAGES, []), (MESSAGES[:3], ["Wie bitte?"])):
        path.write_text(json.dumps(messages, ensure_ascii=False), encoding)
        assert command("generate", letters, *prompt, "--messages", path, "--max-new-tokens", 8)[1] == expected
    path.write_text("[{},]", encoding)
    assert f"{path} is not JSON" in command("generate", letters, "--messages", path)[2]
