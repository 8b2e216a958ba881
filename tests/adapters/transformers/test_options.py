"""Every mode and option of `model.generate` works, or is refused by name."""

import inspect

import pytest
import torch
import transformers
from transformers_calls import (
    CHAIN,
    IDS,
    NEW,
    PADDED,
    PROMPT,
    REFUSED,
    SCORES,
    SMALL,
    allowing,
    by_hand,
    decoded,
)

import logitsieve as ls
from logitsieve.adapters.transformers import generate, generate_kwargs


@pytest.fixture
def model(make_model):
    return make_model()


def written(model, chain=CHAIN, input_ids=IDS, **options):
    options = {"seed": 7, "max_new_tokens": NEW} | options
    return generate(model, chain, input_ids=input_ids, **options)[:, input_ids.shape[1] :].tolist()


# They do not change the tokens. Some are used only by a mode that is refused.
HARMLESS = {
    "max_length": 50, "early_stopping": False, "max_time": 600.0, "use_cache": False,
    "cache_config": None, "max_cache_len": 64, "length_penalty": 1.0, "renormalize_logits": True,
    "remove_invalid_values": True, "output_attentions": False, "output_hidden_states": True,
    "output_scores": True, "output_logits": True, "pad_token_id": 1, "bos_token_id": 1,
    "decoder_start_token_id": 1, "is_assistant": False, "num_assistant_tokens": 3,
    "num_assistant_tokens_schedule": "heuristic", "assistant_confidence_threshold": 0.1,
    "max_matching_ngram_size": 1, "assistant_lookbehind": 3, "target_lookbehind": 3,
    "compile_config": None, "disable_compile": True, "continuous_batching_config": None,
    "low_memory": False, "diversity_penalty": 0.0, "prefill_chunk_size": 2, "synced_gpus": False,
    "return_dict_in_generate": False, "max_new_tokens": NEW,
}  # fmt: skip
TESTED_BELOW = """inputs generation_config logits_processor stopping_criteria streamer stop_strings
    prefix_allowed_tokens_fn assistant_model prompt_lookup_num_tokens assistant_early_exit
    negative_prompt_attention_mask min_length min_new_tokens no_repeat_ngram_size bad_words_ids
    encoder_no_repeat_ngram_size forced_bos_token_id forced_eos_token_id suppress_tokens
    begin_suppress_tokens num_return_sequences eos_token_id""".split()


def test_every_option_is_accounted_for():
    names = {*vars(transformers.GenerationConfig())}
    names |= {*inspect.signature(transformers.GenerationMixin.generate).parameters}
    names = {name for name in names if name[0] != "_"} - {"self", "kwargs", "transformers_version"}
    assert names == {*REFUSED, *HARMLESS, *TESTED_BELOW} - {"assistant_tokenizer"}


@pytest.mark.parametrize("name", REFUSED)
def test_what_it_cannot_do_is_refused_by_name(model, name):
    with pytest.raises(ValueError, match=name):
        written(model, **{name: REFUSED[name]})
    if hasattr(config := transformers.GenerationConfig(), name):
        setattr(config, name, REFUSED[name])
        with pytest.raises(ValueError, match=name):
            written(model, generation_config=config)


def test_other_options_leave_the_tokens_alone(model):
    expected = [by_hand(model)]
    neutral = {"temperature": 1.0, "top_k": 0, "num_beams": 1, "do_sample": True}
    for name, value in [*HARMLESS.items(), *neutral.items(), ("cache_implementation", "static")]:
        assert written(model, **{name: value}) == expected, name
    config = transformers.GenerationConfig(max_new_tokens=5)
    found = generate(model, CHAIN, seed=7, inputs=IDS, generation_config=config)
    assert found[0, 4:].tolist() == expected[0][:5]
    assert written(model, "Greedy()", do_sample=False) == [by_hand(model, "Greedy()")]


def test_the_models_own_sampling_is_off(model):
    expected = [by_hand(model)]
    for name, value in REFUSED.items():
        if hasattr(model.generation_config, name) and name != "cache_implementation":
            setattr(model.generation_config, name, value)
    vars(model.generation_config).update(num_return_sequences=2, bad_words_ids=[expected[0][:1]])
    assert written(model) == written(model, generation_config=model.generation_config) == expected


def test_every_call_starts_afresh(model):
    longer = [*PROMPT, *written(model)[0]]
    assert written(model, input_ids=torch.tensor([longer])) == [by_hand(model, prompt=longer)]
    assert written(model, seed=None) != written(model, seed=None)


@pytest.mark.parametrize(
    ("option", "chain", "stage"),
    [
        ({"min_new_tokens": NEW}, "LogitBias({0: 9})", "Ban([0])"),
        ({"min_length": 4 + NEW}, "LogitBias({0: 9})", "Ban([0])"),
        ({"no_repeat_ngram_size": 1}, "Ban([0]) | Greedy()", "NoRepeatNGram(1)"),
        ({"bad_words_ids": [[10]]}, "Allow([10, 11, 12])", "Ban([10])"),
        ({"suppress_tokens": [10]}, "Allow([10, 11, 12])", "Ban([10])"),
        ({"begin_suppress_tokens": [10, 11]}, "Allow([10, 11, 12])", "Ban([10, 11], until=1)"),
        ({"encoder_no_repeat_ngram_size": 1}, "Allow([40, 41, 5, 6])", "Ban([40, 41])"),
        ({"prefix_allowed_tokens_fn": lambda *_: [10, 11, 12]}, CHAIN, "Allow([10, 11, 12])"),
        ({"before": [allowing(10, 11, 12)]}, CHAIN, "Allow([10, 11, 12])"),
        (
            {"logits_processor": [allowing(9, 10, 11)], "before": allowing(10, 11, 12)},
            CHAIN,
            "Allow([10, 11])",
        ),
    ],
)
def test_bans_and_other_processors_act_before_the_chain(model, option, chain, stage):
    assert written(model, chain, **option) == [by_hand(model, f"{stage} | {chain}")]


def test_it_cannot_be_mixed_with_generate_kwargs(model):
    with pytest.raises(ValueError, match="give only one"):
        written(model, "Greedy()", **generate_kwargs(CHAIN))


def test_text_is_resolved_with_the_calls_tokenizer(model, tokenizer):
    chain = "DRY(5, allowed_length=0, breakers=['.']) | Ban(['lamp', 0])"
    expected = by_hand(model, ls.resolve_text(chain, tokenizer))
    assert written(model, chain, tokenizer=tokenizer) == [expected]
    with pytest.raises(ValueError, match="needs token ids"):
        written(model, chain)


def test_the_ways_to_stop(model, tokenizer):
    chain = f"Allow({tokenizer.encode('abcdefgh')}) | FrequencyPenalty(99)"
    expected = by_hand(model, chain)
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    for option in (
        {"eos_token_id": expected[3], "streamer": streamer},
        {"stop_strings": tokenizer.decode(expected[2:4]), "tokenizer": tokenizer},
        {"stopping_criteria": [transformers.MaxLengthCriteria(8)]},
    ):
        assert written(model, chain, **option) == [expected[:4]]
    assert "".join(streamer) == tokenizer.decode(expected[:4])
    assert written(model, "Greedy()", forced_eos_token_id=9)[0][-1] == 9


@pytest.mark.parametrize("route", [{}, {"prefix_allowed_tokens_fn": lambda *_: list(range(1, 99))}])
@pytest.mark.parametrize("name", ["n", "num_return_sequences"])
def test_several_completions_have_their_own_lanes(model, name, route):
    chain, prompts = f"Allow({list(range(1, 99))}) | {CHAIN}", [PROMPT, [50, 51]]
    options = {"input_ids": PADDED, "attention_mask": (PADDED != 0).long(), name: 3} | route
    assert written(model, chain, **options) == [
        by_hand(model, chain, prompts[b], lane=b * 3 + i) for b in range(2) for i in range(3)
    ]
    chains, seeds = [chain, f"{chain} | TopK(5)"], [7, 8]
    assert written(model, chains, seed=seeds, **options) == [
        by_hand(model, chains[b], prompts[b], seed=seeds[b], lane=i)
        for b in range(2)
        for i in range(3)
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n": 0}, "n must be"),
        ({"n": 2, "num_return_sequences": 3}, "disagree"),
        ({"n": 2, "seed": [1, 2]}, "1 prompts and 2 seeds"),
        ({"n": 2, "prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        ({"n": 2, "cache": transformers.DynamicCache()}, "a cache"),
    ],
)
def test_a_wrong_count_is_refused(model, options, words):
    with pytest.raises(ValueError, match=words):
        written(model, **options)


def test_padding_is_found_as_transformers_finds_it(model):
    chain, ids = "Allow([1, 2, 3]) | RepetitionPenalty(99) | Greedy()", torch.tensor([[1, 1, 2, 3]])
    assert written(model, chain, ids, pad_token_id=1)[0] == by_hand(model, chain, [2, 3])


def test_embeddings_and_a_cache(model):
    embedded = {"inputs_embeds": model.model.embed_tokens(IDS), "attention_mask": IDS > 0}
    found = generate(model, "Ban([0])", seed=7, n=2, max_new_tokens=NEW, **embedded)
    assert found.tolist() == [by_hand(model, "Ban([0])", lane=lane) for lane in (0, 1)]
    with torch.no_grad():
        caches = [model(IDS[:, :2]).cache for _ in range(2)]
    assert written(model, cache=caches[0]) == [by_hand(model)]
    with pytest.raises(ValueError, match="the whole text"):
        written(model, input_ids=IDS[:, 2:], attention_mask=IDS > 0, cache=caches[1])


@pytest.mark.parametrize("draft", ["none", "model", "itself", "lookup", "early exit"])
def test_scores_are_the_chains_and_drafts_change_nothing(make_model, draft):
    model, prompt = make_model(layers=2), PROMPT * 3
    options = {
        "none": {},
        "model": {"assistant_model": make_model(1)},
        "itself": {"assistant_model": make_model(layers=2)},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "early exit": {"assistant_early_exit": 1},
    }[draft] | SCORES
    ids = torch.tensor([prompt])
    output = generate(
        model, CHAIN, seed=7, inputs=ids, max_new_tokens=NEW, output_logits=True, **options
    )
    sampler = ls.Sampler(CHAIN, seed=7, prompt=prompt)
    for scores, logits in zip(output.scores, output.logits, strict=True):
        torch.testing.assert_close(scores.exp(), sampler.probs(logits))
        sampler(logits)
    tokens = output.sequences[:, len(prompt) :]
    assert tokens.tolist() == sampler.generated == [by_hand(model, prompt=prompt)]
    expected = ls.score(torch.stack(output.logits, 1), tokens, CHAIN, prompt=prompt).logprob
    for normalize in (False, True):
        found = model.compute_transition_scores(output.sequences, output.scores, None, normalize)
        torch.testing.assert_close(found, expected)


def test_a_lookup_saves_passes(model):
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    chain = "Allow([40, 41, 42, 43]) | Ban([(40, 40), (41, 41), (42, 42), (43, 43)]) | Greedy()"
    found = written(model, chain, prompt_lookup_num_tokens=3, max_new_tokens=40)
    assert len(passes) < 30
    assert found == written(model, chain, max_new_tokens=40)


@pytest.mark.parametrize("stop", ["end token", "criterion"])
def test_a_finished_row_raises_nothing_and_scores_0(model, stop):
    options = {"eos_token_id": 9} if stop == "end token" else {
        "stopping_criteria": [lambda ids, _, **__: ids[:, -1] == 9]
    }  # fmt: skip
    chains = ["Allow([9]) | NoRepeatNGram(1)", f"Ban([9]) | {CHAIN}"]
    output = generate(
        model, chains, seed=7, inputs=IDS.repeat(2, 1), max_new_tokens=NEW, **options, **SCORES
    )
    assert output.sequences[:, 4:].tolist() == [
        [9] + [0] * (NEW - 1),
        by_hand(model, chains[1], lane=1),
    ]
    assert not model.compute_transition_scores(output.sequences, output.scores)[0].any()


def test_a_row_that_has_not_finished_raises(model):
    with pytest.raises(ValueError, match=r"row 1: no token is left after stage 2, NoRepeatNGram"):
        written(model, [CHAIN, "Allow([9]) | NoRepeatNGram(1)"], IDS.repeat(2, 1))


def test_a_dead_end_in_a_rejected_draft_raises_nothing(model):
    chain = "Allow([5, 6]) | Ban([(6, 5), (6, 6)]) | LogitBias({5: 99})"
    ids = torch.tensor([[5, 6, 5, 6, 5]])
    assert written(model, chain, ids, prompt_lookup_num_tokens=3) == [[5] * NEW]


def test_guidance_takes_the_negative_prompt():
    torch.manual_seed(0)  # GPT-2's positions are absolute, so padding must not count among them.
    config = transformers.GPT2Config(
        vocab_size=60, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5, eos_token_id=0
    )
    model, chain = transformers.GPT2LMHeadModel(config).eval(), "Guidance(3) | Ban([0])"
    negative = torch.tensor([[0, 9, 8]])
    options = {"negative_prompt_ids": negative, "negative_prompt_attention_mask": negative > 0}
    assert written(model, chain, n=2, **options) == [
        by_hand(model, chain, against=[9, 8], lane=lane) for lane in (0, 1)
    ]
    with pytest.raises(ValueError, match="negative_prompt_ids"):
        written(model, chain)
    with pytest.raises(ValueError, match="with assistant_model"):
        written(model, chain, assistant_model=model, **options)


def test_a_translators_target_language_is_kept():
    torch.manual_seed(0)
    model = transformers.MBartForConditionalGeneration(transformers.MBartConfig(**SMALL)).eval()
    model.generation_config.forced_bos_token_id = 33
    chain = f"Ban({[n for n in range(60) if n != 33]}, until=1) | {CHAIN}"
    expected = [[2, *decoded(model, chain, lane, input_ids=IDS)] for lane in (0, 1)]
    options = {"input_ids": IDS, "attention_mask": IDS > 0, "max_new_tokens": NEW}
    assert generate(model, CHAIN, seed=7, n=2, **options).tolist() == expected
    assert model.generate(**options, **generate_kwargs(CHAIN, seed=7)).tolist() == expected[:1]


def test_whispers_suppressed_tokens_are_kept():
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**SMALL, num_mel_bins=4, max_source_positions=10)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config.update(suppress_tokens=list(range(30)), begin_suppress_tokens=[40, 41])
    sound = {"input_features": torch.randn(1, 4, 20)}
    chain = f"Ban({list(range(30))}) | Ban([40, 41], until=1) | {CHAIN}"
    expected, options = [decoded(model, chain, **sound)], sound | {"max_new_tokens": NEW}
    assert generate(model, CHAIN, seed=7, **options).tolist() == expected
    assert model.generate(**options, **generate_kwargs(CHAIN, seed=7)).tolist() == expected
    with pytest.raises(ValueError, match="logprob_threshold"):
        generate(model, CHAIN, logprob_threshold=-1.0, **options)


def test_a_model_with_its_own_loop_is_refused(model):
    own = model.generate
    for dropped in ("logits_processor", "stopping_criteria"):
        model.generate = lambda name=dropped, **kwargs: own(**kwargs | {name: None})
        with pytest.raises(ValueError, match="in its own way"):
            written(model)
