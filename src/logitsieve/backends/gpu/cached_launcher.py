"""Launching a kernel with less of Triton's work on each call."""

from collections.abc import Hashable
from typing import Any

from logitsieve.backends.gpu.kernels.numbers import EXACT


class Launcher:
    """Triton studies every argument of every launch, to choose among a kernel's compiled forms.

    That takes longer than our kernels should. So the caller names the form, and once Triton has
    chosen and loaded it, it is launched directly. A form must cover all that Triton goes by: each
    tensor's type and whether it is aligned, each integer's width, and the constants.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self._kernel, self._options = kernel, options | EXACT
        self._loaded: dict[Hashable, Any] = {}

    def __call__(self, form: Hashable, programs: int, *arguments: Any) -> None:
        """With None for the form, Triton chooses."""
        if (compiled := self._loaded.get(form)) is not None:
            compiled[programs, 1, 1](*arguments)
            return
        compiled = self._kernel[(programs,)](*arguments, **self._options)
        if form is not None and getattr(compiled, "function", None) is not None:
            self._loaded[form] = compiled
