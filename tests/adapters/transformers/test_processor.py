import pytest
import torch
import transformers
from tiny import train_tokenizer
from transformers_calls import CHAIN, NEW, PROMPT, allowing, by_hand, generate

import logitsieve as ls
from logitsieve.adapters.transformers import generate_kwargs


@pytest.fixture
def model(make_model):
    return make_model()


def test_generate_draws_what_a_sampler_draws(model):
    assert generate(model, generate_kwargs(CHAIN, seed=7)) == by_hand(model)


def test_greedy_is_transformers_own_greedy(model):
    assert generate(model, generate_kwargs(ls.Greedy())) == generate(model, {"do_sample": False})


def test_the_generation_config_adds_nothing(model):
    expected = by_hand(model)
    model.generation_config.update(
        do_sample=True,
        num_beams=2,
        num_return_sequences=2,
        temperature=0.2,
        top_k=2,
        top_p=0.3,
        min_p=0.5,
        repetition_penalty=5.0,
        encoder_repetition_penalty=5.0,
        no_repeat_ngram_size=1,
        guidance_scale=3.0,
        bad_words_ids=[[expected[1]]],
        sequence_bias=[[[5], 50.0]],
        forced_eos_token_id=9,
        exponential_decay_length_penalty=(2, 9.0),
        min_new_tokens=9,
        watermarking_config=transformers.WatermarkingConfig(bias=50.0),
    )
    assert generate(model, generate_kwargs(CHAIN, seed=7)) == expected
    assert generate(model, generate_kwargs("Allow([0])")) == [0]


def test_the_tokens_that_a_model_suppresses_are_removed_before_the_chain(model):
    first, second, *_ = by_hand(model)
    model.generation_config.update(suppress_tokens=[second], begin_suppress_tokens=[first])
    expected = by_hand(model, f"Ban([{second}]) | Ban([{first}], until=1) | {CHAIN}")
    assert generate(model, generate_kwargs(CHAIN, seed=7)) == expected


@pytest.mark.parametrize("fill", [-torch.inf, -1e9])
def test_a_mask_appended_after_the_draw_is_refused(model, fill):
    kwargs = generate_kwargs(CHAIN, seed=7)
    kwargs["logits_processor"].append(allowing(10, 11, fill=fill))
    with pytest.raises(ValueError, match="after logitsieve's"):
        model.generate(torch.tensor([PROMPT]), max_new_tokens=1, **kwargs)


@pytest.mark.parametrize("chains", [[CHAIN], ["Allow([10])", "Allow([10, 12]) | Temperature(50)"]])
def test_a_mask_after_the_draw_is_noticed_in_another_list_too(model, chains):
    model.generation_config.update(eos_token_id=None)
    kwargs = generate_kwargs(chains, seed=7)
    kwargs["logits_processor"] = [*kwargs["logits_processor"], allowing(10, 11)]
    with pytest.raises(ValueError, match="after logitsieve's"):
        model.generate(torch.tensor([PROMPT] * len(chains)), max_new_tokens=NEW, **kwargs)


def test_other_processors_may_come_first_or_only_watch(model):
    kwargs, seen = generate_kwargs(CHAIN, seed=7), []
    kwargs["logits_processor"].insert(0, allowing(10, 11, 12))
    kwargs["logits_processor"].append(lambda _, scores: seen.append(int(scores.argmax())) or scores)
    assert generate(model, kwargs) == by_hand(model, f"Allow([10, 11, 12]) | {CHAIN}") == seen


def test_token_0_as_padding_or_as_a_draft_is_no_mistake(model, make_model):
    model.generation_config.update(eos_token_id=9)
    kwargs = generate_kwargs(["Allow([9])", f"Ban([9]) | {CHAIN}"], seed=7)
    output = model.generate(torch.tensor([PROMPT] * 2), max_new_tokens=NEW, **kwargs)
    assert output[0, 4:].tolist() == [9] + [0] * (NEW - 1)

    chain, assistant = "Ban([9]) | Greedy()", make_model(1)
    assistant.lm_head.weight.data[:] = 0
    found = generate(model, generate_kwargs(chain), assistant_model=assistant)
    assert found == by_hand(model, chain)


def test_an_assistant_with_another_tokenizer_is_refused(model, tokenizer, make_model):
    other = train_tokenizer(270)
    small, kwargs = make_model(1, vocab_size=len(other)), generate_kwargs(CHAIN, seed=7)
    options = {"assistant_model": small, "tokenizer": tokenizer, "assistant_tokenizer": other}
    with pytest.raises(ValueError, match="another tokenizer"):
        generate(model, kwargs, **options)
    for one in (small, model, small):
        assert generate(one, kwargs) == by_hand(one)


def test_padding_is_not_history(model):
    ids = torch.tensor([PROMPT, [0, 0, 50, 51]])
    mask = (ids != 0).long()
    seen = []

    class Spy(ls.Stage):
        def apply(self, logits, context):
            seen.append(context.prompt.tolist())
            return logits

    kwargs = generate_kwargs([CHAIN, Spy() | ls.parse(CHAIN)], seed=[7, 8], attention_mask=mask)
    output = model.generate(ids, attention_mask=mask, max_new_tokens=NEW, **kwargs)
    assert output[:, 4:].tolist() == [by_hand(model), by_hand(model, prompt=[50, 51], seed=8)]
    assert seen == [[50, 51]] * NEW


def test_a_finished_row_does_not_disturb_the_others(model):
    model.generation_config.pad_token_id = 1
    kwargs = generate_kwargs(["Allow([0])", CHAIN], seed=7)
    output = model.generate(torch.tensor([PROMPT] * 2), max_new_tokens=NEW, **kwargs)
    assert output[:, 4:].tolist() == [[0] + [1] * (NEW - 1), by_hand(model, lane=1)]


def test_the_same_kwargs_serve_one_prompt_after_another(model):
    kwargs = generate_kwargs(CHAIN, seed=7)
    longer = [*PROMPT, *by_hand(model), 60, 61]
    for prompt in (PROMPT, PROMPT, [*PROMPT, 9], [44], PROMPT, longer):
        assert generate(model, kwargs, prompt) == by_hand(model, prompt=prompt)
    unseeded = generate_kwargs("Ban([0]) | Temperature(9)")
    assert generate(model, unseeded) != generate(model, unseeded)


@pytest.mark.parametrize("draft", ["another model", "itself", "lookup"])
def test_assisted_decoding_gives_the_same_tokens(model, make_model, draft):
    options = {"assistant_model": make_model(draft == "another model")}
    options = {"prompt_lookup_num_tokens": 3} if draft == "lookup" else options
    prompt = PROMPT * 3
    found = generate(model, generate_kwargs(CHAIN, seed=7), prompt, **options)
    assert found == by_hand(model, prompt=prompt)


def test_pipeline_and_streamer(model, tokenizer):
    prompt = tokenizer.encode("The lamp")
    expected = tokenizer.decode(by_hand(model, prompt=prompt))
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    kwargs = generate_kwargs(CHAIN, seed=7) | {"max_new_tokens": NEW, "streamer": streamer}
    (output,) = pipe("The lamp", return_tensors=True, **kwargs)
    assert tokenizer.decode(output["generated_token_ids"][len(prompt) :]) == expected
    assert "".join(streamer) == expected


def test_output_logits_stay_the_models_own(model):
    ids = torch.tensor([PROMPT])
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, **options, **generate_kwargs(CHAIN))
    torch.testing.assert_close(output.logits[0], model(ids).logits[:, -1])


def test_guidance(model):
    def negative(generated):
        return model(torch.cat([torch.tensor([[9, 8]]), generated], dim=1)).logits[:, -1]

    chain = "Guidance(3) | Ban([0])"
    found = generate(model, generate_kwargs(chain, seed=7, negative=negative))
    assert found == by_hand(model, chain, against=[9, 8])


def test_beam_search_is_refused(model):
    with pytest.raises(ValueError, match="beam search"):
        generate(model, generate_kwargs(CHAIN), num_beams=2)


def test_scores_that_are_kept_are_not_written_over(model):
    options = generate_kwargs(CHAIN, seed=7) | {"max_new_tokens": NEW, "output_scores": True}
    options["output_logits"] = True
    output = model.generate(torch.tensor([PROMPT]), return_dict_in_generate=True, **options)
    sampler = ls.Sampler(CHAIN, seed=7, prompt=PROMPT)
    for scores, logits in zip(output.scores, output.logits, strict=True):
        torch.testing.assert_close(scores, sampler.logprobs(logits))
        sampler(logits)
    assert sampler.generated == [by_hand(model)]
