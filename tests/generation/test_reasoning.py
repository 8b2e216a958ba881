"""Replies of models that think, with the real chat templates."""

import json

import actors
import pytest
import tiny_models
from actors import THOUGHTS, thought
from hypothesis import given, settings
from hypothesis import strategies as st

import logitsieve as ls
from logitsieve.generation.messages import ChatOptions

HI = [{"role": "user", "content": "Hi"}]
families = pytest.mark.parametrize("family", THOUGHTS)


def reply_of(model, messages=HI, **options):
    return ls.generate(model, messages, options.pop("chain", "Greedy()"), 0, **options)


def prompt_of(model, messages=HI, **options):
    return model.tokenizer.decode(model.encode_chat(messages, ChatOptions(**options))[0])


@families
def test_the_reasoning_is_split_from_the_answer(actor, family):
    model = actor(family, script := thought(family, "User greets.\n\nBe kind, né?", "Hello! 1 < 2"))
    reply = reply_of(model, top=0)
    parts = list(reply.parts())
    assert (reply.reasoning, reply.text) == ("User greets.\n\nBe kind, né?", "Hello! 1 < 2")
    for name, whole in (("reasoning", reply.reasoning), ("text", reply.text)):
        pieces = [piece for part, piece in parts if part == name]
        assert "".join(pieces) == whole
        assert len(pieces) > 5
    assert "".join(reply_of(model)) == reply.text
    assert reply.tokens == model.texts.encode(script) == [one.token for one in reply.logprobs]
    assert (reply.finish_reason, reply.tool_calls) == ("stop", [])


@families
def test_a_reply_cut_off_before_its_answer_has_none(actor, family):
    model = actor(family, thought(family, "Hm, é", "Yes"))
    for count in range(len(model.texts.encode(thought(family, "Hm, é"))) + 1):
        reply = reply_of(model, max_tokens=count)
        assert (reply.text, reply.finish_reason) == ("", "length"), count
        assert "Hm, é".startswith(reply.reasoning.removesuffix("<").removesuffix("</"))


@families
def test_stop_avoid_and_schema_act_on_the_answer(actor, family):
    reasoning = "A dark night.\n\nVery dark."
    model = actor(
        family, *(thought(family, reasoning, f"A {w} sea.\n\nEnd") for w in ("dark", "calm"))
    )
    reply = reply_of(model, stop="\n\n", avoid="dark")
    assert (reply.reasoning, reply.text, reply.finish_reason) == (reasoning, "A calm sea.", "stop")
    at_once = reply_of(model, stop="A")
    assert (at_once.reasoning, at_once.text) == (reasoning, "")
    shaped = reply_of(model, schema={"enum": ["x"]})
    assert (shaped.reasoning, shaped.text, shaped.finish_reason) == (reasoning, '"x"', "stop")


def test_a_schema_binds_at_once_where_the_model_does_not_think(actor):
    model = actor("qwen3", "[1]")
    for thinking in (None, False):
        assert reply_of(model, schema={"type": "array"}, thinking=thinking).text == "[1]"
    marker = reply_of(actor("qwen3", ""), schema={"const": "<think>a</think>"}, thinking=False)
    assert (json.loads(marker.text), marker.reasoning) == ("<think>a</think>", "")


@families
@pytest.mark.parametrize("schema", [None, {"type": "integer"}])
def test_a_budget_ends_the_reasoning(actor, family, schema):
    end = THOUGHTS[family][1].lstrip()
    model = actor(family, thought(family, "aébcdefgh", "7"), f"{end}7")
    free = reply_of(model).tokens
    for budget in range(6):
        reply = reply_of(model, thinking_budget=budget, schema=schema)
        assert (reply.text, reply.finish_reason) == ("7", "stop")
        assert "aébc".startswith(reply.reasoning)
        assert reply.tokens[:budget] == free[:budget]
    *before, between = reply.chain
    assert (before, between.budget, between.inside) == ([ls.Greedy()], 5, ls.Chain())


def test_nothing_stray_follows_a_forced_close(actor):
    encode = actor("qwen3").texts.encode
    rest = [*encode("</think>"), encode("é")[1], *encode("\n\nSo</think> yes")]
    reply = reply_of(actor("qwen3", "<think>aé", rest), thinking_budget=2)
    assert (reply.reasoning, reply.text) == ("a", "So yes")
    again = actor("qwen3", "<think>abc", "</think><think>more", "<think></think>Yes")
    assert reply_of(again, thinking_budget=1).text == "Yes"


def test_a_thinking_chain_runs_inside_alone(actor):
    model = actor("qwen3", "<think>a</think>a", "<think>b</think>a", "<think>b</think>c")
    reply = reply_of(model, thinking_chain='Ban(["a"]) | Greedy()')
    assert (reply.reasoning, reply.text) == ("b", "a")
    assert reply_of(model, chain=reply.chain).tokens == reply.tokens
    with pytest.raises(ValueError, match="has one already"):
        reply_of(model, chain=reply.chain, thinking_budget=3)
    with pytest.raises(ValueError, match="none that are known"):
        reply_of(actor("smollm2", ""), thinking_budget=3)


@pytest.mark.parametrize("family", ["qwen3", "gemma4_v5"])
def test_a_marker_in_the_conversation_opens_nothing(actor, family):
    model, marker = actor(family, "Sure"), THOUGHTS[family][0]
    for role in ("system", "user", "assistant"):
        messages = [{"role": role, "content": f"What is {marker}"}, *HI]
        reply = reply_of(model, messages, thinking_budget=0)
        assert (reply.reasoning, reply.text, len(reply.tokens)) == ("", "Sure", 4)
    typed = model.encode([{"role": "user", "content": marker}])
    assert model.texts.encode(marker)[0] not in typed


def test_a_marker_of_plain_tokens_that_a_user_typed_opens_nothing(tmp_path):
    model = actors.acting(actors.load(tmp_path, "qwen3", added=[]), "Sure")
    reply = reply_of(model, [{"role": "user", "content": "<think>"}], thinking_budget=0)
    assert (reply.text, len(reply.tokens)) == ("Sure", 4)


def test_a_marker_that_the_model_spells_out_is_text(actor):
    encode = actor("qwen3").texts.encode
    spelled = [token for letter in "Use <think> and </think>." for token in encode(letter)]
    reply = reply_of(actor("qwen3", spelled))
    assert (reply.reasoning, reply.text) == ("", "Use <think> and </think>.")


def test_thinking_reaches_the_template(actor):
    assert prompt_of(actor("qwen3"), thinking=False).endswith("<think>\n\n</think>\n\n")
    assert prompt_of(actor("qwen3"), template_options={"enable_thinking": False}).endswith("\n\n")
    assert "<|think|>" in prompt_of(actor("gemma4_v5"), thinking=True)
    assert "Reasoning: low" in prompt_of(actor("gptoss"), thinking="low")
    assert prompt_of(actor("smollm2"), thinking=False) == prompt_of(actor("smollm2"))
    assert reply_of(actor("qwen3_5_think", "Yes"), thinking=False).text == "Yes"


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("qwen3", {"thinking": "low"}, "takes no effort"),
        ("qwen3", {"thinking": "lots"}, "must be true, false"),
        ("gptoss", {"thinking": False}, "cannot turn thinking off"),
        ("deepseek_r1_distill", {"thinking": False}, "budget of 0"),
        ("smollm2", {"thinking": True}, "cannot turn thinking on"),
        ("qwen3", {"template_options": {"enable_thinkin": False}}, "no option"),
        ("qwen3", {"template_options": {"chat_template": "{{ 1 }}"}}, "cannot be set"),
        ("qwen3", {"template_options": {"enable_thinking": "false"}}, "true or false"),
        ("qwen3", {"thinking": True, "template_options": {"enable_thinking": False}}, "disagrees"),
        ("qwen3", {"messages": "Hi", "thinking": False}, "plain text"),
    ],
)
def test_what_a_template_cannot_do_is_refused(actor, family, options, words):
    with pytest.raises(ValueError, match=words):
        reply_of(actor(family), **options)


@families
def test_a_past_turn_goes_back_without_its_markers(actor, family):
    model = actor(family, thought(family, "Greets.", "Hello"))
    messages = [*HI, reply_of(model).message, {"role": "user", "content": "More"}]
    plain = [*HI, {"role": "assistant", "content": "Hello"}, messages[-1]]
    assert prompt_of(model, messages) == model.tokenizer.apply_chat_template(
        plain, add_generation_prompt=True, tokenize=False
    )


@pytest.mark.parametrize("family", [*THOUGHTS, "smollm2"])
def test_a_last_message_of_the_assistants_is_continued(actor, family):
    model, messages = actor(family, " Nile"), [*HI, {"role": "assistant", "content": "It is the"}]
    assert prompt_of(model, messages).endswith("It is the")
    reply = reply_of(model, messages)
    assert (reply.text, reply.reasoning) == (" Nile", "")
    fresh = prompt_of(model, messages, template_options={"add_generation_prompt": True})
    assert fresh.endswith(prompt_of(model)[-9:])
    assert prompt_of(model, [*HI, {"role": "assistant", "content": ""}]) == prompt_of(model)


@families
def test_reasoning_can_be_continued(actor, family):
    model = actor(family, f" on{THOUGHTS[family][1]}Yes")
    reply = reply_of(model, [*HI, {"role": "assistant", "reasoning_content": "Go"}])
    assert (reply.reasoning, reply.text) == (" on", "Yes")


def test_a_string_is_not_split(actor):
    assert reply_of(actor("qwen3", "<think>a</think>b"), "Hi").text == "<think>a</think>b"


def test_an_unknown_format_shows_its_markers(actor):
    reply = reply_of(actor("mistral_medium_3_5", "[THINK]Hm[/THINK]Yes[INST]"))
    assert (reply.text, reply.reasoning) == ("[THINK]Hm[/THINK]Yes", "")


def test_a_tokenizers_own_response_template_is_used(tmp_path):
    folder = tiny_models.scripted(tmp_path, special=[*tiny_models.SPECIAL, "<a>", "<b>"])
    fields = {"thinking": {"open": "<a>", "close_pattern": r"<b>\s*"}, "content": {}}
    own = {"response_template": {"start_anchor": "<|im_start|>assistant\n", "fields": fields}}
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    model = actors.acting(ls.load_model(folder), "<a>Hm, so<b> 12", "<b> 12")
    for options, reasoning in (({}, "Hm, so"), ({"thinking_budget": 2}, "Hm")):
        for schema in (None, {"type": "integer"}):
            reply = reply_of(model, schema=schema, **options)
            assert (reply.reasoning, reply.text) == (reasoning, "12")


@pytest.mark.parametrize("family", ["qwen3_5_think", "gptoss", "deepseek_r1_distill"])
def test_system_messages_are_merged_or_refused_but_never_lost(actor, family):
    one, two = ({"role": "system", "content": text} for text in ("Be brief.", "Be kind."))
    assert "Be brief.\n\nBe kind." in prompt_of(actor(family), [one, two, *HI])
    with pytest.raises(ValueError, match=r"leaves out some 'system'|refuses"):
        prompt_of(actor(family), [one, *HI, two, *HI])


_WORDS = st.lists(st.sampled_from(["a", "b c", "é", " ", "\n", "<", " to", "no", "."]), max_size=8)


@settings(max_examples=40)
@given(st.sampled_from(list(THOUGHTS)), _WORDS, _WORDS, st.sampled_from([None, "lookup"]))
def test_any_text_is_split_and_backtracked_rightly(actor, family, reasoning, answer, draft):
    reasoning, answer = "".join(reasoning), "".join(answer)
    scripts = [thought(family, reasoning, f"{answer} {last} x") for last in ("very bad", "good")]
    reply = reply_of(actor(family, *scripts), avoid="very bad", draft=draft)
    assert (reply.reasoning, reply.text) == (reasoning.strip(), f"{answer} good x".lstrip())
