"""From messages to tokens, such that only the template's own text yields special tokens."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from logitsieve.core.tokenizer import TokenTexts
from logitsieve.generation.messages import REASONING_KEYS, Message, Tool
from logitsieve.generation.response_formats import (
    BREAK,
    HARMONY,
    PROBE_CALL,
    ResponseFormat,
    find_format,
)
from logitsieve.generation.spellings import Spellings
from logitsieve.stages.parameters import brief

Variables = dict[str, Any]
"""What a template is given besides the messages, such as `tools` and `add_generation_prompt`."""
Render = Callable[[list[Message], Variables], str]

_CONTENT, _REASONING = "zqcontentqz", "zqreasoningqz"
_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": _CONTENT}
_THOUGHT = _ANSWER | dict.fromkeys(REASONING_KEYS, _REASONING)
_BARE_TOOL = {"name": PROBE_CALL["name"]}
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_TOOL = {"type": "function", "function": _BARE_TOOL | _TOOL_DEFAULTS}
_MARKER_WORDS = re.compile(r"think|thought|reason|channel|tool", re.IGNORECASE)


class Chat(NamedTuple):
    messages: list[Message]
    variables: Variables
    continued: Message | None = None
    """A last message of the assistant's, which the reply goes on with."""


class ChatTemplate:
    def __init__(
        self,
        render: Render,
        source: str,
        texts: TokenTexts,
        special_tokens: Mapping[int, str],
        added_tokens: Mapping[int, str],
        unknown_token: int | None,
        response_template: Any = None,
    ) -> None:
        self._render, self._texts, self._special_tokens = render, texts, special_tokens
        self._specials, self._unknown = Spellings(special_tokens.values()), unknown_token
        self.source, self._response_template = source, response_template
        # Some markers are not special tokens, as DeepSeek's turns and Qwen's `<think>` are not.
        self.markers = dict(special_tokens) | {
            token: one
            for token, one in added_tokens.items()
            if re.search(r"[^\w\s]", one) and (one in source or _MARKER_WORDS.search(one))
        }
        """The spelling of each token that only the template or the assistant may write."""
        self._markers = Spellings(self.markers.values())

    def chat(self, messages: list[Message], variables: Variables) -> Chat:
        """The conversation in the form that this template takes."""
        variables, last = dict(variables), messages[-1]
        starts = variables.get("add_generation_prompt")
        goes_on = variables.pop("continue_final_message", None)
        if goes_on and (starts or last["role"] != "assistant"):
            raise ValueError(
                "continue_final_message needs a last message of the assistant's, and no "
                "add_generation_prompt"
            )
        if goes_on is None:
            goes_on = starts is None and last["role"] == "assistant" and len(messages) > 1
        if goes_on and "tool_calls" in last:
            raise ValueError("the last message calls a tool, so the tool's result must follow it")
        if tools := variables.get("tools"):
            variables["tools"] = list(map(self._described, tools))
        messages = self._with_one_system(messages[:-1] if goes_on else messages)
        is_begun = goes_on and (last["content"] or REASONING_KEYS[0] in last)
        variables["add_generation_prompt"] = starts is not False or bool(goes_on)
        return Chat(list(map(self._one_text, messages)), variables, last if is_begun else None)

    def text(self, chat: Chat) -> str:
        messages, variables, continued = chat
        if continued is None:
            return self._text(messages, variables)
        start, end = (self.format and self.format.markers) or ("\0", "")
        content, reasoning = str(continued["content"]), str(continued.get(REASONING_KEYS[0], ""))
        if not content or (content.lstrip().startswith(start) and end not in content):
            # It stops in mid-thought, and a template would close the span.
            if not end:
                raise ValueError("this model's reasoning has no known markers, so it cannot go on")
            text, thought = self._text(messages, variables), content.lstrip()[len(start) :]
            is_open = text.rstrip().endswith(start)
            thought = thought if content else "\n" * (start != HARMONY.start) + reasoning
            return text + (thought.removeprefix("\n") if is_open else start + thought)
        marked = [*messages, continued | {"content": content + _CONTENT}]
        text = self._text(marked, variables | {"add_generation_prompt": False})
        if _CONTENT not in text:
            raise ValueError("this model's chat template leaves out the message to be continued")
        return text.rpartition(_CONTENT)[0]

    def _text(self, messages: list[Message], variables: Variables) -> str:
        if self._needs_parts:
            messages = list(map(_with_parts, messages))
        try:
            return self._render(messages, variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"this model's chat template refuses the messages: {error}") from error

    def probe(self, *messages: Message, **variables: Any) -> str:
        """What it writes for a short conversation. It is empty if the template refuses."""
        try:
            return self._text(
                [*(messages or [_QUESTION])], {"add_generation_prompt": True} | variables
            )
        except ValueError:
            return ""

    def encode(self, chat: Chat, text: str) -> list[int]:
        """`text` is what the template makes of the chat."""
        escaped = BREAK.encode(errors="backslashreplace").decode()
        is_escaped = escaped in text

        def broken_text(broken: Chat) -> str:
            # A template may write a value with `repr`, or as ASCII.
            return self.text(broken) if is_escaped else self.text(broken).replace(escaped, BREAK)

        if (broken := self._each_string(chat, Spellings.broken)) != chat:
            text = broken_text(broken)
        # A template can also join or edit strings so that they come to spell a token.
        if (safest := self._each_string(chat, Spellings.broken_everywhere)) != chat:
            safe_text = broken_text(safest)
            if len(self._markers.found(safe_text)) < len(self._markers.found(text)):
                text = safe_text
        first, *rest = text.split(BREAK)
        ids = self._texts.encode(first)
        for piece in rest:
            ids += self._encode_continuation(piece)
        for token in (self._special_tokens.keys() & ids) - {self._unknown}:
            if ids.count(token) > text.count(spelling := self._special_tokens[token]):
                raise ValueError(f"a message has text that this tokenizer turns into {spelling!r}")
        return ids

    def reply_prefix(self, chat: Chat) -> str:
        """What stands after the last whole message. It raises if the template loses a part."""
        names: list[str] = []

        def label(name: str) -> str:
            names.append(name)
            return f"zq{len(names)}qz"

        def labelled(message: Message, is_last: bool) -> Message:
            # Many templates pass over a role that they do not know, or a late system message.
            is_unusual = message["role"] not in ("user", "assistant") and message["content"].strip()
            calls = [
                call | {"function": call["function"] | {"name": label("tool calls")}}
                for call in message.get("tool_calls", ())
            ]
            message = message | ({"tool_calls": calls} if calls else {})
            name = f"{brief(message['role'])} messages" if is_unusual else ""
            return message | ({"content": label(name)} if is_unusual or is_last else {})

        last = len(chat.messages) - 1
        messages = [labelled(one, index == last) for index, one in enumerate(chat.messages)]
        text = self.text(self._each_string(chat._replace(messages=messages), Spellings.broken))
        written = set(re.findall(r"zq(\d+)qz", text))
        for number, name in enumerate(names, 1):
            if name and str(number) not in written:
                some = any(one == name and str(n) in written for n, one in enumerate(names, 1))
                raise ValueError(f"this model's chat template leaves out {'some ' * some}{name}")
        _, is_written, prefix = text.rpartition(f"zq{len(names)}qz")
        return prefix if is_written else ""

    @functools.cached_property
    def usual_prefix(self) -> str:
        """`reply_prefix` after a user's message, with the template's defaults."""
        return self.probe(_QUESTION | {"content": _CONTENT}).rpartition(_CONTENT)[2]

    @functools.cached_property
    def format(self) -> ResponseFormat | None:
        call = {"id": "zqcall0qz", "type": "function", "function": PROBE_CALL}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}

        def written_call() -> str:
            return self.probe(_QUESTION, reply, tools=[_TOOL], add_generation_prompt=False)

        return find_format(self.source, self._response_template, written_call)

    @functools.cached_property
    def writes_tools(self) -> bool:
        return "tools" in self.source and str(PROBE_CALL["name"]) in self.probe(tools=[_TOOL])

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        """The special tokens that end the assistant's turn."""
        token = self._token_after(_CONTENT, _ANSWER)
        # gpt-oss closes its reasoning with the token that closes its earlier answers.
        ends = [] if token in (None, self._token_after(_REASONING, _THOUGHT)) else [token]
        waits = self.format.end_tokens if self.format else ()
        return [token for token, one in self.markers.items() if token in ends or one in waits]

    @functools.cached_property
    def unknown_markers(self) -> frozenset[int]:
        """Special tokens that may set apart a reply's reasoning, in a format that is not known."""
        plain = self.probe(_QUESTION | {"role": "system"}, _QUESTION, _ANSWER, _QUESTION)
        plain = plain or self.probe(_QUESTION, _ANSWER, _QUESTION)
        thought = self.probe(
            _QUESTION | {"content": _CONTENT}, _THOUGHT, add_generation_prompt=False
        )
        _, *between, _ = thought.split(_CONTENT) if _REASONING in thought else ("", "")
        return frozenset(
            token
            for token, one in self._special_tokens.items()
            if one in "".join(between)
            or (one not in plain and (one in self.source or _MARKER_WORDS.search(one)))
        )

    def _token_after(self, word: str, reply: Message) -> int | None:
        text = self.probe(_QUESTION, reply, add_generation_prompt=False)
        _, is_written, after = text.rpartition(word)
        tokens = {
            len(spelling): token
            for token, spelling in self._special_tokens.items()
            if is_written and after.startswith(spelling)
        }
        return tokens[max(tokens)] if tokens else None

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates take only a list of parts, and drop a string."""

        def shows(message: Message) -> bool:
            try:
                return _CONTENT in self._render([message], {"add_generation_prompt": True})
            except Exception:
                return False

        message = _QUESTION | {"content": _CONTENT}
        return not shows(message) and shows(_with_parts(message))

    @functools.cached_property
    def _takes_one_system(self) -> bool:
        return (
            self.probe(*[{"role": "system", "content": _CONTENT}] * 2, _QUESTION).count(_CONTENT)
            < 2
        )

    def _with_one_system(self, messages: list[Message]) -> list[Message]:
        first = list(itertools.takewhile(lambda one: one["role"] == "system", messages))
        if len(first) < 2 or not self._takes_one_system:
            return messages
        content = "\n\n".join(one["content"] for one in first if one["content"])
        return [first[0] | {"content": content}, *messages[len(first) :]]

    @functools.cached_property
    def _takes_bare_tools(self) -> bool:
        return bool(self.probe(tools=[_TOOL | {"function": _BARE_TOOL}]))

    def _described(self, tool: Tool) -> Tool:
        return (
            tool
            if self._takes_bare_tools
            else tool | {"function": _TOOL_DEFAULTS | tool["function"]}
        )

    def _one_text(self, message: Message) -> Message:
        """gpt-oss writes a call with reasoning or with a remark, but refuses one with both."""
        is_harmony = "tool_calls" in message and self.format and self.format.markers == HARMONY
        if not (is_harmony and message["content"] and "thinking" in message):
            return message
        return message | {
            "content": "",
            "thinking": f"{message['thinking']}\n\n{message['content']}",
        }

    def _each_string(self, chat: Chat, change: Callable[[Spellings, str], str]) -> Chat:
        def changed(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {changed(key): changed(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(changed, value))
            return change(self._markers, value) if isinstance(value, str) else value

        def changed_message(message: Message) -> Message:
            found = {key: changed(value) for key, value in message.items()}
            if message["role"] != "assistant":
                return found
            # The assistant writes markers such as `</think>` itself, and templates look for them.
            return found | {"content": change(self._specials, message["content"])}

        return Chat(
            list(map(changed_message, chat.messages)),
            {name: changed(value) for name, value in chat.variables.items()},
            chat.continued and changed_message(chat.continued),
        )

    def _encode_continuation(self, text: str) -> list[int]:
        """Alone, SentencePiece would put a space before the text."""
        for lead in ("a", "\n", "0"):
            start, ids = self._texts.encode(lead), self._texts.encode(lead + text)
            if ids[: len(start)] == start:
                return ids[len(start) :]
        return self._texts.encode(text)


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
