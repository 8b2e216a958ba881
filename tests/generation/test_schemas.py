"""What counts as a schema, and schemas whose text spells a special token."""

import json
import re

import jsonschema
import openai
import pytest
import tiny_gguf
import tiny_models
from tokenizers import normalizers

import logitsieve as ls

YES = {"const": "yes"}
WRAPPER = {"name": "answer", "description": "An answer.", "strict": True, "schema": YES}
CITY = {"city": "string"}


def written(model, schema, seed=0):
    reply = ls.generate(model, "Hi", "", seed, 80, schema=schema)
    assert reply.finish_reason == "stop"
    return json.loads(reply.text)


@pytest.mark.parametrize(
    "given",
    [
        WRAPPER,
        {"schema": YES},
        {"type": "json_schema", "json_schema": WRAPPER},
        {"type": "json_schema", **WRAPPER},
        {"type": "json_object", "schema": YES},
        {**YES, "name": "answer", "x-order": 1, "schema": {"const": "no"}},
        {"$ref": "#/components/a~1b", "components": {"a/b": YES}},
    ],
)
def test_a_schema_is_found_in_its_wrapper(tiny, given):
    assert written(tiny, given) == "yes"


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"description": "Anything.", "x-order": 1},
        {"properties": {"city": {}, "schema": {"title": "Schema"}, "type": True}},
        {"enum": [CITY], "default": CITY, "examples": [CITY]},
        {"type": "array", "items": {"$ref": "#"}},
    ],
)
def test_a_valid_schema_is_let_be(tiny, schema):
    assert ls.generate(tiny, "Hi", "", 0, 2, schema=schema).text


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (CITY, "it would allow any JSON, since 'city'"),
        ({"title": "string", **CITY}, "any JSON"),
        ({"title": "string"}, "any JSON"),
        ({"$schema": "https://json-schema.org/draft/2020-12/schema", **CITY}, "'city'"),
        ({"name": {"type": "string"}, "schema": {"type": "string"}}, "'name'"),
        ({"name": "answer", "schema": CITY}, "'city'"),
        ({"name": "answer", "schema": json.dumps(YES)}, "any JSON"),
        ({"name": "f", "description": "A tool.", "parameters": YES}, "defines a tool"),
        ({"type": "function", "function": {"name": "f", "parameters": YES}}, "defines a tool"),
        ({"type": "object", "properties": {"home": CITY}}, "'#/properties/home'"),
        ({"type": "array", "items": {"anyOf": [YES, CITY]}}, "'#/items/anyOf/1'"),
        ({"$ref": "#/$defs/home", "$defs": {"home": CITY}}, "'#/$defs/home'"),
        ({"type": "object", "properties": CITY}, "the schema cannot be used"),
    ],
)
def test_what_would_allow_any_json_is_refused(tiny, schema, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        ls.generate(tiny, "Hi", "", schema=schema)


def test_the_server_finds_the_schema_too(serve_api):
    served = serve_api()
    for form in (
        {"type": "json_object", "schema": WRAPPER},
        {"type": "json_schema", "json_schema": YES},
        {"type": "json_schema", "json_schema": {"name": "answer"}, "schema": YES},
    ):
        assert served.chat(response_format=form).choices[0].message.content == '"yes"'
    for inner in (CITY, {"name": "answer", "schema": CITY}):
        with pytest.raises(openai.BadRequestError, match="any JSON"):
            served.chat(response_format={"type": "json_schema", "json_schema": inner})


@pytest.fixture(scope="module", params=["transformers", "gguf"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spelling")
    if request.param == "gguf":
        pytest.importorskip("llama_cpp")
        return ls.load_model(tiny_gguf.write(folder / "tiny.gguf", "gemma3"))
    model = ls.load_model(tiny_models.scripted(folder, added=["<think>", "[TOOL]"]), "cpu")
    model.tokenizer.backend_tokenizer.normalizer = normalizers.NFC()  # As Qwen's has.
    return model


@pytest.mark.parametrize(
    "text", ["a<|im_end|>b", "<|im_start|>", "<think>\u00e9", "[TOOL]", "<eos><unk>", "e\u0301"]
)
def test_a_schemas_text_is_generated_as_text(model, text):
    keyed = {"properties": {text: {"const": 1}}, "required": [text], "additionalProperties": False}
    pattern = {"type": "string", "pattern": f"^{re.escape(text)}[xy]$"}
    for schema in (
        {"const": text},
        {"enum": [text, f"z{text}"]},
        keyed | {"type": "object"},
        pattern,
    ):
        for seed in range(2):
            jsonschema.validate(written(model, schema, seed), schema)
