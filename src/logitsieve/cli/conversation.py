"""The turns of a chat, and the commands that act on them."""

import bisect
import contextlib
import re
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from logitsieve.chain import Chain
from logitsieve.cli import options
from logitsieve.cli.chosen_chain import ChosenChain
from logitsieve.cli.generate import explained, print_reply
from logitsieve.cli.output import say
from logitsieve.explaining import tables
from logitsieve.explaining.words import WordReport
from logitsieve.generation.loop import GenerationLoop
from logitsieve.generation.messages import ChatOptions
from logitsieve.generation.model import LoadedModel, TooLongError
from logitsieve.generation.request import GenerationRequest
from logitsieve.generation.runner import KVCaches
from logitsieve.plan.queries import needs_negative
from logitsieve.syntax import closest, parse

COMMANDS = {
    "/chain": ("[TEXT]", "Show the chain, or use this one from now on."),
    "/seed": ("[N]", "Show the seed, or use this one from now on. -1 takes a fresh one."),
    "/think": ("[MODE]", "Show whether the model thinks, or set it: on, off, or an effort."),
    "/retry": ("", "Write the last reply again."),
    "/undo": ("", "Take back your last message and its reply."),
    "/why": ("WORD [N]", "Explain how a word of the last reply was chosen, the Nth time it came."),
    "/clear": ("", "Start a new conversation."),
    "/help": ("", "Show this list. To begin a message with a slash, type two."),
    "/quit": ("", "End the chat."),
}


class _Choices(NamedTuple):
    """What the commands can change."""

    chain: Chain
    seed: int
    thinking: bool | str | None


class _Turn(NamedTuple):
    message: str
    reply: GenerationLoop
    choices: _Choices
    shown: Chain


class Conversation:
    def __init__(
        self,
        model: LoadedModel,
        requests: Callable[..., GenerationRequest],
        chosen: ChosenChain,
        seed: int,
        thinking: bool | str | None,
        system: str | None,
        negative_prompt: str | None,
        explain: bool,
    ) -> None:
        """`requests` is `make_request`, with the arguments that no command changes."""
        self._model, self._requests, self._chosen = model, requests, chosen
        self._system, self._negative_prompt, self._explain = system, negative_prompt, explain
        self._turns: list[_Turn] = []
        self._caches: KVCaches = {}
        self._use(_Choices(chosen.for_model(model, is_chat=True), seed, thinking))

    def _use(self, choices: _Choices) -> None:
        """They are tried first, so that a mistake changes nothing."""
        self._request_for([], "", 0, choices, "system prompt")
        self._choices = choices

    def _request_for(
        self, earlier: list[_Turn], message: str, lane: int, choices: _Choices, name: str
    ) -> GenerationRequest:
        before = [] if self._system is None else [{"role": "system", "content": self._system}]
        for turn in earlier:
            reply = {"content": turn.reply.text, "reasoning_content": turn.reply.reasoning}
            before += [{"role": "user", "content": turn.message}, {"role": "assistant"} | reply]
        thinking, negative = self._chosen.thinking, None
        if needs_negative(Chain([choices.chain, thinking.chain or Chain()])):
            if self._negative_prompt is None:
                raise ValueError("Guidance needs a chat that was started with --negative-prompt")
            negative = [*before, {"role": "user", "content": self._negative_prompt}]
        return self._requests(
            [*before, {"role": "user", "content": message}],
            choices.chain,
            seed=choices.seed,
            lane=lane,
            negative_prompt=negative,
            chat=ChatOptions(choices.thinking),
            thinking=thinking,
            name=name,
        )

    def take(self, line: str) -> None:
        """Answer a message or run a command. /quit raises `EOFError`."""
        if not line.startswith("/") or line.startswith("//"):
            if line.strip():
                self._answer(self._turns, line.removeprefix("/"), 0)
            return
        name, *rest = line.split(maxsplit=1)
        if (name := name.lower()) not in COMMANDS:
            near = closest(name, COMMANDS)
            hint = f"did you mean {near}?" if near else "/help lists them"
            raise ValueError(f"there is no command {name[:40]}; {hint}")
        if rest and not COMMANDS[name][0]:
            raise ValueError(f"{name} takes nothing after it")
        run: Callable[..., None] = getattr(self, f"_{name[1:]}")
        run(*map(str.strip, rest))

    def _answer(self, earlier: list[_Turn], message: str, lane: int) -> None:
        """The conversation changes only if some of a reply is written."""
        try:
            request = self._request_for(earlier, message, lane, self._choices, "conversation")
        except TooLongError as error:
            raise ValueError(f"{error}. /undo and /clear make room") from None
        loop, shown = GenerationLoop(request, self._caches), self._chosen.whole(self._model)
        try:
            with _catching_ctrl_c() as stop:
                while not stop.is_set() and loop.runner.prefill_chunk():
                    pass
                print_reply(loop, shown if self._explain else None, stop)
        finally:
            if loop.finish_reason or loop.text:
                self._turns = [*earlier, _Turn(message, loop, self._choices, shown)]
        if not loop.finish_reason:
            say(
                "stopped" if loop.text else "stopped before the reply began, so nothing has changed"
            )
        elif loop.finish_reason == "length" and loop.count == loop.request.max_tokens:
            say(f"stopped at --max-tokens, {loop.count:,}")

    def _last(self) -> _Turn:
        if not self._turns:
            raise ValueError("there is no reply yet")
        return self._turns[-1]

    def _chain(self, text: str | None = None) -> None:
        if text is not None:
            shown = parse(text, self._chosen.stages)
            self._use(self._choices._replace(chain=self._model.texts.resolve(shown)))
            self._chosen.shown, self._chosen.origin = shown, ""
        say(self._chosen.described(self._model))

    def _seed(self, text: str | None = None) -> None:
        if text is not None:
            if not re.fullmatch(r"-1|\d{1,20}", text) or int(text) >= 2**64:
                raise ValueError("a seed must be an integer in [0, 2**64), or -1 for a fresh one")
            self._choices = self._choices._replace(seed=options.chosen_seed(int(text)))
        say(f"seed: {self._choices.seed}")

    def _think(self, text: str | None = None) -> None:
        if text is not None:
            self._use(self._choices._replace(thinking=options.read_thinking(text)))
        words: dict[object, str] = {None: "as the chat template has it", True: "on", False: "off"}
        say(f"thinking: {words.get(self._choices.thinking, self._choices.thinking)}")

    def _retry(self) -> None:
        last = self._last()
        # With nothing changed, the same lane would give the same text.
        if lane := last.reply.request.lane + 1 if last.choices == self._choices else 0:
            say(f"seed: {self._choices.seed}, lane {lane}")
        self._answer(self._turns[:-1], last.message, lane)

    def _undo(self) -> None:
        say(f"took back {tables.quoted(self._last().message[:60])} and its reply")
        self._turns.pop()

    def _clear(self) -> None:
        self._turns = []
        say("this is a new conversation")

    def _why(self, text: str | None = None) -> None:
        reply = self._last().reply
        if text is None:
            raise ValueError("/why needs a word of the last reply")
        word, nth = text, 1
        if (numbered := re.fullmatch(r"(.+?)\s+(\d{1,6})", text)) and not _starts(text, reply.text):
            word, nth = numbered[1], int(numbered[2])
        starts = _starts(word, reply.text)
        if not 1 <= nth <= len(starts):
            count = {0: "no", 1: "only one"}.get(len(starts), f"only {len(starts)}")
            raise ValueError(f"the last reply has {count} {tables.quoted(word[:60])}")
        start, pieces, model = starts[nth - 1], reply.output.detokenizer, reply.request.model
        stop = bisect.bisect_left(pieces.lengths, start + len(word), hi=reply.count)
        positions = range(pieces.token_at(start), stop)
        draws = [explained(reply, position, self._last().shown) for position in positions]
        for position, draw in zip(positions, draws, strict=True):
            before = reply.text[: pieces.lengths[position]]
            where = f"after {tables.quoted(before[-40:])}" if before else "at the start"
            gap = "\n" * (position > positions.start)
            print(f"{gap}Token {position + 1} of the reply, {where}:\n\n{draw}", flush=True)
        if len(draws) > 1:
            text = reply.text[pieces.lengths[positions.start] : pieces.lengths[positions.stop]]
            whole = WordReport(text, tuple(reply.tokens[positions.start : positions.stop]), draws)
            print(f"\n{whole.answer(model.texts.text_of)}", flush=True)

    def _help(self) -> None:
        for name, (arguments, meaning) in COMMANDS.items():
            say(f"{f'{name} {arguments}':<15}{meaning}")

    def _quit(self) -> None:
        raise EOFError


def _starts(word: str, text: str) -> list[int]:
    """Where it stands as a whole word, or if it never does, where it is part of one."""
    for pattern in (rf"(?<!\w){re.escape(word)}(?!\w)", re.escape(word)):
        if starts := [match.start() for match in re.finditer(pattern, text, re.IGNORECASE)]:
            break
    return starts


@contextlib.contextmanager
def _catching_ctrl_c() -> Iterator[threading.Event]:
    """The first lets the step end, since one that is broken off spoils the model's cache."""
    pressed = threading.Event()

    def note(*_: object) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    earlier = signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, earlier)
