"""Tool calls, with the real chat templates."""

import json

import actors
import jsonschema
import pytest
from actors import CALLS, OSLO, WEATHER, thought

import logitsieve as ls
from logitsieve.generation.messages import ChatOptions

HI = [{"role": "user", "content": "Hi"}]
families = pytest.mark.parametrize("family", CALLS)


def reply_of(model, messages=HI, chain="Greedy()", seed=0, **options):
    return ls.generate(
        model, messages, chain, seed, **{"tools": [WEATHER], "max_tokens": 900} | options
    )


def functions(reply):
    return [call["function"] for call in reply.tool_calls]


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@families
@pytest.mark.parametrize("choice", [None, "required", {"function": {"name": "get_weather"}}])
def test_a_call_is_parsed_and_goes_back_to_the_template(actor, family, choice):
    model = actor(family, thought(family, "Ask about Oslo.", CALLS[family]))
    reply = reply_of(model, tool_choice=choice, stop=["Oslo", "\n"], avoid="Oslo")
    assert (reply.reasoning, reply.text, functions(reply)) == ("Ask about Oslo.", "", [OSLO])
    assert reply.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "Rain"}
    ids, _ = model.encode_chat([*HI, reply.message, result], ChatOptions(tools=[WEATHER]))
    after = model.tokenizer.decode(ids).rpartition("Hi")[2]
    assert all(word in after for word in ("Ask about Oslo.", "get_weather", "days", "Rain"))


def test_gpt_oss_may_name_the_tool_first_and_remark_before_it(actor):
    remark = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    call = ' to=functions.get_weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>'
    model = actor("gptoss", thought("gptoss", "Hm", remark + call))
    reply = reply_of(model)
    assert (reply.text, functions(reply)[0]["arguments"]) == ("One moment.", {"city": "Oslo"})
    assert model.encode([*HI, reply.message, {"role": "tool", "content": "Rain"}])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gemma4_v5"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls(actor, family, choice):
    model = actor(family, thought(family, "Two.", f"{CALLS[family]}\n{CALLS[family]}"))
    both = reply_of(model, tool_choice=choice)
    assert (functions(both), both.text) == ([OSLO] * 2, "")
    assert len({call["id"] for call in both.tool_calls}) == 2
    one = reply_of(model, tool_choice=choice, parallel_tool_calls=False)
    assert (functions(one), one.finish_reason) == ([OSLO], "tool_calls")


def test_a_line_break_after_a_required_call_forces_no_second_one(actor):
    model = actor("qwen3_5_think", f"</think>{CALLS['qwen3_5_think']}\n")
    reply = reply_of(model, tool_choice="required")
    assert (functions(reply), reply.text, reply.finish_reason) == ([OSLO], "", "tool_calls")


def test_text_before_a_call_is_the_answer(actor):
    model = actor("qwen2_5", f"Let me look.\n{CALLS['qwen3']}")
    reply = reply_of(model)
    assert (reply.text, functions(reply)) == ("Let me look.", [OSLO])
    stopped = reply_of(model, stop="look")
    assert (stopped.text, stopped.tool_calls, stopped.finish_reason) == ("Let me ", [], "stop")


@families
def test_a_call_that_is_cut_off_is_neither_a_call_nor_text(actor, family):
    model = actor(family, script := thought(family, "Hm", CALLS[family]))
    ends = (
        len(model.texts.encode(text)) for text in (thought(family, "Hm", "<|channel|>"), script)
    )
    for count in range(next(ends) - 9, next(ends), 3):
        reply = reply_of(model, max_tokens=count)
        assert (reply.text, reply.tool_calls, reply.finish_reason) == ("", [], "length"), count


@families
@pytest.mark.parametrize("change", [("get_weather", "other"), ("2", "2,,}\n</parameter>x")])
def test_a_malformed_call_comes_back_as_text(actor, family, change):
    call = CALLS[family].replace(*change)
    reply = reply_of(actor(family, thought(family, "Hm", call)))
    assert (reply.text, reply.tool_calls) == (call.removesuffix("<|call|>"), [])
    assert reply.finish_reason == "stop"


NESTED = {
    "type": "object",
    "properties": {
        "unit": {"$ref": "#/$defs/unit"},
        "place": {"$ref": "#/$defs/place"},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "is-far": {"type": "boolean"},
        "count": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 9}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
    },
    "required": ["unit", "place", "code", "is-far"],
    "additionalProperties": False,
    "$defs": {
        "unit": {"enum": ["C", "1"], "type": "string"},
        "place": {
            "type": "object",
            "properties": {"unit": {"$ref": "#/$defs/unit"}},
            "required": ["unit"],
            "additionalProperties": False,
        },
    },
}


@families
def test_a_required_call_follows_its_schema_whatever_the_model_wants(actor, family):
    model, tools = actor(family, ""), [WEATHER, tool("go-to", NESTED), tool("now", None)]
    for seed in range(6):
        name = "go-to" if seed else "now"
        options = {"tools": tools, "tool_choice": {"function": {"name": name}}}
        reply = reply_of(model, HI, "Temperature(1000)", seed, thinking_budget=2, **options)
        (call,) = functions(reply)
        assert (call["name"], reply.text, reply.finish_reason) == (name, "", "tool_calls")
        jsonschema.validate(call["arguments"], NESTED if seed else {"maxProperties": 0})


def test_values_written_as_text_get_the_types_of_the_schema(actor):
    given = {"unit": "1", "place": '{"unit": "C"}', "is-far": "True", "count": "4", "code": " 007"}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in given.items())
    script = f"</think><tool_call>\n<function=go>\n{body}</function>\n</tool_call>"
    (call,) = functions(reply_of(actor("qwen3_5_think", script), tools=[tool("go", NESTED)]))
    assert call["arguments"] == given | {"place": {"unit": "C"}, "is-far": True, "count": 4}


@families
def test_a_schema_binds_the_answer_and_leaves_a_call_alone(actor, family):
    schema = {"type": "integer"}
    called = reply_of(actor(family, thought(family, "Hm", CALLS[family])), schema=schema)
    assert functions(called) == [OSLO]
    assert reply_of(actor(family, thought(family, "Hm", "12")), schema=schema).text == "12"


@families
def test_markers_in_tools_arguments_and_results_stay_text(actor, family):
    model = actor(family)

    def markers_with(text):
        parameters = {"type": "object", "properties": {text: {"type": "string", "enum": [text]}}}
        described = {"function": {"name": "f", "description": text, "parameters": parameters}}
        call = {"function": {"name": "f", "arguments": json.dumps({text: text, "b": [text]})}}
        reply = {"role": "assistant", "reasoning": text, "tool_calls": [call]}
        messages = [{"role": "user", "content": text}, reply, {"role": "tool", "content": text}]
        ids, _ = model.encode_chat(messages, ChatOptions(tools=[described]))
        assert "ud800" not in model.tokenizer.decode(ids)
        return [token for token in ids if token in model.tokenizer.added_tokens_decoder]

    spelled = " ".join(one.content for one in model.tokenizer.added_tokens_decoder.values())
    assert markers_with(spelled) == markers_with("plain")


@pytest.mark.parametrize("family", ["smollm2", "deepseek_r1_distill"])
def test_a_template_without_tools_answers_without_them(actor, family):
    model = actor(family, "</think>" * (family != "smollm2") + "No")
    assert reply_of(model).text == "No"
    with pytest.raises(ValueError, match="has no tools"):
        reply_of(model, tool_choice="required")
    called = {"role": "assistant", "tool_calls": [{"function": OSLO}]}
    with pytest.raises(ValueError, match="leaves out tool calls"):
        reply_of(model, [*HI, called, {"role": "tool", "content": "Rain"}])


@pytest.mark.parametrize("family", ["llama3_1", "glm4_7", "mistral_medium_3_5"])
def test_tools_are_refused_where_the_format_is_unknown(actor, family):
    with pytest.raises(ValueError, match="format for tool calls is not known"):
        reply_of(actor(family))
    assert reply_of(actor(family, ""), tool_choice="none").tool_calls == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [{"type": "custom"}]}, "tool 0 must be like"),
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tools": [tool("a b", {})]}, "letters, digits"),
        ({"tools": None, "tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"function": {"name": "x"}}}, "not among"),
        ({"tool_choice": "any"}, "must be"),
        ({"tools": [tool("f", {"oneOf": [{}]})], "tool_choice": "required"}, "held to 'oneOf'"),
        ({"messages": [*HI, {"role": "assistant", "tool_calls": [{"function": OSLO}]}]}, "result"),
    ],
)
def test_bad_tools_are_refused(actor, options, words):
    with pytest.raises(ValueError, match=words):
        reply_of(actor("qwen3_5_think"), **options)


def test_every_real_template_gets_a_format_that_reads_what_it_writes(actor):
    from logitsieve.generation.chat_template import ChatTemplate

    model, found = actor("qwen3"), {}
    for path in sorted(actors.TEMPLATES.glob("*.jinja")):
        source = path.read_text()

        def render(messages, variables, source=source):
            apply = model.tokenizer.apply_chat_template
            return apply(messages, chat_template=source, tokenize=False, bos_token="", **variables)

        if (
            path.stem.startswith(("qwen", "gemma4", "gptoss", "nemotron"))
            and "train" not in path.stem
        ):
            template = ChatTemplate(render, source, model.texts, {}, {}, None)
            if template.writes_tools:
                found[path.stem] = template.format and template.format.syntax
    assert len(found) > 30
    assert [name for name, syntax in found.items() if not syntax] == []
