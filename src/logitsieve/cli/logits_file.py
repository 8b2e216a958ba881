"""One row of logits from a file: a `.npy` array, or JSON."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from logitsieve.core.arrays import Array

MAX_JSON_BYTES = 2**26
_NPY_START = b"\x93NUMPY"
_JSON_FORM = 'JSON such as {"the": 4.0, "a": 3.0}'


class NamedTokens:
    """The keys of a JSON file, as a tokenizer in which each is one token."""

    def __init__(self, names: list[str]) -> None:
        self.names, self._ids = names, {name: index for index, name in enumerate(names)}

    def __len__(self) -> int:
        return len(self.names)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return [self._ids[text]] if text in self._ids else []

    def decode(self, ids: list[int]) -> str:
        return "".join(self.names[token] for token in ids)


def read_logits_file(path: Path) -> tuple[Array, NamedTokens | None]:
    try:
        with path.open("rb") as file:
            start = file.read(len(_NPY_START))
            if start == _NPY_START:
                if not file.seekable():
                    raise ValueError("a .npy array cannot come through a pipe: save it to a file")
                return _read_npy(path), None
            return _read_json(start + file.read(MAX_JSON_BYTES))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_npy(path: Path) -> Array:
    try:  # Mapping the file means that a header cannot make us allocate what is not there.
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # A damaged header can fail in NumPy's parser in many ways.
        if "object" in str(error).lower():
            raise ValueError("it holds Python objects, and a pickle is never loaded") from None
        raise ValueError(f"the .npy file is damaged or cut short ({error})") from None
    if array.dtype.kind not in "fiu" or array.itemsize > 8:
        raise ValueError(f"logits must be numbers of up to 64 bits, not {array.dtype}")
    if array.ndim == 0 or math.prod(array.shape[:-1]) != 1:
        raise ValueError(f"it has shape {array.shape}, but one row of logits is needed")
    row: Array = np.asarray(array).reshape(-1)
    return row if row.dtype.kind == "f" else row.astype(np.float64)


def _read_json(data: bytes) -> tuple[Array, NamedTokens | None]:
    if len(data) > MAX_JSON_BYTES:
        raise ValueError("a JSON file of logits is limited to 64 MB; use .npy")
    if not data.strip():
        raise ValueError("the file is empty")
    if data.startswith((b"\x80", b"PK")):
        raise ValueError("this is a pickle or an archive, which is never loaded: use numpy.save")
    try:
        found = json.loads(data, object_pairs_hook=_without_repeats, parse_int=float)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"expected a .npy array or {_JSON_FORM}: {error}") from None
    except RecursionError:
        raise ValueError(f"it is nested too deeply; expected {_JSON_FORM}") from None
    if not isinstance(found, dict | list) or not found:
        raise ValueError(f"it holds no tokens; expected {_JSON_FORM}")
    items = found.items() if isinstance(found, dict) else enumerate(found)
    logits = np.array([_logit(token, value) for token, value in items])
    return logits, NamedTokens(list(found)) if isinstance(found, dict) else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the token {name!r} is given twice")
    return mapping


def _logit(token: str | int, value: Any) -> float:
    if isinstance(value, str) and value.lower() in ("-inf", "-infinity"):  # JSON has no infinity.
        return -math.inf
    if not isinstance(value, float) or not value < math.inf:
        shown = json.dumps(value)[:40] if not isinstance(value, dict | list) else "a nested value"
        raise ValueError(f'the logit of {token!r} must be a finite number or "-inf", not {shown}')
    return value
