"""A stage that chooses between chains by the tokens so far."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from logitsieve.chain import Chain, Context, Floats, Ids, Stage
from logitsieve.stages.base import Builtin, Vocabulary, builtin, with_ids
from logitsieve.stages.edit import Allow
from logitsieve.stages.parameters import Branch, Count, Marker, Phrase, ids_of

__all__ = ["Between"]

OUTSIDE, INSIDE, FORCED = range(3)
"""The numbers of a `Between`'s branches. `FORCED + n` forces the nth token of its closing."""
_EMPTY = Chain()


class Markers(NamedTuple):
    start: tuple[int, ...]
    end: tuple[int, ...]
    closing: tuple[int, ...]


@builtin
class Between(Builtin):
    """Run one chain between two markers, such as a model's reasoning, and another elsewhere.

    A draw is inside if the last marker in the prompt and the generated tokens is `start`. Stages
    before and after this one act on both sides. Every stage sees the whole history, and a stage
    with state keeps it while the other side runs. A chain can have one `Between`.

    Args:
        start: The marker that opens a span: an id, a tuple of ids, or text for `resolve_text`.
        end: The marker that closes it. If one marker ends with the other, the longer one counts.
        inside: The stage or chain for draws in a span.
        outside: The stage or chain for all other draws.
        budget: The most tokens that may be generated inside, over all spans. Markers and the prompt
            do not count. With None there is no limit.
        closing: The tokens that are forced once the budget is spent, whatever other stages say. It
            ends with `end`, which is the default, and holds no other marker.

    Examples:
        >>> chain = Between(0, 1, inside=ls.Allow([2]), outside=ls.Allow([3]), budget=2)
        >>> sampler = ls.Sampler(chain, prompt=[0])
        >>> [sampler([0.0] * 4) for _ in range(5)]
        [2, 2, 1, 3, 3]
    """

    start: Annotated[Phrase | str, Marker(usual="<think>")]
    end: Annotated[Phrase | str, Marker(usual="</think>")]
    inside: Annotated[Any, Branch()] = _EMPTY
    outside: Annotated[Any, Branch()] = _EMPTY
    budget: Annotated[int | None, Count(0, optional=True)] = None
    closing: Annotated[Phrase | str | None, Marker(optional=True)] = None

    _chain_parameters = ("inside", "outside")

    def __init_subclass__(cls) -> None:
        raise TypeError("Between cannot be subclassed: write a function that returns one")

    def __post_init__(self) -> None:
        super().__post_init__()
        Chain([self])  # Together its two sides must keep to a chain's limits.
        if self.start == self.end:
            raise ValueError(f"Between: start and end must differ, but both are {self.start!r}")
        given = self.start, self.end, self.closing
        if self.closing is None or len({isinstance(one, str) for one in given}) > 1:
            return  # A mix of text and ids is checked once it is all ids.
        start, end, closing = (
            one if isinstance(one, str) else "".join(f"[{token}]" for token in ids_of(one))  # type: ignore[arg-type]
            for one in given
        )
        if not closing.endswith(end):
            raise ValueError(f"Between: closing must end with the end marker, {self.end!r}")
        ends_as_start = len(start) > len(end) and closing.endswith(start)
        if start in closing[:-1] or end in closing[:-1] or ends_as_start:
            raise ValueError("Between: closing must hold no marker but the end marker at its end")

    @property
    def markers(self) -> Markers:
        closing = self.end if self.closing is None else self.closing
        return Markers(*self._sequences([self.start, self.end, closing]))

    @property
    def forced(self) -> tuple[int, ...]:
        return () if self.budget is None else self.markers.closing

    @property
    def header(self) -> Stage:
        """The stage without its two chains, which reports list separately."""
        return replace(self, inside=_EMPTY, outside=_EMPTY)

    def apply(self, logits: Floats, context: Context) -> Floats:
        branch = SpanTracker(self.markers, self.budget).branch(context.prompt, context.generated)
        sides = [self.outside, self.inside, *([Allow([token])] for token in self.forced)]
        for stage in sides[branch]:
            logits = stage.apply(logits, context)
        return logits

    def resolved(self, vocabulary: Vocabulary) -> Self:
        def ids(given: Any) -> Any:
            return vocabulary.marker(given) if isinstance(given, str) else given

        closing = self.closing
        if isinstance(closing, str) and isinstance(self.end, str) and closing.endswith(self.end):
            message = closing.removesuffix(self.end)  # Together, they could share a token.
            closing = (*(vocabulary.marker(message) if message else ()), *ids(self.end))
        return replace(
            self,
            start=ids(self.start),
            end=ids(self.end),
            inside=with_ids(self.inside, vocabulary),
            outside=with_ids(self.outside, vocabulary),
            closing=ids(closing),
        )


class _Found(NamedTuple):
    """A marker in the history."""

    stop: int
    """The length of the history up to its last token."""
    is_start: bool
    spent: int
    """How many tokens were generated inside before it."""


class SpanTracker:
    """Follows one history, and reads each token once. The history may only grow, or be rewound."""

    def __init__(self, markers: Markers, budget: int | None) -> None:
        self._budget, (self._start, self._end, closing) = budget, markers
        self._closing_length = len(closing)
        self._found: list[_Found] = []
        self._length = 0

    def branch(self, prompt: Ids, generated: Ids) -> int:
        """The number of the branch for the next draw."""
        length = len(prompt) + len(generated)
        is_one_more = length == self._length + 1 and len(generated)
        if length > self._length and not (
            is_one_more and self._start[-1] != generated.item(-1) != self._end[-1]
        ):
            self._scan(prompt, generated)
        self._length = length
        if not self._found or not (last := self._found[-1]).is_start:
            return OUTSIDE
        spent = last.spent + length - max(last.stop, len(prompt))
        if self._budget is None or spent < self._budget:
            return INSIDE
        # It starts again if the history has other tokens than those that were forced.
        return FORCED + (spent - max(self._budget, last.spent)) % self._closing_length

    def branch_once(self, prompt: Ids, generated: Ids) -> int:
        """The same for a tracker that is not used again, which need not find every marker."""
        may_be_spent = self._budget is not None and len(generated) >= self._budget
        if may_be_spent or len(self._start) + len(self._end) > 2:
            return self.branch(prompt, generated)
        for text in filter(len, (generated, prompt)):
            start = (text == self._start[0]).tobytes().rfind(1)
            end = (text == self._end[0]).tobytes().rfind(1)
            if start != end:
                return INSIDE if start > end else OUTSIDE
        return OUTSIDE

    def rewind_to(self, length: int) -> None:
        self._length = min(self._length, length)
        while self._found and self._found[-1].stop > length:
            self._found.pop()

    def _scan(self, prompt: Ids, generated: Ids) -> None:
        first = max(self._length + 1 - max(len(self._start), len(self._end)), 0)
        text = generated[max(first - len(prompt), 0) :]
        text = np.concatenate([prompt[first:], text]) if first < len(prompt) else text
        markers: dict[int, tuple[int, ...]] = {}
        for marker in (self._start, self._end):
            for offset in _stops(text, marker):
                if len(marker) > len(markers.get(offset, ())):
                    markers[offset] = marker
        for offset in sorted(markers):
            if (stop := first + offset) <= self._length:
                continue
            opened, is_inside, spent = self._found[-1] if self._found else (0, False, 0)
            if is_inside:
                spent += max(stop - len(markers[offset]) - max(opened, len(prompt)), 0)
            self._found.append(_Found(stop, markers[offset] == self._start, spent))


def _stops(text: Ids, marker: tuple[int, ...]) -> list[int]:
    """The index after each occurrence of the marker."""
    (lasts,) = (text == marker[-1]).nonzero()
    for back in range(1, len(marker) if len(lasts) else 0):
        lasts = lasts[(lasts >= back) & (text.take(lasts - back, mode="clip") == marker[-1 - back])]
    return [last + 1 for last in lasts.tolist()]
