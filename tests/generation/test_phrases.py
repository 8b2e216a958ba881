"""Stop strings and avoided phrases, on a toy model."""

import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy import Toy

import logitsieve as ls

PIECES = [
    "a",
    "A",
    "b",
    " ",
    " a",
    "ab",
    "b a",
    "B ",
    ".",
    "ß",
    "S",
    "中",
    b"\xe4",
    b"\xb8\xad",
    b" \xe4",
]
CHAINS = ["", "Greedy()", "TopK(3)", "FrequencyPenalty(0.3) | Mirostat(2)"]
words = st.text("ab s.中", min_size=1, max_size=4).filter(str.strip)
phrases = st.builds("{}{}{}".format, st.sampled_from(["", "*"]), words, st.sampled_from(["", "*"]))
stops = st.lists(st.text("aAb .中", min_size=2, max_size=4), max_size=2)


def holds(text, phrase):
    core = phrase.strip("*")
    left = "(?<![a-z])" * (core[0] in "abs" and not phrase.startswith("*"))
    right = "(?![a-z])" * (core[-1] in "abs" and not phrase.endswith("*"))
    return bool(re.search(left + re.escape(core) + right, text.casefold()))


def write(script, **options):
    pieces = sorted({piece for choices in script.values() for piece in choices if piece})
    return ls.generate(Toy(pieces, script), "", "Greedy()", **options)


def saying(*pieces):
    """A script for these pieces, with "-" as a second choice everywhere."""
    return {"".join(pieces[:n]): [piece, "-"] for n, piece in enumerate(pieces)}


@pytest.mark.slow
@settings(max_examples=400)
@given(
    st.lists(phrases, min_size=1, max_size=3),
    stops,
    st.sampled_from(CHAINS),
    st.integers(0, 99),
    st.integers(1, 24),
)
def test_the_text_never_holds_a_phrase(avoid, stop, chain, seed, limit):
    model, options = Toy(PIECES, salt=seed), {"seed": seed, "max_tokens": limit, "stop": stop}
    reply = ls.generate(model, "", chain, avoid=avoid, **options)
    pieces = list(reply)
    assert "".join(pieces) == reply.text
    assert all(pieces)
    assert not any(holds(reply.text, phrase) for phrase in avoid)
    assert not any(string in reply.text for string in stop)
    # Had anything been taken back, the pieces would not be the text of the tokens.
    whole = model.tokenizer.decode(reply.tokens)
    assert whole.startswith(reply.text) if stop else whole == reply.text
    assert reply.finish_reason == "stop" or len(reply.tokens) == limit

    plain = ls.generate(model, "", chain, **options)
    if not any(holds(plain.text, phrase) for phrase in avoid):
        assert (reply.text, reply.tokens) == (plain.text, plain.tokens)
    others = [(Toy(PIECES, salt=seed, can_rewind=False), None), (model, "lookup"), (model, model)]
    for other, draft in others:
        again = ls.generate(other, "", chain, avoid=avoid, draft=draft, **options)
        assert (again.tokens, list(again)) == (reply.tokens, pieces)


@settings(max_examples=200)
@given(stops, st.integers(0, 999))
def test_a_stop_string_cuts_the_text_wherever_the_tokens_end(stop, seed):
    model = Toy(PIECES, salt=seed)
    whole = ls.generate(model, "", "", seed, 30)
    end = min((whole.text.find(one) for one in stop if one in whole.text), default=None)
    reply = ls.generate(model, "", "", seed, 30, stop=stop)
    assert "".join(reply) == whole.text[:end]
    assert reply.finish_reason == (whole.finish_reason if end is None else "stop")
    assert reply.tokens == whole.tokens[: len(reply.tokens)]


@settings(max_examples=300)
@given(st.lists(phrases, min_size=1, max_size=4), st.randoms(use_true_random=True))
def test_with_few_choices_it_ends_or_names_a_phrase(avoid, random):
    script, texts = {}, [""]
    for _ in range(6):
        script |= {text: random.sample("ab .", random.randint(1, 2)) for text in texts}
        texts = [text + piece for text in texts for piece in script[text]]
    reply, pieces = write(script, avoid=avoid), []
    try:
        pieces += reply
    except ValueError as error:
        assert any(f"cannot avoid {phrase!r}" in str(error) for phrase in avoid)  # noqa: PT017
    else:
        assert "".join(pieces) in texts
        assert not any(holds(reply.text, phrase) for phrase in avoid)


def test_the_text_goes_back_to_where_the_phrase_starts():
    script = {"": ["I"], "I": [" felt"], "I felt": [" Shiv", " cold"], "I felt Shiv": ["ers"]}
    script["I felt Shivers"] = [" down", " up"]
    assert list(write(script, avoid="shivers down")) == ["I", " felt", " cold"]


def test_with_no_other_choice_a_later_token_is_masked():
    script = {"": ["very"], "very": [" good", " bad"]}
    assert write(script, avoid=["very good"]).text == "very bad"
    assert write({"": ["very"], "very": ["", "thing"]}, avoid=["very"]).text == "verything"
    with pytest.raises(ValueError, match="cannot avoid 'very bad'"):
        list(write(script, avoid=["very good", "very bad"]))


def test_text_is_held_while_going_back_could_reopen_a_phrase():
    script = {"": ["very", "so"], "very": [" bad", " good"], "so": [" nice"]}
    assert list(write(script, avoid=["very good", "bad"])) == ["so", " nice"]


@pytest.mark.parametrize(
    ("pieces", "phrase", "text"),
    [
        (["cl", "ass", "."], "ass", "class."),
        (["ass", "ume"], "ass", "assume"),
        (["cl", "ass", "."], "*ass", "cl-"),
        (["ass", "ume"], "ass*", "-"),
        (["an ", "ASS"], "ass", "an -"),
        (["_", "ass", "_"], "ass", "_-"),
        (["❤️", "ass"], "ass", "❤️-"),
        (["STRASSE"], "Straße", "-"),
        (["cafe", "\u0301"], "café", "-"),
        (["cafe", "\u0301"], "cafe", "cafe\u0301"),
        (["我", "喜欢", "你"], "喜欢", "我-"),
        (["我", "AI", "你"], "ai", "我-"),
        (["ไป", "กิน", "ข้าว"], "กิน", "ไป-"),
        (["a", "—", "b"], "—", "a-"),
    ],
)
def test_what_counts_as_a_match(pieces, phrase, text):
    assert write(saying(*pieces), avoid=[phrase]).text == text


def test_every_kind_of_space_counts_as_a_plain_one():
    spaces = [c for c in map(chr, range(0x10000)) if unicodedata.category(c) == "Zs"]
    assert len(spaces) == 17
    for space in spaces:
        assert write(saying("very", " good"), avoid=f"very{space}good").text == "-"
        assert write(saying("very", f"{space}good"), avoid="very good").text == "-"
    assert write(saying("very", "\ngood"), avoid="very good").text == "very\ngood"


def test_any_end_of_the_text_ends_a_word():
    script = saying("an ", "ass", "ume")
    assert write(script, avoid="ass", max_tokens=2).text == "an -"
    assert write(script, avoid="ass", stop="ume").text == "an -"


def test_a_phrase_in_the_prompt_or_in_a_stop_string_is_no_match():
    assert write(saying("a", " END", " OF", "."), avoid="end", stop=" END OF").text == "a"
    model = Toy(["very", " good"], {"": [" good"]})
    assert ls.generate(model, "very", "Greedy()", avoid="very good").text == " good"


def test_a_rewound_cache_runs_no_token_twice():
    model = Toy(PIECES)
    ls.generate(model, "a b a b", "Ban([0])", 1, 60, avoid=["*ab*", "a"]).text  # noqa: B018
    assert len(model.passes) > 61
    assert set(model.passes[1:]) == {1}


def test_ten_thousand_phrases():
    avoid = [f"phrase {n}" for n in range(10_000)]
    assert write(saying("A ", "phrase", " 9999", "."), avoid=avoid).text == "A -"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"avoid": [""]}, "1 to 1,000 characters"),
        ({"avoid": ["x" * 1001]}, "1 to 1,000 characters"),
        ({"avoid": ["**"]}, "any text"),
        ({"avoid": [1]}, "must hold strings"),
        ({"avoid": b"x"}, "list of strings"),
        ({"avoid": iter(lambda: "x", None)}, "limited to 100,000"),
        ({"avoid": "\ud800"}, "surrogate"),
        ({"stop": [""]}, "in stop"),
        ({"stop": 3}, "stop must be"),
    ],
)
def test_bad_phrases_are_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        write(saying("a"), **options)


@pytest.mark.parametrize(
    ("script", "phrases", "text"),
    [
        ({"is": [" Paris", "Paris", " Lyon"]}, ["Paris"], "is Lyon"),
        ({"is": [" Paris", "Par", " Lyon"], "isPar": ["is"]}, ["Paris"], "is Lyon"),
        ({"is": [" Paris", "Rome", " Lyon"]}, ["Paris", "Rome"], "is Lyon"),
        ({"is": ["-Paris", "Paris", " Lyon"]}, ["Paris"], "is Lyon"),
        ({"is": [" very"], "is very": [" good", "good", " bad"]}, ["very good"], "is very bad"),
        ({"is": [" ass", " cl"], "is cl": ["ass"]}, ["ass"], "is class"),
        ({"is": [" Paris", "land"]}, ["Paris"], "island"),
    ],
)
def test_a_phrase_does_not_come_back_without_its_space(script, phrases, text):
    assert write({"": ["is"]} | script, avoid=phrases).text == text
