"""Recorded cases: bugs that users met in other engines."""

import numpy as np
import pytest
import torch
from files import read_cases

import logitsieve as ls


def build_logits(case):
    spec = case["logits"]
    if not isinstance(spec, dict):
        values = np.array(spec, object).astype(float)
    elif "linspace" in spec:
        values = np.linspace(*spec["linspace"], spec["size"])
    else:
        values = np.full(spec["size"], float(spec["fill"]))
        for token, value in spec.get("set", {}).items():
            values[int(token)] = value
    return torch.tensor(values).to(getattr(torch, case["dtype"]))


@pytest.mark.sampled(11, backend="gpu")
@pytest.mark.parametrize("case", read_cases("edge-cases"), ids=lambda case: case["name"])
def test_edge_case(case, backend):
    logits, expect = build_logits(case), case["expect"]
    given = {name: case[name] for name in ("prompt", "generated") if name in case}
    if "error" in expect:
        for call in (ls.probs, ls.sample):
            with pytest.raises(ValueError, match=expect["mentions"]):
                call(logits, case["chain"], backend=backend, **given)
        return
    probs = ls.probs(logits, case["chain"], backend=backend, **given).numpy()
    if "probs" in expect:
        np.testing.assert_allclose(probs, expect["probs"], rtol=0, atol=3e-7)
    if "kept" in expect:
        assert np.flatnonzero(probs).tolist() == expect["kept"]
    if "kept_count" in expect:
        assert abs(np.count_nonzero(probs) - expect["kept_count"]) <= expect["tolerance"]
    for seed in range(5):
        token = ls.sample(logits, case["chain"], seed=seed, backend=backend, **given).numpy()
        assert (np.take_along_axis(probs, token[..., None], -1) > 0).all()
