"""Each engine's profile gives the engine's own chain."""

import numpy as np
import pytest
from test_cases import read_cases

import logitsieve as ls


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
    with pytest.warns(UserWarning, match="dry_sequence_breakers|ignore_eos") as caught:
        assert ls.parse_settings(command).chain == ls.DRY(1, window=64)
    assert len(caught) == 2
    ban, dry = ls.parse_settings(command, tokenizer=tokenizer).chain
    assert ban == ls.Ban([tokenizer.eos_token_id])
    assert {*tokenizer.encode("\n"), *tokenizer.encode("*")} <= set(dry.breakers)

    old = ls.parse_settings("./main --repeat-penalty 2", tokenizer=tokenizer)
    assert list(old.chain[0].exempt) == tokenizer.encode("\n")
    biased = ls.parse_settings({"logit_bias": [["ab", 1]]}, "llama.cpp", tokenizer=tokenizer)
    assert biased.chain[0] == ls.LogitBias(dict.fromkeys(tokenizer.encode("ab"), 1))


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
