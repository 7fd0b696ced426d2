"""Building and running programs that use moespec_case.h."""

import os
import subprocess
from pathlib import Path

ECHO = Path(__file__).with_name("echo_cases.c")
_WARNINGS = ("-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror")


def build(source, cases, program, *flags):
    """With the header that `moespec cases` put among the cases."""
    language = () if "c++" in flags else ("-std=c99",)
    words = [os.environ.get("CC", "cc"), *language, *_WARNINGS, *flags, "-I", cases, source, "-o", program]
    subprocess.run(words, check=True)
    return program


def run(program, *words):
    return subprocess.run(
        [program, *map(str, words)], capture_output=True, text=True, errors="replace", timeout=300
    )
