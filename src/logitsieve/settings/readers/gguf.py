"""The sampling settings in a GGUF file's metadata.

The `gguf` package takes seconds to open a model, since it builds an array for every token. This
passes over them.
"""

import struct
from typing import Any, BinaryIO

import numpy as np

from logitsieve.settings.readers.source import Format, Source

MAGIC = b"GGUF"
MAX_METADATA_BYTES = 2**27
MAX_KEYS = 2**16

_PREFIX = "general.sampling."
_RENAMED = {
    "sequence": "samplers",
    "temp": "temperature",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
_BANNED = "tokenizer.ggml.suppress_tokens"
_ENDS = tuple(f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class _Metadata:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._used, self._order = file, 0, "<"
        (version,) = self._unpack("I")
        if version & 0xFFFF == 0:  # The format marks a big-endian file in no other way.
            self._order, version = ">", version >> 24
        if version not in (2, 3):
            raise ValueError(f"it is GGUF version {version}; versions 2 and 3 can be read")
        _, self.keys = self._unpack("QQ")
        if self.keys > MAX_KEYS:
            raise ValueError(f"the GGUF file is damaged: it claims {self.keys:,} metadata keys")

    def _claim(self, size: int) -> None:
        if self._used + size > MAX_METADATA_BYTES:
            raise ValueError(
                "the GGUF file is damaged, or its metadata is over the limit of 128 MB"
            )

    def _read(self, size: int) -> bytes:
        self._claim(size)
        self._used += size
        data = self._file.read(size)
        if len(data) < size:
            raise ValueError("the GGUF file is truncated: it ends inside its metadata")
        return data

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        layout = self._order + codes
        return struct.unpack(layout, self._read(struct.calcsize(layout)))

    def _bytes(self) -> bytes:
        return self._read(int.from_bytes(self._read(8), "little" if self._order == "<" else "big"))

    def key(self) -> tuple[str, int]:
        return self._bytes().decode(errors="replace"), self._unpack("I")[0]

    def value(self, kind: int, wanted: bool) -> Any:
        if kind == _STRING:
            return self._bytes().decode(errors="replace")
        count, is_array = 1, kind == _ARRAY
        if is_array:
            kind, count = self._unpack("IQ")
        if kind == _STRING:
            self._claim(8 * count)
            for _ in range(count):
                self._bytes()
            return None
        if kind not in _NUMBERS:
            raise ValueError(f"the GGUF file is damaged: it has a value of unknown type {kind}")
        dtype = np.dtype(self._order + _NUMBERS[kind])
        numbers = np.frombuffer(self._read(count * dtype.itemsize), dtype)
        if not wanted:
            return None
        # Through text, a float32's 0.95 stays 0.95 and does not become 0.949999988.
        items = [float(str(x)) for x in numbers] if dtype.kind == "f" else numbers.tolist()
        return items if is_array else items[0]


def read(file: BinaryIO) -> Source:
    """Read from just after the magic bytes."""
    metadata = _Metadata(file)
    source = Source(Format.GGUF, "llama.cpp", "it is a GGUF file", end_tokens=[])
    for _ in range(metadata.keys):
        key, kind = metadata.key()
        value = metadata.value(kind, key.startswith(_PREFIX) or key in (_BANNED, *_ENDS))
        if key in _ENDS:
            source.end_tokens.append(value)
        elif key == _BANNED:
            source.set("suppress_tokens", value)
        elif key.startswith(_PREFIX):
            name = _RENAMED.get(key.removeprefix(_PREFIX), key.removeprefix(_PREFIX))
            is_list = name == "samplers" and isinstance(value, str)
            source.set(name, [item for item in value.split(";") if item] if is_list else value)
    return source
