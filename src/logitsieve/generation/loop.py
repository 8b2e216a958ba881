"""The decoding loop."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from logitsieve.core.errors import RowError
from logitsieve.generation.constrained_sampler import ConstrainedSampler, Rows
from logitsieve.generation.output import OutputProcessor
from logitsieve.generation.phrases import Match
from logitsieve.generation.request import GenerationRequest
from logitsieve.generation.response_splitter import ToolCall
from logitsieve.generation.runner import KVCaches, ModelRunner
from logitsieve.stages.parameters import brief

FinishReason = Literal["stop", "length", "tool_calls"]


class UnavoidablePhraseError(ValueError):
    """A phrase that cannot be avoided."""


class NoTokenError(ValueError):
    """A step at which the chain could not draw."""

    def __init__(self, count: int, error: RowError) -> None:
        super().__init__(f"after {count} tokens, {error.cause}")
        self.cause, self.stage, self.position = error.cause, error.stage, error.position


class _Backtrack(NamedTuple):
    """A phrase that the text is going round."""

    phrase: str
    tokens: list[int]
    """Those of its tokens that have not been found to be the only choice. The first is masked."""


class GenerationLoop:
    """Generates one reply. Each step is short, so that a caller can stop or take turns.

    A step that raises leaves the loop unusable, apart from the text that is already final.
    """

    def __init__(
        self, request: GenerationRequest, caches: KVCaches | None = None, rows: Rows | None = None
    ) -> None:
        """`rows` stands in for the model, where a caller keeps logits of its own."""
        self.request, self.runner = request, ModelRunner(request, {} if caches is None else caches)
        self.sampler = ConstrainedSampler(request, rows or self.runner.rows)
        self.output = OutputProcessor(
            request, lambda position: self.sampler.masked.get(position, ())
        )
        self.finish_reason: FinishReason | None = None if request.limit else "length"
        self.text, self.count = "", 0
        """The answer that is final, and the number of the reply's tokens that are."""
        self.reasoning, self.reasoning_tokens, self.tool_calls = "", 0, list[ToolCall]()
        """As far as they are final."""
        self.is_whole = False
        """The model or the schema ended the text, and nothing was cut from it."""
        self.on_draw: Callable[[int], None] | None = None
        """Is told the position of each token that is drawn, even if it is then taken back."""
        self._backtrack: _Backtrack | None = None

    @property
    def tokens(self) -> list[int]:
        return self.sampler.tokens[: self.count]

    def go_to(self, tokens: list[int], masked: Mapping[int, list[int]], midword: bool) -> None:
        """Go on from a text that is given, and final. With `midword`, its last word must go on."""
        self.sampler.go_to(tokens, masked)
        self.output.go_to(tokens, midword)
        self.text, self.count, self.finish_reason = self.output.text, len(tokens), None

    def step(self) -> str:
        """Draw a token, and give the part of the answer that this makes final, if any."""
        sampler, output = self.sampler, self.output
        token = self._draw()
        if self.on_draw:
            self.on_draw(len(sampler.tokens) - 1)
        is_end = token in self.request.end_tokens
        is_done = is_end or bool(sampler.grammar and sampler.grammar.is_complete(sampler.tokens))
        is_full = len(sampler.tokens) == self.request.limit
        if match := output.add(None if is_end else token, is_done or is_full, not is_done):
            self._backtrack_from(match)
            return ""
        is_done = is_done or bool(output.splitter and output.splitter.is_complete)
        if is_done or is_full or output.is_stopped:
            self.finish_reason = "stop" if is_done or output.is_stopped else "length"
            self.is_whole = is_done and not output.is_stopped
            end, count = len(output.text), len(sampler.tokens) - is_end
            if output.is_stopped:  # The tokens that are wholly in the stop string are dropped.
                count = sum(length < end for length in output.detokenizer.lengths[:count])
        else:
            end, count = output.detokenizer.lengths[output.final], output.final
        piece = output.text[len(self.text) : end]
        self.text, self.count = self.text + piece, max(self.count, count)
        self._take_the_rest()
        return piece

    def _take_the_rest(self) -> None:
        """The reasoning and the tool calls."""
        if (splitter := self.output.splitter) is None:
            return
        final = splitter.now if self.finish_reason else splitter.progress[self.count]
        self.reasoning = splitter.reasoning[: final.reasoning]
        self.reasoning_tokens, self.count = (
            final.reasoning_tokens,
            max(self.count, final.reasoning_end),
        )
        # A stop string in the answer ends the reply before a call that follows it.
        if not self.output.is_stopped:
            self.tool_calls = splitter.tool_calls[: final.calls]
        if self.finish_reason == "stop" and self.tool_calls:
            self.finish_reason = "tool_calls"

    def _draw(self) -> int:
        sampler = self.sampler
        self.runner.speculate(sampler)
        while True:
            try:
                token = sampler.draw()
            except RowError as error:
                if self._backtrack is None:
                    raise NoTokenError(len(sampler.tokens), error) from None
                self._keep_a_token(self._backtrack)
            else:
                if self._backtrack:  # The text has taken another way.
                    sampler.forget_masks_from(len(sampler.tokens))
                self._backtrack = None
                return token

    def _backtrack_from(self, match: Match) -> None:
        first, last = map(self.output.detokenizer.token_at, (match.start, match.last))
        first = max(first, self.count)  # A phrase can begin in a text that was given.
        tokens = self.sampler.tokens[first : last + 1]
        self.sampler.rewind_to(first)
        self.output.rewind_to(first)
        self._mask(_Backtrack(match.phrase, tokens))

    def _mask(self, backtrack: _Backtrack) -> None:
        self.sampler.masked.setdefault(len(self.sampler.tokens), {})[backtrack.tokens[0]] = (
            backtrack.phrase
        )
        self._backtrack = backtrack

    def _keep_a_token(self, backtrack: _Backtrack) -> None:
        """Nothing else can stand here, so the phrase must be left at one of its later tokens."""
        if len(backtrack.tokens) == 1:
            raise UnavoidablePhraseError(
                f"cannot avoid {brief(backtrack.phrase)}: the chain"
                f"{' and the schema leave' if self.request.grammar else ' leaves'} no other token "
                f"after {self.output.text[-40:]!r}"
            )
        self.sampler.masked[len(self.sampler.tokens)].popitem()
        self.output.add(self.sampler.draw(), has_ended=False)  # It is the only one left.
        self._mask(backtrack._replace(tokens=backtrack.tokens[1:]))
