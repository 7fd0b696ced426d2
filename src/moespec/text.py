"""Putting text into messages, other people's among it."""

import unicodedata

MAX_MESSAGE = 2000


def plain_text(text: str) -> str:
    """Spell out control characters, so that a name or message cannot drive a terminal or spoil XML."""
    return "".join(c if _is_harmless(c) else repr(c)[1:-1] for c in text)


def _is_harmless(character: str) -> bool:
    # What one Python's Unicode tables lack, a later one prints: a report must read the same in both.
    unassigned = unicodedata.category(character) == "Cn" and character not in "\ufffe\uffff"
    return character.isprintable() or character in "\n\t" or unassigned


def shorten(text: str, limit: int = MAX_MESSAGE) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def one_of(words: list[str] | tuple[str, ...]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"
