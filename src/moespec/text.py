"""Putting text into messages, other people's among it."""

import os
import re
import unicodedata

MAX_MESSAGE = 2000

_TELLING = re.compile(
    r"error|exception|fatal|abort|signal|segmentation|cannot|unable|not found|no such|undefined|denied",
    re.IGNORECASE,
)
_GAP = "\n[...]\n"
_LONGEST_LINE = 400


def plain_text(text: str) -> str:
    """Spell out control characters, so that a name or message cannot drive a terminal or spoil XML."""
    return "".join(c if _is_harmless(c) else repr(c)[1:-1] for c in text)


def _is_harmless(character: str) -> bool:
    # What one Python's Unicode tables lack, a later one prints: a report must read the same in both.
    unassigned = unicodedata.category(character) == "Cn" and character not in "\ufffe\uffff"
    return character.isprintable() or character in "\n\t" or unassigned


def without_own_folders(text: str) -> str:
    """With `.` for the current folder and `~` for the home folder, whose names are not for publishing."""
    home = os.path.expanduser("~")
    shorts = {home: "~", os.path.realpath(home): "~", os.getcwd(): "."}
    # Either may lie inside the other, and the inner one goes first.
    for folder, short in sorted(shorts.items(), reverse=True):
        if folder != "/" and folder in text:
            text = re.sub(rf"(?<![\w.~/-]){re.escape(folder)}(?![\w.-])", short, text)
    return text


def shorten(text: str, limit: int = MAX_MESSAGE) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def excerpt(text: str, limit: int = MAX_MESSAGE) -> str:
    """A program's long output, cut to its beginning, its end, and the first lines between that name an error.

    The cause usually comes first among those, and a launcher's or a compiler's own account of it last.
    """
    if len(text) <= limit:
        return text
    head, room = text[: limit // 8], limit // 2
    between = text[head.rfind("\n") + 1 : -limit // 4].splitlines()
    # Every rank says the same, under its own number.
    alike = {re.sub(r"\d+", "", line): line for line in reversed(between) if _TELLING.search(line)}
    telling = dict.fromkeys(line for line in between if alike.get(re.sub(r"\d+", "", line)) == line)
    middle = "\n".join(shorten(line, _LONGEST_LINE) for line in telling)[:room]
    start = _GAP.join(filter(None, (head, middle))) + _GAP
    return start + text[len(start) - limit :]


def one_of(words: list[str] | tuple[str, ...]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"
