"""Makes a head's logits as they are needed: single entries, or a block of rows at a time."""

import bisect
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from logitsieve.chain import Ids
from logitsieve.core.arrays import Array
from logitsieve.scoring.head import Head, check_plain_tensor

_GATHERED_ON_A_CPU, _TILE_ON_A_CPU, _ON_A_DEVICE = 2**17, 2**20, 2**23
"""How many numbers are copied from the weight at once. On a CPU they should stay in its cache."""
_BLOCK_ON_A_CPU, _BLOCK_ON_A_DEVICE = 128, 512
"""With about this many rows, a product takes longer than reading the weight does."""
_FEWEST_BLOCKS, _SMALLEST_BLOCK = 8, 16
_HAS_OUT_DTYPE = torch.__version__ >= (2, 8)


class HeadLogits:
    """Products and sums are in float32 or better, whatever the inputs' types and autocast say."""

    def __init__(self, hidden: Tensor, head: Head) -> None:
        check_plain_tensor(hidden, "with a head, hidden")
        self.vocabulary, self.width = head.weight.shape
        if hidden.ndim < 2 or hidden.shape[-1] != self.width:
            raise ValueError(
                f"with this head, the hidden states must have shape (..., T, {self.width}), "
                f"not {tuple(hidden.shape)}"
            )
        if hidden.device != head.weight.device:
            raise ValueError(
                f"the hidden states are on {hidden.device}, but the head is on {head.weight.device}"
            )
        self.head, self.shape, self.device = head, hidden.shape, hidden.device
        self.hidden, self.weight = hidden.detach().flatten(0, -2), head.weight.detach()
        self.bias = None if head.bias is None else head.bias.detach()
        common = torch.promote_types(hidden.dtype, self.weight.dtype)
        self.dtype = torch.promote_types(common, torch.float32)
        # Only CUDA multiplies 16-bit matrices without rounding the result to 16 bits.
        self.operand_type = common if hidden.is_cuda and _HAS_OUT_DTYPE else self.dtype
        self.blocks: list[Ids] = []
        """The positions whose rows are made together."""
        self._firsts: list[int] = []
        self._made, self._buffer = -1, self.empty(0, self.vocabulary)

    def stand_in(self) -> Tensor:
        """A tensor with the logits' shape, type and device, which takes no memory."""
        return self.empty().expand(*self.shape[:-1], self.vocabulary)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def index(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device, torch.int64)

    def pieces(self, count: int, on_a_cpu: int = _GATHERED_ON_A_CPU) -> Iterator[slice]:
        """Splits `count` vectors of the hidden size into parts that take little memory."""
        step = max((on_a_cpu if self.device.type == "cpu" else _ON_A_DEVICE) // self.width, 1)
        return (slice(start, start + step) for start in range(0, count, step))

    def tiles(self) -> Iterator[slice]:
        return self.pieces(self.vocabulary, _TILE_ON_A_CPU)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor, beta: int = 1) -> None:
        """`total = beta * total + left @ right`. Autocast leaves such in-place calls alone."""
        left, right = left.to(self.operand_type), right.to(self.operand_type)
        if total.dtype != self.dtype:
            self.add_product(exact := total.to(self.dtype), left, right, beta)
            total.copy_(exact)
        elif self.operand_type == self.dtype:
            total.addmm_(left, right, beta=beta)
        elif beta:
            torch.addmm(total, left, right, out_dtype=self.dtype, out=total)
        else:
            total.copy_(torch.mm(left, right, out_dtype=self.dtype))

    def entries(self, positions: Ids, ids: Array) -> Tensor:
        rows, columns, found = self.index(positions), self.index(ids), self.empty(len(ids))
        for part in self.pieces(len(ids)):
            products = self.weight.index_select(0, columns[part]).to(self.dtype)
            torch.sum(products.mul_(self.hidden.index_select(0, rows[part])), 1, out=found[part])
        return self._finished(found, columns)

    def expect(self, ranges: list[range]) -> None:
        """Each block costs a pass over the weight, so it takes rows from any sequences."""
        efficient = _BLOCK_ON_A_CPU if self.device.type == "cpu" else _BLOCK_ON_A_DEVICE
        size = min(max(len(self.hidden) // _FEWEST_BLOCKS, _SMALLEST_BLOCK), efficient)
        blocks: list[list[int]] = []
        for one in ranges:
            end = blocks[-1][-1] + 1 if blocks else 0
            if not blocks or (len(blocks[-1]) >= size and one.start >= end):
                blocks.append([])
            blocks[-1] += range(max(one.start, end), one.stop)
        self.blocks, self._firsts = list(map(np.array, blocks)), [block[0] for block in blocks]
        self._made, self._buffer = -1, self.empty(max(map(len, blocks), default=0), self.vocabulary)

    def locate(self, positions: range) -> tuple[int, slice]:
        """Which block has these positions, and in which of its rows."""
        block = bisect.bisect(self._firsts, positions.start) - 1
        first = int(self.blocks[block].searchsorted(positions.start))
        return block, slice(first, first + len(positions))

    def rows(self, positions: range) -> Tensor:
        block, rows = self.locate(positions)
        return self.block(block)[rows]

    def block(self, index: int) -> Tensor:
        logits = self._buffer[: len(self.blocks[index])]
        if index != self._made:
            hidden = self.hidden[self.index(self.blocks[index])].to(self.operand_type)
            for tile in self.tiles():
                self.add_product(logits[:, tile], hidden, self.weight[tile].T, beta=0)
            self._finished(logits, slice(None))
            self._made = index
        return logits

    def _finished(self, products: Tensor, ids: Tensor | slice) -> Tensor:
        scale, softcap = self.head.scale, self.head.softcap
        if self.bias is not None:
            products += self.bias[ids]
        if softcap is not None:
            return products.mul_(scale / softcap).tanh_().mul_(softcap)
        return products if scale == 1 else products.mul_(scale)

    def by_products(self, gradient: Tensor, logits: Tensor) -> Tensor:
        """Take a gradient back through the cap and the scale. Both arguments are overwritten."""
        if self.head.softcap is not None:
            gradient.addcmul_(gradient, logits.div_(self.head.softcap).square_(), value=-1)
        return gradient if self.head.scale == 1 else gradient.mul_(self.head.scale)
