"""One engine's settings in another's format, with all that differs."""

from logitsieve.converting.convert import Conversion, convert

__all__ = ["Conversion", "convert"]
