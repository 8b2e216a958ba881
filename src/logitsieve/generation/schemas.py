"""Finding the JSON schema in what a user gave, and refusing what only looks like one."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from logitsieve.stages.parameters import brief

WRAPPER_FIELDS = frozenset({"name", "description", "strict"})
"""What OpenAI's wrapper has beside its `schema`."""

_HOLD_SCHEMAS = frozenset(
    """additionalItems additionalProperties allOf anyOf contains else if items not oneOf prefixItems
    propertyNames then unevaluatedItems unevaluatedProperties""".split()
)
_HOLD_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas"})
CONSTRAINTS = _HOLD_SCHEMAS.union(
    _HOLD_NAMED_SCHEMAS,
    """$dynamicRef $recursiveRef $ref const dependencies dependentRequired enum exclusiveMaximum
    exclusiveMinimum format maxContains maximum maxItems maxLength maxProperties minContains minimum
    minItems minLength minProperties multipleOf pattern required type uniqueItems""".split(),
)
# The last two are OpenAPI's.
_ANNOTATIONS = frozenset(
    """$anchor $comment $defs $dynamicAnchor $id $recursiveAnchor $schema $vocabulary
    contentEncoding contentMediaType contentSchema default definitions deprecated description
    examples id readOnly title writeOnly example nullable""".split()
)
_TYPES = ("array", "boolean", "integer", "number", "object", "string")


def checked_schema(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema without its wrappers. It must be plain JSON, with no cycles."""
    schema = _unwrapped(given)
    pending, seen = [("#", schema)], set()
    while pending:
        path, part = pending.pop()
        if isinstance(part, Mapping) and id(part) not in seen:
            seen.add(id(part))
            _check_keywords(part, "it" if part is schema else f"the part at {path[-200:]!r}")
            pending += _subschemas(part, path, schema)
    return schema


def _unwrapped(given: Mapping[str, Any]) -> Mapping[str, Any]:
    is_format = given.get("type") in ("json_schema", "json_object")
    for key in ("json_schema", "schema"):
        others = given.keys() - {key, *WRAPPER_FIELDS}
        is_wrapper = (is_format or not others) and not isinstance(given.get("name"), Mapping)
        if is_wrapper and isinstance(given.get(key), Mapping):
            return _unwrapped(given[key])
    return given


def _check_keywords(schema: Mapping[str, Any], subject: str) -> None:
    """JSON Schema ignores unknown keys, so a schema with nothing else would allow any JSON."""
    if schema.keys() & CONSTRAINTS and schema.get("type") != "function":
        return
    for key in ("function", "parameters", "input_schema", "inputSchema"):
        if isinstance(schema.get(key), Mapping) and (key == "function" or "name" in schema):
            raise ValueError(f"{subject} defines a tool: give only the schema of its parameters")
    # In {"title": "string"}, the title is meant as a property.
    notes = {key for key in schema.keys() & _ANNOTATIONS if schema[key] not in _TYPES}
    for key in schema:
        if key not in notes and key != "type" and not (notes and key.startswith("x-")):
            raise ValueError(
                f"{subject} would allow any JSON, since {brief(key)} is not a keyword that limits "
                'a value. Properties go in {"type": "object", "properties": {"city": {"type": '
                '"string"}}}'
            )


def _subschemas(schema: Mapping[str, Any], path: str, root: Any) -> Iterator[tuple[str, Any]]:
    for key, value in schema.items():
        if key in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            yield from ((f"{path[-200:]}/{key}/{name}", one) for name, one in value.items())
        elif key in _HOLD_SCHEMAS and isinstance(value, list):
            yield from ((f"{path[-200:]}/{key}/{index}", one) for index, one in enumerate(value))
        elif key in _HOLD_SCHEMAS:
            yield f"{path[-200:]}/{key}", value
        elif key == "$ref" and isinstance(value, str) and value.startswith("#/"):
            yield value, referred_to(value, root)


def referred_to(reference: str, root: Any) -> Any:
    target = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, Mapping) else None
    return target
