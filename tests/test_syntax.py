import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import logitsieve as ls

CHAIN = ls.TopK(40) | ls.MinP(0.05)


@pytest.mark.parametrize(
    "text",
    [
        "TopK(40) | MinP(0.05)",
        "top_k(40)|min-p(0.05)",
        "TOP-K(K=40) | minp(p=5e-2,)",
        "ls.TopK(40) | ls.MinP(0.05)",
        "\ufeff  TopK(40)  # the best | forty\r\n\r\n\t| MinP(0.05)\r\n",
        "(TopK(40) | (MinP(0.05)))",
    ],
)
def test_spellings(text):
    assert ls.parse(text) == CHAIN


def test_the_text_form():
    assert str(CHAIN) == "TopK(40) | MinP(0.05)"
    assert ls.parse("no-repeat-n-gram(3) | greedy") == ls.NoRepeatNGram(3) | ls.Greedy()
    assert ls.parse("LogitBias({(1, 2): -inf})") == ls.LogitBias({(1, 2): -math.inf})
    assert ls.parse("DRY(1, breakers=['#', '|', '\\n'])") == ls.DRY(1, breakers=["#", "|", "\n"])
    assert ls.parse(" ") == ls.Chain()
    assert len(ls.parse(" | ".join(["Greedy()"] * 256))) == 256


@pytest.mark.parametrize(
    ("text", "words", "column"),
    [
        ("TopK(40) | TpoP(0.9)", "unknown stage 'TpoP'; did you mean TopP", 12),
        ("TopP(0.9, minkep=2)", "did you mean min_keep", 11),
        ("TopK(40) | TopP(1.5)", r"p must be a number in \[0, 1\]", 12),
        ("TopK(40) TopP(0.9)", "joined by", 10),
        ("TopK(40), TopP(0.9)", "joined by", 1),
        ("TopK(40) - TopP(0.9)", "joined by", 1),
        ("TopK(40) |", "joined by", 11),
        ("TopK(40", "never closed", 5),
        ("TopK()", "missing a required argument: 'k'", 1),
        ("TopK(20 + 20)", "plain value", 6),
        ("Ban(['é']) | Nope()", "unknown stage", 14),
        ("LogitBias({1: 2, 1: 3})", "given twice", 18),
        ("TopK(__import__('os').getpid())", "plain value", 6),
        ("Greedy() |\n  Nope()", "line 2", 3),
    ],
)
def test_an_error_points_at_the_column(text, words, column):
    with pytest.raises(ValueError, match=words) as caught:
        ls.parse(text)
    assert f"column {column})" in str(caught.value)
    assert str(caught.value).endswith("\n  " + " " * (column - 1) + "^")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" " * 2**20 + "Greedy()", "1 MB"),
        ("Greedy()|" * 50_000 + "Greedy()", "256 stages"),
        ("(" * 100_000, "nested"),
        ("TopK(" + "-" * 100_000 + "1)", "nested"),
        ("1-" * 100_000 + "b()", "nested"),
        ("TopK(" + "9" * 100_000 + ")", "limit"),
        ("'" + "\\'" * 300_000, "unterminated"),
    ],
    ids=range(7),
)
def test_oversized_text_is_refused(text, words):
    with pytest.raises(ValueError, match=words) as caught:
        ls.parse(text)
    assert len(str(caught.value)) < 600


@given(st.lists(st.sampled_from([*"()[]{}|,:=-*'#.1 \n\0\x1b\ud800", "TopK", "Ban", "inf"])))
def test_any_text_parses_or_raises_value_error(pieces):
    try:
        result = ls.parse("".join(pieces))
    except ValueError as error:
        result = str(error)
    assert isinstance(result, ls.Chain) or "\x1b" not in result


@pytest.mark.parametrize(
    ("text", "column", "meant"),
    [
        ("Temperature(0,8)", 14, "Temperature(0.8)"),
        ("RepetitionPenalty(1,64) | MinP(0,05)", 33, "MinP(0.05)"),
        ("top-p(p=0,9)", 10, "(p=0.9)"),
        ("Ban(['é,1']) | XTC(0,5)", 21, "XTC(0.5)"),
        ("DynamicTemperature(0,5,1,5)", 21, "DynamicTemperature(0.5,1.5)"),
        ("LogitBias({5: 3,5})", 16, "LogitBias({5: 3.5})"),
        ("Between(1,2, inside=TopP(0,9))", 27, "TopP(0.9)"),
    ],
)
def test_a_decimal_comma_is_pointed_at(text, column, meant):
    with pytest.raises(ValueError, match="did you mean") as refusal:
        ls.parse(text)
    assert f"{meant}? (column {column})" in str(refusal.value)
    assert text[column - 1] == ","


@pytest.mark.parametrize("text", ["TopK(1,5)", "Ban([1,2], until=-1)", "Temperature(0, 8)"])
def test_a_comma_is_not_blamed_where_a_point_would_not_help(text):
    with pytest.raises(ValueError, match=r"^[^?]*\(column 1\)"):
        ls.parse(text)
