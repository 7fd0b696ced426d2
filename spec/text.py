"""Showing other people's text."""


def plain_text(text: str) -> str:
    """Spell out control characters, so that a name or message cannot drive a terminal or spoil XML."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
