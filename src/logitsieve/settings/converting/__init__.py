"""One engine's settings in another's format, with all that differs."""

from logitsieve.settings.converting.convert import Conversion, convert

__all__ = ["Conversion", "convert"]
