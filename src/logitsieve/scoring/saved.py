"""What the backward pass of `score` needs, split the way that autograd expects."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitsieve.core.arrays import Array
from logitsieve.scoring.chunks import Chunk
from logitsieve.scoring.head import Head
from logitsieve.scoring.head_logits import HeadLogits
from logitsieve.scoring.inputs import GivenLogits, Inputs


class SavedChunks:
    """The forward pass's chunks, without the logits, the head, the mask and the kept sets.

    Those can be large, so they go through `save_for_backward`. Autograd then frees them after the
    backward pass, and checkpointing and offloading can take them away before it.
    """

    def __init__(self, inputs: Inputs, head: Head | None, chunks: list[Chunk]) -> None:
        self._batch = inputs.batch.with_rows(None, None)
        if not any(chunk.plan.unlowered for chunk in chunks):  # Only a user's stage reads them.
            self._batch.negative = None
        self._head = None if head is None else (head.scale, head.softcap)
        self._kept = inputs.kept and inputs.kept._replace(ids=np.empty(0), masks=np.empty(0))
        self._chunks = _with_inputs(chunks, None)

    @staticmethod
    def tensors(inputs: Inputs) -> list[Tensor | None]:
        """The packed mask, and the kept sets' masks, ids and logits."""
        kept, mask = inputs.kept, inputs.batch.mask
        arrays = [None if mask is None else mask.view(np.int32)]
        arrays += [kept.masks.view(np.int32), kept.ids, inputs.kept_logits] if kept else []
        return [None if array is None else torch.from_numpy(array) for array in arrays]

    def restore(
        self, given: Tensor, weight: Tensor | None, bias: Tensor | None, *tensors: Tensor | None
    ) -> tuple[Inputs, list[Chunk]]:
        arrays: list[Any] = [None if one is None else one.numpy(force=True) for one in tensors]
        mask: Array | None = None if arrays[0] is None else arrays[0].view(np.uint32)
        if self._head is None:
            batch = self._batch.with_rows(given.detach(), mask)
            inputs = Inputs(batch, GivenLogits(batch))
        else:
            logits = HeadLogits(given, Head(weight, bias, *self._head))
            inputs = Inputs(self._batch.with_rows(logits.stand_in(), mask), logits)
        if self._kept:
            _, masks, ids, values = arrays
            kept = self._kept._replace(ids=ids, masks=masks.view(np.uint32))
            inputs = inputs._replace(kept=kept, kept_logits=values)
        return inputs, _with_inputs(self._chunks, inputs)


def _with_inputs(chunks: list[Chunk], inputs: Inputs | None) -> list[Chunk]:
    twins = {one: one.with_inputs(inputs) for one in {chunk.sequence for chunk in chunks}}
    return [dataclasses.replace(chunk, sequence=twins[chunk.sequence]) for chunk in chunks]
