"""A model in NumPy with a few awkward tokens, quick enough for property tests."""

import copy
import functools
import zlib

import numpy as np

from logitsieve.generation.kv_cache import KVCache
from logitsieve.generation.model import LoadedModel

END = 0


class Bytes:
    """Token 0 is the end token, and has no text. A byte that no token has is left out."""

    def __init__(self, pieces):
        self.pieces = [b"", *(one.encode() if isinstance(one, str) else one for one in pieces)]

    def __len__(self):
        return len(self.pieces)

    def encode(self, text, add_special_tokens=False):
        data, ids = text.encode(), []
        while data:
            piece = max((one for one in self.pieces if data.startswith(one)), key=len)
            ids += [self.pieces.index(piece)] * bool(piece)
            data = data[len(piece) or 1 :]
        return ids

    def decode(self, ids, **_):
        return b"".join(self.pieces[token] for token in ids).decode(errors="replace")


class Toy(LoadedModel):
    """`script` maps the text after the first token to the pieces that may follow, best first."""

    name, context_size, start_token, template_source = "toy", 10_000, END, ""

    def __init__(self, pieces, script=None, salt=0, can_rewind=True):
        self.tokenizer, self.end_tokens, self.special_tokens = Bytes(pieces), [END], {}
        self.vocabulary, self.passes = len(self.tokenizer), []
        self._script, self._salt, self._can_rewind = script, salt, can_rewind

    def row(self, ids):
        if self._script is None:
            seed = zlib.crc32(repr((self._salt, ids[-2:])).encode())
            row = np.random.default_rng(seed).normal(size=self.vocabulary).astype(np.float32)
            row[END] -= 2
            return row
        row = np.full(self.vocabulary, -np.inf, np.float32)
        for rank, piece in enumerate(self._script.get(self.tokenizer.decode(ids[1:]), [""])):
            row[self.tokenizer.pieces.index(piece.encode())] = -rank
        return row

    def new_cache(self):
        return _ToyCache(self, self._can_rewind)

    def _apply_template(self, messages, variables):
        raise NotImplementedError

    @functools.cached_property
    def token_names(self):
        return self.tokenizer.pieces

    grammar_tokenizer = None


class _ToyCache(KVCache):
    nbytes = 0

    def __init__(self, model, can_rewind):
        super().__init__(can_rewind)
        self._model, self._held = model, []

    def _checkpoint(self):
        return list(self._held)

    def _rewind(self, length, checkpoint):
        self._held = self._held[:length] if self.can_rewind else list(checkpoint)
        return True

    def _forward(self, ids, kept, rows):
        # The rows come from what it holds, so a cache that is out of step gives wrong ones.
        self._held = [*(self._held if kept else []), *ids[kept:]]
        self._model.passes.append(len(ids) - kept)
        ends = range(len(self._held) - rows + 1, len(self._held) + 1)
        return np.stack([self._model.row(self._held[:end]) for end in ends])

    def copy(self):
        return copy.deepcopy(self)
