"""Questions about a chain that has no plan yet, because it may still name text."""

from collections.abc import Iterable

from logitsieve.chain import Chain, Stage
from logitsieve.stages.base import Builtin, Vocabulary, is_builtin
from logitsieve.stages.edit import Guidance
from logitsieve.stages.parameters import Phrase


def needs_negative(chain: Chain) -> bool:
    return any(isinstance(stage, Guidance) for stage in chain)


def custom_classes(chain: Chain) -> list[type[Stage]]:
    return list(dict.fromkeys(type(stage) for stage in chain if not is_builtin(stage)))


def as_python(chain: Chain) -> str:
    """The chain as an expression, for a program that imports logitsieve as `ls`."""
    calls = (f"ls.{stage}" if is_builtin(stage) else str(stage) for stage in chain)
    return " | ".join(calls) or "ls.Chain()"


def resolved(chain: Chain, vocabulary: Vocabulary) -> Chain:
    """The chain with ids in place of any text that it names."""
    return Chain(one.resolved(vocabulary) if isinstance(one, Builtin) else one for one in chain)


class UnresolvedTexts:
    """The text in some stages that needs a tokenizer. It is true if there is any."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        self.words, self.breaker_texts = set[str](), set[str]()
        resolved(Chain(stages), self)

    def __bool__(self) -> bool:
        return bool(self.words or self.breaker_texts)

    def spellings(self, word: str) -> list[Phrase]:
        self.words.add(word)
        return [0]

    def breakers(self, text: str) -> list[Phrase]:
        self.breaker_texts.add(text)
        return [0]
