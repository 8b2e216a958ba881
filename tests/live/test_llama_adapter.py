"""The drop-in Llama on the real library, with a tiny model that is written here."""

import json
import pickle
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
from files import page_with

import logitsieve as ls
from benchmarks import data
from benchmarks.gguf_models import write_gguf
from logitsieve.adapters.llama_cpp import Llama, Tokenizer, last_logits

CHAIN = "RepetitionPenalty(1.5) | Allow(%s) | Mirostat(4, eta=0.5)" % list(range(33, 91))  # noqa: UP031
PROMPT, NEW = "The lamp is", 12
CHAT = [{"role": "user", "content": "The sea"}]


@pytest.fixture(scope="module")
def path(make_model, tokenizer, tmp_path_factory):
    return str(write_gguf(make_model(), tokenizer, tmp_path_factory.mktemp("gguf") / "tiny.gguf"))


@pytest.fixture
def load(path):
    return lambda cls=Llama, **options: cls(path, n_ctx=96, verbose=False, **options)


@pytest.fixture
def by_hand(load):
    def write(chain=CHAIN, prompt=PROMPT, seed=7):
        llama = load(llama_cpp.Llama)
        tokens = llama.tokenize(prompt.encode(), special=True)
        sampler = ls.Sampler(chain, seed=seed, prompt=tokens)
        for _ in range(NEW):
            llama.eval(tokens)
            tokens = [sampler(last_logits(llama))]
        return llama.detokenize(sampler.generated).decode()

    return write


def text_of(reply):
    choices = [reply["choices"][0]] if isinstance(reply, dict) else [c["choices"][0] for c in reply]
    parts = (
        c.get("text") or (c.get("message") or c.get("delta", {})).get("content") for c in choices
    )
    return "".join(filter(None, parts))


@pytest.mark.parametrize("stream", [False, True])
def test_completions_and_chats_draw_what_a_sampler_draws(stream, load, by_hand):
    options, expected = {"max_tokens": NEW, "stream": stream}, by_hand()
    llama = load(chain=CHAIN, seed=7)
    assert text_of(llama(PROMPT, **options)) == expected
    assert text_of(llama.create_completion(PROMPT, **options)) == expected  # From the cache.
    assert text_of(llama(PROMPT, seed=2**63, **options)) == by_hand(seed=2**63) != expected
    assert text_of(load()(PROMPT, chain=CHAIN, seed=7, **options)) == expected
    chat = by_hand(prompt="User: The sea\nAnswer:")
    assert text_of(llama.create_chat_completion(CHAT, **options)) == chat
    assert text_of(load().create_chat_completion(CHAT, chain=CHAIN, seed=7, **options)) == chat


def test_a_stream_keeps_its_chain_until_it_is_read(load, by_hand):
    llama = load(chain="Greedy()")
    stream = llama(PROMPT, chain=CHAIN, seed=7, max_tokens=NEW, stream=True)
    assert text_of(llama(PROMPT, max_tokens=NEW)) != by_hand() == text_of(stream)


def test_caches_pickles_and_drafts_change_nothing(load, by_hand):
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    llama = load(chain=CHAIN, seed=7)
    llama.set_cache(llama_cpp.LlamaRAMCache())
    for prompt in (PROMPT, "The sea", PROMPT, f"{PROMPT} lit"):
        assert text_of(llama(prompt, max_tokens=NEW)) == by_hand(prompt=prompt)
    assert text_of(pickle.loads(pickle.dumps(llama))(PROMPT, max_tokens=NEW)) == by_hand()
    chain, drafts = "Allow([40, 41]) | FrequencyPenalty(0.5)", LlamaPromptLookupDecoding(1, 3)
    drafting = load(chain=chain, seed=7, draft_model=drafts, logits_all=True)
    assert text_of(drafting(PROMPT, max_tokens=NEW)) == by_hand(chain)


def test_a_loop_over_eval_and_sample(load, by_hand):
    llama = load(chain=CHAIN, seed=7)
    for _ in range(2):
        llama.reset()
        tokens, written = llama.tokenize(PROMPT.encode()), []
        for _ in range(NEW):
            llama.eval(tokens)
            written += (tokens := [llama.sample()])
        assert llama.detokenize(written).decode() == by_hand()


def test_a_loop_may_change_its_mind(load):
    llama, drawn = load(seed=1), []
    sampler = ls.Sampler("Temperature(5)", seed=1, prompt=[70])
    llama.eval([70])
    for forced in range(100, 108):  # The text goes on, though not with the token drawn.
        logits = last_logits(llama)
        assert llama.sample(temp=5, top_k=0, top_p=1, min_p=0) == sampler.copy()(logits)
        sampler.accept(forced)
        llama.eval([forced])
    assert llama.sample(temp=0) == last_logits(llama).argmax()
    llama.chain = "Temperature(99)"
    for _ in range(8):
        drawn.append(next(llama.generate(drawn[-1:] or [70], reset=False)))
    assert len(set(drawn)) > 4


def test_nothing_outlives_its_call_or_its_state(load):
    llama = load(chain="Allow([40, 41]) | LogitBias({40: 50}) | PresencePenalty(99, history='all')")
    llama.eval([70, 71, 60])
    state = llama.save_state()
    llama([40], chain="Allow([50])", max_tokens=1)
    llama.eval([50])
    assert llama.sample() == 41
    llama.load_state(state)
    llama.eval([41])
    assert llama.sample() == 40


def test_a_context_that_differs_long_ago_is_another_text(load):
    chain = "Allow([40, 41]) | LogitBias({40: 50}) | PresencePenalty(99, history='all')"
    llama = load(chain=chain)
    for first, expected in [([40], 41), ([41], 40)]:
        llama.n_tokens = 0
        llama.eval(first + [70] * (70 + 41 - expected))
        assert llama.sample() == expected


def test_an_images_positions_are_no_part_of_the_history(load):
    def see(*, llama, **_):  # What the library's handlers of images do.
        llama.reset()
        llama.input_ids[:] = [-9, 40] * (len(llama.input_ids) // 2)
        llama.eval([70])
        llama._batch.set_batch(batch=[50] * 4, n_past=1, logits_all=False)
        llama._ctx.decode(llama._batch)
        llama.n_tokens = 5
        llama.eval([71])
        return llama.create_completion(llama.input_ids[:6].tolist(), max_tokens=1)

    chain = "Allow([40, 41]) | LogitBias({40: 50}) | PresencePenalty(99, history='all')"
    llama = load(chain=chain, chat_handler=see)
    assert text_of(llama.create_chat_completion([])).encode() == llama.detokenize([40])


def test_long_tokens_keep_their_text():
    words = Tokenizer(llama_cpp.Llama(data.model_as_gguf(), vocab_only=True, verbose=False))
    assert words.decode([3299]) == "\n" + " " * 32


def test_no_seed_is_fresh(load):
    llama = load(chain="Temperature(9)")
    assert len({text_of(llama(PROMPT, max_tokens=NEW)) for _ in range(4)}) > 1


def test_with_no_chain_the_librarys_arguments_decide(load):
    options = {"max_tokens": NEW, "temperature": 0, "repeat_penalty": 1.4, "presence_penalty": 1}
    assert text_of(load()(PROMPT, **options)) == text_of(load(llama_cpp.Llama)(PROMPT, **options))
    ours, theirs = (load(cls, last_n_tokens_size=-1) for cls in (Llama, llama_cpp.Llama))
    assert text_of(ours(PROMPT, **options)) == text_of(theirs(PROMPT, **options))
    with pytest.warns(UserWarning, match="temperature"):
        load(chain=CHAIN)(PROMPT, **options)


def test_grammars_and_schemas_hold(load):
    llama = load(chain="TopK(2) | Temperature(3)")
    grammar = llama_cpp.LlamaGrammar.from_string('root ::= [a-c]{3} "-" [0-9]', verbose=False)
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    for seed in range(4):
        assert re.fullmatch(r"[a-c]{3}-\d", text_of(llama(PROMPT, grammar=grammar, seed=seed)))
        form = {"type": "json_object", "schema": schema}
        reply = llama.create_chat_completion(CHAT, response_format=form, seed=seed)
        assert isinstance(json.loads(text_of(reply))["a"], bool)
    with pytest.raises(ValueError, match="grammar"):
        llama(PROMPT, grammar=llama_cpp.LlamaGrammar.from_string("root ::= (", verbose=False))


def test_bias_processors_stops_and_text_in_a_chain(load, by_hand):
    llama, (x, y) = load(chain="Greedy()"), load().tokenize(b"xy")
    assert text_of(llama(PROMPT, max_tokens=2, logit_bias={x: 99})) == "xx"
    no_x = llama_cpp.LogitsProcessorList(
        [lambda _, z: np.where(np.arange(len(z)) == x, -np.inf, z)]
    )
    assert (
        text_of(llama(PROMPT, max_tokens=2, logit_bias={x: 99, y: 50}, logits_processor=no_x))
        == "yy"
    )
    assert (
        text_of(llama(PROMPT, max_tokens=1, logit_bias={x: 99, y: 50}, chain="Ban(['x'])")) == "y"
    )
    text = by_hand()
    reply = llama(PROMPT, chain=CHAIN, seed=7, max_tokens=NEW, stop=[text[5:7]])
    assert text_of(reply) == text[: text.index(text[5:7])]


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_in_a_stage_reaches_the_caller(stream, load, by_hand):
    @dataclass(frozen=True)
    class Broken(ls.Stage):
        def apply(self, logits, context):
            return logits * (1 // (2 - len(context.generated)) + 1)

    llama = load(chain=CHAIN, seed=7)
    with pytest.raises(ZeroDivisionError):
        text_of(llama(PROMPT, chain=Broken(), seed=1, stream=stream))
    assert text_of(llama(PROMPT, max_tokens=NEW)) == by_hand()


def command(*words):
    code = "import sys; sys.modules['torch'] = None; from logitsieve.cli import main; main()"
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)


def test_the_commands_need_no_torch(path, by_hand):
    options = ["--model", path, "--chain", CHAIN, "--seed", "7"]
    written = command("generate", "The sea", *options, "--max-tokens", str(NEW))
    assert written.stdout == by_hand(prompt="User: The sea\nAnswer:") + "\n", written.stderr
    report = command("explain", PROMPT, *options, "--no-chat-template", "--json", "--token", "lamp")
    assert json.loads(report.stdout)["text"] == by_hand()[0]
    guided = ["--model", path, "--chain", "Guidance(2) | Ban([0])", "--negative-prompt", "dark"]
    assert "end of the model's context" in command("generate", "lamp", *guided).stderr


def test_a_damaged_file_is_named(path, tmp_path):
    for size in (0, 3000, 60_000):
        (damaged := tmp_path / "damaged.gguf").write_bytes(Path(path).read_bytes()[:size])
        result = command("generate", "--model", str(damaged))
        assert result.returncode == 1
        assert "error: llama.cpp cannot load the model" in result.stderr


def test_greedy_is_llama_cpps_own_on_a_real_model():
    path, question = (
        data.model_as_gguf(),
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    theirs = llama_cpp.Llama(path, verbose=False).create_chat_completion(
        question, temperature=0, max_tokens=60
    )
    ours = Llama(path, chain=ls.Greedy(), verbose=False).create_chat_completion(
        question, max_tokens=60
    )
    assert text_of(ours) == text_of(theirs)
    assert "Paris" in text_of(ours)


def test_the_example_in_the_docs(path, tmp_path, monkeypatch):
    page = page_with("from logitsieve.adapters.llama_cpp import")
    (example,) = re.findall(r"```python\n(from logitsieve.adapters.llama_cpp.*?)```", page, re.S)
    exec(example.replace("model.gguf", path), names := {})
    assert names["reply"]["choices"]
