"""text-generation-webui's profile gives its own chain."""

import pytest

import logitsieve as ls

WEBUI = {"temperature": 0.5, "smoothing_factor": 0.3, "min_p": 0.1, "repetition_penalty": 2}
PENALTY = "RepetitionPenalty(2, 1024)"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ""),
        (WEBUI, f"{PENALTY} | Temperature(0.5) | Smoothing(0.3) | MinP(0.1)"),
        (
            WEBUI | {"temperature_last": True},
            f"{PENALTY} | MinP(0.1) | Temperature(0.5) | Smoothing(0.3)",
        ),
        (  # What the list leaves out runs first.
            WEBUI | {"sampler_priority": "quadratic_sampling\ntemperature, temperature"},
            f"MinP(0.1) | {PENALTY} | Smoothing(0.3) | Temperature(0.5)",
        ),
        (WEBUI | {"do_sample": False}, f"{PENALTY} | Smoothing(0.3) | Greedy()"),
        ({"do_sample": False, "mirostat_mode": 2}, "Mirostat(5)"),
        ({"temperature": 0, "top_k": 9, "mirostat_mode": 1}, "Greedy()"),
        ({"epsilon_cutoff": 3, "custom_token_bans": "1, 2"}, "Ban([1, 2]) | Epsilon(0.0003)"),
        ({"dynamic_temperature": True, "dynatemp_high": 2}, "DynamicTemperature(1, 2)"),
        ({"repetition_penalty": 2, "repetition_penalty_range": 0}, "RepetitionPenalty(2)"),
    ],
)  # fmt: skip
def test_text_generation_webui(given, expected):
    assert ls.parse_settings(given, "text-generation-webui").chain == ls.parse(expected)
