"""How a case failed, without what differs from one case to the next."""

import re
from functools import cache
from typing import NamedTuple

from moespec.conformance.cases.conditions import variables
from moespec.conformance.results import Result
from moespec.spec.registry import operator

RAISED = ("exception", "unsupported")
# The kernel took the call, and what it gave back is not to be trusted.
FAULTY = ("wrong", "stale", "modified", "malformed")

_CUT = re.compile(r"with the case's \d+ tokens cut to (\d{1,9})")
_RANK = re.compile(r"^rank \d+:? |^the worker ")
_FIGURES = re.compile(r"0x[0-9a-f]+|-?\b\d[\d.]*(e[-+]?\d+)?|\b(b?float\d*|half|(fp|bf)\d+)\b", re.IGNORECASE)
_LISTS = re.compile(r"#([ ,x]*#)*,?")
_CURE = re.compile(r"Declaring the options (\[[^]]{1,200}\]) permits this")


class Symptom(NamedTuple):
    """``call`` is the extra call that alone failed. ``words`` tell two errors of one cause apart."""

    cause: str
    call: str
    words: str

    @property
    def coarse(self) -> "Symptom":
        """With no more of an exception than its type."""
        return self._replace(words=self.words.partition(":")[0])


def symptom_of(op: str, result: Result) -> Symptom:
    words = ""
    if result.cause in (*RAISED, "crash", "modified", "malformed"):
        words = _LISTS.sub("#", _FIGURES.sub("#", _listed_values(op).sub("#", own_words(result))))
    elif result.cause == "wrong" and (cure := _CURE.search(result.message)):
        words = cure[1]
    # Fewer tokens make a call like any other, and so do other values for a kernel that refuses them.
    ordinary = result.failed_call == "fewer" or (result.failed_call == "rotated" and result.cause in RAISED)
    return Symptom(result.cause or "", "" if ordinary else result.failed_call, words)


def own_words(result: Result) -> str:
    """The message, without the call and the rank that it begins with."""
    named = result.failed_call and result.message.startswith(("with ", "right at ", "refused at "))
    return _RANK.sub("", result.message.partition(": ")[2] if named else result.message)


def tokens_cut_to(result: Result) -> int | None:
    """The tokens of the call that failed, if they are not the case's own."""
    found = _CUT.match(result.message) if result.failed_call == "fewer" else None
    return int(found[1]) if found else None


@cache
def _listed_values(op: str) -> re.Pattern[str]:
    words = {
        value for listed in variables(operator(op)).values() for value in listed if isinstance(value, str)
    }
    return re.compile(rf"\b({'|'.join(sorted(words))})\b")
