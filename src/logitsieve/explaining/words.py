"""What becomes of a word, which can be several tokens and so takes several draws."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

from logitsieve.core.errors import RowError
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.explaining.explanation import Explanation, stages_that_ran
from logitsieve.explaining.reports import TokenReport
from logitsieve.explaining.tables import fate, percent, quoted

Spelling = tuple[int, ...]

_NO_SPACE_AFTER = re.compile(r"""(?:^|[\s(\[{/\-\u201c\u2018\u2014]|(?<!\S)["'*`]+)$""")
_NO_SPACE_BEFORE = re.compile(r"[.,;:!?)\]}%'\u2019\u201d]")
_CONTEXT = 8


def spellings_after(before: list[int], word: str, texts: TokenTexts) -> dict[str, Spelling]:
    """The word with and without a space before it. The one that fits after `before` is first."""
    text = "".join(map(texts.text_of, before[-_CONTEXT:]))
    # Chinese and Japanese, which have no spaces, are set in wide characters.
    is_wide = any(unicodedata.east_asian_width(one) in "WF" for one in text[-1:] + word[0])
    is_joined = is_wide or _NO_SPACE_AFTER.search(text) or _NO_SPACE_BEFORE.match(word)
    found = texts.continuations(word)
    return found if is_joined else dict(reversed(found.items()))


class WordReport(NamedTuple):
    text: str | None
    ids: Spelling
    draws: list[Explanation]
    """One for each token, given the tokens before it. They end at the first that is removed."""
    dead_end: str = ""
    """Why there is no draw for the next token, if the chain leaves nothing there."""

    @property
    def tokens(self) -> list[TokenReport]:
        return [draw.about(token) for draw, token in zip(self.draws, self.ids, strict=False)]

    @property
    def chance(self) -> float:
        return 0.0 if self.dead_end else math.prod(token.after for token in self.tokens)

    def to_dict(self) -> dict[str, Any]:
        tokens = self.tokens
        return {
            "text": self.text,
            "ids": list(self.ids),
            "chance": self.chance,
            "removed_by": tokens[-1].removed_by,
            "tokens": list(map(dataclasses.asdict, tokens)),
        }

    def answer(self, text_of: Callable[[int], str | None]) -> str:
        """What became of it, in a sentence or two."""
        tokens = self.tokens
        name = f"Token {self.ids[0]}" if self.text is None else quoted(self.text)
        if len(self.ids) == 1:
            return f"{name} {_history(self.draws[0], tokens[0])}."
        pieces = [piece(token, text_of(token)) for token in self.ids]
        opening = f"{name} is {len(pieces)} tokens, {' + '.join(pieces)}, and has a chance of"
        if self.dead_end:
            return f"{opening} 0%: after {pieces[len(tokens) - 1]}, {self.dead_end}."
        if tokens[-1].removed_by is not None:
            return (
                f"{opening} 0%: {pieces[len(tokens) - 1]} {_history(self.draws[-1], tokens[-1])}."
            )
        factors = " \u00d7 ".join(percent(token.after) for token in tokens)
        before = percent(math.prod(token.before for token in tokens))
        is_drawn = tuple(draw.token for draw in self.draws) == self.ids
        return (
            f"{opening} {percent(self.chance)} ({factors}). It had {before} before the chain, "
            f"and was {'drawn' if is_drawn else 'kept, but not drawn'}."
        )


def follow(
    text: str | None, ids: Spelling, explain_after: Callable[[Spelling], Explanation]
) -> WordReport:
    """`explain_after` explains the draw that comes after some of the word's tokens."""
    draws: list[Explanation] = []
    for count, token in enumerate(ids):
        try:
            draws.append(explain_after(ids[:count]))
        except RowError as error:
            if not draws:
                raise
            return WordReport(text, ids, draws, error.cause)
        if draws[-1].about(token).removed_by is not None:
            break
    return WordReport(text, ids, draws)


def piece(token: int, text: str | None) -> str:
    """Tokens that hold part of a character would all look alike, so they show their ids."""
    return quoted(text) if text and "\ufffd" not in text else f"#{token}"


def _history(draw: Explanation, token: TokenReport) -> str:
    outcome = fate(dataclasses.asdict(token), draw.token)
    if token.removed_by is None:
        outcome += f" with a chance of {percent(token.after)}"
        outcome += "" if token.id == draw.token else ", but not drawn"
    elif token.removed_at is not None and (stage := stages_that_ran(draw)[token.removed_at]):
        outcome += f", {stage.number}" + ", which forces another token" * stage.is_between
    return f"had rank {token.rank:,} and {percent(token.before)}, and was {outcome}"
