"""Takes the gradient by a head's logits back to the hidden states, the weight and the bias."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from logitsieve.chain import Ids
from logitsieve.core.arrays import Array
from logitsieve.scoring.head_logits import HeadLogits

_SUMMED_ON_A_CPU = 2**20


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # NumPy asks Linux for huge pages, which it hands over several times as quickly as torch's.
    return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)


class HeadGradient:
    """Takes the entries first, and then the rows in the order that the logits expect."""

    def __init__(self, logits: HeadLogits, wanted: Sequence[bool]) -> None:
        self._logits, self._open = logits, -1
        # A 16-bit sum over many blocks would lose the later ones to rounding.
        weight_type = logits.dtype if len(logits.blocks) > 1 else logits.weight.dtype
        forms = [
            (logits.hidden.shape, logits.hidden.dtype),
            (logits.weight.shape, weight_type),
            ((logits.vocabulary,), logits.dtype),
        ]
        self._hidden, self._weight, self._bias = (
            zeros(*form, logits.device) if is_wanted else None
            for form, is_wanted in zip(forms, wanted, strict=True)
        )
        self._buffer = logits.empty(max(map(len, logits.blocks), default=0), logits.vocabulary)

    def set_entries(self, positions: Ids, ids: Array, values: Array, logits: Array) -> None:
        """`values` is the gradient by these logits. The positions are ascending."""
        source = self._logits
        values = source.by_products(torch.from_numpy(values), torch.from_numpy(logits)).numpy()
        if self._hidden is not None:
            self._set_sums(self._hidden, positions, source.weight, ids, values)
        if self._weight is not None:
            # Sorting distinct keys is several times as fast as a stable argsort.
            by_id = np.sort(ids.astype(np.int64) * len(ids) + np.arange(len(ids))) % max(
                len(ids), 1
            )
            self._set_sums(self._weight, ids[by_id], source.hidden, positions[by_id], values[by_id])
        if self._bias is not None:
            sums = np.bincount(ids, values, source.vocabulary).astype(values.dtype)
            self._bias.copy_(torch.from_numpy(sums))

    def _set_sums(
        self, out: Tensor, keys: Array, table: Tensor, rows: Array, factors: Array
    ) -> None:
        """Set `out[key]` to the sum of `factor * table[row]` over that key's entries.

        The keys are ascending. No sum is atomic, so the result is the same in every run.
        """
        source, carry = self._logits, None
        for part in source.pieces(len(keys), _SUMMED_ON_A_CPU):
            own, vectors, index = keys[part], table, source.index(rows[part])
            if table.dtype != source.dtype or not table.is_contiguous():
                used, index = index.unique(return_inverse=True)
                vectors = table.index_select(0, used).to(source.dtype)
            starts = np.flatnonzero(np.diff(own, prepend=-1))
            weights = torch.from_numpy(factors[part]).to(source.device)
            sums = embedding_bag(
                index, vectors, source.index(starts), mode="sum", per_sample_weights=weights
            )
            if part.start and keys[part.start - 1] == own[0]:
                sums[0] += carry
            carry = sums[-1]
            out.index_copy_(0, source.index(own[starts]), sums.to(out.dtype))

    def rows(self, positions: range) -> Tensor:
        """Where to add the gradient by these rows. Call this before asking for their logits."""
        block, rows = self._logits.locate(positions)
        if block != self._open:
            self._close_block()
            self._open = block
            self._buffer.zero_()
        return self._buffer[rows]

    def _close_block(self) -> None:
        if self._open < 0:
            return
        source = self._logits
        positions, logits = source.index(source.blocks[self._open]), source.block(self._open)
        gradient = source.by_products(self._buffer[: len(positions)], logits)
        hidden = source.hidden[positions].to(source.operand_type)
        by_hidden = source.empty(*hidden.shape).zero_()
        for tile in source.tiles():
            part = gradient[:, tile].to(source.operand_type)
            if self._hidden is not None:
                source.add_product(by_hidden, part, source.weight[tile])
            if self._weight is not None:
                source.add_product(self._weight[tile], part.T, hidden)
        if self._hidden is not None:
            self._hidden[positions] = by_hidden.add_(self._hidden[positions]).to(self._hidden.dtype)
        if self._bias is not None:
            self._bias += gradient.sum(0)

    def results(self) -> list[Tensor | None]:
        """Autograd converts each to the type of its input."""
        self._close_block()
        hidden = None if self._hidden is None else self._hidden.view(self._logits.shape)
        return [hidden, self._weight, self._bias]
