"""The bodies of requests. Sampling fields and unknown ones are left in `model_extra`."""

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from logitsieve.generation.messages import REASONING_KEYS, ChatOptions
from logitsieve.generation.schemas import WRAPPER_FIELDS
from logitsieve.server import limits
from logitsieve.server.errors import ApiError, unsupported
from logitsieve.settings.readers.fields import CONSTRAINTS
from logitsieve.support.limits import MAX_PHRASE_LENGTH

_T = TypeVar("_T")
# By default pydantic builds an error for every bad item.
_List = Annotated[list[_T], Field(fail_fast=True)]
_Limit = Annotated[int, Field(ge=-1, lt=2**63)]
"""-1 means that there is none."""
# Each of these takes a byte or two to send and hundreds to hold, so they are counted unparsed.
_TOO_MANY_NODES = re.compile(
    rb'(?:(?:[^"\[{:]++|"(?:[^"\\]++|\\.)*+")*+[\[{:]){%d}+' % (limits.MAX_JSON_NODES + 1)
)

# What asks for a reply that we cannot write, and the values with which it asks for nothing.
_LACKING: dict[str, list[Any]] = {
    **{name: [] for name in CONSTRAINTS},
    **{name: [] for name in "functions web_search_options moderation suffix".split()},
    **{name: [] for name in "audio images image_data".split()},
    "tools": [],  # Outside a chat.
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "best_of": [1],
}


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class _ContentPart(_Body):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Message(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | _List[_ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: _List[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None

    def plain(self, param: str) -> dict[str, Any]:
        if self.role == "function":
            raise unsupported("the role function, which the role tool has replaced", param)
        for name in ("function_call", "audio", "images"):
            if (self.model_extra or {}).get(name):
                raise unsupported(name, f"{param}.{name}")
        if self.content is None and self.role != "assistant":
            raise ApiError(f"{param} has no content", f"{param}.content")
        parts = self.content if isinstance(self.content, list) else []
        for index, part in enumerate(parts):
            if part.type != "text" and (part.type, self.role) != ("refusal", "assistant"):
                kind = f"content of the type {part.type[:40]}"
                raise unsupported(kind, f"{param}.content[{index}]")
            if part.text is None and part.refusal is None:
                raise ApiError(f"{param}.content[{index}] has no text", f"{param}.content[{index}]")
        text = "".join(part.text or part.refusal or "" for part in parts)
        text = self.content if isinstance(self.content, str) else text
        keys = ("name", "tool_calls", "tool_call_id", *REASONING_KEYS)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text or self.refusal or ""} | {
            key: getattr(self, key) for key in keys
        }


class _JsonSchema(_Body):
    shape: dict[str, Any] | None = Field(None, alias="schema")


class _Format(_JsonSchema):
    """llama.cpp's clients put the schema beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def wanted(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema is None and self.shape is None:
            raise ApiError("response_format has no json_schema", "response_format.json_schema")
        inner = self.json_schema or self
        shape = self.shape if inner.shape is None else inner.shape
        extras = inner.model_extra or {}
        if shape is None and inner is not self and extras.keys() - WRAPPER_FIELDS:
            return extras  # The schema came without its wrapper.
        return {"type": "object"} if shape is None else shape


class _StreamOptions(_Body):
    include_usage: bool | None = None


class Body(_Body):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    stop: str | _List[str] | None = None
    stopping_strings: _List[str] | None = None
    stop_token_ids: Annotated[_List[int], Field(max_length=limits.MAX_STOPS)] | None = None
    skip_special_tokens: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    response_format: _Format | None = None
    chain: str | None = None
    avoid: str | _List[str] | None = None
    banned_strings: _List[str] | None = None
    banned_tokens: _List[str] | None = None
    negative_prompt: str | None = None
    thinking_chain: str | None = None
    thinking_budget: _Limit | None = None
    thinking_token_budget: _Limit | None = None  # vLLM's name. The others are llama-server's.
    thinking_budget_tokens: _Limit | None = None
    reasoning_budget_tokens: _Limit | None = None
    reasoning_budget: _Limit | None = None
    reasoning_budget_message: Annotated[str, Field(max_length=MAX_PHRASE_LENGTH)] | None = None

    @classmethod
    def read(cls, data: bytes) -> Self:
        if _TOO_MANY_NODES.match(data):
            raise limits.exceeded(None, limits.MAX_JSON_NODES, "JSON lists, objects and keys")
        try:
            # Given the bytes, pydantic would copy the input into each error, and for each union.
            body = cls.model_validate(from_json(data.removeprefix(b"\xef\xbb\xbf")))
        except ValidationError as error:
            raise _first_mistake(error) from None
        except ValueError as error:
            raise ApiError(f"the request: Invalid JSON: {error}") from None
        if len(body.extras) > limits.MAX_EXTRA_FIELDS:
            raise limits.exceeded(None, limits.MAX_EXTRA_FIELDS, "sampling and unknown fields")
        limits.check_strings("stop", body.stops, limits.MAX_STOPS)
        limits.check_strings("avoid", body.phrases, limits.MAX_PHRASES)
        for name, value in body.extras.items():
            is_asked = value or (value == {} and name == "web_search_options")
            if name in _LACKING and is_asked and value not in _LACKING[name]:
                raise unsupported(name)
        if body.stream_options and not body.stream:
            raise ApiError("stream_options needs stream to be true", "stream_options")
        return body

    @property
    def extras(self) -> dict[str, Any]:
        return {k: v for k, v in (self.model_extra or {}).items() if v is not None}

    @property
    def stops(self) -> list[str]:
        return _strings(self.stop, self.stopping_strings)

    @property
    def phrases(self) -> list[str]:
        return _strings(self.avoid, self.banned_strings, self.banned_tokens)

    @property
    def budget(self) -> tuple[str, int] | None:
        """The thinking budget, and the name that it came by."""
        names = (name for name in type(self).model_fields if re.search("budget(_tokens)?$", name))
        given = [(name, value) for name in names if (value := getattr(self, name)) is not None]
        limited = [(name, value) for name, value in given if value >= 0]
        if len({value for _, value in limited}) > 1:
            raise ApiError(f"{' and '.join(dict(limited))} differ: send only one", limited[0][0])
        return next(iter(limited or given), None)


def _strings(*fields: str | list[str] | None) -> list[str]:
    """Front ends send an empty string for an empty box."""
    lists = ([one] if isinstance(one, str) else one or [] for one in fields)
    return [string for strings in lists for string in strings if string]


class ChatBody(Body):
    messages: Annotated[_List[_Message], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    tools: _List[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def options(self) -> ChatOptions:
        names = ("add_generation_prompt", "continue_final_message", "enable_thinking")
        stated = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        variables = stated | (self.chat_template_kwargs or {})
        is_parallel = self.parallel_tool_calls is not False
        return ChatOptions(
            self.reasoning_effort, self.tools, self.tool_choice, is_parallel, variables
        )

    def plain_messages(self) -> list[dict[str, Any]]:
        return [message.plain(f"messages[{index}]") for index, message in enumerate(self.messages)]

    @property
    def top(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None


class CompletionBody(Body):
    prompt: str | _List[str] | _List[int] | _List[_List[int]] | None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool | None = None

    def prompts(self) -> list[str | list[int]]:
        given: Any = "" if self.prompt is None else self.prompt
        if given == []:
            raise ApiError("prompt is an empty list", "prompt")
        return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)

    @property
    def top(self) -> int | None:
        return self.logprobs


def _first_mistake(error: ValidationError) -> ApiError:
    mistakes = error.errors(include_input=False, include_url=False)
    field = mistakes[0]["loc"][:1]
    # Of a field's several forms, the one that got furthest is the one that was meant.
    mistake = max(
        (one for one in mistakes if one["loc"][:1] == field),
        key=lambda one: (len(one["loc"]), [step for step in one["loc"] if isinstance(step, int)]),
    )
    steps = [s for s in mistake["loc"] if isinstance(s, int) or (s.isidentifier() and s != "str")]
    param = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).lstrip(".")
    message = "Input should be an object" if mistake["type"] == "model_type" else mistake["msg"]
    return ApiError(f"{param or 'the request'}: {message}", param or None)
