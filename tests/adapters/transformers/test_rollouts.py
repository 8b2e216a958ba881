"""`rollout` against `generate`, and against `score` on a trainer's forward pass."""

import numpy as np
import pytest
import torch
import transformers
from transformers_calls import CHAIN, IDS, NEW, PADDED, SMALL

import logitsieve as ls
from logitsieve.adapters.transformers import generate, rollout

BATCH = {"input_ids": PADDED, "attention_mask": (PADDED != 0).long(), "max_new_tokens": NEW}


@pytest.fixture(scope="module")
def model(make_model):
    return make_model()


def assert_scores_as_drawn(model, chain, done, **given):
    mask = torch.cat([done.prompt, done.tokens], 1) >= 0
    hidden = model.base_model(done.sequences, attention_mask=mask).last_hidden_state
    found = ls.score(
        hidden[:, done.prompt.shape[1] - 1 : -1], done.tokens, chain, kept=done.kept, raw=False,
        head=ls.Head.from_model(model), prompt=done.prompt, seed=done.seed, **given,
    )  # fmt: skip
    torch.testing.assert_close(found.logprob, done.logprobs, atol=1e-4, rtol=0)
    assert torch.equal(found.drawn, done.tokens)


@pytest.mark.parametrize(
    "chain",
    [
        "",
        CHAIN,
        "XTC(0.05, 0.5) | Temperature(0.8)",
        ls.Between(43, 7, ls.TopP(0.9), ls.Temperature(2), budget=3),
    ],
    ids=str,
)
def test_it_has_the_tokens_of_generate_and_the_logprobs_of_score(model, chain):
    given = BATCH | {"seed": 7, "n": 3, "eos_token_id": list(range(200, 225))}
    done = rollout(model, chain, **given)
    assert torch.equal(done.sequences, generate(model, chain, **given))
    assert_scores_as_drawn(model, chain, done)
    lengths = (done.tokens >= 0).sum(1).tolist()
    assert len(set(lengths)) > 1
    for tokens, kept, length in zip(done.tokens.tolist(), done.kept, lengths, strict=True):
        assert length == NEW or 200 <= tokens[length - 1] < 225
        assert [len(ids) for ids in kept[length:]] == [0] * (len(tokens) - length)
        assert chain != "" or kept[:length] == [None] * length


def test_without_a_seed_it_says_which_it_took(model):
    done = rollout(model, CHAIN, **BATCH)
    assert torch.equal(rollout(model, CHAIN, seed=done.seed, **BATCH).tokens, done.tokens)


@pytest.mark.parametrize("eos", [0, None])
def test_a_text_that_a_criterion_stops_ends_there_whatever_is_drawn_next(model, eos):
    def first_row(input_ids, scores, **_):
        return torch.tensor([input_ids.shape[1] >= 6, False])

    chain = "Ban([0], until=2) | LogitBias({0: 99})"
    done = rollout(model, chain, **BATCH, stopping_criteria=[first_row], eos_token_id=eos)
    assert (done.tokens[:, :3] >= 0).tolist() == [[True, True, False], [True] * 3]


@pytest.mark.parametrize("chain", ["Temperature(0.9)", "TopK(5)"])
def test_the_sets_lack_what_was_removed_ahead_of_the_chain(model, chain):
    given = {"min_new_tokens": 3, "eos_token_id": list(range(100))}
    done = rollout(model, chain, seed=1, **BATCH, **given)
    assert min(ids.min() for text in done.kept for ids in text[:3]) >= 100
    assert_scores_as_drawn(model, chain, done)


@pytest.mark.parametrize("drafts", ["assistant_model", "prompt_lookup_num_tokens"])
def test_drafts_change_nothing(model, make_model, drafts):
    assistant = make_model()
    assistant.lm_head.weight.data *= 0.5
    given = {"seed": 7, "input_ids": IDS.repeat(1, 2), "max_new_tokens": NEW}
    chain, option = "Ban([0]) | TopP(0.5)", assistant if drafts == "assistant_model" else 3
    found, plain = (rollout(model, chain, **given, **more) for more in ({drafts: option}, {}))
    assert torch.equal(found.tokens, plain.tokens)
    torch.testing.assert_close(found.logprobs, plain.logprobs, atol=1e-4, rtol=0)
    np.testing.assert_equal(found.kept, plain.kept)


def test_embeddings_and_a_chain_and_a_seed_for_each_prompt(model):
    chains, given = ["TopK(3)", "MinP(0.1)"], {"seed": [4, 5], "n": 2}
    embedded = BATCH | {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(PADDED)}
    done = rollout(model, chains, **given, **BATCH)
    assert torch.equal(rollout(model, chains, **given, **embedded).tokens, done.tokens)
    assert_scores_as_drawn(model, np.repeat(chains, 2).tolist(), done, lane=[0, 1, 0, 1])


def test_an_encoder_decoder_model():
    torch.manual_seed(0)
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**SMALL)).eval()
    done = rollout(model, CHAIN, seed=7, n=2, input_ids=IDS, max_new_tokens=5)
    hidden = model.model(IDS.repeat(2, 1), decoder_input_ids=done.sequences[:, :-1])[0]
    given = {"head": ls.Head.from_model(model), "kept": done.kept, "prompt": done.prompt}
    found = ls.score(hidden, done.tokens, CHAIN, **given)
    torch.testing.assert_close(found.logprob, done.logprobs, atol=1e-4, rtol=0)


def test_no_scores_are_kept_even_if_the_models_config_asks(make_model):
    def sees_no_scores(input_ids, scores, **_):
        assert scores is None
        return torch.tensor([False, False])

    model = make_model()
    model.generation_config.update(output_scores=True, return_dict_in_generate=True)
    assert rollout(model, CHAIN, **BATCH, stopping_criteria=[sees_no_scores]).tokens.shape == (
        2,
        NEW,
    )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"output_scores": True}, "cannot take output_scores: use generate"),
        ({"temperature": 0.7}, "use the stage Temperature"),
        ({"bad_words_ids": [[5]]}, "row 0: no token is left after stage 1"),
    ],
)
def test_errors(model, given, words):
    with pytest.raises(ValueError, match=words):
        rollout(model, "Allow([5])", **BATCH, **given)
