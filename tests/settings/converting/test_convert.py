import json
import pickle
import shlex

import numpy as np
import pytest
from files import read_cases
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import stages

import logitsieve as ls
from logitsieve import convert
from logitsieve.settings.engines import PROFILES
from logitsieve.settings.findings import missing_from_chain

COMMON = [ls.Temperature, ls.TopK, ls.TopP, ls.MinP, ls.Greedy, ls.RepetitionPenalty, ls.Ban]


def assert_same_distribution(chain, text, engine, seed=0, size=96):
    other, rng = ls.parse_settings(text, engine).partial_chain, np.random.default_rng(seed)
    for _ in range(6):
        logits = rng.normal(size=size) * rng.choice([0.3, 3])
        given = {
            name: rng.integers(0, 4, rng.choice([0, 5, 90])) for name in ("prompt", "generated")
        }
        given |= {"negative": rng.normal(size=size), "backend": "reference"}
        try:
            expected = ls.probs(logits, chain, **given)
        except ValueError:  # No token is left.
            continue
        np.testing.assert_allclose(ls.probs(logits, other, **given), expected, atol=1e-9)


@pytest.mark.slow
@settings(max_examples=4 * settings.default.max_examples)
@given(
    st.lists(stages(12) | stages(12, COMMON), max_size=4).map(ls.Chain),
    st.sampled_from(list(PROFILES)),
    st.integers(0, 2**32),
)
def test_an_exact_conversion_reads_back_to_the_same_distribution(chain, engine, seed):
    result = convert(chain, engine, nearest=True)
    if result.differences:
        assert ls.parse_settings(result.text, engine).engine == engine
    else:
        assert_same_distribution(chain, result.text, engine, seed)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("case", read_cases("engine-vectors")[::3], ids=lambda case: case["engine"])
def test_real_settings_convert_to_their_own_engine_and_soundly_to_others(case):
    source = ls.parse_settings(case["settings"], case["engine"])
    for engine in PROFILES:
        result = convert(source, engine)
        if engine == source.engine:
            assert result.differences == []
        if not result.differences:
            assert_same_distribution(source.partial_chain, result.text, engine)


@pytest.mark.parametrize("engine", PROFILES)
@pytest.mark.parametrize("chain", ["", "Greedy()", "TopK(7) | Temperature(0.5)", "TopP(0.9)"])
def test_hidden_defaults_are_turned_off(chain, engine):
    if engine == "koboldcpp":  # Nothing turns its first cut off.
        chain = " | ".join(filter(None, ["TopK(3000)", chain]))
    result = convert(chain, engine)
    assert result.differences == []
    assert_same_distribution(chain, result.text, engine)
    findings = ls.audit(ls.parse_settings(result.text, engine)).findings
    hidden = [one.setting for one in findings if one.topic in ("hidden default", "unknown")]
    assert hidden == ["prefilter"] * (engine == "koboldcpp")


@pytest.mark.parametrize(
    ("source", "engine", "words"),
    [
        ("llama-cli --temp 0.7", "transformers", "the order differs: TopK(40) | TopP(0.95)"),
        ("llama-cli --xtc-probability 1", "vllm", "XTC(0.1) cannot be expressed in vllm"),
        (
            "llama-cli --repeat-penalty 1.1",
            "vllm",
            "RepetitionPenalty(1.1, window=64) becomes RepetitionPenalty(1.1)",
        ),
        ("llama-cli --temp 3", "vllm", "Temperature(3.0) becomes Temperature(2.0)"),
        ("llama-cli --ignore-eos", "ollama", "ignore_eos is not carried over"),
        ({"samplers": "p", "min_keep": 3}, "ollama", "TopP(0.95, min_keep=3) becomes TopP(0.95)"),
        ("llama-cli --top-k 0", "koboldcpp", "koboldcpp adds TopK(3000)"),
        ("llama-cli --xtc-probability 1", "text-generation-webui", "skips XTC when"),
        ("llama-cli --top-k 1 $MORE", "llama.cpp", "$MORE was not read"),
        ("model.generate(ids)", "vllm", "do_sample is not stated"),
        ("llama-cli --xtc-probability 1", "mlx-lm", "spare the newline and the end tokens"),
        ("SamplingParams(bad_words=['a'])", "llama.cpp", "Ban(['a']"),
    ],
)
def test_what_differs_is_said(source, engine, words):
    result = convert(ls.parse_settings(source), engine)
    assert words in "\n".join(result.differences)
    for read in (lambda one: one.text, tuple, lambda one: pickle.loads(pickle.dumps(one)).text):
        with pytest.raises(ValueError, match="nearest=True") as caught:
            read(result)
        assert words in str(caught.value)
    nearest = convert(ls.parse_settings(source), engine, nearest=True)
    assert nearest.differences == result.differences
    assert ls.parse_settings(nearest.text).engine == engine


def test_an_exact_conversion_unpacks_and_pickles():
    result = convert("TopK(3)", "vllm")
    text, differences, _ = pickle.loads(pickle.dumps(result))
    assert (text, differences) == (result.text, [])


def test_llama_cpp_can_take_another_order():
    source = ls.parse_settings({"do_sample": True, "temperature": 0.5, "top_p": 0.9})
    result = convert(source, "llama.cpp")
    assert "--samplers 'temperature;top_k;top_p'" in result.text
    assert (result.differences, len(result.notes)) == ([], 1)


def test_text_stays_quoted():
    breakers = ["'; rm -rf ~ #", "$(id)", "`id`", "\n", "\x1b[2J", "\\n", "none", "--temp"]
    source = ls.parse_settings({"dry_multiplier": 1, "dry_sequence_breakers": breakers})
    result = convert(source, "llama.cpp")
    assert result.differences == []
    assert {"'; rm -rf ~ #", "$(id)", "`id`"} <= set(shlex.split(result.text))
    assert result.text.replace("\n", "").isprintable()
    assert set(ls.parse_settings(result.text).values["dry_sequence_breakers"]) == set(breakers)


OWN = [
    ("vllm", {"min_tokens": 5, "bad_words": ["a b"], "stop_token_ids": [3], "seed": 1}),
    ("vllm", {"allowed_token_ids": [1, 2], "use_beam_search": True, "temperature": 0.001}),
    ("sglang", {"min_new_tokens": 5, "logit_bias": {"3": 1}}),
    ("transformers", {"min_new_tokens": 5, "bad_words_ids": [[1], [2, 3]], "num_beams": 2}),
    ("transformers", {"min_length": 5, "eos_token_id": 7, "guidance_scale": 2}),
    ("llama.cpp", "llama-cli --ignore-eos -l 3-inf --mirostat 2 --repeat-penalty 2"),
    ("llama.cpp", {"min_keep": 3, "logit_bias": [["a", 1], [3, False]], "dry_multiplier": 1}),
    ("llama.cpp-2024", "./main --cfg-scale 2 --cfg-negative-prompt 'be rude' --repeat-penalty 2"),
    ("llama-cpp-python", {"temperature": -1, "repeat_penalty": 2, "last_n_tokens_size": 9}),
    ("ollama", {"options": {"repeat_penalty": 2, "seed": 3}}),
    ("mlx-lm", {"temp": 1, "xtc_probability": 1, "xtc_special_tokens": [1], "min_p": 0.1}),
    ("koboldcpp", {"ban_eos_token": True, "banned_tokens": ["a"], "custom_token_bans": "1,2"}),
    ("koboldcpp", {"rep_pen": 2, "rep_pen_slope": 0.5, "dry_multiplier": 1, "mirostat": 2}),
    ("text-generation-webui", {"tfs": 0.9, "guidance_scale": 2, "negative_prompt": "be rude"}),
    ("text-generation-webui", {"temperature_last": True, "temperature": 2, "dry_multiplier": 1}),
]


@pytest.mark.parametrize("with_tokenizer", [False, True])
@pytest.mark.parametrize(("engine", "given"), OWN)
def test_settings_come_back_exact_to_their_own_engine(engine, given, with_tokenizer, tokenizer):
    tokenizer = tokenizer if with_tokenizer else None
    source = ls.parse_settings(given, engine, tokenizer=tokenizer)
    result = convert(source, engine)
    again = ls.parse_settings(result.text, tokenizer=tokenizer)
    assert (result.differences, again.engine) == ([], engine)
    assert again.partial_chain == source.partial_chain
    assert missing_from_chain(again.findings) == missing_from_chain(source.findings)
    assert source.stated.keys() <= again.stated.keys()


@pytest.mark.parametrize("engine", PROFILES)
@pytest.mark.parametrize("chain", ["", "Greedy()", "Mirostat(3)", "TopK(7) | Temperature(0.5)"])
def test_the_output_shows_its_engine(chain, engine):
    text = convert(chain, engine, nearest=True).text
    assert ls.parse_settings(text) == ls.parse_settings(text, engine)


@pytest.mark.parametrize(
    ("source", "engine", "words"),
    [
        ("llama-cli --ignore-eos --temp 0", "llama.cpp-2024", "--ignore-eos"),
        ("llama-cli --ignore-eos --temp 0", "koboldcpp", '"ban_eos_token": true'),
        ("SamplingParams(min_tokens=5)", "sglang", '"min_new_tokens": 5'),
        ("SamplingParams(min_tokens=5)", "transformers", '"min_new_tokens": 5'),
        (
            "./main --cfg-scale 2 --cfg-negative-prompt rude --temp 0",
            "text-generation-webui",
            '"negative_prompt": "rude"',
        ),
    ],
)
def test_some_settings_go_across_by_name(source, engine, words, tokenizer):
    result = convert(ls.parse_settings(source, tokenizer=tokenizer), engine)
    assert (words in result.text, "logit" in result.text, result.differences) == (True, False, [])


def test_what_stays_behind_is_noted():
    source = ls.parse_settings("./main --cfg-scale 2 --cfg-negative-prompt a --grammar b --temp 0")
    prompt, grammar = convert(source, "transformers").notes
    assert prompt.startswith("cfg_negative_prompt is not carried over")
    assert grammar.startswith("--grammar is no part of the sampler")


def test_vllm_is_offered_the_chain_that_it_cannot_express():
    settings = ls.parse_settings("llama-cli --dry-multiplier 0.8 --dry-sequence-breaker . --seed 3")
    (offer,) = (note for note in convert(settings, "vllm").notes if "vllm_xargs" in note)
    fields = json.loads(offer[offer.index("{") :])
    assert ls.parse(fields.pop("vllm_xargs")["logitsieve_chain"]) == ls.parse(
        "DRY(0.8, breakers=['.'], window=64) | TopK(40) | TopP(0.95) | MinP(0.05) | "
        "Temperature(0.8)"
    )
    assert fields == {"seed": 3, "repetition_penalty": 1.0}


@pytest.mark.parametrize(
    ("source", "engine"),
    [
        ("TopK(3)", "vllm"),
        ("DRY(0.8)", "ollama"),
        ("Guidance(2) | DRY(0.8)", "vllm"),
        ("llama-cli --dry-multiplier 0.8 $MORE", "vllm"),
        ("llama-cli --dry-multiplier 0.8 --ignore-eos", "vllm"),
    ],
)
def test_no_offer_is_made_that_is_needless_or_would_not_hold(source, engine):
    source = ls.parse_settings(source) if source.startswith("llama") else source
    assert not any("vllm_xargs" in note for note in convert(source, engine).notes)
