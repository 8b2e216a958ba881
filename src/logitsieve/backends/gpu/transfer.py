"""Getting values to the device without waiting for it, and in a way that a CUDA graph survives."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from logitsieve.backends.gpu.availability import is_interpreted
from logitsieve.core.arrays import Array

_REMEMBERED, _LARGEST_REMEMBERED = 256, 2**18

_recent: OrderedDict[Hashable, tuple[torch.Tensor, Any]] = OrderedDict()
_in_graphs: dict[int, torch.Tensor] = {}  # A graph holds only addresses, and never says it is done.
_lock = threading.Lock()


def default_device() -> torch.device:
    if is_interpreted():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device's current stream, wherever the tensors are."""
    if (
        is_interpreted()
    ):  # It computes in NumPy, which would warn of the infinities that we rely on.
        return np.errstate(all="ignore")
    is_elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_elsewhere else contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    return bool(device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def send(array: Array, device: torch.device) -> torch.Tensor:
    """A new tensor. The copy is from pinned memory, since any other makes the host wait."""
    if is_capturing(device):
        raise RuntimeError(
            "a CUDA graph cannot take new values from the host: make the same call once before "
            "capturing it, with a seed, and give what will change as tensors on the device"
        )
    kind = getattr(torch, array.dtype.name)
    staged = torch.empty(array.shape, dtype=kind, device="cpu", pin_memory=device.type == "cuda")
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)


def constant(array: Array, device: torch.device, name: Hashable = None) -> torch.Tensor:
    """Like `send`, for a tensor that no one writes to. A `name` stands for the array's content."""
    if name is None and array.nbytes > _LARGEST_REMEMBERED:
        if is_capturing(device):
            raise RuntimeError(
                "a CUDA graph holds host values of up to 256 KB: "
                "give a larger mask or history as a CUDA tensor"
            )
        return send(array, device)
    key = (device, name or (array.dtype, array.shape, array.tobytes()))
    stream = _current_stream(device)
    with _lock:
        tensor, sent_on = _recent.get(key, (None, None))
        if tensor is not None and is_capturing(device):  # Starting a capture waits for all streams.
            _in_graphs[id(tensor)] = tensor
        elif tensor is None or sent_on != stream:
            tensor = send(array, device)
            _recent[key] = tensor, stream
        _recent.move_to_end(key)
        if len(_recent) > _REMEMBERED:
            _recent.popitem(last=False)
    return tensor


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = tensor.detach().resolve_neg()
    if tensor.device == device:
        return tensor
    if tensor.is_cuda:
        return tensor.to(device)
    if is_capturing(device):
        raise RuntimeError("a CUDA graph would never read a CPU tensor again: give a CUDA tensor")
    kind, tensor = tensor.dtype, tensor.view(torch.int16) if tensor.itemsize == 2 else tensor
    return constant(tensor.numpy(), device).view(kind)  # NumPy has no bfloat16.


def column(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Integers as a kernel takes them. At an odd address they would make Triton compile again."""
    values = tensor.view(torch.int64) if tensor.dtype == torch.uint64 else tensor.to(torch.int64)
    values = values.reshape(-1).expand(size).contiguous()
    return values.clone() if values.data_ptr() % 16 else values


def holds_integers(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
