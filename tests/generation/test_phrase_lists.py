"""Lists of phrases, as people write, paste and export them."""

import pytest

from logitsieve.generation.phrase_lists import read_phrase_list
from logitsieve.playground.messages import PageState, TextError

PHRASES = ["delve", "rich tapestry"]
LINES = [
    "{}", "{},", "{},,", "{};", "{},12", "{}, 12", "{};0,5", "{}\t12\t0.5", "12\t{}", "1,{},3%",
    '"{}"', '"{}",', '"{}", 12', '"{}","12"', "'{}',", "`{}`", "\u201c{}\u201d", "\u201c{}\u201d,",
    "\u2018{}\u2019", "- {}", "* {}", "\u2022\t{}", "1. {}", "12) {}", "1.\t{}", '- "{}"',
    "- [ ] {}", "1. **{}**", "\ufeff{}\u200b",
]  # fmt: skip


@pytest.mark.parametrize("line", LINES)
def test_each_form_of_a_line(line):
    assert read_phrase_list("\r\n\r\n".join(map(line.format, PHRASES)), "slop") == PHRASES
    assert read_phrase_list(line.format("delve"), "slop") == ["delve"]


@pytest.mark.parametrize(
    "text",
    [
        "['delve', 'rich tapestry']",
        'SLOP = [\n  "delve",  # The worst.\n  "rich tapestry",\n]\n',
        '```json\n["delve", "rich tapestry"]\n```\n',
        "```\n- delve\n- rich tapestry\n```",
        "Phrase,Count\ndelve,12\n,\nrich tapestry,3",
        "delve,\nrich tapestry",
    ],
)
def test_each_form_of_a_list(text):
    assert read_phrase_list(text, "slop") == PageState(avoid=text).phrases == PHRASES


def test_phrases_that_only_look_like_another_form():
    phrases = ["[laughs]", "*delve*", "*ing", "-esque", "well, well, well", "1,000 times", "3.5"]
    phrases += ["catch 22", "'tis", "wait; what", 'say "hi"', "\u2014 and", "<|im_end|>", "###"]
    assert read_phrase_list("\n".join(phrases), "slop") == phrases


@pytest.mark.parametrize(
    "text",
    [
        '"ah, yes"',
        '"ah, yes",12',
        "\u201cah, yes\u201d,",
        "ah, yes\t12",
        "ah, yes;12",
        '["ah, yes"]',
    ],
)
def test_a_phrase_can_have_a_comma(text):
    assert read_phrase_list(text, "slop") == ["ah, yes"]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("delve,tapestry", 1),
        ("\ndelve, tapestry", 2),
        ("realm\ndelve\ttapestry", 2),
        ('"delve", "tapestry"', 1),
        ('"delve" "tapestry"', 1),
        ("\u201cdelve\u201d, \u201ctapestry\u201d", 1),
        ("[delve, tapestry]", 1),
        ("Words:\n['delve', 'tapestry']", 2),
        ("[\u201cdelve\u201d]", 1),
        ("['delve',\n'realm'\n'tapestry']", 2),
        ("delve\nhowever,\nrealm", 2),
        ("delve 12\nrealm 3", 1),
        ("delve\nrealm # the worst", 2),
        ("- delve\n- realm: a kingdom", 2),
        ("| delve | 12 |", 1),
        ('Here you are:\n```json\n["delve"]\n```', 1),
    ],
)
def test_a_line_that_could_be_misread_is_named(text, line):
    with pytest.raises(ValueError, match=rf"^slop\b.* line {line}\b"):
        read_phrase_list(text, "slop")
    with pytest.raises(TextError):
        _ = PageState(avoid=text).phrases
