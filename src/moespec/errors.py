"""The errors that are a user's to mend."""

from moespec.text import shorten


class MoespecError(Exception):
    """Bad input or a missing requirement. The command line prints the message alone and exits 2."""


class UnknownOperatorError(MoespecError, ValueError):
    """The name is not that of an operator in the specification."""


class ExpressionError(MoespecError, ValueError):
    """The text is not a meaningful expression of the constraint language."""


class ConstraintError(MoespecError, ValueError):
    """A call breaks the numbered constraint ``constraint``, such as ``Experts.C4``."""

    def __init__(self, constraint: str, detail: str) -> None:
        super().__init__(constraint, detail)
        self.constraint = constraint
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.constraint}: {self.detail}"


class FormatError(MoespecError):
    """A file is missing, too large, or not what it should be."""

    def __init__(self, message: str) -> None:
        # It quotes the file's own keys and values, which must not pass for further lines of ours.
        super().__init__(shorten(message.replace("\n", "\\n")))
