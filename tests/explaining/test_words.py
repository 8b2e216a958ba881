import pytest

import logitsieve as ls
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.explaining.words import follow, spellings_after


@pytest.mark.parametrize(
    ("text", "word", "first"),
    [
        ("is a young", "wizard", " wizard"),
        ('he said "no"', "and", " and"),
        ('he said "', "No", "No"),
        ("assistant\n", "The", "The"),
        ("a (", "b", "b"),
        ("", "The", "The"),
        ("the end", ".", "."),
        ("我们", "是", "是"),
        ("a\n", " b", " b"),
    ],
)
def test_the_spelling_that_fits_comes_first(text, word, first, tokenizer):
    found = spellings_after(tokenizer.encode(text), word, TokenTexts(tokenizer))
    assert next(iter(found.items())) == (first, tuple(tokenizer.encode(first)))


@pytest.mark.parametrize(
    ("chain", "chance", "words"),
    [
        ("Ban([(0, 2)])", 1 / 6, "of 16.67% (33.33% \u00d7 50.00%). It had 11.11% before"),
        ("TopK(3) | Ban([(0, 1)])", 0, '0%: "b" had rank 2 and 33.33%, and was removed by Ban'),
        ("Allow([0]) | Ban([(0, 0)])", 0, '0%: after "a", no token is left after stage 2'),
        ("Between(0, 2, budget=0)", 0, "stage 1, which forces another token"),
    ],
)
def test_a_words_chance_is_that_of_all_its_tokens(chain, chance, words):
    word = follow("ab", (0, 1), lambda start: ls.explain([0.0] * 3, chain, generated=start, seed=1))
    assert word.chance == pytest.approx(chance)
    assert words in word.answer("abc".__getitem__)
