"""Chain text as the page reads it: a stage at a time, with words in `Allow` and `LogitBias`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from logitsieve.chain import Chain, Stage, literal
from logitsieve.core.arguments import check_named_ids
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.explaining.words import piece
from logitsieve.generation.metered_tokenizer import MeteredTokenizer
from logitsieve.generation.model import LoadedModel
from logitsieve.plan import plan_for
from logitsieve.plan.queries import UnresolvedTexts, between_in
from logitsieve.playground.messages import NotReadyError, StageError
from logitsieve.stages.edit import Allow, Ban, LogitBias
from logitsieve.stages.parameters import Phrase, ids_of
from logitsieve.syntax import StageCall, stage_calls

WORD_TAKERS: dict[type[Stage], str] = {Allow: "ids", LogitBias: "bias"}
"""The parameters that take only ids in the library, where the page takes words too."""
TOKEN_LISTS = WORD_TAKERS | {Ban: "ids"}
_CAPTIONED = 12


class PageChain:
    """Making one raises only if the text cannot be shown as a list of stages.

    A stage's position is its index in `Plan.all_stages`, which counts those inside a `Between`.
    """

    def __init__(
        self, text: str, classes: Sequence[type[Stage]], model: LoadedModel | None
    ) -> None:
        self._calls, self._model = stage_calls(text, classes), model
        self._every = list(_flattened(self._calls))

    def chain(self) -> Chain:
        """It has ids for the page's words, and keeps the text that the library itself takes."""
        return self._built(self._calls, lambda stage: stage)

    def with_banned_ids(self) -> Chain:
        """It has ids for `Ban`'s words too. Engines take DRY's breakers as text."""

        def resolved(stage: Stage) -> Stage | Chain:
            is_wordy = type(stage) in TOKEN_LISTS and UnresolvedTexts([stage])
            return self.texts.resolve(stage) if is_wordy else stage

        return self._built(self._calls, resolved)

    def runnable(self) -> Chain:
        texts = MeteredTokenizer(self.texts)

        def checked(stage: Stage) -> Chain:
            assert self._model is not None
            resolved = texts.resolve(stage)
            check_named_ids(plan_for(resolved), self._model.vocabulary, prefix="")
            return resolved

        return self._built(self._calls, checked)

    @property
    def texts(self) -> TokenTexts:
        if self._model is None:
            raise NotReadyError("the words in this chain need the model, which is not ready")
        return self._model.texts

    @property
    def has_words(self) -> bool:
        return any(_words_in(one, TOKEN_LISTS) for one in self._every)

    def stage_texts(self) -> list[str]:
        """Tidied, with the words still words."""
        return list(map(self._text, self._calls))

    def names(self) -> list[str]:
        """The same by position, each without the stages that are nested in it."""
        return list(map(self._name, self._every))

    def cards(self) -> list[dict[str, Any]]:
        """Each stage's values as chain text, even if they are out of range. A side is a list."""
        texts = MeteredTokenizer(self._model.texts) if self._model else None
        return [self._card(one, texts) for one in self._calls]

    def _built(self, calls: list[StageCall], finish: Callable[[Stage], Stage | Chain]) -> Chain:
        chain = Chain()
        for one in calls:
            sides = {name: self._built(nested, finish) for name, nested in one.sides.items()}
            with self._blaming(one):
                chain |= finish(self._stage(one, sides))
        return chain

    def _name(self, one: StageCall) -> str:
        if _words_in(one):
            return f"{one.cls.__name__}({', '.join(map(literal, one.bound.arguments.values()))})"
        with self._blaming(one):
            return str(self._stage(one, {}))

    def _text(self, one: StageCall) -> str:
        sides = (
            f", {name}={' | '.join(map(self._text, nested))}"
            for name, nested in one.sides.items()
            if nested
        )
        name = self._name(one)
        return f"{name[:-1]}{''.join(sides)})" if one.sides else name

    def _card(self, one: StageCall, texts: TokenTexts | None) -> dict[str, Any]:
        parameters, caption = inspect.signature(one.cls).parameters, ""
        values = {name: one.bound.arguments.get(name, p.default) for name, p in parameters.items()}
        with contextlib.suppress(TypeError, ValueError, NotReadyError):
            stage = self._stage(one, {})
            if not _words_in(one):
                values = {name: getattr(stage, name, value) for name, value in values.items()}
            caption = _caption(stage, texts) if texts else ""
        shown: dict[str, Any] = {
            name: [self._card(nested, texts) for nested in one.sides[name]]
            if name in one.sides
            else literal(value)
            for name, value in values.items()
        }
        return {"name": one.cls.__name__, "values": shown, "caption": caption}

    def _stage(self, one: StageCall, sides: Mapping[str, Chain]) -> Stage:
        """A side that is not given is empty."""
        if not _words_in(one):
            return one.made({name: sides.get(name, Chain()) for name in one.sides})
        (given,) = one.bound.arguments.values()
        ids = [(token, item) for item in given for token in _tokens_of(item, self.texts)]
        if isinstance(given, Mapping):
            return one.cls({token: given[item] for token, item in ids})  # type: ignore[call-arg]
        return one.cls([token for token, _ in ids])  # type: ignore[call-arg]

    @contextlib.contextmanager
    def _blaming(self, one: StageCall) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            position = next(n for n, other in enumerate(self._every) if other is one)
            raise StageError(str(error), position) from None


def _flattened(calls: list[StageCall]) -> Iterator[StageCall]:
    for one in calls:
        yield one
        for nested in one.sides.values():
            yield from _flattened(nested)


def _words_in(one: StageCall, parameters: Mapping[type[Stage], str] = WORD_TAKERS) -> bool:
    given = one.bound.arguments.get(parameters.get(one.cls, ""))
    return isinstance(given, tuple | dict) and any(isinstance(item, str) for item in given)


def _tokens_of(item: Any, texts: TokenTexts) -> list[Any]:
    """A word's spellings that are one token, or if it has none, all the tokens of the others."""
    if not isinstance(item, str):
        return [item]
    if not item:
        raise ValueError("a word cannot be empty")
    spellings = list(map(ids_of, texts.spellings(item)))
    return [ids[0] for ids in spellings if len(ids) == 1] or [n for ids in spellings for n in ids]


def spelled(phrase: Phrase, texts: TokenTexts) -> str:
    return "+".join(piece(token, texts.text_of(token)) for token in ids_of(phrase))


def _caption(stage: Stage, texts: TokenTexts) -> str:
    """The tokens that a stage's words and ids stand for."""
    if between := between_in([stage]):
        start, end, _ = between.resolved(texts).markers
        return f"From {spelled(start, texts)} to {spelled(end, texts)}"
    if type(stage) not in TOKEN_LISTS:
        return ""
    phrases = list(getattr(texts.resolve(stage)[0], TOKEN_LISTS[type(stage)]))
    shown = [spelled(phrase, texts) for phrase in phrases[:_CAPTIONED]]
    more = f" and {len(phrases) - _CAPTIONED:,} more" * (len(phrases) > _CAPTIONED)
    return f"Tokens: {', '.join(shown)}{more}" if shown else ""
