import numpy as np
import pytest

import logitsieve as ls
from logitsieve.core.request import Request
from logitsieve.plan import plan_for
from logitsieve.scoring.teacher_forcing import TeacherForcing


@pytest.mark.parametrize(
    "text",
    [
        "Temperature(0.8) | Mirostat(3)",
        "RepetitionPenalty(1.5) | XTC(0.1, 0.5) | Mirostat(4, version=1)",
        "Guidance(2) | FrequencyPenalty(0.5) | Mirostat(5) | AdaptiveP(0.2)",
    ],
)
@pytest.mark.parametrize("start", [0, 17])
def test_teacher_forcing_passes_through_the_states_of_a_sampler(text, start):
    chain, prompt, random = ls.parse(text), (1, 2, 3), np.random.default_rng(0)
    rows = random.normal(0, 2, (40, 2, 50)).astype(np.float32)
    names = ["logits", "negative"] if "Guidance" in text else ["logits"]

    def logits_after(tokens):
        return dict(zip(names, rows[len(tokens)], strict=False))

    # Another chain writes the text, so this one removes some of its tokens.
    tokens = tuple(ls.sample(rows[:, 0], "", seed=1).tolist())
    sampler = ls.Sampler(chain, seed=5, prompt=prompt)
    states = [plan_for(chain).initial_state]
    for step, token in enumerate(tokens):
        sampler.accept(token, **logits_after(tokens[:step]))
        states.append(sampler.state)

    assert 5 < len(set(states)) < len(states)
    request = Request(None, chain, seed=5, prompt=prompt, state=states[start])
    forcing = TeacherForcing.along(request, np.array(tokens))
    for step in range(start, len(tokens)):
        forcing.advance(forcing.at(step, **logits_after(tokens[:step])), tokens[step])
        assert forcing.state == states[step + 1]
