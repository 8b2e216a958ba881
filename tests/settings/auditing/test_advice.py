"""The advice gives argmax when it is followed to the letter, whatever the model then says."""

import json
import pickle

import pytest

import logitsieve as ls

CHAT = {"model": "m", "messages": []}
HOT = {"transformers_version": "5", "do_sample": True, "temperature": 1.5}
HOT |= {"repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 1}
HOT_AND_MORE = {"transformers_version": "5", "do_sample": True, "repetition_penalty": 1.3}
HOT_AND_MORE |= {"num_beams": 4, "bad_words_ids": [[1, 2]], "forced_bos_token_id": 3}
HOT_SERVER = "llama-server --mirostat 2 --samplers xtc --xtc-probability 1 --repeat-penalty 2"


def advice_for(settings):
    text = str(ls.audit(settings)).rpartition(":\n  ")[2]
    return [line.strip() for line in text.splitlines()]


def following(request, advice):
    request = json.loads(json.dumps(request))
    for line in advice:
        field, _, parent = line.removesuffix(")").partition("  (inside ")
        level = request.setdefault(parent, {}) if parent else request
        if field.startswith("remove "):
            del level[field.removeprefix("remove ")]
        else:
            level.update(json.loads(f"{{{field}}}"))
    return request


@pytest.mark.parametrize(
    ("engine", "given", "base"),
    [
        ("ollama", CHAT | {"max_tokens": 9, "top_k": 1}, "PARAMETER presence_penalty 1"),
        ("ollama", CHAT | {"keep_alive": 1, "top_k": 1}, "PARAMETER repeat_penalty 2"),
        ("ollama@0.24.0", CHAT | {"options": {"temperature": 0}}, "PARAMETER typical_p 0.5"),
        ("llama.cpp", CHAT | {"logit_bias": {"1": 5}}, HOT_SERVER),
        ("vllm", CHAT | {"allowed_token_ids": [1, 2]}, HOT),
        ("sglang", {"text": "a", "sampling_params": {"min_tokens": 2}}, HOT),
        ("koboldcpp", {"repetition_penalty": 1.2}, HOT),
        ("koboldcpp", CHAT | {"frequency_penalty": 1, "mirostat_mode": 2}, HOT),
        ("mlx-lm", {"temp": 1, "repetition_penalty": 2}, HOT),
        ("vllm", {"temp": 1, "rep_pen": 2, "dynatemp": True, "max_temp": 1}, HOT),
    ],
)
def test_a_request(engine, given, base):
    advised = following(given, advice_for(ls.parse_settings(given, engine)))
    for model in (None, ls.parse_settings(base)):
        result = ls.audit(ls.parse_settings(advised, engine, base=model))
        assert (result.verdict, result.changes) == ("argmax", {})


@pytest.mark.parametrize(
    ("start", "joint", "end", "base"),
    [
        ("model.generate(ids", ", ", ")", HOT_AND_MORE),
        ("model.generate(ids, do_sample=False", ", ", ")", HOT_AND_MORE),
        ("llama-cli --temp 0", " ", "", HOT_SERVER),
        ("llama-cli --top-k 1", " ", "", HOT_SERVER),
        ("FROM m\nPARAMETER temperature 0", "\n", "", "PARAMETER repeat_penalty 2"),
        ("make_sampler(top_p=0.5", ", ", ")", HOT),
    ],
)
def test_the_advice_pins_what_the_model_could_change(start, joint, end, base):
    changes = ls.audit(ls.parse_settings(start + end)).changes
    advice = advice_for(ls.parse_settings(start + end)) if changes else []
    advised = joint.join([start, *advice]) + end
    assert ls.audit(ls.parse_settings(advised, base=ls.parse_settings(base))).verdict == "argmax"
    assert ls.audit(ls.parse_settings(advised)).changes == {}


def test_a_value_beneath_the_source_is_overridden_since_it_cannot_be_removed():
    text = "llama-server --temp 0 -l 5+1\ncurl localhost/completion -d '{}'"
    assert '"logit_bias": []' in advice_for(ls.parse_settings(text))
    assert "remove logit_bias" in advice_for(ls.parse_settings("llama-server --temp 0 -l 5+1"))


def test_the_advice_says_where_a_change_goes():
    assert advice_for(ls.parse_settings("vllm serve m --generation-config vllm")) == [
        '"temperature": 0.0  (inside --override-generation-config)'
    ]
    advice = advice_for(ls.parse_settings("client.chat.completions.create(messages=m)"))
    assert {"temperature=0.0", '"repetition_penalty": 1.0  (inside extra_body)'} <= {*advice}


def test_no_advice_is_given_that_the_route_would_ignore():
    result = ls.audit(ls.parse_settings(CHAT | {"temperature": 0}, "ollama@0.24.0"))
    assert (result.verdict, result.changes) == ("deterministic", {})
    assert "does not take repeat_penalty from this kind of source" in str(result)
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
