"""`logitsieve explain`."""

import io
import json
import pickle
import sys

import numpy as np
import pytest
from commands import assert_refused, run

import logitsieve as ls


def test_explain_shows_the_token_that_generate_draws(generate, model_folder):
    options = ["Hi", "--model", model_folder, "--chain", "Allow([70, 71, 72])", "--seed", 3]
    data = json.loads(run("explain", *options, "--json").stdout)
    assert generate(*options).stdout.startswith(data["text"])
    answer = run("explain", *options, "--token", "lamp").stdout.splitlines()[-2]
    assert answer.startswith('" lamp" had rank')
    assert answer.endswith("removed by Allow([70, 71, 72]), stage 1.")


def test_every_token_of_a_word_is_followed(model_folder, tiny, tokenizer):
    options = ["explain", "The", "--no-chat-template", "--model", model_folder, "--token", "fox"]
    *table, first, _ = run(*options, "--chain", "Ban(['fox'])").stdout.splitlines()
    assert first.startswith(
        '" fox" is 4 tokens, " " + "f" + "o" + "x", and has a chance of 0%: "x"'
    )
    assert first.endswith("removed by Ban(['fox']), stage 1.")
    assert "Ban([(" not in "".join(table)

    chain, prompt = "RepetitionPenalty(2) | AdaptiveP(0.01)", tokenizer.encode("The")
    word = json.loads(run(*options, "--chain", chain, "--json").stdout)["words"][0]
    sampler, chance = ls.Sampler(chain, prompt=prompt), 1.0
    for token in tokenizer.encode(" fox"):
        logits = tiny.new_cache().logits(prompt + sampler.generated)[0]
        chance *= float(sampler.probs(logits)[token])
        sampler.accept(token, logits)
    assert word["chance"] == pytest.approx(chance, rel=1e-3, abs=0)
    assert chance > 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_explain_reads_json_without_torch(tmp_path, monkeypatch, encoding):
    monkeypatch.setitem(sys.modules, "torch", None)
    path = tmp_path / "logits.JSON"
    path.write_bytes('\r\n{"the": 4, "é": 3.0,\r\n"our": 2, "no": "-inf"}\r\n'.encode(encoding))
    options = ["explain", "--logits", path, "--chain", "Ban(['the']) | Greedy()"]
    assert (
        '"our" had rank 3 and 9.00%, and was removed by Greedy()'
        in run(*options, "--token", "our").stdout
    )
    assert json.loads(run(*options, "--json").stdout)["text"] == "é"
    assert_refused(run(*options, "--token", "nope"), "no tokens for 'nope'")


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_explain_reads_npy(tmp_path, plugin):
    path = tmp_path / "row.npy"
    path.write_bytes(npy(np.array([[1, 3, 2]], ">f2")))
    options = ["explain", "--logits", path, "--json", "--plugin", plugin, "--chain"]
    assert json.loads(run(*options, "Only(0)").stdout)["token"] == 0
    penalised = run(*options, "PresencePenalty(5) | Greedy()", "--generated-ids", "1, 1")
    assert json.loads(penalised.stdout)["token"] == 2
    for chain in ("Ban(['a'])", "DRY(1, breakers=['a'])"):
        assert_refused(run(*options, chain), "must name tokens by their ids")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"the,4\na,3", "expected a .npy array or JSON"),
        (b'{"the": 4, "a": ', "line 1 column 17"),
        (b'{"the": "4"}', "logit of 'the' must be a finite number"),
        (b'{"the": NaN}', "not NaN"),
        (b'{"the": true}', "not true"),
        (b'{"a": 1, "a": 2}', "'a' is given twice"),
        (b"{}", "no tokens"),
        (b"[" * 100_000, "nested too deeply"),
        (pickle.dumps([1.0]), "pickle"),
        (npy(np.array([{}], object)), "pickle is never loaded"),
        (npy(np.zeros(50))[:-9], "cut short"),
        (npy(np.zeros((2, 3))), "shape (2, 3)"),
        (npy(np.array(["a"])), "must be numbers"),
        (npy(np.array([1, np.nan])), "NaN"),
    ],
    ids=range(15),
)
def test_a_bad_logits_file_is_refused(tmp_path, content, words):
    (tmp_path / "bad").write_bytes(content)
    assert_refused(run("explain", "--logits", tmp_path / "bad"), words)


def test_explain_needs_one_source():
    assert_refused(run("explain"), "either a PROMPT or --logits")
    assert_refused(run("explain", "--logits", "missing.npy"), "cannot read missing.npy")
