"""Each engine's profile gives the engine's own chain."""

import pickle

import numpy as np
import pytest
import torch
from files import read_cases

import logitsieve as ls

# The recordings test the profiles. Triton's interpreter would only repeat the stages' own tests.
BACKENDS = ["reference", "cpu", *(["gpu"] if torch.cuda.is_available() else [])]


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
@pytest.mark.parametrize("case", read_cases("engine-vectors"), ids=lambda case: case["engine"])
def test_recordings_of_the_real_engines(case, backend):
    given = case["settings"] | {name: case[name] for name in ["newline_id"] if name in case}
    chain = ls.parse_settings(given, case["engine"]).chain
    history = {"prompt": case["prompt"], "generated": case["generated"]}
    probs = ls.probs(np.array(case["logits"], np.float32), chain, backend=backend, **history)
    found = {str(token): probs[token] for token in np.flatnonzero(probs)}
    assert found == pytest.approx(case["probs"], abs=1e-4)


PENALTIES = {"frequency_penalty": 0.5, "presence_penalty": 0.25, "logit_bias": {"3": 2}}
CUTS = {"temperature": 0.5, "top_k": 9, "top_p": 0.8, "min_p": 0.1}
IN_WINDOW = "window=64, history='all'"


@pytest.mark.parametrize(
    ("engine", "given", "expected"),
    [
        ("llama.cpp", {}, "TopK(40) | TopP(0.95) | MinP(0.05) | Temperature(0.8)"),
        (
            "llama.cpp",
            {"temperature": 0, "dynatemp_range": 0.5, "samplers": "t"},
            "DynamicTemperature(0, 0.5)",
        ),
        (
            "llama.cpp",
            {"mirostat": 2, "repeat_penalty": 1.1, "logit_bias": [[3, 1], [3, 2], [4, False]]},
            "LogitBias({3: 3, 4: -inf}) | Temperature(0.8) | Mirostat(5)",
        ),
        (
            "llama.cpp",
            {"samplers": ["adaptive-p", "Top_K", "topk"], "adaptive_target": 2},
            "TopK(40) | TopK(40) | AdaptiveP(1)",
        ),
        (
            "llama.cpp",
            {"samplers": "ex", "repeat_penalty": 2, "repeat_last_n": -1, "xtc_probability": 0.5},
            "RepetitionPenalty(2) | XTC(0.1, 0.5)",
        ),
        ("llama.cpp", {"samplers": "x", "xtc_probability": 1, "xtc_threshold": 0.6}, ""),
        (
            "llama.cpp-2024",
            {"mirostat": 1, "presence_penalty": 1, "newline_id": 13, "cfg_scale": 2},
            f"Guidance(2) | PresencePenalty(1, {IN_WINDOW}, exempt=[13]) | Temperature(0.8)"
            "| Mirostat(5, version=1)",
        ),
        (
            "llama.cpp-2024",
            {"temperature": 0, "mirostat": 2, "cfg_scale": 0.5, "logit_bias": [[3, 1], [3, 2]]},
            "LogitBias({3: 2}) | Greedy()",
        ),
        (
            "llama-cpp-python",
            {"repeat_penalty": 1.1, "tfs_z": 0.5, "mirostat_mode": 2},
            "RepetitionPenalty(1.1, 64, history='generated') | Mirostat(5)",
        ),
        ("llama-cpp-python", {"temperature": -1, "top_k": 1}, ""),
        (
            "llama-cpp-python",
            {"messages": [], "min_p": 0},
            "TopK(40) | TopP(0.95) | Temperature(0.2)",
        ),
        ("transformers", {"temperature": 0}, "Greedy()"),
        ("transformers", {"do_sample": True, "top_k": None}, "TopK(50, ties='keep')"),
        (
            "transformers",
            {"min_length": 9, "eos_token_id": [1, 2], "bad_words_ids": [[2], [2, 5]]},
            "Ban([(2, 5)]) | Ban([1, 2], until=9, count_prompt=True) | Greedy()",
        ),
        (
            "transformers",
            {"min_length": 9, "min_new_tokens": 3, "eos_token_id": 1},
            "Ban([1], until=3) | Greedy()",
        ),
        (
            "vllm",
            PENALTIES | CUTS | {"repetition_penalty": 2, "allowed_token_ids": [3, 4]},
            "Allow([3, 4]) | LogitBias({3: 2}) | RepetitionPenalty(2) | FrequencyPenalty(0.5)"
            "| PresencePenalty(0.25) | Temperature(0.5) | MinP(0.1) | TopK(9) | TopP(0.8)",
        ),
        (
            "vllm",
            {"temperature": 0.001, "top_k": -1, "logit_bias": {"3": -999}},
            "LogitBias({3: -100}) | Temperature(0.01)",
        ),
        ("vllm", CUTS | {"temperature": 0}, "Greedy()"),
        (
            "sglang",
            PENALTIES | CUTS | {"repetition_penalty": 2},
            "FrequencyPenalty(0.5) | PresencePenalty(0.25)"
            "| RepetitionPenalty(2, history='generated') | LogitBias({3: 2})"
            "| Temperature(0.5) | TopP(0.8, strict=True) | TopK(9) | MinP(0.1)",
        ),
        ("sglang", {"temperature": 1e-7}, "Greedy()"),
        ("ollama", {"mirostat": 2}, "TopK(40) | TopP(0.9) | Temperature(0.8)"),
        ("ollama", {"messages": [], "max_tokens": 9}, "TopK(40)"),
        ("mlx-lm", {"top_p": 0.5}, "Greedy()"),
        (
            "mlx-lm",
            PENALTIES | CUTS | {"xtc_probability": 1, "frequency_context_size": 0},
            "LogitBias({3: 2}) | PresencePenalty(0.25, 20, history='all')"
            "| FrequencyPenalty(0.5, history='all') | TopP(0.8, ties='keep') | MinP(0.1)"
            "| XTC(0.1, ties='keep', strict=True) | TopK(9) | Temperature(0.5)",
        ),
    ],
)
def test_order_defaults_and_shortcuts(engine, given, expected):
    assert ls.parse_settings(given, engine).chain == ls.parse(expected)


@pytest.mark.parametrize(
    ("engine", "given", "words"),
    [
        ("vllm", {"temperature": 3}, r"temperature must be in \[0, 2\] in vllm, not 3"),
        ("vllm", {"top_p": 0}, r"top_p must be in \(0, 1\]"),
        ("vllm", {"top_k": 1.5}, "top_k must be an integer"),
        ("vllm", {"top_p": "0.9"}, "top_p must be a finite number, not '0.9'"),
        ("vllm", {"temperature": float("nan")}, "temperature must be a finite number"),
        ("vllm", {"logit_bias": {"-1": 1}}, "logit_bias must be made of token ids"),
        ("vllm", {"logit_bias": [1]}, "logit_bias must be a mapping"),
        ("sglang", {"top_k": 0}, "top_k 0"),
        ("transformers", {"do_sample": True, "temperature": 0}, "temperature 0"),
        ("transformers", {"do_sample": True, "top_k": -1}, "top_k"),
        ("transformers", {"do_sample": "yes"}, "do_sample must be true or false"),
        ("llama.cpp", {"repeat_penalty": 0}, "repeat_penalty must be > 0"),
        ("llama.cpp", {"mirostat": 3}, "mirostat"),
        ("llama.cpp", {"samplers": ["top_k"] * 300}, "limit is 256"),
        ("kobold", {}, "the choices are llama.cpp"),
    ],
)
def test_what_the_engine_would_refuse(engine, given, words):
    with pytest.raises(ValueError, match=words):
        ls.parse_settings(given, engine)


def test_text_needs_a_tokenizer(tokenizer):
    command = "llama-cli --samplers dry --dry-multiplier 1 --ignore-eos"
    with pytest.raises(ValueError, match="ignore_eos"):
        _ = ls.parse_settings(command).chain
    breakers = ["\n", ":", '"', "*"]
    assert ls.parse_settings(command).partial_chain == ls.DRY(1, window=64, breakers=breakers)
    ban, dry = ls.parse_settings(command, tokenizer=tokenizer).chain
    assert ban == ls.Ban([tokenizer.eos_token_id])
    assert {*tokenizer.encode("\n"), *tokenizer.encode("*")} <= set(dry.breakers)

    old = ls.parse_settings("./main --repeat-penalty 2", tokenizer=tokenizer)
    assert list(old.chain[0].exempt) == tokenizer.encode("\n")
    biased = ls.parse_settings({"logit_bias": [["ab", 1]]}, "llama.cpp", tokenizer=tokenizer)
    assert biased.chain[0] == ls.LogitBias(dict.fromkeys(tokenizer.encode("ab"), 1))


@pytest.mark.parametrize(
    "source", ["llama-cli --dry-multiplier 1", "SamplingParams(bad_words=['ab'], top_k=3)"]
)
def test_text_stays_in_the_chain_until_it_is_resolved(source, tokenizer):
    chain = ls.parse_settings(source).chain
    assert ls.resolve_text(chain, tokenizer) == ls.parse_settings(source, tokenizer=tokenizer).chain
    with pytest.raises(ValueError, match="resolve_text"):
        ls.sample([0.0, 1.0], chain, generated=[0])
    assert ls.audit(ls.parse_settings(source)).verdict == "random"


def test_a_pickle_whose_chain_lost_its_text_has_it_again():
    settings = ls.parse_settings("llama-cli --dry-multiplier 1")
    message = "the text ['*'] needs a tokenizer, so the chain runs without it"
    lost = {"topic": "left out", "setting": "dry_sequence_breakers", "message": message}
    old = object.__new__(ls.Settings)
    old.__setstate__(settings.__getstate__() | {"chain": ls.Chain(), "findings": [lost]})
    assert old.chain == settings.chain


@pytest.mark.parametrize(
    ("source", "engine", "setting", "a_tokenizer_helps"),
    [
        ({"logit_bias": [["ab", 1]]}, "llama.cpp", "logit_bias", True),
        ({"min_tokens": 3}, "vllm", "min_tokens", True),
        ("./main --repeat-penalty 2", None, "penalize_nl", True),
        ("mlx_lm.generate --temp 1 --xtc-probability 1", None, "xtc_probability", True),
        ({"prompt": "", "temperature": 1, "xtc_probability": 1}, "mlx-lm", "xtc_probability", True),
        ({"dry_multiplier": 1}, "text-generation-webui", "dry_multiplier", True),
        ({"tfs": 0.9}, "text-generation-webui", "tfs", False),
        ({"num_beams": 3}, "transformers", "num_beams", False),
        ({"banned_tokens": ["a"]}, "koboldcpp", "banned_tokens", False),
    ],
)
def test_a_chain_that_lacks_something_is_refused(
    source, engine, setting, a_tokenizer_helps, tokenizer
):
    settings = ls.parse_settings(source, engine)
    with pytest.raises(ValueError, match=f"{setting}: .*partial_chain"):
        _ = settings.chain
    assert isinstance(settings.partial_chain, ls.Chain)
    settings = ls.parse_settings(source, engine, tokenizer=tokenizer)
    if a_tokenizer_helps:
        assert settings.chain == settings.partial_chain
    else:
        with pytest.raises(ValueError, match=setting):
            _ = settings.chain


def test_mlx_lms_programs_spare_the_newline_and_the_end(tokenizer):
    command = "mlx_lm.generate --temp 1 --xtc-probability 1"
    (xtc,) = ls.parse_settings(command, tokenizer=tokenizer).chain
    assert set(xtc.exempt) == {*tokenizer.encode("\n"), tokenizer.eos_token_id}
    (xtc,) = ls.parse_settings("make_sampler(temp=1, xtc_probability=1)").chain
    assert not xtc.exempt


def test_each_engine_takes_its_own_part_of_a_models_settings():
    model = ls.parse_settings(
        {"do_sample": False, "temperature": 0.5, "typical_p": 0.5, "repetition_penalty": 2}
        | {"eos_token_id": 7}
    )

    def chain(given, engine):
        return str(ls.parse_settings(given, engine, base=model).chain)

    assert chain({"min_tokens": 2}, "vllm") == (
        "Ban([7], until=2) | RepetitionPenalty(2.0) | Temperature(0.5)"
    )
    assert chain({"repetition_penalty": 1, "temperature": None}, "vllm") == "Temperature(0.5)"
    assert chain({}, "transformers") == "RepetitionPenalty(2.0) | Greedy()"
    assert chain({"top_k": 0, "top_p": 1, "min_p": 0}, "llama-cpp-python") == "Temperature(0.8)"
    modelfile = ls.parse_settings("PARAMETER top_k 3\nPARAMETER top_p 1")
    request = ls.parse_settings({"options": {"temperature": 2}}, base=modelfile)
    assert (request.chain, request.stated) == (ls.TopK(3) | ls.Temperature(2), {"temperature": 2})


PRESET = {"temp": 0.5, "top_k": 0, "top_p": 1, "min_p": 0.1, "rep_pen": 2, "rep_pen_range": 0}
PRESET |= {"freq_pen": 0, "do_sample": False, "sampler_order": [5, 2, 6], "rep_pen_decay": 9}
PRESET |= {"samplers": ["penalties", "temperature", "min_p"], "dry_sequence_breakers": '["a"]'}


@pytest.mark.parametrize(
    ("engine", "more", "expected"),
    [
        ("koboldcpp", {}, "TopK(3000) | Temperature(0.5) | MinP(0.1) | RepetitionPenalty(2, 1)"),
        ("text-generation-webui", {}, "RepetitionPenalty(2) | Greedy()"),
        ("llama.cpp", {}, "Temperature(0.5) | MinP(0.1)"),
        ("ollama", {}, "MinP(0.1) | Temperature(0.5)"),
        ("vllm", {}, "RepetitionPenalty(2) | Temperature(0.5) | MinP(0.1)"),
        (
            "llama.cpp",
            {"dynatemp": True, "min_temp": 0.4, "max_temp": 1.2},
            "DynamicTemperature(0.4, 1.2) | MinP(0.1)",
        ),
    ],
)
def test_a_sillytavern_preset_means_something_else_in_each_engine(engine, more, expected):
    settings = ls.parse_settings(PRESET | more, engine)
    assert settings.chain == ls.parse(expected)
    assert "rep_pen_decay" in [one.setting for one in settings.findings]


@pytest.mark.parametrize(
    "more", [{"skew": 0.5}, {"banned_tokens": "[5]"}, {"logit_bias": [{"text": "a", "value": 1}]}]
)
def test_what_a_preset_has_and_we_lack_is_named(more):
    greedy = PRESET | {"rep_pen": 1, "temp": 0, "skew": 0, "banned_tokens": "", "logit_bias": []}
    assert ls.audit(ls.parse_settings(greedy, "koboldcpp")).verdict == "argmax"
    result = ls.audit(ls.parse_settings(greedy | more, "koboldcpp"))
    assert result.verdict == "unknown"
    assert f"{next(iter(more))}: " in str(result)
    assert result.changes == ({} if "skew" in more else dict.fromkeys(more))


@pytest.mark.parametrize(
    ("engine", "source", "expected"),
    [
        ("ollama@0.24.0", {"temperature": 0}, "RepetitionPenalty(1.1, 64)"),
        ("Ollama@v0.31.2", {"temperature": 0}, "RepetitionPenalty(1.1, 64)"),
        ("ollama@0.32.10", {"temperature": 0}, "TopK(40)"),
        ("ollama@0.24", {"repeat_last_n": -1}, "TopK(40)"),
        ("llama.cpp@b9222", "--dry-multiplier 1 --dry-sequence-breaker none", "DRY(1)"),
        ("llama.cpp@b9222", "LLAMA_ARG_REPEAT_PENALTY=2 LLAMA_ARG_TOP_K=3 llama-cli", "TopK(3)"),
        ("llama.cpp@b9222", {"samplers": ["temp", "nucleus", "min_p"]}, "MinP(0.05)"),
        ("llama.cpp@b9222", "--samplers 'temp;min_p'", "Temperature(0.8)"),
    ],
)
def test_older_versions(engine, source, expected):
    settings = ls.parse_settings(source, engine)
    assert settings.chain[:1] == ls.parse(expected)
    assert ls.parse_settings(source, settings.engine) == settings


@pytest.mark.parametrize("engine", ["ollama@0.12.3", "ollama@9.0", "llama.cpp@", "koboldcpp@1"])
def test_a_version_that_we_do_not_know_is_refused(engine):
    with pytest.raises(ValueError, match="does not know version"):
        ls.parse_settings({}, engine)


@pytest.mark.parametrize(
    ("source", "engine", "words"),
    [
        ("PARAMETER temperature 0", None, "in 0.24.0 the verdict is deterministic"),
        ("LLAMA_ARG_TEMPERATURE=0 llama-server", None, "in b9222 the verdict is random"),
        ("PARAMETER temperature 0", "ollama@0.33.0", None),
        ("PARAMETER temperature 0\nPARAMETER repeat_penalty 1", None, None),
    ],
)
def test_the_audit_tells_of_an_older_verdict(source, engine, words):
    result = ls.audit(pickle.loads(pickle.dumps(ls.parse_settings(source, engine))))
    assert result.verdict == "argmax"
    assert words in str(result) if words else "the verdict is" not in str(result)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"repeat_last_n": -1}, "repeat_last_n: today's llama.cpp refuses -1"),
        ({"dry_penalty_last_n": -1}, "dry_penalty_last_n: today's llama.cpp refuses -1"),
        ({"dry_sequence_breakers": []}, "llama-server refuses a request in which this list"),
        ({"dry_base": 0.5}, "dry_base: llama.cpp ignores 0.5"),
    ],
)
def test_values_that_llama_server_does_not_take(given, words):
    assert words in "\n".join(map(str, ls.parse_settings(given, "llama.cpp").findings))


def test_sglang_takes_only_one_penalty_from_a_model():
    given = {"do_sample": True, "repetition_penalty": 2, "presence_penalty": 1}
    assert ls.parse_settings(given | {"eos_token_id": 1}, "sglang").chain == ls.RepetitionPenalty(
        2, history="generated"
    )
