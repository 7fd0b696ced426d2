"""The tokenizer and the chat template of an exported folder."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moespec.documents import read_json
from moespec.errors import MoespecError

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Vocabulary:
    """Turns a prompt into token ids, and ids back into text."""

    def __init__(self, folder: Path) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise MoespecError("generating text needs tokenizers: pip install 'moespec[generate]'") from None
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise MoespecError(f"{folder} has no tokenizer.json: it was exported without a tokenizer")
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower
            raise MoespecError(f"{path} cannot be read: {error}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

        settings_path, template_path = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        self._settings = read_json(settings_path) if settings_path.is_file() else {}
        self._template = template_path.read_text("utf-8-sig", "replace") if template_path.is_file() else None

    def encode(self, prompt: str, chat: bool | None = None, system: str | None = None) -> list[int]:
        """With `chat` None, the prompt is a user's turn exactly when the model has a chat template."""
        if chat is None:
            chat = self._template is not None or system is not None
        if system is not None and not chat:
            raise MoespecError("a system message needs the chat template")
        text = self._as_chat(prompt, system) if chat else prompt
        try:
            text.encode()
        except UnicodeEncodeError:
            raise MoespecError("the prompt is not valid UTF-8") from None
        # A template writes its own start token.
        return list(self._tokenizer.encode(text, add_special_tokens=not chat).ids)

    def stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens` piece by piece, holding back a character until its last byte arrives."""
        # How a token is spelled can depend on the one before it, so decode after some context.
        ids, shown = prompt[-4:], len(prompt[-4:])
        piece = ""
        for token in tokens:
            ids.append(token)
            piece = self._tokenizer.decode(ids)[len(self._tokenizer.decode(ids[:shown])) :]
            if piece and not piece.endswith(_UNFINISHED):
                yield piece
                ids, shown, piece = ids[shown:], len(ids) - shown, ""
        if piece:
            yield piece

    def _as_chat(self, prompt: str, system: str | None) -> str:
        if self._template is None:
            raise MoespecError("this model has no chat template")
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": prompt})
        special = {k: v for k, v in self._settings.items() if k.endswith("_token") and isinstance(v, str)}
        try:
            template = _sandbox().from_string(self._template)
            return template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **special
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise MoespecError(f"the chat template failed: {error}") from None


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
