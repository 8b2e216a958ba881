"""A call's logits, mask and negative logits, on the device."""

import math
from typing import Any

import torch
import triton

from logitsieve.backends.gpu import transfer
from logitsieve.backends.gpu.kernels.bits import pack_mask
from logitsieve.backends.gpu.kernels.layout import CHUNK
from logitsieve.backends.gpu.kernels.numbers import EXACT
from logitsieve.core import arguments
from logitsieve.core.arguments import Shape
from logitsieve.core.arrays import BFLOAT16, check_tensor, is_tensor, read_logits


def device_for(logits: Any) -> torch.device:
    return logits.device if getattr(logits, "is_cuda", False) else transfer.default_device()


class DeviceLogits:
    """Make and use these inside `transfer.launching_on(device_for(logits))`."""

    def __init__(self, logits: Any, mask: Any = None, negative: Any = None) -> None:
        self.device = device_for(logits)
        self._home = logits.device if is_tensor(logits) else None
        table = self._read(logits, "logits")
        self.shape: Shape = tuple(table.shape[:-1])
        self.size, self.vocabulary = math.prod(self.shape), int(table.shape[-1])
        self.result_type = torch.float64 if table.dtype == torch.float64 else torch.float32
        if table.ndim != 2:  # Even a reshape that changes nothing takes some microseconds.
            table = table.reshape(self.size, self.vocabulary)

        self.negative = None
        if negative is not None:
            other = self._read(negative, "negative")
            other = arguments.negative_rows(other, self.shape, self.vocabulary)
            common = torch.promote_types(table.dtype, other.dtype)
            table, self.negative = table.to(common), _with_unit_stride(other.to(common))
        table = _with_unit_stride(table)
        self.is_aligned = self.vocabulary % 16 == 0
        if self.is_aligned and (table.data_ptr() % 16 or row_stride(table) % 16):
            table = table.clone(memory_format=torch.contiguous_format)
        self.logits = table
        self.mask = None if mask is None else self._read_mask(mask)

    def _read(self, logits: Any, name: str) -> torch.Tensor:
        if is_tensor(logits):
            check_tensor(logits, name)
            return transfer.moved(logits, self.device)
        array, _ = read_logits(logits, name)
        tensor = transfer.send(array, self.device)
        return tensor.view(torch.bfloat16) if array.dtype == BFLOAT16 else tensor

    def _read_mask(self, mask: Any) -> torch.Tensor:
        if not is_tensor(mask):
            words = arguments.read_mask(mask, self.shape, self.vocabulary)
            return transfer.constant(words.view("i4"), self.device)
        packed = mask.dtype in (torch.int32, torch.uint32)
        table = arguments.mask_rows(mask, packed, self.shape, self.vocabulary)
        table = _with_unit_stride(transfer.moved(table, self.device))
        width = triton.cdiv(self.vocabulary, 32)
        if packed:
            table, missing = table.view(torch.int32), width - table.shape[1]
            return torch.nn.functional.pad(table, (0, missing)) if missing else table
        bits = table.new_empty((len(table), width), dtype=torch.int32)
        grid = (len(table), triton.cdiv(self.vocabulary, 4 * int(CHUNK)))
        pack_mask[grid](table.view(torch.uint8), row_stride(table), self.vocabulary, bits, **EXACT)
        return bits

    def narrowed(self, logprobs: torch.Tensor) -> torch.Tensor:
        """In the type that the logits call for, if `negative` widened it. Finite stays finite."""
        if logprobs.dtype == self.result_type:
            return logprobs
        held = logprobs.clamp(min=torch.finfo(self.result_type).min)
        return held.where(logprobs > -math.inf, logprobs).to(self.result_type)

    def shaped(self, values: torch.Tensor) -> Any:
        """Give values with one entry for each row the caller's leading axes, kind and device."""
        if len(self.shape) != 1:
            values = values.reshape(self.shape + tuple(values.shape[1:]))
        return self.at_home(values)

    def at_home(self, values: torch.Tensor) -> Any:
        if self._home is not None:
            return values.to(self._home)
        return values.numpy(force=True) if values.ndim else values.item()


def row_stride(table: torch.Tensor) -> int:
    """0 for a single row, which then serves a whole batch."""
    return int(table.stride(0)) if table.shape[0] > 1 else 0


def _with_unit_stride(table: torch.Tensor) -> torch.Tensor:
    return table if table.stride(-1) == 1 else table.clone(memory_format=torch.contiguous_format)
