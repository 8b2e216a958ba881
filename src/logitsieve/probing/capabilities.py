"""What the server offers, and whether its replies and log-probabilities can be relied on."""

import math

from logitsieve.probing import prompts
from logitsieve.probing.apis import MALFORMED, Fields, merged
from logitsieve.probing.client import ServerError, StatusError
from logitsieve.probing.completion import Completion, Step, same_context
from logitsieve.probing.session import Session

_ALTERNATIVES = (20, 10, 5, 3, 2, 1)
_LONGEST_THINKING = 2000
_HELLO = "Say hello, and name any animal."
_NARROW = {"temperature": 0.3, "top_k": 1, "top_p": 0.01, "min_p": 0.9}
_PENALTIES = {
    "frequency_penalty": 2.0,
    "presence_penalty": 2.0,
    "repeat_penalty": 2.0,
    "repetition_penalty": 2.0,
}
BIAS = {"42": 100}  # So low an id is in every vocabulary, and is never a part of a character.


def choose_model(session: Session) -> None:
    """Without a name, use the server's only model. A server that lists none may need no name."""
    try:
        names = session.api.model_names(session.client.send(session.api.models_route))
    except StatusError as error:
        if error.is_refusal or error.status in (404, 405):
            return
        raise
    except MALFORMED:
        return
    if len(names) > 1:
        listed = session.client.quote(", ".join(names))
        raise ServerError(f"the server has {len(names)} models, so name one with --model: {listed}")
    session.model = names[0] if names else None


def negotiate(session: Session) -> None:
    """Find the fields that the server takes, and deal with a cache and with reasoning."""
    first = _first_reply(session)
    session.sends_seeds = bool(session.accepted({"seed": 1}))
    longer = _reply_with_logprobs(session, first.tokens + 3)
    is_same = longer.text == first.text and (longer.tokens == first.tokens or len(first.text) > 5)
    if first.is_cut_off and longer.is_cut_off and is_same:
        raise ServerError(
            "the server repeated a reply although the request had changed, so a cache answers in "
            "place of the model: turn it off, or probe the server behind it"
        )
    if _is_thinking(longer):
        _handle_thinking(session)


def _first_reply(session: Session) -> Completion:
    try:
        return session.ask(prompts.OPEN[3], 3)
    except StatusError as error:
        # Only a server that asks for OpenAI's newer name can be trusted to keep to it.
        if "max_completion_tokens" not in str(error):
            raise
    session.length_field = "max_completion_tokens"
    return session.ask(prompts.OPEN[3], 3)


def _reply_with_logprobs(session: Session, length: int) -> Completion:
    for session.alternatives in _ALTERNATIVES:
        try:
            return session.ask(prompts.OPEN[3], length)
        except StatusError as error:
            if not (error.is_refusal or error.status in (403, 500)):
                raise
    session.alternatives = 0
    return session.ask(prompts.OPEN[3], length)


def _is_thinking(reply: Completion) -> bool:
    return bool(reply.reasoning) or (reply.is_cut_off and not reply.answer)


def _handle_thinking(session: Session) -> None:
    session.thinks = True
    for switch in session.api.thinking_switches:
        try:
            reply = session.ask(_HELLO, 8, body=merged(session.context, switch), uncached=True)
        except StatusError as error:
            if not error.is_refusal:
                raise
        else:
            if not _is_thinking(reply):
                session.thinking_switch = switch
                return
    hot = session.accepted({"temperature": 1.5})
    for length in (48, min(session.budget // 5, _LONGEST_THINKING)):
        reply = session.ask(_HELLO, max(length, 48), hot, uncached=True)
        if reply.answer:
            answer = len(reply.without_reasoning().steps) or len(reply.answer) // 4
            session.thinking_tokens = thinking = max(1, reply.tokens - answer)
            again = session.ask(_HELLO, min(thinking, 32), hot, uncached=True)
            session.skips_reasoning = reply.reasoning.startswith(again.reasoning.rstrip())
            return


def check_logprobs(session: Session) -> None:
    """They are the model's own if no sampling field changes them more than a repeat does."""
    session.logprobs_fault = _logprobs_fault(session)


def _logprobs_fault(session: Session) -> str | None:
    missing = "the server gives no log-probabilities with alternatives"
    if not session.alternatives:
        return missing
    prompt = prompts.OPEN[2]
    hot = session.accepted({"temperature": 1.0})
    first = session.ask(prompt, 6, hot, seed=1, uncached=True)
    if not first.is_scored:
        return "the reasoning has no log-probabilities" if _is_thinking(first) else missing
    if _are_truncated(first, session.alternatives):
        return "the log-probabilities cover only the tokens that survive the server's cuts"
    again = session.ask(prompt, 3, hot, seed=1, uncached=True)
    session.distances += [a.distance(b) for a, b in same_context(first, again)]
    if session.noise > 0.5:
        return "the log-probabilities change too much from one request to the next"

    changes: dict[str, tuple[Fields, int]] = {
        "the temperature or the cuts": (_NARROW, 1),
        "logit_bias": (hot | {"logit_bias": BIAS}, 2),
        "the penalties": (hot | _PENALTIES, 5),
    }
    for what, (fields, length) in changes.items():
        fields = session.accepted(fields)
        reply = session.ask(prompt, length, fields, seed=1, uncached=True)
        pairs = same_context(first, reply)
        if not pairs and what == next(iter(changes)):
            return "the log-probabilities could not be checked, since replies did not start alike"
        if any(have_changed(a, b, session) for a, b in pairs):
            return changed_by(what)
    return None


def changed_by(what: str) -> str:
    return f"the log-probabilities change with {what}, so they are not the model's own"


def have_changed(before: Step, after: Step, session: Session) -> bool:
    has_lost_tokens = 2 * len(after.top_logprobs) <= len(before.top_logprobs)
    return has_lost_tokens or before.distance(after) > 0.25 + 3 * session.noise


def _are_truncated(reply: Completion, asked: int) -> bool:
    """A list that ends early with all of the probability has lost its tail to a cut."""
    lists = [step.top_logprobs for step in reply.steps if step.top_logprobs]
    are_whole = all(sum(map(math.exp, values)) > 0.9999 for values in lists)
    return len({len(values) for values in lists}) > 1 or (are_whole and len(lists[0]) < asked)
