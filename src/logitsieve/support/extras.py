"""Optional dependencies."""

import importlib
from collections.abc import Callable
from types import ModuleType


class MissingExtraError(ImportError):
    pass


def require(
    module: str, extra: str, load: Callable[[str], ModuleType] = importlib.import_module
) -> ModuleType:
    try:
        return load(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {error.name or module}, from the {extra} extra. "
            f'In a clone of logitsieve, run: pip install ".[{extra}]"'
        ) from None
