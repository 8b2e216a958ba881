"""Keeps torch's tracers out of the public calls, which read real values through raw pointers."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


def eager(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, without importing torch. Other transforms are refused by name."""
    disabled: Callable[_P, _R] | None = None

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        nonlocal disabled
        if disabled is None and hasattr(sys.modules.get("torch._dynamo"), "disable"):
            dynamo = sys.modules["torch._dynamo"]
            disabled = dynamo.disable(checked)
            # All calls share this code, so compiling it would soon hit the limit on recompiles.
            dynamo.eval_frame.skip_code(call.__code__)  # type: ignore[attr-defined]
        return (disabled or checked)(*args, **kwargs)

    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if (transform := _active_transform()) and _holds_tensor([args, [*kwargs.values()]]):
            raise TypeError(
                f"logitsieve's {function.__qualname__} cannot run under {transform}, since it "
                "needs the tensors' values: call it outside. It takes a batch as it is, and score "
                "has a gradient for backward()"
            )
        return function(*args, **kwargs)

    return call


def _active_transform() -> str | None:
    native = sys.modules.get("torch._C")
    if native is None:
        return None
    if native._are_functorch_transforms_active():
        return "a torch.func transform such as vmap or grad"
    return "torch.jit.trace" if native._get_tracing_state() else None


def _holds_tensor(values: Iterable[Any]) -> bool:
    tensor = sys.modules["torch"].Tensor
    return any(
        _holds_tensor(one) if isinstance(one, list | tuple) else isinstance(one, tensor)
        for one in values
    )
