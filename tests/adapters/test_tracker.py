import numpy as np

import logitsieve as ls
from logitsieve.adapters._tracker import TokenTracker

CHAIN = "FrequencyPenalty(1) | Mirostat(2, eta=1)"
LOGITS = np.random.default_rng(0).normal(size=20)


def start(prompt=(1, 2)):
    samplers = [ls.Sampler(CHAIN, seed=7, prompt=prompt) for _ in range(2)]
    return TokenTracker(samplers[0], np.array(prompt)), samplers[1]


def assert_alike(tracker, sampler):
    assert (tracker.sampler.generated, tracker.sampler.state) == (sampler.generated, sampler.state)


def test_another_token_moves_no_state_and_the_draw_can_come_back():
    tracker, sampler = start()
    drawn = tracker.draw(LOGITS)
    tracker.follow(3, other := (drawn + 1) % 20)
    sampler.accept(other)
    assert_alike(tracker, sampler)
    assert tracker.draw(LOGITS) == sampler(LOGITS)

    tracker.follow(3, drawn)
    sampler.reset()
    sampler(LOGITS)
    assert_alike(tracker, sampler)


def test_added_tokens_and_a_new_sampler_keep_the_text():
    tracker, sampler = start()
    for length in range(3, 200):
        tracker.follow(length, length % 20)
    tracker.change_sampler(sampler)
    assert sampler.generated == [length % 20 for length in range(3, 200)]


def test_a_change_anywhere_in_a_long_context_is_noticed():
    tracker, _ = start([3] * 1000)
    context = np.array([3] * 1000 + [tracker.draw(LOGITS)])
    assert tracker.is_continued_by(context)
    assert not tracker.is_continued_by(context[:-1])
    context[1] = 4
    assert not tracker.is_continued_by(context)
