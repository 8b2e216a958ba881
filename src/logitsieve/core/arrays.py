"""Logits in the forms that callers hold them, and results in the same form."""

import sys
from typing import Any

import numpy as np
import numpy.ma  # NumPy would import it in a first call, where a fork could leave it half done.
from numpy.typing import NDArray

from logitsieve.core.foreign import read_foreign
from logitsieve.support.limits import MAX_VOCABULARY

Array = NDArray[Any]

FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
BFLOAT16 = np.dtype(np.uint16)
"""NumPy has no bfloat16, so its bits travel under this type."""
MARKED_BFLOAT16 = np.dtype(np.uint16, metadata={"bfloat16": True})
"""For bits that will be read as logits again, when a caller's own integers must be refused."""


def is_tensor(value: object) -> bool:
    # Whoever holds a tensor has imported torch already.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def wants_gradient(value: Any) -> bool:
    return is_tensor(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def has_tangent(value: Any) -> bool:
    """Whether it is a dual tensor of forward-mode differentiation."""
    if not is_tensor(value):
        return False
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(value).tangent is not None


def to_numpy(value: Any, name: str) -> Array:
    """An array of any values; a view, where the data is already on the host."""
    if is_tensor(value):
        value = value.float() if value.dtype == sys.modules["torch"].bfloat16 else value
        return value.numpy(force=True)  # type: ignore[no-any-return]
    array, is_bfloat16 = _on_host(value, name)
    return widen(array, FLOAT32) if is_bfloat16 else array


def _on_host(value: Any, name: str) -> tuple[Array, bool]:
    """Anything but a tensor as an array, and whether that holds the bits of bfloat16."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        if any("Tracer" in type(one).__name__ for one in (value, error)):
            raise TypeError(
                f"{name} is a JAX tracer, which has no values yet: call logitsieve outside "
                "jax.jit, jax.vmap and jax.grad, or through jax.pure_callback"
            ) from None
        if hasattr(value, "__dlpack__"):
            return read_foreign(value, name)
        if "inhomogeneous" in str(error):
            raise ValueError(f"{name} has rows of different lengths") from None
        raise TypeError(f"{name} cannot be read as an array: {error}") from error
    if array.dtype == object and array is not value and hasattr(value, "__dlpack__"):
        return read_foreign(value, name)
    return array, False


def read_logits(logits: Any, name: str = "logits") -> tuple[Array, Any]:
    """Logits as an array whose rows are contiguous, and the tensor's device or None."""
    device = None
    if type(logits) is np.ndarray and logits.dtype is FLOAT32:
        array = logits
    elif is_tensor(logits):
        array, device = _from_tensor(logits, name), logits.device
    else:
        array = _from_numbers(logits, name)
    check_shape(array.shape, name)
    if array.strides[-1] != array.itemsize or not array.flags.aligned:
        array = array.copy(order="C")
    return array, device


def check_shape(shape: tuple[int, ...], name: str) -> None:
    if not shape:
        raise ValueError(f"{name} must have shape (..., V), but it is a single number")
    if shape[-1] > MAX_VOCABULARY:
        raise ValueError(
            f"{name} has {shape[-1]:,} tokens in a row; the limit is 2**24 ({MAX_VOCABULARY:,})"
        )


def check_tensor(tensor: Any, name: str) -> None:
    """The checks of `read_logits`, for a tensor that stays on its device."""
    torch = sys.modules["torch"]
    if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise wrong_type(name, tensor.dtype)
    check_shape(tensor.shape, name)


def _from_tensor(tensor: Any, name: str) -> Array:
    torch = sys.modules["torch"]
    kind = tensor.dtype
    if kind is torch.bfloat16:
        tensor = tensor.detach().resolve_neg().view(torch.uint16)
    elif kind not in (torch.float32, torch.float16, torch.float64):
        raise wrong_type(name, kind)
    return tensor.numpy(force=True)  # type: ignore[no-any-return]


def _from_numbers(logits: Any, name: str) -> Array:
    if isinstance(logits, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array: pass {name}.filled(-np.inf)")
    array, is_bfloat16 = _on_host(logits, name)
    kind = array.dtype
    # The named type is from ml_dtypes, which JAX uses.
    if is_bfloat16 or kind.name == "bfloat16" or kind.metadata == MARKED_BFLOAT16.metadata:
        return array.view(BFLOAT16)
    if isinstance(logits, list | tuple) and kind.kind in "iuf":
        return array.astype(FLOAT64, copy=False)
    if kind.kind == "f" and kind.itemsize <= 8:
        return array.astype(kind.type, copy=False)  # Also puts the bytes in native order.
    raise wrong_type(name, kind if array.ndim else type(logits).__name__)


def wrong_type(name: str, kind: object) -> TypeError:
    return TypeError(f"{name} must hold float64, float32, float16 or bfloat16 values, not {kind}")


def widen(array: Array, dtype: np.dtype[Any] = FLOAT64) -> Array:
    """Logits from `read_logits` as float32 or float64, exactly."""
    if array.dtype == BFLOAT16:
        array = (array.astype(np.uint32, order="C") << 16).view(np.float32)
    with np.errstate(invalid="ignore"):  # A signalling NaN is reported later, like any other.
        return array if array.dtype == dtype else array.astype(dtype, order="C")


def narrow(logprobs: Array, dtype: np.dtype[Any]) -> Array:
    """Log-probabilities as `dtype`. A token that is kept stays finite, however unlikely."""
    if logprobs.dtype == dtype:
        return logprobs
    if logprobs.size == 1 and logprobs.item() > -1e38:
        return logprobs.astype(dtype)
    held = np.maximum(logprobs, np.finfo(dtype).min)
    return np.where(logprobs == -np.inf, logprobs, held).astype(dtype)


def like_input(array: Array, device: Any) -> Any:
    """A result of the caller's kind, on the caller's device."""
    return array if device is None else sys.modules["torch"].from_numpy(array).to(device)
