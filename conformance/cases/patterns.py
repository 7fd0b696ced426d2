"""Naming several cases at once."""

import fnmatch
import re
from functools import lru_cache


def matches(case_id: str, patterns: tuple[str, ...]) -> bool:
    """A pattern is an id, a folder of ids such as `Experts/edge`, or a shell pattern."""
    return bool(patterns) and _compiled(patterns).match(case_id) is not None


@lru_cache(maxsize=256)
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    forms = (form for pattern in patterns for form in (pattern, f"{pattern.rstrip('/')}/*"))
    return re.compile("|".join(map(fnmatch.translate, forms)))
