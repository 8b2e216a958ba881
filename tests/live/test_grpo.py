"""examples/grpo.py, under TRL's real trainer."""

import runpy

import pytest
from files import ROOT

import logitsieve as ls

EXAMPLE = str(ROOT / "examples" / "grpo.py")


def test_the_ratios_start_at_1_and_the_reward_rises(capsys):
    trainer = runpy.run_path(EXAMPLE, run_name="__main__")["trainer"]
    assert (trainer.ratios[0] - 1).abs().max() < 1e-4
    first, *_, last = (entry["reward"] for entry in trainer.state.log_history[:-1])
    assert first < 1.5 < 5 < last
    assert "from 1.00000 to 1.00000" in capsys.readouterr().out


@pytest.mark.parametrize(
    "chain",
    [
        "Temperature(1.3)",
        "DRY(2, allowed_length=1) | XTC(0.06, 0.5) | Mirostat(3)",
        ls.FrequencyPenalty(1) | ls.Between(3, 9, ls.TopK(4), ls.Temperature(0.7), budget=2),
    ],
    ids=str,
)
def test_any_chain_with_a_reference_model_and_rollouts_that_are_used_twice(chain):
    trainer = runpy.run_path(EXAMPLE)["train"](chain, steps=3, beta=0.1, num_iterations=2)
    fresh, stale, fresh_again = ((ratios - 1).abs().max() for ratios in trainer.ratios)
    assert max(fresh, fresh_again) < 1e-4 < 0.01 < stale
