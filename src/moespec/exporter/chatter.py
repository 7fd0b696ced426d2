"""What the libraries say during an export."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from sys import maxsize
from unittest import mock

import transformers

from moespec.text import shorten


@contextmanager
def noted(notes: list[str]) -> Iterator[None]:
    """Loading warns of the user's files, so each warning becomes a line of the report."""
    handler, bars = BufferingHandler(maxsize), transformers.logging.is_progress_bar_enabled()
    handler.setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    try:
        with (
            mock.patch.multiple(logging.getLogger("transformers"), handlers=[handler], propagate=False),
            warnings.catch_warnings(record=True, action="ignore") as caught,
        ):
            # Deprecations are for the libraries' callers, and so for us.
            warnings.simplefilter("always", UserWarning)
            yield
    finally:
        if bars:
            transformers.logging.enable_progress_bar()
    messages = [*(record.getMessage() for record in handler.buffer), *(str(each.message) for each in caught)]
    lines = (shorten(" ".join(message.split()), 400) for message in messages)
    notes += [f"Warning while loading: {line}" for line in dict.fromkeys(lines)]


@contextmanager
def quiet() -> Iterator[None]:
    """Tracing warns of torch's internals and of our stand-ins. The self-check judges the result instead."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
