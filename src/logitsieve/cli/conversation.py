"""The turns of a chat, and the commands that act on them."""

import contextlib
import re
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from logitsieve.cli import options
from logitsieve.cli.chosen_chain import ChosenChain
from logitsieve.cli.generate import print_reply
from logitsieve.cli.output import say
from logitsieve.explaining import tables
from logitsieve.generation.loop import GenerationLoop
from logitsieve.generation.model import TooLongError
from logitsieve.generation.request import GenerationRequest, checked_chain
from logitsieve.generation.runner import KVCaches
from logitsieve.plan import plan_for
from logitsieve.plan.queries import needs_negative
from logitsieve.syntax import closest, parse

COMMANDS = {
    "/chain": ("[TEXT]", "Show the chain, or use this one from now on."),
    "/seed": ("[N]", "Show the seed, or use this one from now on. -1 takes a fresh one."),
    "/retry": ("", "Write the last reply again."),
    "/undo": ("", "Take back your last message and its reply."),
    "/why": ("WORD [N]", "Explain how a word of the last reply was chosen, the Nth time it came."),
    "/clear": ("", "Start a new conversation."),
    "/help": ("", "Show this list. To begin a message with a slash, type two."),
    "/quit": ("", "End the chat."),
}


class _Turn(NamedTuple):
    message: str
    reply: GenerationLoop


class Conversation:
    def __init__(
        self,
        request: GenerationRequest,
        chosen: ChosenChain,
        system: str | None,
        negative_prompt: str | None,
        explain: bool,
    ) -> None:
        """`request` has all that the next reply needs but its prompts."""
        self._request, self._shown, self._stages = request, chosen.shown, chosen.stages
        self._system, self._negative_prompt, self._explain = system, negative_prompt, explain
        self._turns: list[_Turn] = []
        self._caches: KVCaches = {}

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
        texts = {"conversation": message}
        if self._negative_prompt is not None and plan_for(self._request.chain).needs_negative:
            texts["negative prompt"] = self._negative_prompt
        before = [] if self._system is None else [{"role": "system", "content": self._system}]
        for turn in earlier:
            before.append({"role": "user", "content": turn.message})
            before.append({"role": "assistant", "content": turn.reply.text})
        try:
            prompts = [
                self._request.model.encode([*before, {"role": "user", "content": text}], name)
                for name, text in texts.items()
            ]
        except TooLongError as error:
            raise ValueError(f"{error}. /undo and /clear make room") from None
        loop = GenerationLoop(replace(self._request, prompts=prompts, lane=lane), self._caches)
        try:
            with _catching_ctrl_c() as stop:
                while not stop.is_set() and loop.runner.prefill_chunk():
                    pass
                print_reply(loop, self._explain, stop)
        finally:
            if loop.finish_reason or loop.text:
                self._turns = [*earlier, _Turn(message, loop)]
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
            shown = parse(text, self._stages)
            is_guided = needs_negative(shown)
            if is_guided and self._negative_prompt is None:
                raise ValueError("Guidance needs a chat that was started with --negative-prompt")
            chain = checked_chain(self._request.model, shown, is_guided)
            self._request, self._shown = replace(self._request, chain=chain), shown
        say(f"chain: {self._shown or '(empty)'}")

    def _seed(self, text: str | None = None) -> None:
        if text is not None:
            if not re.fullmatch(r"-1|\d{1,20}", text) or int(text) >= 2**64:
                raise ValueError("a seed must be an integer in [0, 2**64), or -1 for a fresh one")
            self._request = replace(self._request, seed=options.chosen_seed(int(text)))
        say(f"seed: {self._request.seed}")

    def _retry(self) -> None:
        message, reply = self._last()
        # With nothing changed, the same lane would give the same text.
        is_same = (reply.request.chain, reply.request.seed) == (
            self._request.chain,
            self._request.seed,
        )
        if lane := reply.request.lane + 1 if is_same else 0:
            say(f"seed: {self._request.seed}, lane {lane}")
        self._answer(self._turns[:-1], message, lane)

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
        start = starts[nth - 1]
        position = reply.output.detokenizer.token_at(start)
        before = reply.text[: reply.output.detokenizer.lengths[position]]
        where = f"after {tables.quoted(before[-40:])}" if before else "at the start"
        print(f"Token {position + 1} of the reply, {where}:\n")
        print(reply.sampler.explain(position, reply.request.model.tokenizer), flush=True)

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
