"""Keeps users' text and model tokens from acting on a terminal."""

import re

# C0 and C1 controls, overrides of writing direction, and halves of surrogate pairs.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _escape(character: str) -> str:
    return character.encode("unicode_escape").decode()


def inert(text: str) -> str:
    r"""Escape what could move the cursor or change the screen. Newlines and tabs stay.

    >>> print(inert("\x1b[2Jhello"))
    \x1b[2Jhello
    """
    return _ACTIVE.sub(lambda match: _escape(match[0]), text)


def visible(text: str) -> str:
    r"""Escape everything that would not show on one line, other than the space.

    >>> print(visible("a b\n"))
    a b\n
    """
    return "".join(c if c.isprintable() else _escape(c) for c in text)
