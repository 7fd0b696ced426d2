"""`moespec generate`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moespec.errors import FormatError, MoespecError
from moespec.text import plain_text

if TYPE_CHECKING:
    from moespec.generation import Chat, Generation

_OWN = "the model's"
_STOPS: dict[str | None, str] = {
    "end_token": "at the end token",
    "max_new_tokens": "at --max-new-tokens",
    "context_full": "at the model's last position",
}


def command(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="A folder that `moespec export` wrote.")],
    prompt: Annotated[
        str | None,
        typer.Argument(help="The text to answer or continue. '-' reads standard input. Without it, chat."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--raw", help="Apply the chat template, or not.", show_default="if there is one"),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message for the chat template.")] = None,
    messages: Annotated[
        Path | None,
        typer.Option(help="A JSON file with a list of messages, to answer or to go before PROMPT."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy; above 0 samples.", show_default=_OWN)
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(help="Sample among this many tokens; 0 is all.", show_default=_OWN)
    ] = None,
    top_p: Annotated[
        float, typer.Option(help="Sample within this much probability.", show_default=f"{_OWN}, or 1")
    ] = 1.0,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="Discourage tokens already seen; 1 is not at all.", show_default=_OWN)
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, show_default="one a core")] = None,
    kernels: Annotated[bool, typer.Option(help="Load our kernels, or run in stock onnxruntime.")] = True,
) -> None:
    """Generate text with an exported model, or chat with it.

    The text goes to standard output. The speed and the reason for stopping go to standard error.
    """
    from moespec.generation import Chat, Generation, TextModel

    model = TextModel(folder, threads=threads, kernels=kernels)
    has_top_p = getattr(context.get_parameter_source("top_p"), "name", None) != "DEFAULT"
    sampler = model.sampler(temperature, top_k, top_p if has_top_p else None, seed)
    if temperature == 0 and (top_k is not None or has_top_p):
        print("--temperature 0 is greedy, so --top-k and --top-p do nothing.", file=sys.stderr)
    options: dict[str, Any] = {"sampler": sampler, "repetition_penalty": repetition_penalty}
    if unsupported := model.settings.unsupported:
        print(f"The model asks for {', '.join(unsupported)}, which is not applied.", file=sys.stderr)
    if prompt == "-":
        prompt = _text(sys.stdin.buffer.read())

    if prompt is None and messages is None:
        if chat is False or not model.vocabulary.has_chat_template:
            raise MoespecError("a chat needs the model's chat template; give a prompt to continue instead")
        conversation = Chat(model, [] if system is None else [{"role": "system", "content": system}])
        _converse(conversation, partial(conversation.reply, max_new_tokens=max_new_tokens, **options))
        return
    asked = [] if prompt is None else [{"role": "user", "content": prompt}]
    whole = (prompt or "") if messages is None else [*_read_messages(messages), *asked]
    run = Generation(model.vocabulary.encode(whole, chat, system))
    _print(model.vocabulary.stream(run.prompt, model.tokens(run, max_new_tokens, **options)))
    _print_speed(run)


def _converse(chat: "Chat", reply: Callable[[str], Any]) -> None:
    """A line is a turn. At a terminal, Ctrl-C ends the answer and a failed turn does not end the chat."""
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        print("Type a message and Enter. Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        if at_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := _text(sys.stdin.buffer.readline())):
            return
        if not line.strip():
            continue
        try:
            with closing(reply(line.rstrip("\r\n"))) as pieces:
                _print(pieces)
        except (KeyboardInterrupt, MoespecError) as error:
            if not at_terminal:
                raise
            print(f"\n{plain_text(str(error))}", file=sys.stderr)
        else:
            assert chat.last is not None
            _print_speed(chat.last)


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig", "surrogateescape")


def _read_messages(path: Path) -> list[Any]:
    from moespec.documents import MAX_JSON_BYTES
    from moespec.files import read_bytes
    from moespec.generation.prompting import checked_messages

    data = read_bytes(path, MAX_JSON_BYTES)
    try:
        return checked_messages(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}") from None
    except MoespecError as error:
        raise FormatError(f"{path}: {error}") from None


def _print(pieces: Iterator[str]) -> None:
    for piece in pieces:
        print(plain_text(piece), end="", flush=True)
    print(flush=True)


def _print_speed(run: "Generation") -> None:
    cached = f" ({run.cached} cached)" if run.cached else ""
    rate = (len(run.prompt) - run.cached) / run.prefill_seconds
    line = (
        f"prompt: {len(run.prompt)} tokens{cached}, {rate:.1f} tokens/s; generated: {len(run.tokens)} tokens"
    )
    if len(run.tokens) > 1:
        line += f", {(len(run.tokens) - 1) / run.decode_seconds:.1f} tokens/s"
    print(f"{line}; stopped {_STOPS[run.stop_reason]}", file=sys.stderr)
