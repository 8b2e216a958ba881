import json
import math
import pickle

import numpy as np
import pytest

import logitsieve as ls

LOGITS = np.array([*np.log([0.4, 0.25, 0.2, 0.1, 0.05]), -np.inf])


def test_each_stage_is_reported():
    report = ls.explain(LOGITS, "TopK(4) | TopK(9) | XTC(0.25) | Temperature(2)", seed=1)
    top_k, idle, xtc, scale = report.stages
    assert (top_k.stage, top_k.kept, top_k.changed, top_k.ceiling) == ("TopK(4)", 4, True, None)
    assert (top_k.mass_removed, top_k.floor) == pytest.approx((0.05, 0.1))
    assert (idle.changed, idle.mass_removed, idle.floor) == (False, 0, None)
    assert (xtc.kept, xtc.note, xtc.floor) == (3, "fired", None)
    assert (xtc.mass_removed, xtc.ceiling) == pytest.approx((0.4 / 0.95, 0.25 / 0.95))
    assert xtc.entropy == pytest.approx(-sum(n / 11 * math.log(n / 11) for n in (5, 4, 2)))
    assert (scale.changed, scale.kept) == (True, 3)
    assert scale.entropy > xtc.entropy


def test_each_token_has_its_fate():
    logits = LOGITS.copy()
    report = ls.explain(logits, "TopK(3) | Ban([0])", mask=np.arange(6) != 1)
    logits[:] = 0  # Engines reuse their buffers.
    fates = [report.about(token) for token in range(6)]
    assert [f.removed_by for f in fates] == ["Ban([0])", "mask", None, None, "TopK(3)", "logits"]
    assert [f.removed_at for f in fates] == [2, 0, None, None, 1, None]
    assert [f.rank for f in fates] == [1, 2, 3, 4, 5, 6]
    assert (fates[2].before, fates[2].after, fates[0].after) == pytest.approx((0.2, 2 / 3, 0))
    with pytest.raises(ValueError, match=r"token must be an integer in \[0, 5\]"):
        report.about(6)


def test_it_shows_the_branch_taken_and_can_be_replayed():
    notes = set()
    for report in ls.explain(np.tile(LOGITS, (20, 1)), "XTC(0.15, 0.5) | Greedy()", seed=1):
        notes.add((report.stages[0].note, report.token))
        counters = {"seed": report.seed, "step": report.step, "lane": report.lane}
        assert ls.sample(LOGITS, report.chain, **counters) == report.token
    assert notes == {("fired", 2), ("did not fire", 0)}


@pytest.mark.parametrize(
    ("row", "is_suspect"),
    [
        ([0.7, 0.2, 0.1, 0.0], True),
        (np.full(3000, 1 / 3000, np.float16), True),
        ([0.5, 0.5, -np.inf], True),
        (np.log([0.7, 0.2, 0.1]), False),
        ([0.7, 0.6, 0.1], False),
        ([2.0, -1.0], False),
        ([1.0], False),
    ],
)
def test_it_says_when_logits_look_like_probabilities(row, is_suspect):
    report = ls.explain(row, "TopK(2)")
    for shown in (str(report), report._repr_html_(), str(report.to_dict()["warnings"])):
        assert ("like probabilities" in shown) == is_suspect


def test_it_pickles_without_a_tokenizer():
    report = ls.explain(LOGITS, "TopK(2)")
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()


def test_it_converts_to_json():
    data = ls.explain(LOGITS, "Mirostat(1)", seed=2**64 - 1).to_dict(top=1, include=[5])
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert {0, 5, data["token"]} == {token["id"] for token in data["tokens"]}
    assert data["stages"][0]["note"] == "mu 2"


def test_tokens_stay_text():
    texts = ["\x1b[2J", "<script>x</script>", " a\n", "[bold]", "\\n\u202e", "\xa0"]
    report = ls.explain(LOGITS, "TopK(2)", tokenizer=texts)
    shown, page = str(report), report._repr_html_()
    assert all(line.isprintable() for line in shown.split("\n"))
    for escaped in (r'"\x1b[2J"', r'" a\n"', '"[bold]"', r'"\\n\u202e"'):
        assert escaped in shown
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert report.about(0).text == texts[0]


def test_text_comes_from_a_tokenizer(tokenizer):
    (lamp,) = tokenizer.encode(" lamp")
    logits = np.zeros(len(tokenizer) + 4)  # Models often have a few more logits than tokens.
    logits[[lamp, -1]] = 9, 5
    assert 'Drew " lamp"' in str(ls.explain(logits, "Greedy()", tokenizer=tokenizer))
