"""Questions about a chain that has no plan yet, because it may still name text."""

from collections.abc import Iterable

from logitsieve.chain import Chain, Stage, flattened
from logitsieve.stages.base import is_builtin, with_ids
from logitsieve.stages.control import Between
from logitsieve.stages.edit import Guidance
from logitsieve.stages.parameters import Phrase


def needs_negative(chain: Chain) -> bool:
    return any(isinstance(stage, Guidance) for stage in flattened(chain))


def custom_classes(chain: Chain) -> list[type[Stage]]:
    return list(dict.fromkeys(type(stage) for stage in flattened(chain) if not is_builtin(stage)))


def between_in(stages: Iterable[Stage]) -> Between | None:
    return next((stage for stage in stages if isinstance(stage, Between)), None)


def stage_names(chain: Chain) -> list[str]:
    """The text of each of `Plan.all_stages`, without any stages that are nested in it."""
    return [str(one.header if isinstance(one, Between) else one) for one in flattened(chain)]


def one_side(stages: Iterable[Stage], side: str) -> Chain:
    """The flat chain that runs "inside" or "outside"."""
    return Chain(getattr(one, side) if isinstance(one, Between) else one for one in stages)


def as_python(chain: Chain) -> str:
    """The chain as an expression, for a program that imports logitsieve as `ls`."""

    def call(stage: Stage) -> str:
        if not isinstance(stage, Between):
            return f"ls.{stage}" if is_builtin(stage) else str(stage)
        sides = {"inside": stage.inside, "outside": stage.outside}
        given = "".join(f", {name}={as_python(side)}" for name, side in sides.items() if side)
        return f"ls.{str(stage.header)[:-1]}{given})"

    return " | ".join(map(call, chain)) or "ls.Chain()"


class UnresolvedTexts:
    """The text in some stages that needs a tokenizer. It is true if there is any."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        self.words, self.breaker_texts = set[str](), set[str]()
        for stage in flattened(stages):
            if isinstance(stage, Between):
                markers = stage.start, stage.end, stage.closing
                self.words.update(one for one in markers if isinstance(one, str))
            else:
                with_ids([stage], self)

    def __bool__(self) -> bool:
        return bool(self.words or self.breaker_texts)

    def spellings(self, word: str) -> list[Phrase]:
        return [self.marker(word)]

    def marker(self, text: str) -> tuple[int, ...]:
        self.words.add(text)
        return (0,)

    def breakers(self, text: str) -> list[Phrase]:
        self.breaker_texts.add(text)
        return [0]
