"""What the backward pass of `score` needs, split the way that autograd expects."""

import numpy as np
import torch
from torch import Tensor

from logitsieve.chain import NO_IDS
from logitsieve.scoring.chunks import Chunk, SequenceToScore
from logitsieve.scoring.kept_sets import Kept
from logitsieve.scoring.sequence_batch import SequenceBatch


class SavedChunks:
    """The forward pass's runs, without the logits, the mask and the kept sets.

    Those can be large, so they go through `save_for_backward`. Autograd then frees them after the
    backward pass, and checkpointing and offloading can take them away before it.
    """

    def __init__(
        self, batch: SequenceBatch, sequences: list[SequenceToScore], chunks: list[Chunk]
    ) -> None:
        self._batch = batch.with_rows(None, None)
        if not any(chunk.plan.unlowered for chunk in chunks):  # Only a user's stage reads them.
            self._batch.negative = None
        self._sequences = [one.with_batch(self._batch, None) for one in sequences]
        self._chunks = [(chunk.sequence.index, chunk.span, chunk.state) for chunk in chunks]
        self._sizes = [
            None if one.kept is None else [None if ids is None else len(ids) for ids in one.kept]
            for one in sequences
        ]

    @staticmethod
    def tensors(
        batch: SequenceBatch, sequences: list[SequenceToScore]
    ) -> tuple[Tensor | None, Tensor]:
        """The packed mask, and all the kept sets end to end."""
        sets = [ids for one in sequences for ids in one.kept or () if ids is not None]
        mask = None if batch.mask is None else torch.from_numpy(batch.mask.view(np.int32))
        return mask, torch.from_numpy(np.concatenate([NO_IDS, *sets], dtype=np.int32))

    def restore(
        self, logits: Tensor, mask: Tensor | None, kept: Tensor
    ) -> tuple[list[SequenceToScore], list[Chunk]]:
        words = None if mask is None else mask.numpy(force=True).view(np.uint32)
        batch = self._batch.with_rows(logits.detach(), words)
        ends = np.cumsum([n for sizes in self._sizes for n in sizes or () if n is not None])
        parts = iter(np.split(kept.numpy(force=True), ends))

        def sets(sizes: list[int | None] | None) -> Kept | None:
            return None if sizes is None else [None if n is None else next(parts) for n in sizes]

        pairs = zip(self._sequences, self._sizes, strict=True)
        sequences = [one.with_batch(batch, sets(sizes)) for one, sizes in pairs]
        return sequences, [
            Chunk(sequences[index], span, state) for index, span, state in self._chunks
        ]
