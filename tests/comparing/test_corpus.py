"""The human texts that prompts are taken from."""

from logitsieve.comparing import corpus

TEXT = "\n\n".join(f"The lamp turns {n} times. The <b>sea</b> is dark." for n in range(20))


def test_marks_labels_and_other_speakers_are_stripped():
    transcript = """The President. Thank you. [Applause] Please sit. (Laughter.)
    Representative A. B. Sample IV. No!
    Rep. Sample. No!
    Audience members. Four more years!
    The President. We go on [Inaudible] together (all of us)."""
    assert corpus.spoken_words(transcript) == (
        "Thank you. Please sit.\n\nWe go on together (all of us)."
    )


def test_the_addresses_are_clean():
    addresses = corpus.addresses()
    assert len(addresses) > 50
    marks = ("[applause", "(applause", "[laughter", "\nthe president. ", "audience member")
    assert [mark for mark in marks for text in addresses if mark in f"\n{text}".lower()] == []


def test_prompts_begin_with_a_sentence_in_a_file_with_wrapped_lines(tokenizer):
    wrapped = " ".join(f"The lamp turns\n{n} times over\nthe sea." for n in range(30))
    passages = corpus.choose_passages([wrapped], tokenizer, 6, 12, 1)
    assert {tokenizer.decode(prompt).split()[0] for prompt, _ in passages} == {"The"}


def test_more_prompts_begin_with_the_same_ones(tokenizer):
    few, more = (corpus.choose_passages([TEXT], tokenizer, n, 12, 1) for n in (3, 6))
    assert few == more[:3]
    assert all(tokenizer.decode([*prompt, *rest]) in TEXT for prompt, rest in more)
