"""Running a chat template. Jinja's sandbox limits neither time nor memory."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moespec.errors import MoespecError
from .process import call

_MAX_SECONDS = 5


def render(source: str, variables: Mapping[str, Any], most: int) -> str:
    """The first `most` characters of the text."""
    try:
        encoded = json.dumps(variables, default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise MoespecError(f"messages and tools must be values that JSON can hold: {error}") from None
    return call(_render, source, encoded, most, seconds=_MAX_SECONDS, failure="the chat template failed")


def _render(source: str, variables: str, most: int) -> str:
    return _compiled(source).render(json.loads(variables))[:most]


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"got {type(value).__name__}")
    return dict(value)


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


@lru_cache(maxsize=2)
def _compiled(source: str) -> jinja2.Template:
    """In the dialect of transformers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)
