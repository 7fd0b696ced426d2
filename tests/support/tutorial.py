"""A vendor who follows docs/certify-your-kernel.md."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.blocks import blocks
from support.pages import ROOT
from support.runner import Ran, moespec

PAGE = ROOT / "docs/certify-your-kernel.md"


def read_along(*headings, more_words=()):
    """In the current folder, saves the programs, applies the diffs, and runs the commands.

    A command must exit 0, unless its comment says otherwise. A `text` block is part of what the last one
    printed, with `...` for any text.
    """
    for language, text in (block for heading in headings for block in blocks(PAGE, heading)):
        if named := re.match(r"# (\w+\.py)\n", text):
            (program := Path(named[1])).write_text(text)
        elif language == "diff":
            program.write_text(_patched(program.read_text(), text))
        elif language == "sh":
            for line in text.splitlines():
                ran = run([*shlex.split(line, comments=True), *more_words])
                assert ran.status == int(line.partition("# exits ")[2] or 0), (line, ran)
        elif language == "text":
            for line in text.splitlines():
                pattern = ".*".join(map(re.escape, line.strip().split("...")))
                assert re.search(pattern, ran.out), (line, ran.out)


def run(words):
    """moespec runs in this process, which saves a second each time."""
    if words[0] == "moespec":
        return moespec(*words[1:])
    program = {"moespec", "pip", "pytest"}.intersection(words[:2])
    command = [
        part for word in words for part in ([sys.executable, "-m", word] if word in program else [word])
    ]
    done = subprocess.run(["env", *command], capture_output=True, text=True)
    return Ran(done.returncode, done.stdout, done.stderr)


def _patched(program, diff):
    for mark, old, new in re.findall(r"^([- ])(.*\n)\+(.*\n)", diff, re.MULTILINE):
        assert program.count(old) == 1, old
        program = program.replace(old, new if mark == "-" else old + new)
    return program
