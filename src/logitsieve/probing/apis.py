"""The requests and replies of OpenAI's chat API and of Ollama's own."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from logitsieve.probing.completion import Completion, Step

Fields = dict[str, Any]

_NO_PROBABILITY = -9000  # OpenAI writes -9999 for a token that it gives no probability.
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)(?:</think>\s*|$)(.*)", re.DOTALL)

# The probe sets the prompt, the seed and the length itself, and reads one whole reply.
_OURS = frozenset(
    "model messages prompt system raw template suffix context images stream stream_options n "
    "n_cmpl best_of echo stop seed logprobs top_logprobs n_probs post_sampling_probs max_tokens "
    "n_predict max_completion_tokens max_new_tokens max_length num_predict min_tokens".split()
)
# These choose how or where the model runs, so they go with every request.
_CONTEXT = frozenset(
    "chat_template_kwargs reasoning_effort reasoning think keep_alive provider service_tier user "
    "cache_prompt lora num_ctx num_gpu num_thread num_batch main_gpu use_mmap".split()
)


class API(ABC):
    chat_route: ClassVar[str]
    models_route: ClassVar[str]
    length_field: ClassVar[str]
    thinking_switches: ClassVar[tuple[Fields, ...]]

    @abstractmethod
    def as_body(self, fields: Fields) -> Fields:
        """Sampling fields, in the place where a request holds them."""

    @abstractmethod
    def model_names(self, reply: Any) -> list[str]: ...

    @abstractmethod
    def read(self, reply: Any, prompt: str, max_tokens: int) -> tuple[Completion, int]:
        """The completion and its prompt's length. A malformed reply raises one of `MALFORMED`."""

    def users_body(self, request: Fields) -> Fields:
        """The user's request, without the fields that the probe sets."""
        extra = request.get("extra_body")  # OpenAI's client merges it into the body.
        if isinstance(extra, dict):
            request = {name: request[name] for name in request if name != "extra_body"} | extra
        return _select(request, lambda name: name not in _OURS)


MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


class OpenAI(API):
    chat_route, models_route = "/chat/completions", "/models"
    length_field = "max_tokens"
    thinking_switches = (
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
    )

    def as_body(self, fields: Fields) -> Fields:
        return fields

    def model_names(self, reply: Any) -> list[str]:
        return [_text(model["id"]) for model in reply["data"]]

    def read(self, reply: Any, prompt: str, max_tokens: int) -> tuple[Completion, int]:
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        completion = _completion(
            prompt,
            choice["message"],
            (choice.get("logprobs") or {}).get("content"),
            _count(usage.get("completion_tokens")),
            choice.get("finish_reason"),
            max_tokens,
        )
        return completion, _count(usage.get("prompt_tokens"))


class Ollama(API):
    chat_route, models_route = "/chat", "/tags"
    length_field = "num_predict"
    thinking_switches = ({"think": False},)

    def as_body(self, fields: Fields) -> Fields:
        return {"options": fields} if fields else {}

    def model_names(self, reply: Any) -> list[str]:
        return [_text(model["name"]) for model in reply["models"]]

    def read(self, reply: Any, prompt: str, max_tokens: int) -> tuple[Completion, int]:
        completion = _completion(
            prompt,
            reply["message"],
            reply.get("logprobs"),
            _count(reply.get("eval_count")),
            reply.get("done_reason"),
            max_tokens,
        )
        return completion, _count(reply.get("prompt_eval_count"))

    def users_body(self, request: Fields) -> Fields:
        """A whole request is sent as it is, even if Ollama would not look where its fields are."""
        body = super().users_body(request)
        if request.keys() & {"options", "messages", "prompt"}:
            return body
        outer = {name: body.pop(name) for name in ("think", "keep_alive", "format") if name in body}
        return outer | self.as_body(body)


def api_at(url: str) -> API:
    return Ollama() if url.endswith("/api") else OpenAI()


def context_of(body: Fields) -> Fields:
    return _select(body, _CONTEXT.__contains__)


def merged(*bodies: Fields) -> Fields:
    """Later bodies override earlier ones, and add to their options."""
    result: Fields = {}
    for body in bodies:
        for name in ("options", "chat_template_kwargs"):
            if isinstance(result.get(name), dict) and isinstance(body.get(name), dict):
                body = body | {name: result[name] | body[name]}
        result |= body
    return result


def _select(body: Fields, is_wanted: Callable[[str], bool]) -> Fields:
    selected = {name: value for name, value in body.items() if is_wanted(name)}
    if isinstance(options := body.get("options"), dict):
        selected.pop("options", None)
        if inner := {name: value for name, value in options.items() if is_wanted(name)}:
            selected["options"] = inner
    return selected


def _completion(
    prompt: str, message: Any, entries: Any, tokens: int, reason: Any, max_tokens: int
) -> Completion:
    names = ("reasoning_content", "reasoning", "thinking")
    reasoning = _text(next(filter(None, map(message.get, names)), ""))
    answer = message.get("content") or ""
    if isinstance(answer, list):
        answer = "".join(part.get("text", "") for part in answer)
    if not reasoning and (inline := _INLINE_REASONING.match(_text(answer))):
        reasoning, answer = inline[1].strip(), inline[2]
    steps = tuple(_step(entry) for entry in entries or () if "logprob" in entry)
    if not tokens:  # With no count, the budget must assume the most that the reply can have taken.
        tokens = len(steps) + 1 if steps and not reasoning and reason == "stop" else max_tokens
    tokens = max(tokens, len(steps))
    is_cut_off = reason == "length" or tokens >= max_tokens
    return Completion(prompt, reasoning, _text(answer), steps, tokens, is_cut_off)


def _step(entry: Any) -> Step:
    listed = [(_logprob(one), _text(one["token"])) for one in entry.get("top_logprobs") or ()]
    listed = sorted((one for one in listed if one[0] > -math.inf), key=lambda one: -one[0])
    tokens, logprobs = tuple(one[1] for one in listed), tuple(one[0] for one in listed)
    return Step(_text(entry["token"]), _logprob(entry), tokens, logprobs)


def _logprob(entry: Any) -> float:
    value = entry.get("logprob")
    return float(value) if value is not None and _NO_PROBABILITY < value < 500 else -math.inf


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _count(value: Any) -> int:
    return value if isinstance(value, int) and value > 0 else 0
