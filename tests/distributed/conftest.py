import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """Release 0.1.0's tiny exports, which need no torch. `bfloat16-no-fuse` has a tokenizer."""
    folder = tmp_path_factory.mktemp("exports")
    shutil.unpack_archive(Path(__file__).parents[1] / "frozen" / "exports" / "0.1.0.zip", folder)
    return folder
