"""Matching a checkpoint's regular expressions against the names of its layers. A short one can take years."""

import re
from collections.abc import Sequence

from .process import call

_MAX_SECONDS = 30
# GPTQModel may write a rule of this form for each matrix of each expert.
_WHOLE_NAME = re.compile(r"\^?((?:\w|\\\.)+)\$")


def matches(groups: Sequence[Sequence[str]], names: Sequence[str]) -> list[list[int]]:
    """For each name, the numbers of the groups in which an expression matches its start."""
    if not any(groups):
        return [[] for _ in names]
    failure = "matching the regular expressions of quantization_config failed"
    return call(_matches, groups, names, seconds=_MAX_SECONDS, failure=failure)


def _matches(groups: Sequence[Sequence[str]], names: Sequence[str]) -> list[list[int]]:
    found: dict[str, list[int]] = {name: [] for name in names}
    for number, group in enumerate(groups):
        matched = set[str]()
        for pattern in group:
            if whole := _WHOLE_NAME.fullmatch(pattern):
                matched.add(whole[1].replace("\\.", "."))
            else:
                matched.update(filter(re.compile(pattern).match, names))
        for name in filter(found.__contains__, matched):
            found[name].append(number)
    return [found[name] for name in names]
