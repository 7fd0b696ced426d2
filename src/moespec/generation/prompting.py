"""The tokenizer and the chat template of an exported folder."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moespec.documents import read_json
from moespec.errors import MoespecError

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"

Message = Mapping[str, Any]


class Vocabulary:
    """Turns a prompt into token ids, and ids back into text."""

    def __init__(self, folder: Path, end_tokens: Collection[int] = ()) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise MoespecError("generating text needs tokenizers: pip install tokenizers") from None
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise MoespecError(f"{folder} has no tokenizer.json: it was exported without a tokenizer")
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower
            raise MoespecError(f"{path} cannot be read: {error}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._end_tokens = end_tokens

        settings_path = folder / "tokenizer_config.json"
        self._settings = read_json(settings_path) if settings_path.is_file() else {}
        self._template = _read_template(folder / "chat_template.jinja")
        self._tool_template = _read_template(folder / "additional_chat_templates" / "tool_use.jinja")

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def encode(
        self,
        prompt: str | Sequence[Message],
        chat: bool | None = None,
        system: str | None = None,
        *,
        tools: Sequence[Any] | None = None,
    ) -> list[int]:
        """The prompt is text or a list of messages. With `chat` None, text is a user's turn exactly when
        the model has a chat template."""
        needs_template = system is not None or tools is not None or not isinstance(prompt, str)
        if chat is None:
            chat = self.has_chat_template or needs_template
        if needs_template and not chat:
            raise MoespecError("messages, tools and a system message need the chat template")
        text = self._as_chat(prompt, system, tools) if chat else str(prompt)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise MoespecError("the prompt is not valid UTF-8") from None
        # A template writes its own start token.
        return list(self._tokenizer.encode(text, add_special_tokens=not chat).ids)

    def stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens` piece by piece, holding back a character until its last byte arrives.

        Special tokens are spelled out, since they may mark a tool call. Only an end token is dropped.
        """
        decode = partial(self._tokenizer.decode, skip_special_tokens=False)
        # How a token is spelled can depend on the one before it, so decode after some context.
        ids, shown = prompt[-4:], len(prompt[-4:])
        piece = ""
        for token in tokens:
            if token in self._end_tokens:
                continue
            ids.append(token)
            piece = decode(ids)[len(decode(ids[:shown])) :]
            if piece and not piece.endswith(_UNFINISHED):
                yield piece
                ids, shown, piece = ids[shown:], len(ids) - shown, ""
        if piece:
            yield piece

    def _as_chat(
        self, prompt: str | Sequence[Message], system: str | None, tools: Sequence[Any] | None
    ) -> str:
        source = self._tool_template if tools is not None and self._tool_template else self._template
        if source is None:
            raise MoespecError("this model has no chat template")
        messages = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else checked_messages(prompt)
        )
        if system is not None:
            messages = [{"role": "system", "content": system}, *messages]
        special = {k: v for k, v in self._settings.items() if k.endswith("_token") and isinstance(v, str)}
        try:
            template = _sandbox().from_string(source)
            return template.render(
                messages=messages, add_generation_prompt=True, tools=tools, documents=None, **special
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise MoespecError(f"the chat template failed: {error}") from None


def checked_messages(messages: Any) -> list[Any]:
    """A template would render a misspelt key as nothing."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise MoespecError("expected a list of one message or more")
    for number, message in enumerate(messages, 1):
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not has_role or not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            raise MoespecError(f'message {number} must have a "role", and "content" or "tool_calls"')
    return list(messages)


def _read_template(path: Path) -> str | None:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _sandbox() -> jinja2.Environment:
    """The dialect that chat templates are written in. They come with a model, so they are not trusted."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
