"""A grammar for a whole reply: any reasoning, and then the JSON or the tool calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

from logitsieve.generation.grammar import LAYOUT, plain_schema, schema_rules
from logitsieve.generation.messages import Tool
from logitsieve.generation.model import LoadedModel, ReplyStart
from logitsieve.generation.response_formats import (
    ANSWER,
    HARMONY,
    REASONING,
    ResponseFormat,
    fixed_text,
)
from logitsieve.generation.schemas import CONSTRAINTS
from logitsieve.generation.tool_schemas import (
    Schema,
    choices,
    fixed_values,
    is_free_text,
    parameters_of,
    properties_of,
)
from logitsieve.support.limits import MAX_SCHEMA_BYTES

_SPACE = r"/[ \n]{1,4}/?"
# Each family has its own habit, and a call must not be pushed out of it.
_CALL_LAYOUT = LAYOUT | {"item_separator": ", ?", "key_separator": ": ?"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_GEMMA_QUOTE = '<|"|>'


def reply_rules(model: LoadedModel, start: ReplyStart | None, schema: Any) -> str | None:
    """In llguidance's own form. `start` is None where the prompt is a string."""
    required = start.tool_use.required if start else ()
    if schema is None and not required:
        return None
    if start and start.is_continued:
        what = "a tool call" if required else "a schema"
        raise ValueError(f"{what} cannot be required of a message that is continued")
    if not (start and (form := model.chat_template.format)):
        return schema_rules(schema)
    return _Writer(model, form).rules(start, None if schema is None else plain_schema(schema))


class _Writer:
    """Writes the rules in llguidance's variant of Lark."""

    def __init__(self, model: LoadedModel, form: ResponseFormat) -> None:
        self._format, self._lines, self._size = form, list[str](), 0
        markers = form.markers_among(model.chat_template.markers)
        self._ids = {one: token for token, one in markers.items()}
        self._tokens = re.compile(f"({'|'.join(map(re.escape, self._ids)) or '(?!)'})")
        self._ends = model.end_tokens_for(is_chat=True)

    def rules(self, start: ReplyStart, schema: Schema | None) -> str:
        use, bodies = start.tool_use, []
        if schema is not None and not use.required:
            bodies.append(f"{self._answer_header()} {_json(schema, LAYOUT)}")
        if use.tools:
            if self._format.syntax is None:
                raise ValueError("this model's tool calls cannot be held to a grammar")
            # Beside a schema for the answer, a call may have any arguments.
            calls = [self._call(tool, bool(use.required)) for tool in use.required or use.tools]
            call = self._rule(" | ".join(calls))
            repeats = use.is_parallel and self._format.syntax != "harmony"
            # Some models end a call with a line break, which must not commit them to another.
            bodies.append(call + f" ({_SPACE} {call})* {_SPACE}" * repeats)
        main = f"start: {self._reasoning(start.prefix)} {self._rule(' | '.join(bodies))}"
        return json.dumps({"grammars": [{"lark_grammar": "\n".join([main, *self._lines])}]})

    def _rule(self, body: str, options: str = "") -> str:
        if (size := self._size + len(body)) > 4 * MAX_SCHEMA_BYTES:
            raise ValueError(f"the grammar is over the limit of {4 * MAX_SCHEMA_BYTES:,} bytes")
        name, self._size = f"r{len(self._lines)}", size
        self._lines.append(f"{name}{options}: {body}")
        return name

    def _text(self, text: str) -> str:
        """Fixed text, with its markers as their tokens."""
        parts = filter(None, self._tokens.split(text))
        return " ".join(
            f"<[{self._ids[one]}]>" if one in self._ids else _quoted(one) for one in parts
        )

    def _text_until(self, end: str) -> str:
        if end in self._ids:
            return f"/(?s:.*)/ {self._text(end)}"
        return self._rule("/(?s:.*)/", f"[suffix={_quoted(end)}]")

    def _reasoning(self, prefix: str) -> str:
        form = self._format
        if REASONING not in form.fields:
            return ""
        if (state := form.reasoning_in(prefix)) == "closed":
            return _SPACE
        if form.markers is None:
            raise ValueError("this model's reasoning has no fixed markers for a grammar to follow")
        start, end = form.markers
        # Any bytes will do, since a budget can end it inside a character.
        if end in self._ids:
            others = ",".join(map(str, sorted({self._ids[end], *self._ends})))
            rest = f"<[^{others}]>* {self._text(end)}"
        else:
            rest = self._rule(
                '%lark {\n%llguidance {"allow_invalid_utf8": true}\nstart: text\n'
                f"text[suffix={_quoted(end)}]: /(?s:.*)/\n}}"
            )
        rest += " " + (self._text("<|start|>assistant") if form.markers == HARMONY else _SPACE)
        return rest if state == "open" else f"({self._text(start)} {rest})?"

    def _answer_header(self) -> str:
        if self._format.markers == HARMONY:
            return f"{self._text('<|channel|>final')} {self._content_type()}"
        field = self._format.fields.get(ANSWER, {})
        if not field.keys() & {"open", "open_pattern"}:
            return ""
        if (header := fixed_text(field, "open")) is None:
            raise ValueError("this model's answer has no fixed marker for a grammar to follow")
        return self._text(header)

    def _content_type(self) -> str:
        kinds = " | ".join(map(self._text, (" json", " <|constrain|>json")))
        return f"({kinds})? {self._text('<|message|>')}"

    def _call(self, tool: Tool, is_strict: bool) -> str:
        name, syntax, text = tool["function"]["name"], self._format.syntax, self._text
        schema = parameters_of(tool) if is_strict else {"type": "object"}
        if syntax == "json":
            head = text(f'<tool_call>\n{{"name": "{name}", "arguments": ')
            return self._rule(f"{head} {_json(schema)} " + text("}\n</tool_call>"))
        if syntax == "harmony":
            to, channel = text(f" to=functions.{name}"), text("<|channel|>commentary")
            return self._rule(
                f"({to} {channel} | {channel} {to}) {self._content_type()} {_json(schema)}"
            )
        head, end = {
            "xml": (f"<tool_call>\n<function={name}>\n", "</function>\n</tool_call>"),
            "gemma": (f"<|tool_call>call:{name}{{", "}<tool_call|>"),
        }[str(syntax)]
        return self._rule(f"{text(head)} {self._arguments(schema, name)} {text(end)}")

    def _arguments(self, root: Schema, tool: str) -> str:
        top, properties = properties_of(root)
        for keyword in sorted(top.keys() & CONSTRAINTS - _OBJECT_KEYWORDS):
            raise ValueError(f"this model's calls of {tool!r} cannot be held to {keyword!r}")
        required, others = top.get("required") or [], top.get("additionalProperties", True)
        if not (isinstance(required, list) and all(isinstance(name, str) for name in required)):
            raise ValueError(f'the "required" of {tool!r} must be a list of names')
        is_gemma = self._format.syntax == "gemma"
        comma = '","' * is_gemma
        if not properties and not required:
            if others is False or "properties" in top:
                return ""
            argument = self._argument(r"/\w{1,64}/", others, root)
            return f"({argument} ({comma} {argument})*)?"
        named = dict.fromkeys(required, others) | dict(properties)
        names = sorted(named) if is_gemma else [*properties, *(named.keys() - properties.keys())]
        first = later = '""'  # The rest of the arguments, without and with one before them.
        for name in (name for name in reversed(names) if named[name] is not False):
            key = _quoted(name)
            if is_gemma and not re.fullmatch(r"\w+", name):
                key = f"{self._text(_GEMMA_QUOTE)} {key} {self._text(_GEMMA_QUOTE)}"
            argument, is_needed = self._argument(key, named[name], root), name in required
            first = self._rule(f"{argument} {later}" + f" | {first}" * (not is_needed))
            later = self._rule(f"({comma} {argument}){'' if is_needed else '?'} {later}")
        return first

    def _argument(self, key: str, schema: Any, root: Schema) -> str:
        options = choices(schema, root)
        if self._format.syntax == "gemma":
            return self._rule(f'{key} ":" {self._gemma_value(options, root)}')
        if any(map(is_free_text, options)):
            value = f'{self._text_until("</parameter>")} "\\n"'
        else:
            values = " | ".join(self._xml_value(one, root) for one in options)
            value = f'({values}) "\\n</parameter>\\n"'
        return self._rule(f'"<parameter=" {key} ">\\n" {value}')

    def _xml_value(self, schema: Schema, root: Schema) -> str:
        if schema.keys() & CONSTRAINTS == {"type"} and schema["type"] == "boolean":
            return "/[Tt]rue|[Ff]alse/"  # Some templates write Python's.
        if values := fixed_values(schema):
            return " | ".join(_quoted(v if isinstance(v, str) else json.dumps(v)) for v in values)
        return _json(_within(schema, root))

    def _gemma_value(self, options: list[Schema], root: Schema, depth: int = 0) -> str:
        """Its own way of writing strings and lists of them. Its parser also takes JSON."""
        quote, values = self._text(_GEMMA_QUOTE), []
        for schema in options:
            fixed = fixed_values(schema) or []
            is_list = schema.get("type") == "array" and schema.keys() & CONSTRAINTS <= {
                "type",
                "items",
            }
            if is_free_text(schema):
                values.append(f"{quote} {self._text_until(_GEMMA_QUOTE)}")
            values += [f"{quote} {_quoted(one)} {quote}" for one in fixed if isinstance(one, str)]
            if is_list and depth < 2:
                item = self._gemma_value(choices(schema.get("items"), root), root, depth + 1)
                values.append(f'"[" ({item} ("," {item})*)? "]"')
            else:
                values.append(_json(_within(schema, root)))
        return self._rule(" | ".join(values))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Schema, layout: Mapping[str, Any] = _CALL_LAYOUT) -> str:
    return f"%json {json.dumps({'x-guidance': layout, **schema})}"


def _within(schema: Schema, root: Schema) -> Schema:
    """A part of a schema, with what its references point to."""
    if '"$ref": "#' not in json.dumps(schema):
        return schema
    whole = json.dumps({**schema, "$defs": {"root": root}})
    return dict(json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root')))
