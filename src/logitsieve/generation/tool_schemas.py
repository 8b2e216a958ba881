"""The parameters of a tool, for formats that write them one by one and not as JSON."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from logitsieve.generation.messages import Tool
from logitsieve.generation.schemas import CONSTRAINTS, referred_to

Schema = Mapping[str, Any]

_JSON_TYPES = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object",
    type(None): "null",
}  # fmt: skip
_MOST_CHOICES = 256


def parameters_of(tool: Tool) -> Schema:
    given = tool["function"].get("parameters") or {"properties": {}, "additionalProperties": False}
    return {"type": "object", **given}


def properties_of(schema: Schema) -> tuple[Schema, Schema]:
    """The part of a schema that describes its object, and that part's properties."""
    (top, *others) = choices(schema, schema)
    top = schema if others else top
    properties = top.get("properties")
    return top, properties if isinstance(properties, Mapping) else {}


def choices(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of which a value must match one, with references and plain unions followed."""
    found, pending = list[Schema](), [schema]
    for _ in range(_MOST_CHOICES):
        if not pending:
            return found or [{}]
        one = pending.pop(0)
        one = one if isinstance(one, Mapping) else {}
        keywords = one.keys() & CONSTRAINTS
        if keywords - {"type"} == {"$ref"} and isinstance(one["$ref"], str):
            pending.append(referred_to(one["$ref"], root))
        elif keywords == {"anyOf"} and isinstance(one["anyOf"], list):
            pending += one["anyOf"]
        elif isinstance(one.get("type"), list):
            pending += [{**one, "type": name} for name in one["type"]]
        else:
            found.append(one)
    return [schema]


def fixed_values(schema: Schema) -> list[Any] | None:
    """All that it allows, if it only lists them."""
    keywords, kind = schema.keys() & CONSTRAINTS - {"type"}, schema.get("type")
    values = [schema["const"]] if keywords == {"const"} else schema.get("enum")
    if keywords not in ({"const"}, {"enum"}) or not isinstance(values, list):
        return None
    return values if all(kind in (None, _JSON_TYPES[type(one)]) for one in values) else None


def is_free_text(schema: Schema) -> bool:
    """Whether it allows every string."""
    return schema.keys() & CONSTRAINTS <= {"type"} and schema.get("type", "string") == "string"


def _types(schema: Schema) -> list[Any]:
    if isinstance(values := fixed_values(schema) or schema.get("enum"), list):
        return [_JSON_TYPES[type(one)] for one in values]
    return [schema["type"]] if "type" in schema else ["string", "number", "array", "object", "null"]


def for_parser(tool: Tool) -> Tool:
    """With a plain list of types for each parameter. transformers casts by no other keyword."""
    root = parameters_of(tool)
    properties = {
        name: {"type": [kind for one in choices(schema, root) for kind in _types(one)]}
        for name, schema in properties_of(root)[1].items()
    }
    return {"name": tool["function"]["name"], "parameters": {"properties": properties}}


def unquoted(arguments: dict[str, Any], tool: Tool) -> dict[str, Any]:
    """A grammar holds a string to a pattern or a length only as JSON, so it comes in quotes."""
    root, found = parameters_of(tool), dict(arguments)
    for name, schema in properties_of(root)[1].items():
        value, options = found.get(name), choices(schema, root)
        is_bare = any(is_free_text(one) or value in (fixed_values(one) or ()) for one in options)
        if isinstance(value, str) and not is_bare:
            with contextlib.suppress(ValueError):
                found[name] = json.loads(value)
    return found
