"""`ls.generate`, on tiny transformers models."""

import itertools
import json
import re

import jsonschema
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import train_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers

import logitsieve as ls
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.generation.detokenizer import Detokenizer

CHAIN = "Ban([0]) | RepetitionPenalty(1.2) | TopK(50) | Mirostat(4)"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"mood": {"enum": ["very good", "very bad"]}, "ok": {"type": "boolean"}},
    "required": ["mood", "ok"],
    "additionalProperties": False,
}
SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"initializer_range": 0.3, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture
def load(tmp_path_factory, tokenizer):
    def save_and_load(network, words=tokenizer):
        folder = tmp_path_factory.mktemp("other")
        network.save_pretrained(folder)
        words.save_pretrained(folder)
        return ls.load_model(folder)

    return save_and_load


def by_hand(network, ids, chain, count, **options):
    """With no cache."""
    sampler, draws = ls.Sampler(chain, prompt=ids, **options), []
    with torch.inference_mode():
        for _ in range(count):
            logits = network(torch.tensor([ids + sampler.generated])).logits[0, -1]
            draws.append(sampler.draw(logits.numpy(), top=3))
    return draws


@pytest.mark.parametrize(
    ("prompt", "text"), [("The sea", "The sea"), (MESSAGES, "User: Be brief.\nUser: Hi\nAnswer:")]
)
def test_it_generates_what_a_plain_loop_does(tiny, make_model, tokenizer, prompt, text):
    draws = by_hand(make_model(), tokenizer.encode(text), CHAIN, 30, seed=7, lane=2)
    reply = ls.generate(tiny, prompt, CHAIN, seed=7, max_tokens=30, lane=2, top=3)
    assert reply.tokens == [draw.token for draw in draws]
    assert "".join(reply) == reply.text == tokenizer.decode(reply.tokens)
    assert (reply.seed, reply.finish_reason, list(reply)) == (7, "length", [])
    for ours, theirs in zip(reply.logprobs, draws, strict=True):
        assert ours.top_tokens.tolist() == theirs.top_tokens.tolist()
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)
        assert ours.raw_logprob == pytest.approx(theirs.raw_logprob, abs=1e-3)


def test_the_ways_in_which_a_reply_ends(tiny):
    ended = ls.generate(
        tiny, "Hi", "Allow([0, 70]) | LogitBias({70: 99}) | FrequencyPenalty(40)", top=0
    )
    assert (set(ended.tokens), ended.finish_reason) == ({70}, "stop")
    assert len(ended.logprobs) == len(ended.tokens)
    full = ls.generate(tiny, "Hi", CHAIN, max_tokens=None)
    assert (len(full.tokens), full.finish_reason, full.logprobs) == (94, "length", None)
    assert ls.generate(tiny, "Hi", CHAIN, full.seed, 999).text == full.text
    empty = ls.generate(tiny, "Hi", CHAIN, max_tokens=0)
    assert (empty.text, empty.tokens, empty.finish_reason) == ("", [], "length")


def test_the_model_runs_only_as_the_reply_is_read(tiny, model_runs):
    reply = ls.generate(tiny, "Hi", "Allow([70])")
    assert (model_runs, "unfinished" in repr(reply)) == ([], True)
    next(reply), next(reply)
    assert list(map(len, model_runs)) == [2, 1]


def test_replies_can_be_interleaved(tiny):
    def replies():
        return [ls.generate(tiny, prompt, CHAIN, 1, 30, avoid="*e*") for prompt in ("Hi", "The")]

    mixed = zip(*itertools.zip_longest(*replies(), fillvalue=""), strict=True)
    assert list(map("".join, mixed)) == [reply.text for reply in replies()]


def test_a_failed_reply_does_not_pass_for_a_finished_one(tiny):
    reply = ls.generate(tiny, "Hi", "Allow([70]) | NoRepeatNGram(2)")
    with pytest.raises(ValueError, match="after 2 tokens, no token is left after stage 2"):
        list(reply)
    with pytest.raises(ValueError, match="cut short"):
        reply.text  # noqa: B018


@pytest.mark.parametrize("seed", range(4))
def test_a_schema_a_phrase_and_a_draft_together(tiny, seed):
    jsonschema.validate(
        json.loads(ls.generate(tiny, "Hi", CHAIN, seed, schema=SCHEMA).text), SCHEMA
    )
    texts = set()
    for draft in (None, "lookup", tiny):
        reply = ls.generate(tiny, "Hi", CHAIN, seed, schema=SCHEMA, avoid="VERY good", draft=draft)
        assert (json.loads(reply.text)["mood"], reply.finish_reason) == ("very bad", "stop")
        texts.add(reply.text)
    assert len(texts) == 1


def test_a_schema_rewinds_from_its_end_and_names_a_dead_end(tiny):
    for seed in range(4):
        assert (
            ls.generate(tiny, "Hi", "", seed, schema={"type": "boolean"}, avoid="true").text
            == "false"
        )
    with pytest.raises(ValueError, match="cannot avoid 'good': the chain and the schema leave"):
        list(ls.generate(tiny, "Hi", "", schema={"const": "good"}, avoid="good"))


@pytest.mark.parametrize("size", [None, 320])
def test_drafts_with_guidance_and_padded_logits(tiny, load, make_model, size, monkeypatch):
    monkeypatch.setattr(
        "logitsieve.generation.drafting.DraftLengthController._cost", lambda *_: 0.1
    )
    other = load(make_model(1, size))
    for model, draft in ((tiny, other), (other, tiny)):
        options = {"seed": 3, "max_tokens": 40, "negative_prompt": "The sea", "avoid": "*a*"}
        plain = ls.generate(model, "Hi", f"Guidance(2) | {CHAIN}", **options)
        drafted = ls.generate(model, "Hi", f"Guidance(2) | {CHAIN}", draft=draft, **options)
        assert (drafted.tokens, drafted.text) == (plain.tokens, plain.text)


@pytest.mark.parametrize(
    "config",
    [
        transformers.MistralConfig(sliding_window=4, **SIZES, **HEADS),
        transformers.MambaConfig(state_size=4, **SIZES),
        transformers.Lfm2Config(layer_types=["conv", "full_attention"], **SIZES, **HEADS),
        transformers.OpenAIGPTConfig(n_embd=32, n_layer=1, n_head=2, vocab_size=300),
    ],
    ids=["sliding window", "recurrent", "hybrid", "no cache"],
)
def test_a_cache_that_cannot_rewind_is_prefilled_again(load, config):
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    cache, text = load(network).new_cache(), list(range(40, 60))
    for ids, rows in [(text[:9], 1), (text[:10], 1), (text[:14], 3), (text[:7], 1), (text, 2)]:
        with torch.inference_mode():
            expected = network(torch.tensor([ids])).logits[0, -rows:]
        np.testing.assert_allclose(cache.logits(ids, rows), expected, atol=1e-3)
    assert (cache.nbytes > 0) == (config.model_type != "openai-gpt")


def test_an_interrupted_pass_does_not_spoil_a_cache(tiny):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = tiny.new_cache()
    cache.logits([1, 2, 3])
    with tiny._network.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        cache.logits([1, 2, 3, 4])
    np.testing.assert_array_equal(cache.logits([1, 2, 3, 4]), tiny.new_cache().logits([1, 2, 3, 4]))


def sentencepiece():
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {name: index for index, name in enumerate(names)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("words", [train_tokenizer(300), sentencepiece()], ids=["bytes", "pieces"])
@given(
    st.text("a 中é🙂\n", min_size=1, max_size=4),
    st.text("a 中é🙂\n", max_size=12),
    st.integers(0, 9),
)
def test_the_detokenizer_gives_whole_characters_and_rewinds(words, prompt, text, back):
    before, ids = words.encode(prompt), words.encode(prompt + text)
    if ids[: len(before)] != before:
        return
    ids, pieces = ids[len(before) :], Detokenizer(TokenTexts(words), before)
    assert "".join(map(pieces.add, ids)) == text
    pieces.rewind_to(count := max(len(ids) - back, 0))
    assert pieces.text + "".join(map(pieces.add, ids[count:])) == text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "gpt2"}, "model must be what load_model returns"),
        ({"prompt": [1, 2]}, "message 0 of the prompt must be a dict"),
        ({"prompt": [{"role": "user", "content": None}]}, "message 0"),
        ({"prompt": []}, "has no messages"),
        ({"prompt": None}, "a string or a list of messages"),
        ({"prompt": "\udc80"}, "not valid text"),
        ({"prompt": "z" * 96}, "too long"),
        ({"chain": "Ban([300])"}, "Ban"),
        ({"chain": "Guidance(2)"}, "needs a negative prompt"),
        ({"negative_prompt": "x"}, "needs Guidance"),
        ({"seed": -1}, "seed"),
        ({"seed": [1, 2]}, "one integer"),
        ({"lane": 0.5}, "lane"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"top": -1}, "top"),
        ({"draft": "gpt2"}, '"lookup" or a loaded model'),
        ({"draft": 3}, "draft must be"),
        ({"schema": "{}"}, "as a dict"),
        ({"schema": {"type": "colour"}}, "the schema cannot be used"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"$ref": "other.json"}}, "the schema cannot be used"),
        ({"schema": {"const": {1}}}, "the schema cannot be used"),
        ({"schema": {"const": "x" * 2**20}}, "over the limit"),
    ],
)
def test_bad_arguments_are_refused_at_once(tiny, options, words):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        ls.generate(**{"model": tiny, "prompt": "Hi", "chain": ""} | options)


def test_a_draft_model_needs_the_same_tokenizer(tiny, load, make_model):
    with pytest.raises(ValueError, match="another tokenizer"):
        ls.generate(tiny, "Hi", "", draft=load(make_model(), train_tokenizer(270)))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('no system') }}", "refuses the messages: no system"),
        ("{{ messages[-1].content }}", "leaves out 'system' messages"),
    ],
)
def test_messages_that_a_template_cannot_take(load, make_model, template, words):
    other = train_tokenizer(300)
    other.chat_template = template
    with pytest.raises(ValueError, match=words):
        ls.generate(load(make_model(), other), MESSAGES, "")


def test_loading_leaves_transformers_logging_as_it_was(model_folder):
    before = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    assert isinstance(ls.load_model(model_folder), ls.Model)
    assert before == (
        transformers.logging.get_verbosity(),
        transformers.logging.is_progress_bar_enabled(),
    )
