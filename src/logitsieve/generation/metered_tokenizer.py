"""Resolving a chain's text for a client of a server, which must not keep the tokenizer for long."""

from collections import Counter

from logitsieve.core.tokenizer import TokenTexts
from logitsieve.stages.parameters import Phrase, ids_of

_BREAKERS, _BYTES, _IDS = "breakers that are text", "bytes of breakers", "token ids for breakers"
_WORDS, _CHARACTERS = "words to look up", "characters of words to look up"
_LIMITS = {_BREAKERS: 64, _BYTES: 256, _IDS: 100_000, _WORDS: 2_000, _CHARACTERS: 50_000}


class MeteredTokenizer(TokenTexts):
    """For one request. It counts text each time that a stage names it, before it does the work."""

    def __init__(self, shared: TokenTexts) -> None:
        super().__init__(shared.tokenizer)
        self._shared, self._used = shared, Counter[str]()

    def encode(self, text: str) -> list[int]:
        self._spend({_WORDS: 1, _CHARACTERS: len(text)})
        return self._shared.encode(text)

    def spellings(self, word: str) -> list[Phrase]:
        self._spend({_WORDS: 1, _CHARACTERS: len(word)})
        return self._shared.spellings(word)

    def breakers(self, text: str) -> list[Phrase]:
        self._spend({_BREAKERS: 1, _BYTES: len(text.encode(errors="replace"))})
        found = self._shared.breakers(text)
        self._spend({_IDS: sum(len(ids_of(phrase)) for phrase in found)})
        return found

    def _spend(self, amounts: dict[str, int]) -> None:
        self._used.update(amounts)
        for what in amounts:
            if self._used[what] > _LIMITS[what]:
                raise ValueError(f"a request is limited to {_LIMITS[what]:,} {what}, in all stages")
