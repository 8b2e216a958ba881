"""KoboldCpp's profile gives its own chain."""

import pytest

import logitsieve as ls

KOBOLD_CUTS = {"top_k": 9, "top_a": 0.1, "top_p": 0.8, "min_p": 0.1, "tfs": 0.9, "typical": 0.7}
KOBOLD_OFF = {"top_k": 0, "top_p": 1, "temperature": 1}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "TopK(100) | TopP(0.92) | Temperature(0.75)"),
        (
            KOBOLD_CUTS | {"smoothing_factor": 0.3, "nsigma": 1, "xtc_probability": 1},
            "TopK(9) | TopA(0.1) | TailFree(0.9) | Typical(0.7, strict=True) | TopP(0.8)"
            "| MinP(0.1) | Temperature(0.75) | Smoothing(0.3) | TopNSigma(1) | XTC(0.2)",
        ),
        (
            {"sampler_order": [5, 6], "repeat_penalty": 1.2, "rep_pen_slope": 0.7},
            "Temperature(0.75) | RepetitionPenalty(1.2, 320, slope=0.7)",
        ),
        (  # A slope outside (0, 1] counts as 1, and a range of 0 as 1.
            {"sampler_order": [6], "rep_pen": 2, "rep_pen_slope": 0, "rep_pen_range": 0},
            "RepetitionPenalty(2, 1)",
        ),
        (
            {"mirostat": 2, "rep_pen": 2, "xtc_probability": 1, "dynatemp_range": 0.5},
            "RepetitionPenalty(2, 320) | Temperature(0.75) | Mirostat(5)",
        ),
        (KOBOLD_OFF | {"adaptive_target": 0.5}, "MinP(0.002) | AdaptiveP(0.5)"),
        (KOBOLD_OFF | {"frequency_penalty": 1, "mirostat_mode": 2}, ""),
        (
            KOBOLD_OFF | {"frequency_penalty": 1, "messages": []},
            "PresencePenalty(1, 320, history='all')",
        ),
    ],
)
def test_koboldcpp(given, expected):
    assert ls.parse_settings(given, "koboldcpp").chain == ls.TopK(3000) | ls.parse(expected)
