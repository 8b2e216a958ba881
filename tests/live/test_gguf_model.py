"""`ls.generate` on GGUF files."""

import gc
import json
import subprocess
import sys
import weakref

import numpy as np
import pytest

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


def test_a_real_model_writes_the_same_in_both_engines():
    models = [ls.load_model(name) for name in (data.MODEL, data.model_as_gguf())]
    schema = {"type": "object", "properties": {"height": {"type": "integer", "maximum": 99}}}
    schema |= {"required": ["height"], "additionalProperties": False}
    texts = [ls.generate(one, QUESTION, CHAIN, 3, 20, avoid="lighthouse").text for one in models]
    assert texts[0] == texts[1]
    assert "lighthouse" not in texts[0].lower()
    assert (
        json.loads(ls.generate(models[1], QUESTION, CHAIN, 3, schema=schema).text)["height"] <= 99
    )
