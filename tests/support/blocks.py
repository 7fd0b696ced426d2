"""The fenced blocks of a page, and a reader who follows them. It needs only the standard library."""

import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

_HEADING_OR_BLOCK = re.compile(r"^(#+) ([^\n]*)|^( *)```(\w*)\n(.*?)^\3```", re.DOTALL | re.MULTILINE)
_FILE_NAME = re.compile(r"(?:#|//) ([\w./-]+\.\w+)\n")


class Block(NamedTuple):
    language: str
    text: str


def blocks(page, under=None):
    """All of them, or those under one heading and its subheadings."""
    found, headings = [], {}
    for marks, title, indent, language, text in _HEADING_OR_BLOCK.findall(Path(page).read_text("utf-8")):
        if marks:
            headings = {level: each for level, each in headings.items() if level < marks} | {marks: title}
        elif under is None or under in headings.values():
            found.append(Block(language, re.sub(f"(?m)^{indent}", "", text)))
    assert found, f"{page} has no block under {under}"
    return found


def programs(page, under=None, language="python"):
    return [block.text for block in blocks(page, under) if block.language == language]


def follow(steps, folder, **options):
    """Does what the blocks say, in order and in one shell, and stops at the first command that fails.

    A block whose first line is a comment with a file's name, such as `# mine.py`, is saved as that file.
    Other `sh` and `python` blocks are run. The rest show output. The options go to `subprocess.run`.
    """
    lines = []
    for language, text in steps:
        if named := _FILE_NAME.match(text):
            lines.append(f"printf %s {shlex.quote(text)} >{named[1]}")
        elif language == "python":
            lines.append(f"python -c {shlex.quote(text)}")
        elif language == "sh":
            lines.append(text)
    command = ["bash", "-euo", "pipefail", "-c", "\n".join(lines)]
    return subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, text=True, **options)
