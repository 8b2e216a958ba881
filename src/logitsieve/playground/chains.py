"""Chain text as the page reads it: a stage at a time, with words in `Allow` and `LogitBias`."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from logitsieve.chain import Chain, Stage, literal
from logitsieve.core.arguments import check_named_ids
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.explaining.tables import quoted
from logitsieve.generation.metered_tokenizer import MeteredTokenizer
from logitsieve.generation.model import LoadedModel
from logitsieve.plan import plan_for
from logitsieve.playground.messages import NotReadyError, StageError
from logitsieve.stages.edit import Allow, LogitBias
from logitsieve.stages.parameters import ids_of
from logitsieve.syntax import StageCall, stage_calls

WORD_TAKERS: dict[type[Stage], str] = {Allow: "ids", LogitBias: "bias"}
"""The parameters that take only ids in the library, where the page takes words too."""
_CAPTIONED = 12


class PageChain:
    """Making one raises only if the text cannot be shown as a list of stages."""

    def __init__(
        self, text: str, classes: Sequence[type[Stage]], model: LoadedModel | None
    ) -> None:
        self._calls, self._model = stage_calls(text, classes), model

    def chain(self) -> Chain:
        """It has ids for the page's words, and keeps the text that the library itself takes."""
        return Chain(self._stage(index) for index in range(len(self._calls)))

    def runnable(self) -> Chain:
        assert self._model is not None
        stages, texts = [], MeteredTokenizer(self._model.texts)
        for index, stage in enumerate(self.chain()):
            with _blaming(index):
                stages.append(resolved := texts.resolve(stage))
                check_named_ids(plan_for(resolved), self._model.vocabulary, prefix="")
        return Chain(stages)

    def text(self) -> str:
        """Tidied, with the words still words."""
        return " | ".join(
            f"{one.cls.__name__}({', '.join(map(literal, one.bound.arguments.values()))})"
            if _words_in(one)
            else str(self._stage(index))
            for index, one in enumerate(self._calls)
        )

    def cards(self) -> list[dict[str, Any]]:
        """Each stage's values as chain text, even if they are out of range."""
        return [self._card(index, one) for index, one in enumerate(self._calls)]

    def _card(self, index: int, one: StageCall) -> dict[str, Any]:
        parameters, caption = inspect.signature(one.cls).parameters, ""
        values = {name: one.bound.arguments.get(name, p.default) for name, p in parameters.items()}
        with contextlib.suppress(StageError, NotReadyError):
            stage = self._stage(index)
            if one.cls in WORD_TAKERS and self._model:
                caption = _caption(getattr(stage, WORD_TAKERS[one.cls]), self._model.texts)
            if not _words_in(one):
                values = {name: getattr(stage, name, value) for name, value in values.items()}
        texts = {name: literal(value) for name, value in values.items()}
        return {"name": one.cls.__name__, "values": texts, "caption": caption}

    def _stage(self, index: int) -> Stage:
        one = self._calls[index]
        with _blaming(index):
            if not _words_in(one):
                return one.cls(*one.bound.args, **one.bound.kwargs)
            if self._model is None:
                raise NotReadyError("the words in this chain need the model, which is not ready")
            (given,), texts = one.bound.arguments.values(), self._model.texts
            ids = [(token, item) for item in given for token in _tokens_of(item, texts)]
            if isinstance(given, Mapping):
                return one.cls({token: given[item] for token, item in ids})  # type: ignore[call-arg]
            return one.cls([token for token, _ in ids])  # type: ignore[call-arg]


@contextlib.contextmanager
def _blaming(index: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise StageError(str(error), index) from None


def _words_in(one: StageCall) -> bool:
    given = one.bound.arguments.get(WORD_TAKERS.get(one.cls, ""))
    return isinstance(given, tuple | dict) and any(isinstance(item, str) for item in given)


def _tokens_of(item: Any, texts: TokenTexts) -> list[Any]:
    """A word's spellings that are one token, or if it has none, all the tokens of the others."""
    if not isinstance(item, str):
        return [item]
    if not item:
        raise ValueError("a word cannot be empty")
    spellings = list(map(ids_of, texts.spellings(item)))
    return [ids[0] for ids in spellings if len(ids) == 1] or [n for ids in spellings for n in ids]


def _caption(phrases: Any, texts: TokenTexts) -> str:
    shown = [
        quoted("".join(map(texts.text_of, ids_of(phrase)))) for phrase in list(phrases)[:_CAPTIONED]
    ]
    more = f" and {len(phrases) - _CAPTIONED:,} more" * (len(phrases) > _CAPTIONED)
    return f"Tokens: {', '.join(shown)}{more}" if shown else ""
