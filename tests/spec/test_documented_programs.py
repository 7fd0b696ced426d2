import re

import pytest

from support.pages import ROOT


@pytest.mark.filterwarnings("ignore::moespec.conformance.ConformanceWarning")
@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_program_runs(page):
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert "assert" in program
    exec(program, {})
