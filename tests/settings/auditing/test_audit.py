import json

import numpy as np
import pytest
from custom_stages import NotAgain
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import ROWS, stages

import logitsieve as ls
from logitsieve.settings.engines import PROFILES

PLAIN_MODEL = ls.parse_settings({"transformers_version": "5"})
NARROWING = ["Greedy()", "TopK(2)", "TopK(3, ties='keep')", "TopP(0.5)", "MinP(1)", "Epsilon(0.4)"]
chains = st.lists(stages(6) | st.sampled_from(NARROWING).map(ls.parse), max_size=4).map(ls.Chain)


def run_counterexample(result):
    found = result.counterexample
    given = {"prompt": found.prompt, "generated": found.generated, "negative": found.negative}
    probs = ls.probs(found.logits, result.chain, **given)
    assert np.count_nonzero(found.logits == found.logits.max()) == 1
    if result.verdict == "random":
        assert np.count_nonzero(probs) > 1
    else:
        assert probs.max() == 1
        assert probs.argmax() != found.logits.argmax()


@pytest.mark.parametrize(
    ("chain", "verdict"),
    [
        ("Greedy()", "argmax"),
        ("TopK(40) | TopP(0.02)", "argmax"),
        ("TopK(40) | Temperature(5) | TopP(0.5) | TopP(0.05)", "argmax"),
        ("TopK(40) | TopP(0.03)", "random"),
        ("TopK(40, ties='keep') | TopP(0.02)", "random"),
        ("TopK(1, ties='keep')", "argmax"),
        ("TopP(0.001)", "random"),
        ("TopP(1e-9)", "argmax"),
        ("TopP(0, min_keep=2)", "random"),
        ("MinP(1)", "argmax"),
        ("MinP(0.999)", "random"),
        ("Epsilon(0.5)", "argmax"),
        ("Temperature(1e-30)", "random"),
        ("TopK(1) | Typical(0.2) | RepetitionPenalty(2) | XTC(0.1) | Mirostat(5)", "argmax"),
        ("RepetitionPenalty(1) | XTC(0.1, 0) | TailFree(0.5) | Temperature(0)", "argmax"),
        ("TopK(2) | Typical(0.2)", "argmax"),
        ("Typical(0.2) | TopK(1)", "deterministic"),
        ("Typical(0.95) | Greedy()", "deterministic"),
        ("TopK(40) | Typical(0.95) | Greedy()", "deterministic"),
        ("TopK(40) | Typical(0.99) | Greedy()", "argmax"),
        ("XTC(0.1) | Greedy()", "deterministic"),
        ("XTC(0.1, 0.5) | Greedy()", "random"),
        ("RepetitionPenalty(1.0001) | Greedy()", "deterministic"),
        ("RepetitionPenalty(0.9) | Greedy()", "deterministic"),
        ("PresencePenalty(-0.01) | Greedy()", "deterministic"),
        ("DRY(0.8, allowed_length=20) | Greedy()", "deterministic"),
        ("NoRepeatNGram(4) | Greedy()", "deterministic"),
        ("LogitBias({151000: 0.01}) | Greedy()", "deterministic"),
        ("Ban([(3, 4, 5)]) | Greedy()", "deterministic"),
        ("Allow([9])", "deterministic"),
        ("Allow([9, 500])", "random"),
        ("Guidance(1.5) | Greedy()", "deterministic"),
        ("MinP(0.05) | AdaptiveP(0.2) | Greedy()", "deterministic"),
        ("DynamicTemperature(0, 0.5)", "random"),
        ("Mirostat(3, version=1)", "random"),
        ("", "random"),
        ("Smoothing(0.3, 1.5) | Greedy()", "argmax"),
        ("Smoothing(0.3, 0.5) | Greedy()", "unknown"),
        ("Smoothing(0.3)", "random"),
        ("RepetitionPenalty(2, slope=0.5) | Smoothing(0.3) | TopK(1)", "deterministic"),
        ("RepetitionPenalty(2, 0, decay=4) | Greedy()", "deterministic"),
        ("Greedy() | Ban([0])", "unknown"),
    ],
)
def test_verdicts(chain, verdict):
    result = ls.audit(chain)
    assert result.verdict == verdict
    assert (result.counterexample is None) == (verdict in ("argmax", "unknown"))
    if result.counterexample:
        run_counterexample(result)
    assert f"Verdict: {verdict}" in str(result)


def test_a_users_own_stage_is_never_guessed_at():
    class Nothing(ls.Stage):
        def apply(self, logits, context):
            return logits

    assert ls.audit(Nothing() | ls.Greedy()).verdict == "unknown"
    # It can be shown to move the top token, but not to be free of randomness.
    assert ls.audit(NotAgain() | ls.Greedy()).verdict == "unknown"
    run_counterexample(ls.audit(NotAgain()))


@pytest.mark.slow
@settings(max_examples=3 * settings.default.max_examples)
@given(chains, st.integers(0, 2**32))
def test_verdicts_and_idle_stages_hold_on_random_input(chain, seed):
    result, rng = ls.audit(chain), np.random.default_rng(seed)
    if result.counterexample:
        run_counterexample(result)
    idle = {finding.setting for finding in result.findings}
    for _ in range(12):
        size, tied = rng.choice([6, 7, 50]), rng.random() < 0.5
        logits = ROWS[rng.choice(list(ROWS))](rng, size) + (
            0 if tied else rng.normal(size=size) / 50
        )
        logits[logits.argmax()] += 0.01
        given = {
            "generated": rng.integers(0, 4, rng.integers(9)),
            "negative": rng.normal(size=size),
        }
        try:
            probs = ls.probs(logits, chain, backend="reference", **given)
        except ValueError:
            assert result.verdict != "argmax"
            continue
        if result.verdict == "argmax":
            assert probs[logits.argmax()] == 1
        if result.verdict == "deterministic" and not tied:
            assert probs.max() == pytest.approx(1)
        for index, stage in enumerate(chain):
            if str(stage) in idle and list(chain).count(stage) == 1:
                without = ls.probs(
                    logits, chain[:index] | chain[index + 1 :], backend="reference", **given
                )
                np.testing.assert_allclose(without, probs, atol=1e-12)


@pytest.mark.parametrize(
    ("flags", "with_top_k_1", "with_temperature_0"),
    [
        ("", "argmax", "argmax"),
        ("--typical 0.2", "argmax", "deterministic"),
        ("--xtc-probability 1", "argmax", "deterministic"),
        ("--dynatemp-range 0.5", "argmax", "random"),
        ("--mirostat 2", "random", "argmax"),
        ("--repeat-penalty 1.1", "deterministic", "deterministic"),
        ("--typical 0.2 --sampling-seq ykt", "deterministic", "deterministic"),
    ],
)
def test_neither_shortcut_is_safe_in_llama_cpp(flags, with_top_k_1, with_temperature_0):
    for shortcut, verdict in (("--top-k 1", with_top_k_1), ("--temp 0", with_temperature_0)):
        command = f"llama-cli {flags} {shortcut}"
        result = ls.audit(ls.parse_settings(command))
        assert result.verdict == verdict
        if verdict != "argmax":
            advice = str(result).partition("For pure argmax in llama.cpp:")[2]
            assert ls.audit(ls.parse_settings(command + advice)).verdict == "argmax"


def test_temperature_0_was_safer_in_2024():
    command = "./main --typical 0.2 --sampling-seq ykt --temp 0"
    assert ls.audit(ls.parse_settings(command)).verdict == "argmax"


@pytest.mark.parametrize("engine", PROFILES)
def test_the_advice_gives_argmax_in_every_engine(engine):
    wishes = {"temperature": 0.7, "do_sample": True, "repeat_penalty": 1.2, "mirostat": 2}
    wishes |= {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {"1": 5}}
    stated = {name: value for name, value in wishes.items() if PROFILES[engine].can_state(name)}
    changes = ls.audit(ls.parse_settings(stated, engine, base=PLAIN_MODEL)).changes
    stated = ls.parse_settings(stated, engine).stated
    result = ls.audit(ls.parse_settings(stated | changes, engine, base=PLAIN_MODEL))
    assert (result.verdict, result.could_overturn) == ("argmax", ())
    for name in changes:
        fewer = {key: value for key, value in changes.items() if key != name}
        assert (
            ls.audit(ls.parse_settings(stated | fewer, engine, base=PLAIN_MODEL)).verdict
            != "argmax"
        )


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--top-k 1 --min-p 0.2", "min_p: only one token is left after TopK(1)"),
        ("--temp 0 --top-p 0.5", "top_p: it never changes which token leads"),
        ("--samplers top_k --min-p 0.2", "min_p: min_p is not in samplers"),
        ("--mirostat 2 --top-k 1", "top_k: llama.cpp skips it when mirostat is 2"),
        ("--mirostat-ent 3", "mirostat_tau: mirostat is off"),
        ("--repeat-penalty 2 --repeat-last-n 0", "repeat_penalty: repeat_last_n is off"),
        ("--xtc-threshold 0.2", "xtc_threshold: xtc_probability is off"),
        ("--typical 1", "typical_p: this value turns it off"),
        ("--temp 1", "top_k: not stated, so llama.cpp's default adds TopK(40)"),
        ("--temp 1", "the model's own settings were not read"),
    ],
)
def test_findings(command, expected):
    assert expected in "\n".join(map(str, ls.audit(ls.parse_settings(command)).findings))


@pytest.mark.parametrize(
    ("source", "engine"),
    [
        ("--top-k 1 --ignore-eos", None),
        ({"temperature": 0, "bad_words": ["a"]}, "vllm"),
        ({"do_sample": True, "num_beams": 4}, None),
    ],
)
def test_what_the_chain_leaves_out_makes_the_verdict_unknown(source, engine):
    result = ls.audit(ls.parse_settings(source, engine))
    assert result.verdict == "unknown"
    assert result.changes
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["verdict"] == "unknown"


def test_the_advice_leaves_a_working_shortcut_alone():
    settings = ls.parse_settings("llama-cli --temp 0 --repeat-penalty 1.1", base=PLAIN_MODEL)
    assert ls.audit(settings).changes == {"repeat_penalty": 1}


def test_a_real_tokenizers_ids_do_not_exhaust_the_search():
    chain = "DRY(0.8, breakers=[5, 150000]) | TopK(40) | MinP(0.05) | XTC(0.1) | Temperature(1.4)"
    assert ls.audit(chain).verdict == "random"
