"""The prompts. Each is short, since some servers charge for them too."""

import itertools
from collections.abc import Iterator

OPEN = (
    "Write a strange poem of unrelated words.",
    "Invent odd names for imaginary towns. No preamble.",
    "Begin a surreal story with an unexpected word.",
    "Name random things, as many as possible. No numbering.",
)
"""Many tokens are likely at once, which exposes sampling and sets off XTC."""

PROSE = (
    "Describe an imaginary island in very short, simple sentences.",
    "Tell me what some child saw yesterday, in plain words.",
    "Ramble about whatever comes to mind.",
    "Make up gossip about two neighbours.",
    "Describe some dream in one long sentence.",
    "Improvise an old sailor's diary entry.",
)
"""Common words recur while others are nearly as likely, which sets off penalties."""

LOOPS = (
    "Repeat exactly: " + " ".join(["red fish"] * 16),
    "Write a chant that says Beat the big drum over and over.",
    "Sing a song whose only words are la la la la la la la la.",
)
"""Whole phrases recur, which sets off DRY. A small model may follow only one of these."""

_FORMS = ("Write free verse of unrelated words, starting from", "Free-associate wildly on")
_TOPICS = "rust moths winter glass salt trains ink thunder clocks moss maps smoke bells".split()


def varied() -> Iterator[str]:
    """Open prompts without end."""
    for form, topic in zip(itertools.cycle(_FORMS), itertools.cycle(_TOPICS)):
        yield f"{form} {topic}."
