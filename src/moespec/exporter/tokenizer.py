"""Loading the tokenizer that was saved with a model."""

from typing import Any

from transformers import AutoTokenizer

from moespec.documents import MAX_JSON_BYTES, MAX_TYPED_BYTES, read_json
from moespec.errors import MoespecError
from moespec.files import read_bytes
from .errors import ExportError, needs_trust, while_loading
from .fetching import find, read_for_transformers

# A checkpoint with any of these has a tokenizer. The limits are those of `moespec generate`.
_MAX_VOCABULARY_BYTES = 128 << 20
_FILE_LIMITS = {
    **dict.fromkeys(
        ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"), MAX_JSON_BYTES
    ),
    **dict.fromkeys(
        ("tokenizer.json", "vocab.json", "merges.txt", "tekken.json", "tokenizer.model", "tiktoken.model"),
        _MAX_VOCABULARY_BYTES,
    ),
}


def find_tokenizer(source: str, trust_remote_code: bool, offline: bool) -> Any:
    """None if the model has no tokenizer. One that does not load is an error."""
    try:
        with while_loading(f"the tokenizer of {source}"):
            return _load(source, trust_remote_code, offline) if _check_files(source, offline) else None
    except MoespecError as error:
        raise ExportError(f"{error}; --no-tokenizer (tokenizer=False) exports without it") from error


def _check_files(source: str, offline: bool) -> bool:
    """Whether there are any."""
    paths = [path for name in _FILE_LIMITS if (path := find(source, name, offline))]
    for path in paths:
        (read_for_transformers if path.suffix == ".json" else read_bytes)(path, _FILE_LIMITS[path.name])
    if paths and (template := find(source, "chat_template.jinja", offline)):
        for path in (template, *template.parent.glob("additional_chat_templates/*.jinja")):
            try:
                read_bytes(path, MAX_TYPED_BYTES).decode("utf-8")
            except UnicodeDecodeError:
                raise ExportError(f"{path} is not UTF-8") from None
    return bool(paths)


def _load(source: str, trust_remote_code: bool, offline: bool) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source, trust_remote_code=trust_remote_code, local_files_only=offline
        )
    except Exception as error:
        # For some models transformers passes over the tokenizer's own code, and fails at something else.
        settings = find(source, "tokenizer_config.json", offline)
        if not trust_remote_code and settings and read_json(settings).get("auto_map"):
            raise needs_trust(f"the tokenizer of {source}") from error
        raise
    # Given no vocabulary, transformers makes a tokenizer of the special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ExportError(f"the tokenizer of {source} has settings but no vocabulary, such as tokenizer.json")
    # A multimodal model may keep its template where only its processor looks.
    if tokenizer.chat_template is None and (path := find(source, "chat_template.json", offline)):
        tokenizer.chat_template = read_json(path, limit=MAX_TYPED_BYTES).get("chat_template")
    if isinstance(tokenizer.chat_template, str):
        # transformers would start every prompt with an editor's byte order mark.
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
    return tokenizer
