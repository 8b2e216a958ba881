import json
import math
import signal

import numpy as np
import pytest
import torch
from commands import assert_refused, run

import logitsieve as ls
from logitsieve.comparing import corpus
from logitsieve.generation.transformers import TransformersModel

TEXT = "\n\n".join(f"The lamp turns {n} times. The <b>sea</b> is dark." for n in range(20))
MEASURES = {"perplexity", "rep", "distinct", "zipf", "loops"}
PREVIOUS = """
import numpy as np
import logitsieve as ls

class Previous(ls.Stage):
    def apply(self, logits, context):
        previous = [*context.prompt, *context.generated][-1]
        return np.where(np.arange(len(logits)) == previous, logits, -np.inf)
"""


@pytest.fixture
def compare(model_folder, tmp_path):
    def call(*arguments, chains=("Greedy()", "Ban([0])"), text=None):
        path = tmp_path / "human.txt"
        path.write_bytes(TEXT.encode() if text is None else text)
        common = ["--model", model_folder, "--text", path, "--seed", 3, "--max-tokens", 12]
        chained = [word for chain in chains for word in ("--chain", chain)]
        return run("compare", *common, "--prompts", 4, *chained, *arguments)

    return call


def test_perplexities_are_the_models_own_for_the_seeds_tokens(compare, make_model, tokenizer):
    chain, model = "Ban([0]) | RepetitionPenalty(2) | TopK(9)", make_model()
    found = json.loads(compare("--json", "--batch", 3, chains=[chain]).stdout)

    def logits(ids):
        return model(torch.tensor([ids])).logits[0].detach()

    def surprise(prompt, tokens):
        rows = logits(prompt + tokens)[len(prompt) - 1 : -1]
        return torch.nn.functional.cross_entropy(rows, torch.tensor(tokens)).item()

    human, written = [], []
    for lane, (prompt, own) in enumerate(corpus.choose_passages([TEXT], tokenizer, 4, 12, 3)):
        sampler = ls.Sampler(chain, seed=3, lane=lane, prompt=prompt)
        for _ in range(12):
            sampler(logits(prompt + sampler.generated)[-1])
        human.append(surprise(prompt, own))
        written.append(surprise(prompt, sampler.generated))
    assert found["human"]["perplexity"] == pytest.approx(math.exp(np.mean(human)), rel=1e-4)
    assert found["chains"][0]["perplexity"] == pytest.approx(math.exp(np.mean(written)), rel=1e-4)


def test_a_plugin_may_read_the_previous_token(compare, tmp_path):
    (plugin := tmp_path / "previous.py").write_text(PREVIOUS)
    result = compare("--json", "--plugin", plugin, chains=["Previous()"])
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["chains"][0]["distinct_1"] == pytest.approx(1 / 12)


def test_json_has_plain_numbers_and_intervals(compare):
    found = json.loads(compare("--json", chains=["greedy", "", "Allow([0])"]).stdout)
    assert [one["chain"] for one in found["chains"]] == ["Greedy()", "", "Allow([0])"]
    assert found["chains"][2]["length"] == 0  # The end token is no part of a text.
    for one in [found["human"], *found["chains"]]:
        assert all(type(one[name]) is float and math.isfinite(one[name]) for name in MEASURES)
        assert all(len(one["intervals"][name]) == 2 for name in MEASURES)


def test_the_table_and_the_report(compare, tmp_path):
    result = compare("--report", tmp_path / "r.html", chains=["Ban(['<script>'])", ""])
    assert all(words in result.stdout for words in ("Perplexity", "Human text", "Plain sampling"))
    page = (tmp_path / "r.html").read_text()
    assert page.count("<figure>") == 6
    assert "&lt;b&gt;sea" in page
    assert not any(words in page for words in ("<script", "<b>", "src=", "href="))


def test_a_long_chain_does_not_widen_the_table(compare):
    chain = "Ban([0]) | RepetitionPenalty(1.1) | Temperature(0.7) | TopP(0.9)"
    lines = compare(chains=[chain]).stdout.splitlines()
    assert chain in lines
    assert len(lines[0]) == len(compare(chains=["Ban([0])"]).stdout.splitlines()[0])


def test_a_chain_that_generates_nothing_is_given_no_scores(compare, tmp_path):
    result = compare("--report", tmp_path / "r.html", chains=["Allow([0])"])
    assert result.stdout.count("(no text)") == len(MEASURES)
    assert (tmp_path / "r.html").read_text().count("<circle") == len(MEASURES) + 2


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_what_it_finished(sent, compare, monkeypatch, tmp_path):
    whole = json.loads(compare("--json", "--batch", 2, chains=["Ban([0])"]).stdout)
    next_batch, calls = TransformersModel.next_batch, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) > 5 * 12 + 6:
            signal.raise_signal(sent)
        return next_batch(*arguments)

    monkeypatch.setattr(TransformersModel, "next_batch", interrupted)
    options = ["--json", "--batch", 2, "--report", tmp_path / "r.html"]
    result = compare(*options, chains=["Ban([0])", "Ban([0, 1])", ""])
    found = json.loads(result.stdout)
    assert (result.exit_code, found["complete"]) == (130, False)
    assert found["chains"][0] == whole["chains"][0]
    assert [one["prompts"] for one in found["chains"]] == [4, 2]
    assert found["not_begun"] == [""]
    page = (tmp_path / "r.html").read_text()
    assert "[2 of 4 prompts]" in page
    assert "Not begun: Plain sampling" in page


def test_a_file_from_windows_gives_the_same(compare):
    saved = ("\ufeff\n" + TEXT.replace("\n\n", " \n\n\n") + "\n").replace("\n", "\r\n")
    assert compare(text=saved.encode()).stdout == compare().stdout != ""


@pytest.mark.parametrize(
    ("arguments", "given", "words"),
    [
        (["--prompts", 900], {}, "lower --prompts"),
        (["--max-tokens", 65], {}, "at most 64"),
        (["--report", "/no/such/folder/r.html"], {}, "cannot write"),
        ([], {"chains": ["TopP(2)"]}, "p must be"),
        ([], {"chains": ["", "Ban([9999])"]}, "9999"),
        ([], {"chains": ["Guidance(2)"]}, "negative prompts"),
        ([], {"text": TEXT.encode("utf-16")}, "UTF-8"),
        ([], {"text": b" \r\n"}, "is empty"),
        ([], {"text": b"Short."}, "room for 0 passages"),
    ],
)
def test_mistakes_are_named_before_anything_runs(arguments, given, words, compare):
    assert_refused(compare(*arguments, **given), words)


def test_the_report_cannot_overwrite_the_text(compare, tmp_path):
    assert_refused(compare("--report", tmp_path / "human.txt"), "overwrite")
