"""Finding the spellings of tokens in a message, and breaking them so that they stay text."""

import re
from collections.abc import Iterable

from logitsieve.generation.response_formats import BREAK
from logitsieve.support.extras import require

# Tokenizers split after a word anyway, so a break there leaves the tokens as in any other text.
_FIRST_WORD = re.compile(r".*?[^\W\d_](?=[\W_])", re.DOTALL)


class Spellings:
    """Finds the spellings of some tokens in text."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._automaton = require("ahocorasick", "hf").Automaton()
        for spelling in spellings:
            self._automaton.add_word(spelling, spelling)
        self._automaton.make_automaton()
        self._after_firsts = {ord(one[0]): one[0] + BREAK for one in self._automaton}

    def found(self, text: str) -> list[tuple[int, str]]:
        """The start of each, overlaps included."""
        matches = self._automaton.iter(text) if self._automaton else ()
        return [(last + 1 - len(spelling), spelling) for last, spelling in matches]

    def broken(self, text: str) -> str:
        """With a break inside each spelling."""
        cuts = sorted({start + _cut_in(spelling) for start, spelling in self.found(text)})
        return BREAK.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def broken_everywhere(self, text: str) -> str:
        """With a break after each character that could begin a spelling."""
        return text.translate(self._after_firsts)


def _cut_in(spelling: str) -> int:
    return word.end() if (word := _FIRST_WORD.match(spelling)) else 1
