import pickle

import numpy as np
import pytest

import logitsieve as ls


def test_a_banned_word_is_banned_with_and_without_its_space(tokenizer):
    chain = ls.resolve_text("TopK(999) | Ban(['lamp', 'zebra', 5])", tokenizer)
    assert ls.parse(str(chain)) == chain
    logits = np.zeros(len(tokenizer))
    for word in ("lamp", " lamp", "zebra", " zebra"):
        *before, last = tokenizer.encode(word)
        assert ls.probs(logits, chain, generated=before)[[last, 5]].tolist() == [0, 0]
    assert ls.probs(logits, chain)[tokenizer.encode("a")[0]] > 0


def test_every_token_that_holds_a_breaker_is_one(tokenizer):
    (stage,) = ls.resolve_text(ls.DRY(1, breakers=["m"]), tokenizer)
    expected = [token for token in range(len(tokenizer)) if "m" in tokenizer.decode([token])]
    assert list(stage.breakers) == expected
    assert len(expected) > 1


def test_a_breaker_can_span_tokens(tokenizer):
    (stage,) = ls.resolve_text(ls.DRY(1, breakers=["p!?"]), tokenizer)
    assert tuple(tokenizer.encode(" lamp!?")) in stage.breakers
    assert all(tokenizer.decode(list(ids)).endswith("p!?") for ids in stage.breakers)


@pytest.mark.parametrize("text", ["\uff01", "\u300c", "\u300c\u300c", "p\u300c"])
def test_a_breaker_can_be_split_into_bytes(tokenizer, text):
    (stage,) = ls.resolve_text(ls.DRY(1, breakers=[text]), tokenizer)
    assert tuple(tokenizer.encode(text)) in stage.breakers
    assert all(tokenizer.decode(list(ids)).endswith(text) for ids in stage.breakers)


@pytest.mark.parametrize("stage", [ls.Ban(["a\ud800"]), ls.DRY(1, breakers=["\udc80"])])
def test_a_lone_surrogate_is_named(tokenizer, stage):
    with pytest.raises(ValueError, match="lone surrogate"):
        ls.resolve_text(stage, tokenizer)


def test_an_overlong_breaker_is_refused(tokenizer):
    with pytest.raises(ValueError, match="40 bytes"):
        ls.resolve_text(ls.DRY(1, breakers=["x" * 41]), tokenizer)


def test_an_explanation_with_a_tokenizer_can_be_pickled(tokenizer):
    report = ls.explain(np.arange(99.0), "TopK(2)", seed=1, tokenizer=tokenizer)
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()
