"""Random stages, rows and calls. Stages are built from their declarations, so new ones join in."""

import dataclasses
import math

import ml_dtypes
import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import logitsieve as ls
from logitsieve.chain import flattened
from logitsieve.stages import parameters
from logitsieve.stages.base import STAGES, Builtin

SIZES = [1, 2, 5, 31, 127, 128, 129, 300, 1000, 2500, 5003, 20_011]
DTYPES = [np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
WITH_KERNELS = [cls for cls in STAGES.values() if cls.lower is not Builtin.lower]
EXTREMES = [1e-300, 1e-30, 1e30, 1e300]

ROWS = {
    "normal": lambda rng, size: rng.normal(size=size) * rng.choice([0.3, 1, 3]),
    "zipf": lambda rng, size: rng.permutation(12 - 1.3 * np.log(np.arange(1, size + 1))),
    "few values": lambda rng, size: rng.integers(-4, 5, size) / 2,
    "equal": lambda rng, size: np.full(size, rng.choice([-2.0, 0.0, 1.5])),
    "spikes": lambda rng, size: (rng.random(size) < 4 / size) * rng.integers(1, 12, size) - 1.0,
    "rising": lambda rng, size: np.linspace(-6, 3, size),
    "falling": lambda rng, size: np.linspace(3, -6, size),
}


def token_ids(size):
    # Low ids come up often, so that edits, histories and bans meet on the same tokens.
    return st.integers(0, min(size, 4) - 1) | st.integers(0, size - 1)


def _numbers(domain, extreme):
    low, high = max(domain.low, -3), min(domain.high, 8 if (domain.usual or 0) > 3 else 3)
    corners = [0, 0.001, 0.1, 0.5, 0.9, 0.99, 1, 2, *(EXTREMES if extreme else ())]
    corners += [domain.usual] if domain.usual else []
    corners += [3, 5, 10] if domain == ls.Smoothing.domains()["curve"] else []
    valid = [c for c in corners if domain.low <= c <= domain.high and (c or not domain.above_low)]
    return st.sampled_from(valid) | st.integers(1, 997).map(lambda n: low + (high - low) * n / 997)


def _values(domain, size, extreme):
    phrases = token_ids(size) | st.lists(token_ids(size), min_size=2, max_size=3).map(tuple)
    match domain:
        case parameters.Number():
            return _numbers(domain, extreme)
        case parameters.Count(low=low, high=high):
            counts = st.integers(low, min(high, 5)) | st.integers(low, min(high, size + 2))
            return counts | st.none() if domain.optional else counts
        case parameters.Choice():
            return st.sampled_from(domain.options)
        case parameters.Tokens(nonempty=True):
            strides = st.integers(1, 7).map(lambda stride: range(0, size, stride))
            return strides | st.lists(token_ids(size), min_size=1, max_size=30)
        case parameters.Tokens():
            return st.lists(phrases if domain.phrases else token_ids(size), max_size=4)
        case parameters.Marker():
            return phrases
        case parameters.Branch():
            return st.lists(stages(size, extreme=extreme), max_size=2).map(ls.Chain)
        case parameters.Biases():
            amounts = [
                -math.inf,
                -100,
                -1,
                0.5,
                1,
                7.3,
                *([1e30, -1e308, 1e308] if extreme else ()),
            ]
            keys = phrases.filter(lambda key: key != ())
            return st.dictionaries(keys, st.sampled_from(amounts), max_size=5)
    raise AssertionError(f"no strategy for {domain}")


def _make_compatible(penalty):
    if penalty.get("decay"):
        penalty["window"] = penalty.get("window") or 0
        penalty.pop("slope", None)
    if not 0 < 1 + (penalty["r"] - 1) * penalty.get("slope", 1) < math.inf:
        penalty.pop("slope", None)


@st.composite
def stages(draw, size, classes=None, extreme=False):
    cls = draw(st.sampled_from(classes or WITH_KERNELS))
    required = {f.name for f in dataclasses.fields(cls) if f.default is dataclasses.MISSING}
    values = {
        name: draw(_values(domain, size, extreme))
        for name, domain in cls.domains().items()
        if name in required or draw(st.integers(0, 2)) == 2
    }
    if "high" in values:
        values["low"], values["high"] = sorted([values["low"], values["high"]])
    if cls is ls.RepetitionPenalty:
        _make_compatible(values)
    if cls is ls.Between:
        assume(values["start"] != values["end"])
        values.pop("closing", None)
    return cls(**values)


def chains(size, extreme=False):
    return st.lists(stages(size, extreme=extreme), max_size=4).map(ls.Chain)


@st.composite
def calls(draw, first=None, extreme=False, sizes=SIZES):
    """Logits, a chain (which starts with a stage of class `first`) and keyword arguments."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    size, dtype = int(rng.choice(sizes)), DTYPES[rng.integers(len(DTYPES))]
    row = ROWS[rng.choice(list(ROWS))](rng, size)
    if extreme and rng.random() < 0.5:
        largest = float(ml_dtypes.finfo(dtype).max)
        scaled = row / max(np.abs(row).max(), 1) * largest
        row = scaled if rng.random() < 0.5 else np.where(rng.random(size) < 0.3, -largest, row)
    if size > 1 and rng.random() < 0.3:
        row[1:][rng.random(size - 1) < rng.choice([0.2, 0.99])] = -np.inf
    chain = draw(chains(size, extreme))
    if first:
        chain = draw(stages(size, [first], extreme)) | chain[: draw(st.integers(0, 1))]

    common = np.concatenate([np.arange(min(size, 3)), np.argsort(-row)[:3]])
    pool = common if rng.random() < 0.6 else np.arange(size)
    arguments = {
        "prompt": rng.choice(pool, rng.choice([0, 3, 40])),
        "generated": rng.choice(pool, rng.choice([0, 1, 12, 300])).tolist(),
    }
    if rng.random() < 0.2:
        arguments["mask"] = rng.random(size) < rng.choice([0.05, 0.9])
    if any(isinstance(stage, ls.Guidance) for stage in flattened(chain)):
        negative = np.where(rng.random(size) < 0.05, -np.inf, rng.normal(size=size) * 2)
        arguments["negative"] = negative.astype(dtype)
    return row.astype(dtype), chain, arguments
