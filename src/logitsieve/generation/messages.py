"""A chat's messages and tools, checked, and in the form that chat templates take."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from logitsieve.stages.parameters import brief

Message = dict[str, Any]
Tool = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Clients, chat templates and response templates each use one of these."""
MAX_TOOLS = 512
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


class OptionError(ValueError):
    """An argument that this model cannot honour."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class ChatOptions:
    """What a caller asks of a chat, besides its messages. The values are not checked yet."""

    thinking: Any = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    template_options: Any = field(default=None, hash=False)


class ToolUse(NamedTuple):
    """The tools that a reply may call."""

    tools: tuple[Tool, ...] = ()
    """Those that the model is told of."""
    required: tuple[Tool, ...] = ()
    """If there are any, the reply must call one of them."""
    is_parallel: bool = True


def read_tools(options: ChatOptions) -> ToolUse:
    try:
        tools = _by_name(options.tools or ())
    except ValueError as error:
        raise OptionError("tools", str(error)) from None
    offered, choice = tuple(tools.values()), options.tool_choice
    if choice in (None, "auto", "none"):
        return ToolUse(offered * (choice != "none"), (), options.parallel_tool_calls)
    if choice == "required":
        if not offered:
            raise OptionError("tool_choice", 'tool_choice is "required", but there are no tools')
        return ToolUse(offered, offered, options.parallel_tool_calls)
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise OptionError(
            "tool_choice",
            'tool_choice must be "auto", "none", "required" or {"type": "function", "function": '
            f'{{"name": ...}}}}, not {brief(choice)}',
        )
    if name not in tools:
        raise OptionError(
            "tool_choice", f"tool_choice names {brief(name)}, which is not among the tools"
        )
    return ToolUse(offered, (tools[name],), False)


def _by_name(given: Any) -> dict[str, Tool]:
    if not isinstance(given, list | tuple):
        raise TypeError(f"tools must be a list, not {brief(given)}")
    if len(given) > MAX_TOOLS:
        raise ValueError(f"there are {len(given):,} tools, and the limit is {MAX_TOOLS}")
    tools: dict[str, Tool] = {}
    for index, tool in enumerate(map(_read_tool, given, range(len(given)))):
        if tools.setdefault(name := tool["function"]["name"], tool) is not tool:
            raise ValueError(f"tool {index} has the same name as an earlier one, {name!r}")
    return tools


def _read_tool(given: Any, index: int) -> Tool:
    is_function = isinstance(given, Mapping) and given.get("type", "function") == "function"
    function = given.get("function") if is_function else None
    if not isinstance(function, Mapping):
        raise ValueError(
            f'tool {index} must be like {{"type": "function", "function": {{"name": ..., '
            f'"parameters": ...}}}}, not {brief(given)}'
        )
    _check_name(function.get("name"), f"tool {index}")
    for key, kind, words in (("description", str, "text"), ("parameters", Mapping, "a schema")):
        if not isinstance(function.get(key), kind | None):
            raise ValueError(f"the {key} of tool {index} must be {words}")
    stated = {key: value for key, value in function.items() if value is not None}
    return dict(_plain({"type": "function", "function": stated}, f"tool {index}"))


def _check_name(name: Any, owner: str) -> None:
    if not (isinstance(name, str) and _TOOL_NAME.fullmatch(name)):
        raise ValueError(
            f"the name of {owner} must have 1 to 128 letters, digits or the signs _ - . : /, "
            f"not {brief(name)}"
        )


def _plain(value: Any, name: str) -> Any:
    try:
        return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be written as JSON: {error}") from None


def read_messages(messages: Any, name: str) -> list[Message]:
    if not isinstance(messages, list | tuple):
        raise TypeError(f"the {name} must be a string or a list of messages, not {brief(messages)}")
    if not messages:
        raise ValueError(f"the {name} has no messages")
    read, called = [], dict[str, str]()
    for index, given in enumerate(messages):
        where = f"message {index} of the {name}"
        items = given.items() if isinstance(given, Mapping) else ()
        # Templates ask whether a key is there, so an empty one must not be.
        message = {key: value for key, value in items if value is not None and value != []}
        if message.get("role") == "assistant":
            _read_reply(message, where, called)
        if not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise TypeError(
                f'{where} must be a dict whose "role" and "content" are strings, not {brief(given)}'
            )
        if message["role"] == "tool" and (tool := called.get(str(message.get("tool_call_id")))):
            message.setdefault("name", tool)
        read.append(message)
    return read


def _read_reply(message: Message, where: str, called: dict[str, str]) -> None:
    """`called` gains the tool's name for each call's id."""
    for reasoning in [*filter(None, (message.pop(key, None) for key in REASONING_KEYS))][:1]:
        if not isinstance(reasoning, str):
            raise TypeError(f"the reasoning in {where} must be a string, not {brief(reasoning)}")
        message |= dict.fromkeys(REASONING_KEYS, reasoning) | {
            "content": message.get("content", "")
        }
    if "tool_calls" in message:
        if not isinstance(calls := message["tool_calls"], list | tuple):
            raise TypeError(f"the tool_calls of {where} must be a list, not {brief(calls)}")
        message.setdefault("content", "")
        message["tool_calls"] = [_read_call(call, f"a tool call in {where}") for call in calls]
        called |= {str(call.get("id")): call["function"]["name"] for call in message["tool_calls"]}


def _read_call(call: Any, where: str) -> dict[str, Any]:
    if not (isinstance(call, Mapping) and isinstance(function := call.get("function"), Mapping)):
        raise ValueError(f'{where} must have a "function", with a "name" and "arguments"')
    _check_name(function.get("name"), where)
    if (arguments := call_arguments(function)) is None:
        raise ValueError(
            f"the arguments of {where} must be a JSON object, not {brief(function['arguments'])}"
        )
    own = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return ({"id": str(call["id"])} if call.get("id") else {}) | own


def call_arguments(function: Mapping[str, Any]) -> dict[str, Any] | None:
    """As a dict, though OpenAI's API and some models give JSON text. None if they are not one."""
    given = function.get("arguments")
    try:
        found = json.loads(given.strip() or "{}") if isinstance(given, str) else given
        arguments = _plain({} if given is None else found, "")
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None
