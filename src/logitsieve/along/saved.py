"""What the backward pass of `score` needs, split the way that autograd expects."""

import numpy as np
import torch
from torch import Tensor

from logitsieve.along.kept import Kept
from logitsieve.along.runs import Run, Sequence
from logitsieve.along.texts import Texts
from logitsieve.chain import NO_IDS


class SavedRuns:
    """The forward pass's runs, without the logits, the mask and the kept sets.

    Those can be large, so they go through `save_for_backward`. Autograd then frees them after the
    backward pass, and checkpointing and offloading can take them away before it.
    """

    def __init__(self, texts: Texts, sequences: list[Sequence], runs: list[Run]) -> None:
        self._texts = texts.with_rows(None, None)
        self._sequences = [one.with_texts(self._texts, None) for one in sequences]
        self._runs = [(run.sequence.index, run.span, run.state) for run in runs]
        self._sizes = [
            None if one.kept is None else [None if ids is None else len(ids) for ids in one.kept]
            for one in sequences
        ]

    @staticmethod
    def tensors(texts: Texts, sequences: list[Sequence]) -> tuple[Tensor | None, Tensor]:
        """The packed mask, and all the kept sets end to end."""
        sets = [ids for one in sequences for ids in one.kept or () if ids is not None]
        mask = None if texts.mask is None else torch.from_numpy(texts.mask.view(np.int32))
        return mask, torch.from_numpy(np.concatenate([NO_IDS, *sets], dtype=np.int32))

    def restore(
        self, logits: Tensor, mask: Tensor | None, kept: Tensor
    ) -> tuple[list[Sequence], list[Run]]:
        words = None if mask is None else mask.numpy(force=True).view(np.uint32)
        texts = self._texts.with_rows(logits.detach(), words)
        ends = np.cumsum([n for sizes in self._sizes for n in sizes or () if n is not None])
        parts = iter(np.split(kept.numpy(force=True), ends))

        def sets(sizes: list[int | None] | None) -> Kept | None:
            return None if sizes is None else [None if n is None else next(parts) for n in sizes]

        pairs = zip(self._sequences, self._sizes, strict=True)
        sequences = [one.with_texts(texts, sets(sizes)) for one, sizes in pairs]
        return sequences, [Run(sequences[index], span, state) for index, span, state in self._runs]
