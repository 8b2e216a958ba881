"""The decoding loop."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from logitsieve.core.faults import RowError
from logitsieve.generation.decoder import Decoder, Rows
from logitsieve.generation.phrases import Match
from logitsieve.generation.reading import Caches, Reader
from logitsieve.generation.task import Task
from logitsieve.generation.transcript import Transcript
from logitsieve.stages.parameters import brief

FinishReason = Literal["stop", "length"]


class DeadEndError(ValueError):
    """A phrase that cannot be avoided."""


class _Detour(NamedTuple):
    """A phrase that the text is going round."""

    phrase: str
    tokens: list[int]
    """Those of its tokens that have not been found to be the only choice. The first is masked."""


class Loop:
    """Writes one reply. Each step is short, so that a caller can stop or take turns between them.

    A step that raises leaves the loop unusable, apart from the text that is already final.
    """

    def __init__(self, task: Task, caches: Caches | None = None, rows: Rows | None = None) -> None:
        """`rows` stands in for the model, where a caller keeps logits of its own."""
        self.task, self.reader = task, Reader(task, {} if caches is None else caches)
        self.decoder = Decoder(task, rows or self.reader.rows)
        self.transcript = Transcript(task, lambda position: self.decoder.masked.get(position, ()))
        self.finish_reason: FinishReason | None = None if task.limit else "length"
        self.text, self.count = "", 0
        """The text that is final, and the number of tokens that it is made of."""
        self.is_whole = False
        """The model or the schema ended the text, and nothing was cut from it."""
        self.on_draw: Callable[[int], None] | None = None
        """Is told the place of each token that is drawn, even if it is then taken back."""
        self._detour: _Detour | None = None

    @property
    def tokens(self) -> list[int]:
        return self.decoder.tokens[: self.count]

    def go_to(self, tokens: list[int], masked: Mapping[int, list[int]]) -> None:
        """Go on from a text that is given, and final."""
        self.decoder.go_to(tokens, masked)
        self.transcript.go_to(tokens)
        self.text, self.count, self.finish_reason = self.transcript.text, len(tokens), None

    def step(self) -> str:
        """Draw a token, and give the text that this makes final, which may be none."""
        decoder, transcript = self.decoder, self.transcript
        token = self._draw()
        if self.on_draw:
            self.on_draw(len(decoder.tokens) - 1)
        is_end = token in self.task.end_tokens
        is_done = is_end or bool(decoder.grammar and decoder.grammar.is_complete(decoder.tokens))
        is_full = len(decoder.tokens) == self.task.limit
        if match := transcript.add(None if is_end else token, is_done or is_full):
            self._go_round(match)
            return ""
        if is_done or is_full or transcript.is_stopped:
            self.finish_reason = "stop" if is_done or transcript.is_stopped else "length"
            self.is_whole = is_done and not transcript.is_stopped
            end, count = len(transcript.text), len(decoder.tokens) - is_end
            if transcript.is_stopped:  # The tokens that are wholly in the stop string are dropped.
                count = sum(length < end for length in transcript.pieces.lengths[:count])
        else:
            end, count = transcript.pieces.lengths[transcript.final], transcript.final
        piece = transcript.text[len(self.text) : end]
        self.text, self.count = self.text + piece, max(self.count, count)
        return piece

    def _draw(self) -> int:
        decoder = self.decoder
        self.reader.read_ahead(decoder)
        while True:
            try:
                token = decoder.draw()
            except RowError as error:
                if self._detour is None:
                    raise ValueError(f"after {len(decoder.tokens)} tokens, {error.cause}") from None
                self._keep_a_token(self._detour)
            else:
                if self._detour:  # The text has taken another way.
                    decoder.forget_masks_from(len(decoder.tokens))
                self._detour = None
                return token

    def _go_round(self, match: Match) -> None:
        first, last = map(self.transcript.pieces.token_at, (match.start, match.last))
        first = max(first, self.count)  # A phrase can begin in a text that was given.
        tokens = self.decoder.tokens[first : last + 1]
        self.decoder.rewind_to(first)
        self.transcript.rewind_to(first)
        self._mask(_Detour(match.phrase, tokens))

    def _mask(self, detour: _Detour) -> None:
        self.decoder.masked.setdefault(len(self.decoder.tokens), {})[detour.tokens[0]] = (
            detour.phrase
        )
        self._detour = detour

    def _keep_a_token(self, detour: _Detour) -> None:
        """Nothing else can stand here, so the phrase must be left at one of its later tokens."""
        if len(detour.tokens) == 1:
            raise DeadEndError(
                f"cannot avoid {brief(detour.phrase)}: the chain"
                f"{' and the schema leave' if self.task.grammar else ' leaves'} no other token "
                f"after {self.transcript.text[-40:]!r}"
            )
        self.decoder.masked[len(self.decoder.tokens)].popitem()
        self.transcript.add(self.decoder.draw(), has_ended=False)  # It is the only one left.
        self._mask(detour._replace(tokens=detour.tokens[1:]))
