"""The adapter on the real mlx-lm: with SmolLM2, and for each of its options with a tiny model."""

import inspect
import re

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from files import page_with
from mlx_lm.generate import generate_step, speculative_generate_step
from mlx_lm.models.cache import make_prompt_cache

import logitsieve as ls
from logitsieve.adapters.mlx_lm import generate, stream_generate
from logitsieve.core.arrays import read_logits

CHAIN = "RepetitionPenalty(1.5) | FrequencyPenalty(0.5) | Ban([0]) | Mirostat(4, eta=0.5)"
PROMPT, NEW = [40, 41, 42, 43], 14


@pytest.fixture(scope="module")
def load(make_model, tokenizer, tmp_path_factory):
    def load(*arguments, **options):
        folder = tmp_path_factory.mktemp("mlx")
        make_model(*arguments, **options).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return mlx_lm.load(str(folder))

    return load


@pytest.fixture(scope="module")
def loaded(load):
    return load()


def by_hand(model, chain=CHAIN, prompt=PROMPT, **options):
    sampler, cache = ls.Sampler(chain, seed=7, prompt=prompt, **options), make_prompt_cache(model)
    model(mx.array([prompt[:-1]]), cache=cache)
    token = prompt[-1]
    for _ in range(NEW):
        token = sampler(np.array(model(mx.array([[token]]), cache=cache)[0, -1].astype(mx.float32)))
    return sampler.generated


def written(loaded, chain=CHAIN, prompt=PROMPT, **options):
    options = {"seed": 7, "max_tokens": NEW} | options
    return [response.token for response in stream_generate(*loaded, prompt, chain, **options)]


def test_a_real_model_in_bfloat16():
    model, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    chain, prompt = f"Ban([2, 'there']) | DRY(0.8, breakers=['.']) | {CHAIN}", "Once upon a time"
    expected = by_hand(
        model, ls.resolve_text(chain, tokenizer._tokenizer), tokenizer.encode(prompt)
    )
    found = generate(model, tokenizer, prompt, chain, seed=7, max_tokens=NEW)
    assert found.strip() == tokenizer.decode(expected).strip()


def test_the_example_in_the_docs(capsys):
    page = page_with("from logitsieve.adapters.mlx_lm import")
    (code,) = (c for c in re.findall(r"```python\n(.*?)```", page, re.S) if "mlx_lm" in c)
    exec(code, {})
    assert capsys.readouterr().out.strip()


def test_greedy_is_mlx_lms_own(loaded, capsys):
    expected = mlx_lm.generate(*loaded, "The lamp", max_tokens=NEW)
    assert generate(*loaded, "The lamp", "Greedy()", max_tokens=NEW, verbose=True) == expected
    assert "tokens" in capsys.readouterr().out


HARMLESS = {
    "max_kv_size": 64, "prefill_step_size": 2, "kv_bits": None, "kv_group_size": 32,
    "quantized_kv_start": 99, "prompt_progress_callback": lambda *_: None,
    "stream": mx.default_stream(mx.cpu), "num_draft_tokens": 3,
}  # fmt: skip


def test_every_option_is_accounted_for(loaded):
    calls = (mlx_lm.stream_generate, generate_step, speculative_generate_step)
    names = {name for call in calls for name in inspect.signature(call).parameters}
    below = "sampler logits_processors prompt_cache input_embeddings draft_model max_tokens"
    assert names == {*HARMLESS, *below.split(), "model", "tokenizer", "prompt", "kwargs"}
    assert written(loaded, **HARMLESS) == by_hand(loaded[0])
    embeddings = loaded[0].model.embed_tokens(mx.array(PROMPT))
    assert written(loaded, input_embeddings=embeddings, lane=2) == by_hand(loaded[0], lane=2)


def test_other_processors_run_first(loaded):
    def allow(_, logits):
        return mx.where(mx.arange(logits.shape[1]) < 9, logits, -mx.inf)

    expected = by_hand(loaded[0], f"Allow({list(range(9))}) | {CHAIN}")
    assert written(loaded, logits_processors=[allow]) == expected


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("draft", [{"seed": 0}, {"seed": 1}, {"seed": 1, "vocab_size": 320}])
def test_a_draft_model_changes_nothing(loaded, load, draft, count):
    chain = f"Allow({list(range(200))}) | {CHAIN}"
    found = written(loaded, chain, draft_model=load(**draft)[0], num_draft_tokens=count)
    assert found == by_hand(loaded[0], chain)


def test_a_prompt_cache_needs_its_history(loaded):
    cache = make_prompt_cache(loaded[0])
    loaded[0](mx.array([PROMPT[:2]]), cache=cache)
    with pytest.raises(ValueError, match="history="):
        written(loaded, prompt=PROMPT[2:], prompt_cache=cache)
    found = written(loaded, prompt=PROMPT[2:], prompt_cache=cache, history=PROMPT[:2])
    assert found == by_hand(loaded[0])


def test_a_dead_end_raises_only_when_the_text_reaches_it(loaded):
    assert written(loaded, "Allow([0]) | NoRepeatNGram(1)") == [0]
    assert written(loaded, "Allow([5]) | NoRepeatNGram(1)", max_tokens=1) == [5]
    with pytest.raises(ValueError, match="no token is left after stage 2"):
        written(loaded, "Allow([5]) | NoRepeatNGram(1)")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sampler": min}, "sampler"),
        ({"chain": "Guidance(2)"}, "Guidance"),
        ({"prompt": [], "input_embeddings": mx.zeros((2, 32))}, "input_embeddings"),
        ({"draft_model": object(), "max_tokens": -1}, "max_tokens"),
        ({"draft_model": object(), "num_draft_tokens": 0}, "num_draft_tokens"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(loaded, options, words):
    with pytest.raises(ValueError, match=words):
        written(loaded, **options)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32, mx.float64], ids=str)
def test_mlx_arrays_are_read_in_place(dtype):
    logits = (mx.random.normal((3, 200), key=mx.random.key(0)) * 3).astype(dtype, stream=mx.cpu)
    assert np.shares_memory(read_logits(logits)[0], read_logits(logits)[0])
    for rows in (logits, logits[:, ::2], logits[1]):
        expected = ls.probs(rows.tolist(), "TopK(5)")
        np.testing.assert_allclose(ls.probs(rows, "TopK(5)"), expected, rtol=1e-5)
