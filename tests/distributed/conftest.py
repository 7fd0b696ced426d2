import shutil
import signal
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """Release 0.1.0's tiny exports, which need no torch. `bfloat16-no-fuse` has a tokenizer."""
    folder = tmp_path_factory.mktemp("exports")
    shutil.unpack_archive(Path(__file__).parents[1] / "frozen" / "exports" / "0.1.0.zip", folder)
    return folder


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell's background job ignores Ctrl-C, and so would the processes that a test starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
