"""Steps, turns, rewinds, drafts and chunked prefill, held to forward passes with no cache."""

import json
from pathlib import Path

import architectures
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import CHATML

import logitsieve as ls

TEXT = np.random.default_rng(0).integers(1, 250, 120).tolist()
NOT_CAUSAL = {"cpmant", "prophetnet", "xlm", "xlnet"}
NO_CACHE = {"dory", "openai-gpt", "recurrent_gemma", "reformer", "rwkv", "xlstm", "zamba2"}
LONG_ROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 44,
    "short_factor": [1.0] * 8, "long_factor": [4.0] * 8,
}  # fmt: skip
LETTERS = f"Allow({architectures.WORDS.encode('abcdefgh')})"


def assert_close(found, network, ids):
    with torch.inference_mode():
        expected = network(torch.tensor([ids]), use_cache=False).logits[0, -1].numpy()
    is_used = expected > -1e4
    spread = expected[is_used].std()
    np.testing.assert_allclose(found[is_used], expected[is_used], rtol=0, atol=1e-3 * spread)


def check_every_use(model, network):
    cache, other = model.new_cache(), [*TEXT[:38], *TEXT[80:]]
    for text, length, rows, prompt in [
        (TEXT, 2, 1, 2),
        (TEXT, 3, 1, 2),  # A step.
        (TEXT, 40, 1, 40),  # A turn.
        (TEXT, 41, 1, 40),
        (TEXT, 46, 4, 40),  # A draft.
        (TEXT, 43, 1, 40),  # A rewind.
        (other, 70, 1, 70),  # A turn that rewrites the end of the last prompt.
        (other, 71, 1, 70),
        (TEXT, 12, 1, 12),  # A rewind beyond any window.
    ]:
        cache = cache.copy() if length == 43 else cache
        while length == prompt and cache.prefill_chunk(text[:length], 10):
            pass
        logits = cache.logits(text[:length], rows, prompt)
        assert len(logits) == rows
        for end, row in enumerate(logits, length - rows + 1):
            assert_close(row, network, text[:end])
    _, past = model.next_batch([TEXT[:44], other[:44]])
    logits, _ = model.next_batch([TEXT[44:45], other[44:45]], past)
    assert_close(logits[1].numpy(), network, other[:45])


@pytest.mark.sampled(23)
@pytest.mark.parametrize("kind", architectures.KINDS)
def test_an_architecture_is_right_or_refused(tmp_path, kind):
    network = architectures.build(tmp_path, kind)
    if kind in NOT_CAUSAL:
        with pytest.raises(ValueError, match="not a causal language model"):
            ls.load_model(tmp_path)
        return
    model = ls.load_model(tmp_path)
    assert model.support.has_cache == (kind not in NO_CACHE)
    check_every_use(model, network)


@pytest.mark.parametrize("kind", ["phi3", "phimoe", "llama"])
def test_long_rope_on_both_sides_of_its_switch(tmp_path, kind):
    rope = LONG_ROPE | ({"short_mscale": 1.0, "long_mscale": 1.2} if kind == "phimoe" else {})
    own = {"original_max_position_embeddings": 44} if kind == "phi3" else {}
    network = architectures.build(tmp_path, kind, rope_parameters=rope, **own)
    check_every_use(ls.load_model(tmp_path), network)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "kind", ["qwen3_5_text", "qwen3_next", "lfm2", "mamba2", "gemma3_text", "gpt_oss", "mamba"]
)
def test_a_turn_reuses_the_cache_and_says_how_much(tmp_path, kind, model_runs):
    from served import serving

    architectures.build(tmp_path, kind)
    # As Qwen3.5's does, it opens a reply with text that it leaves out of earlier replies.
    template = CHATML.replace("assistant\n", "assistant\n<think>\n")
    (tmp_path / "chat_template.jinja").write_text(template)
    model = ls.load_model(tmp_path)
    chat, least = [{"role": "user", "content": "A question. " * 8}], 0
    with serving(model) as served:
        for is_repeat in (False, True, False, False):
            model_runs.clear()
            reply = served.chat(chat, extra={"chain": LETTERS}, max_tokens=5)
            usage, text = reply.usage, reply.choices[0].message.content
            cached = usage.prompt_tokens_details.cached_tokens
            assert sum(map(len, model_runs)) == usage.prompt_tokens - cached + 4
            assert cached >= least or kind == "mamba"
            assert text == ls.generate(model, chat, LETTERS, 7, 5).text
            least = usage.prompt_tokens - 16
            if is_repeat or len(chat) > 1:
                chat += [{"role": "assistant", "content": text}, {"role": "user", "content": "So"}]


@pytest.mark.parametrize("kind", ["qwen3_next", "gemma3_text"])
def test_going_back_for_a_phrase_does_not_run_the_prompt_again(tmp_path, kind, model_runs):
    architectures.build(tmp_path, kind)
    model = ls.load_model(tmp_path)
    model_runs.clear()
    chain, avoid = f"{LETTERS} | Temperature(99)", [f"*{a}{b}*" for a in "ab" for b in "abcd"]
    assert "ab" not in ls.generate(model, "Prompt. " * 12, chain, 1, 100, avoid=avoid).text
    assert len(model_runs) > 102
    assert max(map(len, model_runs[1:])) <= 33


def test_missing_weights_are_refused(tmp_path):
    architectures.build(tmp_path, "llama")
    weights = load_file(path := tmp_path / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(ValueError, match=r"lacks the weights lm_head\.weight"):
        ls.load_model(tmp_path)


def test_a_checkpoint_with_no_tokenizer_is_refused(tmp_path):
    architectures.build(tmp_path, "qwen2")
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ValueError, match="tokenizer"):
        ls.load_model(tmp_path)


def test_a_vision_models_template_is_found_with_its_processor(tmp_path):
    architectures.build(tmp_path, "mistral3")
    Path(tmp_path / "chat_template.jinja").unlink()
    template = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}!"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    model = ls.load_model(tmp_path)
    assert model.encode([{"role": "user", "content": "Hi"}]) == model.encode("Hi!")


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}


@pytest.mark.parametrize(
    ("kind", "settings", "size"),
    [
        ("mpt", {"max_seq_len": 50}, 50),
        ("qwen3", {"rope_parameters": YARN}, 1024),
        ("qwen3", {"rope_parameters": YARN | {"original_max_position_embeddings": 128}}, 512),
        ("qwen3", {"rope_parameters": YARN | {"original_max_position_embeddings": 64}}, 256),
        ("roberta", {}, 255),
    ],
)
def test_the_contexts_size(tmp_path, kind, settings, size):
    architectures.build(tmp_path, kind, **settings)
    model = ls.load_model(tmp_path)
    assert model.context_size == size
    assert len(ls.generate(model, "x" * (size - 3), LETTERS, max_tokens=None).tokens) == 3


def test_a_card_that_torch_cannot_use_leaves_the_cpu(model_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert ls.load_model(model_folder).device.type == "cpu"
    with pytest.raises(ValueError, match="there is no device 'cuda'"):
        ls.load_model(model_folder, "cuda")
