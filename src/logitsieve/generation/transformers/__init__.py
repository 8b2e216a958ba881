"""A model run by transformers."""

from logitsieve.generation.transformers.model import TransformersModel

__all__ = ["TransformersModel"]
