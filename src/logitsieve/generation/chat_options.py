"""From what a caller asks of a chat to the template's variables, or to a refusal."""

import re
from collections.abc import Mapping
from typing import Any

from logitsieve.generation.chat_template import ChatTemplate, Variables
from logitsieve.generation.messages import ChatOptions, OptionError, ToolUse, read_tools
from logitsieve.generation.response_formats import CALLS, REASONING
from logitsieve.stages.parameters import brief

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = ("enable_thinking", "thinking")
_CONTROLS = ("add_generation_prompt", "continue_final_message")
# What the engines' rendering functions take for themselves. A client must not bring a template.
_RESERVED = re.compile(
    r"self|messages|conversations?|tools|tool_choice|functions?(_call)?|chat_template|tokenize\w*"
    r"|padding|truncation|max_length|return_\w+|\w+_tokens?|raise_exception|strftime_now"
)


def usable_tools(template: ChatTemplate, options: ChatOptions) -> ToolUse:
    use = read_tools(options)
    if use.tools and not template.writes_tools:
        if use.required:
            message = "tool_choice asks for a call, but this model's chat template has no tools"
            raise OptionError("tool_choice", message)
        return ToolUse()
    if use.tools and not (template.format and CALLS in template.format.fields):
        raise OptionError(
            "tools",
            "this model's format for tool calls is not known, so it cannot be given tools: leave "
            'them out, or set tool_choice to "none"',
        )
    return use


def unread_options(template: ChatTemplate, given: Mapping[str, Any]) -> list[str]:
    """The names that mean nothing to this template."""
    if not given:
        return []
    known = {*re.findall(r"\w+", template.source), *_CONTROLS, _SWITCHES[0]}
    return [name for name in given if name not in known and not _RESERVED.fullmatch(name)]


def template_variables(template: ChatTemplate, options: ChatOptions, use: ToolUse) -> Variables:
    given = {} if options.template_options is None else options.template_options
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise TypeError(f"template_options must be a dict of names, not {brief(given)}")
    variables = {name: value for name, value in given.items() if value is not None}
    for name in unread_options(template, variables):
        raise OptionError("template_options", f"this chat template has no option {brief(name)}")
    for name, value in variables.items():
        if _RESERVED.fullmatch(name):
            raise OptionError(
                "template_options", f"{brief(name)} cannot be set for a chat template"
            )
        if name in (*_CONTROLS, _SWITCHES[0]) and not isinstance(value, bool):
            raise OptionError(
                "template_options", f"{name} must be true or false, not {brief(value)}"
            )
    thinking = variables.get(_SWITCHES[0]) if options.thinking is None else options.thinking
    for name, value in _for_thinking(template, thinking).items():
        if variables.setdefault(name, value) != value:
            raise OptionError("thinking", f"the setting for thinking disagrees with {name}")
    return variables | ({"tools": list(use.tools)} if use.tools else {})


def _for_thinking(template: ChatTemplate, thinking: Any) -> Variables:
    if thinking is None:
        return {}
    if not isinstance(thinking, bool) and thinking not in ("none", *EFFORTS):
        choices = f"true, false or one of {', '.join(EFFORTS)}"
        raise OptionError("thinking", f"thinking must be {choices}, not {brief(thinking)}")

    def heeds(name: str, one: Any, other: Any) -> bool:
        return name in template.source and (
            template.probe(**{name: one}) != template.probe(**{name: other})
        )

    is_on = thinking not in (False, "none")
    variables: Variables = {name: is_on for name in _SWITCHES if heeds(name, True, False)}
    has_efforts = heeds("reasoning_effort", "low", "high")
    if thinking in EFFORTS:
        if not has_efforts:
            hint = ": turn thinking on or off, or give it a budget" * bool(variables)
            raise OptionError("thinking", f"this model's chat template takes no effort{hint}")
        return variables | {"reasoning_effort": thinking}
    if variables:
        return variables
    if has_efforts and re.search("['\"]none['\"]", template.source):  # As Mistral's are switched.
        return {"reasoning_effort": "high" if is_on else "none"}
    form = template.format
    thinks = (
        form and REASONING in form.fields and form.reasoning_in(template.usual_prefix) != "closed"
    )
    if is_on != bool(thinks):
        hint = "" if is_on else ": a thinking budget of 0 ends it at once"
        state = "on" if is_on else "off"
        raise OptionError(
            "thinking", f"this model's chat template cannot turn thinking {state}{hint}"
        )
    return {}
