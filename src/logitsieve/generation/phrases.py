"""Finding stop strings and phrases in a text that is still growing."""

import bisect
import functools
import itertools
import re
import unicodedata
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from logitsieve.stages.parameters import brief
from logitsieve.support.extras import require
from logitsieve.support.limits import MAX_PHRASE_LENGTH, MAX_PHRASES, MAX_PHRASES_LENGTH

# Marks for a word's edges. They are lone surrogates, so no text holds them.
_OPEN, _CLOSE = "\ud800", "\ud801"
_SCRIPTS_WITHOUT_SPACES = (
    "BALINESE", "BOPOMOFO", "CJK", "HALFWIDTH KATAKANA", "HIRAGANA", "IDEOGRAPHIC", "JAVANESE",
    "KATAKANA", "KHMER", "LAO", "MYANMAR", "NEW TAI", "TAI ", "THAI", "TIBETAN", "YI ",
)  # fmt: skip
# Unicode's other spaces. A phrase that was copied from a web page often has them, unseen.
_SPACES = re.compile(r"[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]")


class Match(NamedTuple):
    start: int
    last: int
    """The index of the character that settles it, which for a whole word is the one after."""
    phrase: str


class SearchResult(NamedTuple):
    match: Match | None
    """The one that starts first."""
    open_from: int
    """No match can start before this index, whatever follows. It is the text's length if none."""


class StopStrings:
    """Finds strings just as they are written."""

    def __init__(self, spellings: Iterable[tuple[str, str]]) -> None:
        self._automaton = require("ahocorasick", "hf").Automaton()
        for key, phrase in spellings:
            self._automaton.add_word(_as_bytes(key), (len(key), phrase))
        self._automaton.make_automaton()

    def search(self, text: str, start: int, excluded: Container[int] = ()) -> SearchResult:
        """No match starts at an index in `excluded`."""
        tail = _as_bytes(text[start:])
        offsets: Sequence[int] = range(len(tail))
        if not tail.isascii():
            offsets = [offset for offset, byte in enumerate(tail) if not "\x80" <= byte < "\xc0"]
        matches = []
        for offset, (length, phrase) in self._automaton.iter(tail):
            last = start + bisect.bisect_right(offsets, offset) - 1
            if last + 1 - length not in excluded:
                matches.append(Match(last + 1 - length, last, phrase))
        starts = (
            index
            for index, offset in enumerate(offsets, start)
            if index not in excluded and self._automaton.match(tail[offset:])
        )
        return SearchResult(min(matches, default=None), next(starts, len(text)))


def _as_bytes(text: str) -> str:
    """The automaton tries a node's branches one by one, and bytes keep them few."""
    return text.encode(errors="surrogatepass").decode("latin-1")


class AvoidedPhrases:
    """Finds phrases in any letter case. With the edges of words marked, each is just a string."""

    def __init__(self, phrases: tuple[str, ...]) -> None:
        self._strings = StopStrings((key, phrase) for phrase in phrases for key in _keys(phrase))

    def search(
        self, text: str, start: int, has_ended: bool, gaps: Sequence[int] = ()
    ) -> SearchResult:
        """The text is also searched as if a word ended before each index in `gaps`."""
        before = (_is_letter(text[index]) for index in range(start - 1, -1, -1))
        in_word = next((kind for kind in before if kind is not None), False)
        pieces = _marked(text[start:], in_word, has_ended)
        found = self._search(pieces, start, len(text))
        if not gaps:
            return found
        for index in gaps:
            is_joined = 0 < index < len(text) and _is_letter(text[index - 1]) is not False
            if is_joined and _is_letter(text[index]) and _OPEN not in pieces[index - start]:
                pieces[index - start] = f"{_CLOSE} {_OPEN}{pieces[index - start]}"
        spaced = self._search(pieces, start, len(text))
        match = min(filter(None, (found.match, spaced.match)), default=None)
        return SearchResult(match, min(found.open_from, spaced.open_from))

    def _search(self, pieces: list[str], start: int, length: int) -> SearchResult:
        match, open_from = self._strings.search("".join(pieces), 0)
        ends = list(itertools.accumulate(map(len, pieces)))

        def in_text(index: int) -> int:
            return min(start + bisect.bisect_right(ends, index), length)

        if match is not None:
            match = Match(in_text(match.start), in_text(match.last), match.phrase)
        return SearchResult(match, in_text(open_from))


@functools.lru_cache(4096)
def _is_letter(character: str) -> bool | None:
    """Whether it is part of a word that spaces set apart. An accent goes with what it is on."""
    if unicodedata.category(character).startswith("M"):
        return None
    name = unicodedata.name(character, "")
    return character.isalnum() and not name.startswith(_SCRIPTS_WITHOUT_SPACES)


def _marked(text: str, in_word: bool, has_ended: bool) -> list[str]:
    """Each character without its case, after the mark of any edge of a word that is before it."""
    pieces = list(map(str.casefold, _SPACES.sub(" ", text)))
    for index, is_letter in enumerate(map(_is_letter, text)):
        if is_letter is (not in_word):
            in_word = not in_word
            pieces[index] = (_OPEN if in_word else _CLOSE) + pieces[index]
    return [*pieces, _CLOSE] if has_ended and in_word else pieces


def _keys(phrase: str) -> Iterable[str]:
    core = phrase.removeprefix("*").removesuffix("*")
    if not core:
        raise ValueError(f"avoid has {phrase!r}, which would match any text")
    # An accented letter can be one character or two.
    for form in {core, unicodedata.normalize("NFC", core), unicodedata.normalize("NFD", core)}:
        key = "".join(_marked(form, False, not phrase.endswith("*")))
        yield key.removeprefix(_OPEN) if phrase.startswith("*") else key


def read_strings(name: str, given: Any) -> tuple[str, ...]:
    """One string, or any number of them."""
    if not isinstance(given, Iterable | None) or isinstance(given, bytes):
        raise TypeError(f"{name} must be a string or a list of strings, not {brief(given)}")
    items = [given] if isinstance(given, str) else () if given is None else given
    strings = tuple(itertools.islice(items, MAX_PHRASES + 1))
    for string in strings:
        if not isinstance(string, str):
            raise TypeError(f"{name} must hold strings, not {brief(string)}")
        if not 0 < len(string) <= MAX_PHRASE_LENGTH:
            limits = f"1 to {MAX_PHRASE_LENGTH:,} characters"
            raise ValueError(f"each string in {name} must have {limits}, not {len(string):,}")
    if len(strings) > MAX_PHRASES or sum(map(len, strings)) > MAX_PHRASES_LENGTH:
        raise ValueError(
            f"{name} is limited to {MAX_PHRASES:,} strings, with {MAX_PHRASES_LENGTH:,} "
            "characters in all"
        )
    try:
        "".join(strings).encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid text: it holds a lone surrogate") from None
    return strings


def stop_strings(given: Any) -> StopStrings | None:
    stops = read_strings("stop", given)
    return StopStrings(zip(stops, stops, strict=True)) if stops else None


def avoided_phrases(given: Any) -> AvoidedPhrases | None:
    phrases = read_strings("avoid", given)
    return _recent_phrases(phrases) if phrases else None


# A long list is slow to prepare, and usually comes again with the next reply.
_recent_phrases = functools.lru_cache(2)(AvoidedPhrases)
