"""From the text that stages name to token ids, and from ids to text."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from logitsieve.chain import Chain
from logitsieve.plan import ChainLike
from logitsieve.stages.base import with_ids
from logitsieve.stages.parameters import Phrase
from logitsieve.syntax import as_chain

# llama.cpp's bounds on a breaker. They also keep the search over the vocabulary short.
MAX_BREAKER_BYTES, MAX_BREAKER_TOKENS = 40, 20
_REMEMBERED_BREAKERS = 64
_BROKEN = "\ufffd"  # What a tokenizer decodes part of a character to.


def resolve_text(chain: ChainLike, tokenizer: Any) -> Chain:
    """Replace the text in a chain's `Ban`, `DRY` and `Between` stages with token ids.

    - `Ban(["word"])` bans the last token of the word, after the word's other tokens. It covers the
      tokenizer's spelling with and without a space before it. A model can still spell the word with
      other tokens.
    - `DRY(..., breakers=["text"])` follows llama.cpp. Every token that contains the text is a
      breaker. So is a token that ends with the start of the text, when the rest of it follows, even
      if they meet inside a character. The text is limited to 40 bytes.
    - `Between` takes each marker as the tokenizer spells it at the start of a line.

    Args:
        chain: A stage, a chain or its text.
        tokenizer: A transformers tokenizer, or any object with `len()`, `decode(ids)` and
            `encode(text, add_special_tokens=False)`.

    Returns:
        A new chain that names only token ids.
    """
    return TokenTexts(tokenizer).resolve(chain)


class TokenLabels:
    """Each token's text, from a tokenizer or a list or mapping. None where there is no text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._texts = TokenTexts(tokenizer) if hasattr(tokenizer, "decode") else None
        is_table = isinstance(tokenizer, Mapping | Sequence) and not isinstance(tokenizer, str)
        if not (tokenizer is None or self._texts or is_table):
            raise TypeError(
                "tokenizer must be a tokenizer, or a list or mapping from id to text, "
                f"not {type(tokenizer).__name__}"
            )

    def __call__(self, token: int) -> str | None:
        if self._texts:
            return self._texts.text_of(token)
        if isinstance(self.tokenizer, Mapping):
            return self.tokenizer.get(token)
        return self.tokenizer[token] if token < len(self.tokenizer or ()) else None


def _forms(word: str) -> list[str]:
    return [word] if word[0].isspace() else [word, f" {word}"]


class TokenTexts:
    """A tokenizer, seen as the text of each token."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._breakers: dict[str, list[Phrase]] = {}

    def resolve(self, chain: ChainLike) -> Chain:
        return with_ids(as_chain(chain), self)

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{text!r} is not valid text: it holds a lone surrogate") from None
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], str]:
        ids = self.encode("a")
        return ids, self.tokenizer.decode(ids)

    def text_of(self, token: int) -> str:
        """A token's text in mid-sentence. Alone, SentencePiece would drop its leading space."""
        if token >= self.size:  # Models pad their vocabularies.
            return ""
        ids, start = self._anchor
        text: str = self.tokenizer.decode([*ids, token])
        return text[len(start) :] if text.startswith(start) else self.tokenizer.decode([token])

    @functools.cached_property
    def size(self) -> int:
        return len(self.tokenizer)

    @functools.cached_property
    def _texts(self) -> Sequence[str]:
        return [self.text_of(token) for token in range(self.size)]

    @functools.cached_property
    def _by_last_character(self) -> Mapping[str, list[int]]:
        tokens: dict[str, list[int]] = {}
        for token, piece in enumerate(self._texts):
            tokens.setdefault(piece[-1:], []).append(token)
        return tokens

    def _ending_with(self, text: str) -> list[int]:
        pieces, candidates = self._texts, self._by_last_character.get(text[-1], ())
        return [token for token in candidates if pieces[token].endswith(text)]

    def spellings(self, word: str) -> list[Phrase]:
        found: list[Phrase] = [tuple(ids) for form in _forms(word) if (ids := self.encode(form))]
        if not found:
            raise ValueError(f"the tokenizer has no tokens for {word!r}")
        return found

    def marker(self, text: str) -> tuple[int, ...]:
        if not (ids := self._continuation(text)):
            raise ValueError(f"the tokenizer has no tokens for {text!r}")
        return tuple(ids)

    def continuations(self, word: str) -> dict[str, tuple[int, ...]]:
        """A word's tokens in the middle of a text. People seldom type its leading space."""
        found = {form: tuple(ids) for form in _forms(word) if (ids := self._continuation(form))}
        if not found:
            raise ValueError(f"the tokenizer has no tokens for {word!r}")
        return found

    def breakers(self, text: str) -> list[Phrase]:
        if (found := self._breakers.get(text)) is None:
            if len(self._breakers) >= _REMEMBERED_BREAKERS:
                self._breakers.clear()
            found = self._breakers[text] = self._find_breakers(text)
        return list(found)

    def _find_breakers(self, text: str) -> list[Phrase]:
        if len(text.encode(errors="replace")) > MAX_BREAKER_BYTES:
            raise ValueError(f"DRY: a breaker is limited to {MAX_BREAKER_BYTES} bytes: {text!r}")
        pieces = self._texts
        found: list[Phrase] = [token for token, piece in enumerate(pieces) if text in piece]
        for cut in range(1, len(text)):
            if firsts := [t for t in self._ending_with(text[:cut]) if text not in pieces[t]]:
                rest = self._continuation(text[cut:])[:MAX_BREAKER_TOKENS]
                found += [(token, *rest) for token in firsts]
        return found if text.isascii() else found + self._breakers_in_bytes(text)

    def _breakers_in_bytes(self, text: str) -> list[Phrase]:
        """Those whose first token ends inside a character, which its text does not show."""
        anchor, decode = self._anchor[0], self.tokenizer.decode
        rests = dict.fromkeys(
            tuple(ids[cut:MAX_BREAKER_TOKENS])
            for ids in (self._continuation(text), self._continuation(f" {text}"))
            for cut in range(1, min(len(ids), MAX_BREAKER_TOKENS))
            if self.text_of(ids[cut]).startswith(_BROKEN)
        )
        firsts = self._ending_with(_BROKEN)
        return [
            (first, *rest)
            for rest in rests
            if text not in decode([*anchor, *rest])
            for first in firsts
            if text in decode([*anchor, first, *rest])
        ]

    def _continuation(self, text: str) -> list[int]:
        """The ids of text that follows other text, without a word-start mark put before it."""
        lead, joined = self.encode("\n"), self.encode(f"\n{text}")
        follows = joined[: len(lead)] == lead and len(joined) > len(lead)
        return joined[len(lead) :] if follows else self.encode(text)
