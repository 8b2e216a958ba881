"""The bodies of requests. Sampling fields and unknown ones are left in `model_extra`."""

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from logitsieve.generation.schemas import WRAPPER_FIELDS
from logitsieve.server import limits
from logitsieve.server.errors import ApiError, unsupported
from logitsieve.settings.readers.fields import CONSTRAINTS

_T = TypeVar("_T")
# By default pydantic builds an error for every bad item.
_List = Annotated[list[_T], Field(fail_fast=True)]
# Each of these takes a byte or two to send and hundreds to hold, so they are counted unparsed.
_TOO_MANY_NODES = re.compile(
    rb'(?:(?:[^"\[{:]++|"(?:[^"\\]++|\\.)*+")*+[\[{:]){%d}+' % (limits.MAX_JSON_NODES + 1)
)

# What asks for a reply that we cannot write, and the values with which it asks for nothing.
_LACKING: dict[str, list[Any]] = {
    **{name: [] for name in CONSTRAINTS},
    **{name: [] for name in "tools functions web_search_options moderation suffix".split()},
    **{name: [] for name in "audio images image_data".split()},
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "reasoning_budget_tokens": [-1],
    "best_of": [1],
}


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class _ContentPart(_Body):
    type: str
    text: str | None = None


class _Message(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | _List[_ContentPart] | None = None
    name: str | None = None

    def plain(self, param: str) -> dict[str, str]:
        if self.role in ("tool", "function"):
            raise unsupported(f"tools, so a message cannot have the role {self.role}", param)
        for name in ("tool_calls", "function_call", "audio", "images"):
            if (self.model_extra or {}).get(name):
                raise unsupported(name, f"{param}.{name}")
        if self.content is None:
            raise ApiError(f"{param} has no content", f"{param}.content")
        parts = self.content if isinstance(self.content, list) else []
        for index, part in enumerate(parts):
            if part.type != "text":
                kind = f"content of the type {part.type[:40]}"
                raise unsupported(kind, f"{param}.content[{index}]")
            if part.text is None:
                raise ApiError(f"{param}.content[{index}] has no text", f"{param}.content[{index}]")
        text = "".join(part.text or "" for part in parts)
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content if isinstance(self.content, str) else text,
            **({} if self.name is None else {"name": self.name}),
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
    max_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    stop: str | _List[str] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    response_format: _Format | None = None
    chain: str | None = None
    avoid: str | _List[str] | None = None
    negative_prompt: str | None = None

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
        limits.check_strings("stop", body.stop, limits.MAX_STOPS)
        limits.check_strings("avoid", body.avoid, limits.MAX_PHRASES)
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


class ChatBody(Body):
    messages: Annotated[_List[_Message], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    def plain_messages(self) -> list[dict[str, str]]:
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
        if self.echo and self.logprobs is not None:
            raise unsupported("echo together with logprobs", "echo")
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
