"""Optional dependencies."""

import importlib
from types import ModuleType


class MissingExtraError(ImportError):
    pass


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {error.name or module}, from the {extra} extra. "
            f'In a clone of logitsieve, run: pip install ".[{extra}]"'
        ) from None
