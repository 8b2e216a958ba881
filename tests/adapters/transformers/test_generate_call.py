"""`generate_kwargs` sees each call whole, wherever the call is made."""

import gc
from concurrent.futures import ThreadPoolExecutor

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
    generate,
)

import logitsieve as ls
from logitsieve.adapters.transformers import generate_kwargs
from logitsieve.adapters.transformers.decoding import LoopSampler

COUNTING = "Allow([1, 2, 3]) | RepetitionPenalty(99) | Greedy()"


@pytest.fixture
def model(make_model):
    return make_model()


@pytest.fixture
def kwargs():
    return generate_kwargs(CHAIN, seed=7)


@pytest.fixture
def translator():
    torch.manual_seed(0)
    return transformers.MBartForConditionalGeneration(transformers.MBartConfig(**SMALL)).eval()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 2}])
@pytest.mark.parametrize("kept", [1, 5, NEW])
def test_a_prompt_that_continues_the_last_text_starts_afresh(model, kwargs, kept, options):
    prompt = PROMPT + generate(model, kwargs, **options)[:kept]
    assert generate(model, kwargs, prompt, **options) == by_hand(model, prompt=prompt)


def test_a_decoders_prompt_starts_afresh_too(translator, kwargs):
    options = {"input_ids": IDS, "max_new_tokens": 5}
    start = translator.generate(**options, **kwargs)
    options["decoder_input_ids"] = start
    expected = translator.generate(**options, **generate_kwargs(CHAIN, seed=7))
    translator.generate(input_ids=IDS, max_new_tokens=5, **kwargs)
    assert translator.generate(**options, **kwargs).tolist() == expected.tolist()


def test_threads_and_nested_calls_share_nothing(model, kwargs):
    prompts = [PROMPT, [50, 51], [60]]
    expected = [by_hand(model, prompt=prompt) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: generate(model, kwargs, prompt), prompts)) == expected

    def interrupt(ids, scores, **_):
        assert ids.shape[1] != 6 or generate(model, kwargs, [60]) == expected[2]
        return torch.tensor([False])

    assert generate(model, kwargs, stopping_criteria=[interrupt]) == expected[0]


def test_nothing_outlives_a_call(model, kwargs):
    generate(model, kwargs)
    gc.collect()
    assert not any(type(one) is LoopSampler and one._model is model for one in gc.get_objects())


def test_each_call_has_its_own_padding(model):
    ids = torch.tensor([[1, 1, 2, 3]])
    kwargs = generate_kwargs(COUNTING, attention_mask=ids > 1)

    def expected(prompt):
        logits = model(torch.tensor([prompt])).logits[0, -1]
        return ls.sample(logits, COUNTING, prompt=prompt).item()

    for options, prompt in [
        ({"attention_mask": ids > 1}, [2, 3]),
        ({"attention_mask": ids > 0}, [1, 1, 2, 3]),
        ({"attention_mask": ids > 2}, [3]),
        ({"pad_token_id": 1}, [2, 3]),
    ]:
        assert model.generate(ids, max_new_tokens=1, **options, **kwargs)[0, -1] == expected(prompt)


class Spy(ls.Stage):
    def __init__(self):
        self.prompts = set()

    def apply(self, logits, context):
        self.prompts.add(tuple(context.prompt.tolist()))
        return logits


def test_padding_is_left_out_in_a_pipeline_and_in_a_decoder(model, tokenizer, translator):
    texts, spy = ["The lamp is not lit", "sea", "The", "The sea is dark"], Spy()
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    pipe(texts, batch_size=2, max_new_tokens=2, **generate_kwargs(spy))
    assert spy.prompts == {tuple(tokenizer.encode(text)) for text in texts}

    start, spy = torch.tensor([[2, 0, 7], [2, 8, 9]]), Spy()
    decoder = {"decoder_input_ids": start, "decoder_attention_mask": (start > 0).long()}
    options = {"attention_mask": PADDED > 0, "max_new_tokens": 2} | generate_kwargs(spy)
    translator.generate(PADDED, **decoder, **options)
    assert spy.prompts == {(2, 7), (2, 8, 9)}


def test_several_completions_of_a_padded_batch(model, kwargs):
    options = kwargs | {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": NEW}
    assert model.generate(PADDED, attention_mask=PADDED > 0, **options)[:, 4:].tolist() == [
        by_hand(model, prompt=[PROMPT, [50, 51]][lane // 2], lane=lane) for lane in range(4)
    ]


def test_embeddings_and_a_cache(model, kwargs):
    embedded = {"inputs_embeds": model.model.embed_tokens(IDS), "attention_mask": IDS > 0}
    found = model.generate(max_new_tokens=NEW, **embedded, **generate_kwargs("Ban([0])", seed=7))
    assert found.tolist() == [by_hand(model, "Ban([0])")]
    with torch.no_grad():
        caches = [model(IDS[:, :2]).cache for _ in range(2)]
    assert generate(model, kwargs, cache=caches[0]) == by_hand(model)
    with pytest.raises(ValueError, match="the whole text"):
        generate(model, kwargs, PROMPT[2:], attention_mask=IDS > 0, cache=caches[1])


@pytest.mark.parametrize("draft", ["none", "model", "lookup", "early exit"])
def test_scores_are_the_chains(make_model, kwargs, draft):
    model, prompt = make_model(layers=2), PROMPT * 3
    options = {
        "none": {},
        "model": {"assistant_model": make_model(1)},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "early exit": {"assistant_early_exit": 1},
    }[draft] | SCORES
    kwargs["logits_processor"].append(lambda _, scores: scores)
    ids = torch.tensor([prompt])
    output = model.generate(ids, max_new_tokens=NEW, output_logits=True, **options, **kwargs)
    sampler = ls.Sampler(CHAIN, seed=7, prompt=prompt)
    for scores, logits in zip(output.scores, output.logits, strict=True):
        torch.testing.assert_close(scores.exp(), sampler.probs(logits))
        sampler(logits)
    assert output.sequences[0, len(prompt) :].tolist() == by_hand(model, prompt=prompt)


def test_an_encoder_decoders_scores(translator, kwargs):
    output = translator.generate(IDS, max_new_tokens=NEW, output_logits=True, **SCORES, **kwargs)
    tokens = output.sequences[:, 1:]
    assert tokens.tolist() == [decoded(translator, CHAIN, input_ids=IDS)]
    expected = ls.score(torch.stack(output.logits, 1), tokens, CHAIN, prompt=[2]).logprob
    found = translator.compute_transition_scores(output.sequences, output.scores)
    torch.testing.assert_close(found, expected)


def test_only_a_row_that_has_not_finished_raises(model):
    kwargs = generate_kwargs(["Allow([9]) | NoRepeatNGram(1)", f"Ban([9]) | {CHAIN}"], seed=7)
    options = {"max_new_tokens": NEW} | SCORES | kwargs
    output = model.generate(IDS.repeat(2, 1), eos_token_id=9, **options)
    assert output.sequences[0, 4:].tolist() == [9] + [0] * (NEW - 1)
    assert not model.compute_transition_scores(output.sequences, output.scores)[0].any()
    with pytest.raises(ValueError, match="row 0: no token is left after stage 2"):
        model.generate(IDS.repeat(2, 1), **options)


def test_stop_strings_get_their_tokenizer(model, tokenizer):
    chain = f"Allow({tokenizer.encode('abcdefgh')}) | FrequencyPenalty(99)"
    expected = by_hand(model, chain)[:4]
    options = {"stop_strings": tokenizer.decode(expected[2:]), "tokenizer": tokenizer}
    assert generate(model, generate_kwargs(chain, seed=7), **options) == expected


def test_a_streamer_and_an_assistant_are_both_used(model, make_model, tokenizer):
    chain, assistant, passes = f"Allow({tokenizer.encode('abcdefgh')})", make_model(1), []
    assistant.register_forward_hook(lambda *_: passes.append(1))
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    generate(model, generate_kwargs(chain, seed=7), streamer=streamer, assistant_model=assistant)
    assert "".join(streamer) == tokenizer.decode(by_hand(model, chain))
    assert passes


def test_synced_gpus_reaches_the_loop(model, kwargs, monkeypatch):
    seen = set()
    monkeypatch.setattr(
        model, "_has_unfinished_sequences", lambda done, synced, **_: seen.add(synced) or not done
    )
    assert generate(model, kwargs, synced_gpus=True) == by_hand(model)
    assert seen == {True}


@pytest.mark.parametrize(
    "name",
    """temperature top_k top_p min_p typical_p repetition_penalty sequence_bias guidance_scale
    watermarking_config num_beams""".split(),
)
def test_an_override_that_would_be_wrong_is_refused_by_name(model, kwargs, name):
    with pytest.raises(ValueError, match=name):
        generate(model, kwargs, **{name: REFUSED[name]})


def test_the_processor_alone_is_right_or_refused(model, kwargs):
    alone = {"logits_processor": kwargs["logits_processor"]}
    model.generation_config.update(do_sample=True, temperature=0.3, top_p=0.5)
    assert generate(model, alone) == by_hand(model)
    model.generation_config.repetition_penalty = 1.1
    with pytest.raises(ValueError, match="repetition_penalty"):
        generate(model, alone)
    other = generate_kwargs("Greedy()")["logits_processor"]
    with pytest.raises(ValueError, match="give only one"):
        generate(model, kwargs, logits_processor=alone["logits_processor"] + other)


def test_a_later_mask_is_noticed_at_once_in_any_list(model, kwargs):
    kwargs["logits_processor"] = [*kwargs["logits_processor"], allowing(10, 11)]
    with pytest.raises(ValueError, match="after logitsieve's"):
        model.generate(IDS, max_new_tokens=1, **kwargs)


def test_a_custom_loop_is_refused_unless_it_calls_transformers_own(model, kwargs):
    def own(model, input_ids, logits_processor, **_):
        return logits_processor(input_ids, model(input_ids).logits[:, -1])

    def wrapping(model, input_ids, **options):
        return model._sample(input_ids, **options)

    with pytest.raises(ValueError, match="custom_generate"):
        generate(model, kwargs, custom_generate=own)
    assert generate(model, kwargs, custom_generate=wrapping) == by_hand(model)


@torch.inference_mode()
def test_a_loop_of_your_own(model, kwargs):
    for _ in range(2):
        ids = IDS
        for _ in range(NEW):
            scores = kwargs["logits_processor"](ids, model(ids).logits[:, -1])
            ids = torch.cat([ids, scores.argmax(1, keepdim=True)], 1)
        assert ids[0, 4:].tolist() == by_hand(model)
    spy = Spy()
    generate_kwargs(spy, attention_mask=PADDED > 0)["logits_processor"](PADDED, torch.ones(2, 60))
    assert spy.prompts == {tuple(PROMPT), (50, 51)}
