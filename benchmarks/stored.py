"""A few real rows kept in the repository, for machines that cannot download a model.

`python -m benchmarks.stored` writes them again: of the 64 rows of data.py in order of entropy,
every fourth, in float16.
"""

from pathlib import Path

import numpy as np

VOCABULARY = 151_936
_FILE = Path(__file__).with_name("smollm2_rows.npz")


def widened(rows: np.ndarray, vocabulary: int) -> np.ndarray:
    """Rows made longer with values resampled from each row's lower 90%."""
    rng, wide = np.random.default_rng(0), []
    for row in rows:
        lower = np.sort(row)[: len(row) * 9 // 10]
        wide.append(np.concatenate([row, rng.choice(lower, vocabulary - len(row))]))
    return np.stack(wide)


def stored_rows(vocabulary: int = VOCABULARY) -> np.ndarray:
    """In float32. Each value moves within its rounding, which would otherwise leave false ties."""
    rows = np.load(_FILE)["logits"]
    shifts = np.random.default_rng(0).uniform(-0.5, 0.5, rows.shape) * np.spacing(rows)
    return widened((rows + shifts).astype(np.float32), vocabulary)


if __name__ == "__main__":
    from scipy import special, stats

    from benchmarks.data import real_rows

    real = real_rows(49_152)
    by_entropy = real[np.argsort(stats.entropy(special.softmax(real, axis=1), axis=1))]
    np.savez_compressed(_FILE, logits=by_entropy[2::4].astype(np.float16))
