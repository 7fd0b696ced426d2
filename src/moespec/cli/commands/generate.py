"""`moespec generate`."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moespec.errors import FormatError, MoespecError
from moespec.text import plain_text

if TYPE_CHECKING:
    from moespec.generation import Chat, Generation, TextModel

_OWN = "the model's"
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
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
    threads: Annotated[
        int | None, typer.Option(min=1, show_default="one a core, which ranks on one host divide")
    ] = None,
    kernels: Annotated[bool, typer.Option(help="Load our kernels, or run in stock onnxruntime.")] = True,
    cache: Annotated[
        str | None,
        typer.Option(
            metavar="float32|int16",
            help="How our kernels store keys and values.",
            show_default="int16 if the export rounds its activations",
        ),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(help="On several ranks, the seconds that one may keep the others waiting in a step."),
    ] = 300.0,
) -> None:
    """Generate text with an exported model, or chat with it.

    The text goes to standard output. The speed and the reason for stopping go to standard error.
    Under mpiexec or torchrun, the ranks divide the experts, and rank 0 reads and prints.
    """
    from moespec.generation import Chat, Generation

    with _opened(folder, kernels, timeout, threads=threads, cache=cache) as (model, is_split):
        if model is None:
            return
        has_top_p = getattr(context.get_parameter_source("top_p"), "name", None) != "DEFAULT"
        sampler = model.sampler(temperature, top_k, top_p if has_top_p else None, seed)
        if temperature == 0 and (top_k is not None or has_top_p):
            print("--temperature 0 is greedy, so --top-k and --top-p do nothing.", file=sys.stderr)
        options: dict[str, Any] = {"sampler": sampler, "repetition_penalty": repetition_penalty}
        if unsupported := model.settings.unsupported:
            print(f"The model asks for {', '.join(unsupported)}, which is not applied.", file=sys.stderr)
        if prompt == "-":
            prompt = _read(sys.stdin.buffer.read)

        if prompt is None and messages is None:
            if chat is False or not model.vocabulary.has_chat_template:
                raise MoespecError(
                    "a chat needs the model's chat template; give a prompt to continue instead"
                )
            conversation = Chat(model, [] if system is None else [{"role": "system", "content": system}])
            reply = partial(conversation.reply, max_new_tokens=max_new_tokens, **options)
            _converse(conversation, reply, is_split)
            return
        asked = [] if prompt is None else [{"role": "user", "content": prompt}]
        whole = (prompt or "") if messages is None else [*_read_messages(messages), *asked]
        run = Generation(model.vocabulary.encode(whole, chat, system))
        _print(model.vocabulary.stream(run.prompt, model.tokens(run, max_new_tokens, **options)))
        _print_speed(run)


@contextmanager
def _opened(
    folder: Path, kernels: bool, timeout: float, **options: Any
) -> Iterator[tuple["TextModel | None", bool]]:
    """The model, and whether it is split. A rank that only holds experts serves them, and then gets None."""
    from moespec.distributed import SplitModel
    from moespec.distributed.launch import current_job
    from moespec.generation import TextModel

    if (job := current_job()) is None:
        yield TextModel(folder, kernels=kernels, **options), False
        return
    with job.joined() as communicator:
        if not kernels:
            raise MoespecError("--no-kernels runs on one rank only, since our kernels make the exchange")
        with SplitModel(folder, communicator, timeout=timeout, **options) as model:
            if model.rank:
                model.serve()
            yield None if model.rank else model, True


def _converse(chat: "Chat", reply: Callable[[str], Any], is_split: bool) -> None:
    """A line is a turn. At a terminal, Ctrl-C ends the answer and a failed turn does not end the chat.

    A launcher hides whether there is a terminal, and takes Ctrl-C for the end of the job.
    """
    at_terminal = sys.stdin.isatty() and not is_split
    if at_terminal or is_split:
        keys = "Ctrl-C stops an answer, and Ctrl-D" if at_terminal else "Ctrl-D"
        print(f"Type a message and Enter. {keys} ends the chat.", file=sys.stderr)
    while True:
        if at_terminal or is_split:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := _read(sys.stdin.buffer.readline)):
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


def _read(reader: Callable[[int], bytes]) -> str:
    from moespec.generation.prompting import MAX_PROMPT_BYTES, require_short

    require_short(len(data := reader(MAX_PROMPT_BYTES + 1)))
    return data.decode("utf-8-sig", "surrogateescape")


def _read_messages(path: Path) -> list[Any]:
    from moespec.files import read_bytes
    from moespec.generation.prompting import MAX_PROMPT_BYTES, checked_messages

    data = read_bytes(path, MAX_PROMPT_BYTES)
    try:
        return checked_messages(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}") from None
    except MoespecError as error:
        raise FormatError(f"{path}: {error}") from None


def printed(text: str) -> str:
    """`plain_text` alone would also spell out no-break spaces and joiners, which are part of an answer."""
    return _CONTROLS.sub(lambda found: plain_text(found[0]), text)


def _print(pieces: Iterator[str]) -> None:
    for piece in pieces:
        print(printed(piece), end="", flush=True)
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
