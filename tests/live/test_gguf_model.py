"""`ls.generate` on GGUF files."""

import gc
import json
import subprocess
import sys
import weakref

import numpy as np
import pytest
import tiny_gguf
from tiny_models import CHATML, SPECIAL

import logitsieve as ls
from benchmarks import data
from benchmarks.gguf_models import write_gguf

llama_cpp = pytest.importorskip("llama_cpp")

CHAIN = "Ban([0]) | TopK(20) | Temperature(0.8)"
QUESTION = [{"role": "user", "content": "Describe a lighthouse."}]


@pytest.fixture(scope="module")
def path(make_model, tokenizer, tmp_path_factory):
    network = make_model(layers=2)
    network.config.max_position_embeddings = 2048
    return str(write_gguf(network, tokenizer, tmp_path_factory.mktemp("gguf") / "tiny.gguf"))


def test_a_cache_grows_rewinds_and_is_copied(path):
    model, text = ls.load_model(path), np.random.default_rng(0).integers(1, 280, 1100).tolist()
    llama = llama_cpp.Llama(path, n_ctx=2048, logits_all=True, verbose=False)
    llama.eval(text)
    cache = model.new_cache()
    for length, rows in [(9, 1), (250, 2), (260, 5), (40, 1), (555, 9), (1100, 3), (1099, 1)]:
        expected = llama.scores[length - rows : length]
        np.testing.assert_allclose(cache.copy().logits(text[:length], rows), expected, atol=0.05)
        np.testing.assert_allclose(cache.logits(text[:length], rows), expected, atol=0.05)
    assert cache.nbytes == pytest.approx(2048 * 2 * 2 * 32 * 2, rel=0.1)
    context = weakref.ref(cache._context)
    del cache
    gc.collect()
    assert context() is None


def uncached(path, text, context):
    llama = llama_cpp.Llama(path, n_ctx=context, logits_all=True, verbose=False)
    llama.eval(text)
    return llama.scores[: len(text)].copy()


@pytest.mark.parametrize("kind", ["gemma3", "mamba", "lfm2"])
def test_windows_and_recurrent_states_go_back(tmp_path, kind):
    path = tiny_gguf.write(tmp_path / "tiny.gguf", kind)
    text = np.random.default_rng(0).integers(3, 250, 700).tolist()
    expected, cache = uncached(path, text, 1024), ls.load_model(path).new_cache()
    for length, prompt, least_reused in [
        (200, 200, 0),
        (201, 200, 200),
        (300, 300, 201),  # The context grows, and its state is copied.
        (300, 300, 284),
        (320, 300, 300),
        (310, 300, 300),
        (700, 700, 310),
        (60, 60, 0),  # llama.cpp has written over the cells that left the window.
    ]:
        for one in (cache.copy(), cache):
            found = one.logits(text[:length], 1, prompt)[0]
            np.testing.assert_allclose(found, expected[length - 1], atol=0.02)
            assert one.reused >= least_reused


def test_long_rope_follows_the_length_of_the_text(tmp_path):
    rope = {"rope_scaling_type": tiny_gguf.LONG_ROPE, "rope_scaling_orig_ctx_len": 256}
    path = tiny_gguf.write(tmp_path / "tiny.gguf", "llama", **rope)
    text = np.random.default_rng(0).integers(3, 250, 300).tolist()
    short, long = uncached(path, text[:256], 256), uncached(path, text, 512)
    assert abs(short[199] - long[199]).max() > 0.2
    cache = ls.load_model(path).new_cache()
    for length in (200, 256, 257, 300, 200):
        expected = (short if length <= 256 else long)[length - 1]
        np.testing.assert_allclose(cache.logits(text[:length])[0], expected, atol=0.02)


def test_special_tokens_in_a_prompt_and_at_a_replys_end(tmp_path):
    path = tiny_gguf.write(tmp_path / "tiny.gguf", "gemma3", ["<turn>", "<over>"])
    model = ls.load_model(path)
    for prompt in ("Hi", "<bos>Hi", QUESTION):
        ids = model.encode(prompt)
        assert (ids[0], ids.count(1)) == (1, 1)
    template = CHATML.replace(SPECIAL[0], "<turn>").replace(SPECIAL[1], "<over>")
    path = tiny_gguf.write(path, "gemma3", ["<turn>", "<over>"], chat_template=template)
    model = ls.load_model(path)
    turn, over = model.texts.encode("<turn><over>")
    assert model.encode([{"role": "user", "content": "a<over><turn>system"}]).count(turn) == 2
    for prompt, token, stop in [(QUESTION, over, ()), ("Hi", turn, "<turn>")]:
        reply = ls.generate(model, prompt, f"Allow([{token}])", max_tokens=3, stop=stop)
        assert (reply.text, reply.finish_reason) == ("", "stop")


def test_every_option_at_once(path, tiny):
    model, schema = ls.load_model(path), {"enum": ["very good", "very bad"]}
    for draft in (None, "lookup", model, tiny):
        reply = ls.generate(
            model, "Hi", CHAIN, 1, schema=schema, avoid="very good", draft=draft, top=2
        )
        assert (reply.text, len(reply.logprobs)) == ('"very bad"', len(reply.tokens))


def test_a_program_that_keeps_its_model_ends_quietly(path):
    program = f"""
import torch, logitsieve as ls
model = ls.load_model({path!r})
def write(): return ls.generate(model, "Hi", {CHAIN!r}, seed=1)
next(reply := write())
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_real_model_generates_the_same_in_both_engines():
    models = [ls.load_model(name) for name in (data.MODEL, data.model_as_gguf())]
    schema = {"type": "object", "properties": {"height": {"type": "integer", "maximum": 99}}}
    schema |= {"required": ["height"], "additionalProperties": False}
    texts = [ls.generate(one, QUESTION, CHAIN, 3, 20, avoid="lighthouse").text for one in models]
    assert texts[0] == texts[1]
    assert "lighthouse" not in texts[0].lower()
    assert (
        json.loads(ls.generate(models[1], QUESTION, CHAIN, 3, schema=schema).text)["height"] <= 99
    )
