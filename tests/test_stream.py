"""The stream is frozen. If a number here has to change, users' stored seeds have broken."""

import numpy as np
import pytest
from scipy import stats

import logitsieve as ls
from logitsieve import stream

WAVE = np.cos(np.arange(1000) * 1.7) * 3


@pytest.mark.parametrize(
    ("key", "counter", "words"),
    [  # The known answers published with Random123.
        (0, (0, 0, 0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        (2**64 - 1, (2**32 - 1,) * 4, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            0x299F31D0_A4093822,
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox(key, counter, words):
    assert tuple(map(int, stream.philox(key, *counter))) == words


@pytest.mark.parametrize(
    ("counters", "noise", "gate"),
    [
        (
            (0, 0, 0),
            [0.2011271191246322, 1.9843529536126792, 0.6688119225919751, 0.1322419490692765],
            0.5160710177151486,
        ),
        (
            (7, 3, 0),
            [0.020819389483709254, 0.7541249113094357, 1.187506380913462, 0.15066815867813582],
            0.9511640454875305,
        ),
        (
            (18446744073709551615, 4294967295, 4294967295),
            [0.4126999754691683, 0.10376240203320716, 0.3569465517982706, 0.07861293274213425],
            0.8038220360176638,
        ),
        (
            (123456789012345, 17, 5),
            [3.9211894211033105, 1.2771096982563306, 3.241340218754814, 1.4765301275557619],
            0.23553926649037749,
        ),
    ],
)
def test_noise_and_gates_are_frozen(counters, noise, gate):
    assert stream.noise(np.array([0, 127, 128, 999]), *counters) == pytest.approx(noise, rel=1e-14)
    assert stream.gate(2, *counters) == gate


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tokens_are_frozen(backend, dtype):
    row = WAVE.astype(dtype)
    tokens = [ls.sample(row, "", seed=7, step=step, backend=backend) for step in range(12)]
    assert tokens == [308, 942, 469, 122, 772, 391, 507, 403, 325, 318, 340, 617]
    lanes = ls.sample(np.tile(row, (6, 1)), "", seed=2**63 + 5, step=9, backend=backend)
    assert lanes.tolist() == [318, 824, 976, 802, 695, 732]


@pytest.mark.sampled(0, backend="gpu")
def test_each_xtc_has_the_random_gate_of_its_position(backend):
    chain = ls.XTC(0.9, 0) | ls.XTC(0.9) | ls.XTC(0.01, 0.5) | ls.Greedy()
    tokens = [ls.sample([1.0, 0.0], chain, seed=3, step=n, backend=backend) for n in range(40)]
    assert tokens == [int(stream.gate(2, 3, step, 0) < 0.5) for step in range(40)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "chain",
    [
        "",
        "Temperature(0.7) | TopP(0.6)",
        "TopP(0.3) | Temperature(2)",
        "RepetitionPenalty(1.5) | TopK(40) | MinP(0.1)",
        "Typical(0.5)",
        "XTC(0.004, 0.3) | TopK(30) | XTC(0.03, 0.6)",
    ],
)
@pytest.mark.parametrize("varying", ["seed", "step", "lane"])
def test_frequencies_match_probs(chain, varying):
    draws, row = 40_000, WAVE.astype(np.float32)
    counters = {"seed": 1, "step": 0, "lane": 0, varying: np.arange(draws)}
    tokens = ls.sample(np.broadcast_to(row, (draws, len(row))), chain, prompt=[0, 37], **counters)
    expected = ls.probs(row.astype(float), chain, prompt=[0, 37], backend="reference") * draws
    counts = np.bincount(tokens, minlength=len(row))
    assert not counts[expected == 0].any()
    bins = np.where(expected >= 10, np.arange(len(row)) + 1, 0)  # Rare tokens share a bin.
    observed, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-4


def test_no_seed_is_fresh_and_leaves_global_generators_alone():
    before = np.random.get_state()[1].copy()
    assert len({ls.sample(np.zeros(10_000, np.float32), "") for _ in range(20)}) > 10
    assert np.array_equal(np.random.get_state()[1], before)
