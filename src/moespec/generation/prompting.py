"""The tokenizer and the chat template of an exported folder."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moespec.confined.chat_template import render
from moespec.documents import MAX_TYPED_BYTES, read_json
from moespec.errors import FormatError, MoespecError
from moespec.files import read_bytes
from moespec.text import shorten

# About two million tokens. A prompt's positions are known only once it is tokenized, which is slow.
MAX_PROMPT_BYTES = 8 << 20
_MAX_TOKENIZER_BYTES = 128 << 20
_NEEDS_TOKENIZERS = "generating text needs a release of tokenizers before 1.0: pip install 'tokenizers<1'"
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"

Message = Mapping[str, Any]


class Vocabulary:
    """Turns a prompt into token ids, and ids back into text."""

    def __init__(self, folder: Path, end_tokens: Collection[int] = ()) -> None:
        try:
            import tokenizers
        except ImportError:
            raise MoespecError(_NEEDS_TOKENIZERS) from None
        if not tokenizers.__version__.startswith("0."):  # 1.0 has another API
            raise MoespecError(_NEEDS_TOKENIZERS)
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise MoespecError(f"{folder} has no tokenizer.json: it was exported without a tokenizer")
        description = _read_text(path, _MAX_TOKENIZER_BYTES)
        with _tokenizer_errors(f"{path} cannot be read"):
            self._tokenizer = tokenizers.Tokenizer.from_str(description)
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
            size = len(text.encode())
        except UnicodeEncodeError:
            raise MoespecError("the prompt is not valid UTF-8") from None
        require_short(size)
        with _tokenizer_errors("the tokenizer cannot encode the prompt"):
            # A template writes its own start token.
            return list(self._tokenizer.encode(text, add_special_tokens=not chat).ids)

    def stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens` piece by piece, holding back a character until its last byte arrives.

        Special tokens are spelled out, since they may mark a tool call. Only an end token is dropped.
        """
        # How a token is spelled can depend on the one before it, so decode after some context.
        ids, shown = prompt[-4:], len(prompt[-4:])
        piece = ""
        for token in tokens:
            if token in self._end_tokens:
                continue
            ids.append(token)
            piece = self._decode(ids)[len(self._decode(ids[:shown])) :]
            if piece and not piece.endswith(_UNFINISHED):
                yield piece
                ids, shown, piece = ids[shown:], len(ids) - shown, ""
        if piece:
            yield piece

    def _decode(self, ids: list[int]) -> str:
        with _tokenizer_errors("the tokenizer cannot decode the answer"):
            return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _as_chat(
        self, prompt: str | Sequence[Message], system: str | None, tools: Sequence[Any] | None
    ) -> str:
        source = self._tool_template if tools is not None and self._tool_template else self._template
        if source is None:
            raise MoespecError("this model has no chat template")
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = checked_messages(asked)
        if system is not None:
            messages = [{"role": "system", "content": system}, *messages]
        special = {k: v for k, v in self._settings.items() if k.endswith("_token") and isinstance(v, str)}
        given = {"messages": messages, "add_generation_prompt": True, "tools": tools, "documents": None}
        text = render(source, special | given, MAX_PROMPT_BYTES + 1)
        require_short(len(text))
        _require_roles_known(messages, source, text)
        return text


def _require_roles_known(messages: Sequence[Message], template: str, text: str) -> None:
    """Many templates pass over a role that they do not name, such as "User". Others print any role."""
    last_of_role = {message["role"]: message.get("content") for message in messages}
    for role, content in last_of_role.items():
        is_named = role in ("user", "assistant") or f"'{role}'" in template or f'"{role}"' in template
        if not is_named and isinstance(content, str) and content.strip() not in text:
            raise MoespecError(f"the chat template leaves out messages of the role {shorten(role, 50)!r}")


def require_short(prompt_bytes: int) -> None:
    if prompt_bytes > MAX_PROMPT_BYTES:
        raise MoespecError(f"the prompt is longer than its limit of {MAX_PROMPT_BYTES:,} bytes")


def checked_messages(messages: Any) -> list[Message]:
    """A template would render a misspelt key as nothing."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise MoespecError("expected a list of one message or more")
    return [_checked_message(message, number) for number, message in enumerate(messages, 1)]


def _checked_message(message: Any, number: int) -> Message:
    has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
    if not has_role or not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
        raise MoespecError(f'message {number} must have a "role", and "content" or "tool_calls"')
    if isinstance(parts := message.get("content"), list):
        # Every template takes a string. Given a list, some print its brackets and others leave it out.
        if all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
            return {**message, "content": "".join(part["text"] for part in parts)}
        if message["role"] != "tool":
            raise MoespecError(f'message {number} has a part without "text", and the model reads only text')
    return dict(message)


def _read_template(path: Path) -> str | None:
    return _read_text(path, MAX_TYPED_BYTES) if path.exists() else None


def _read_text(path: Path, limit: int) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not UTF-8 text; save it as UTF-8") from None


@contextmanager
def _tokenizer_errors(failure: str) -> Iterator[None]:
    """tokenizers raises a bare Exception, or a BaseException without a public class if its Rust panics."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise MoespecError(f"{failure}: {shorten(str(error))}") from None
