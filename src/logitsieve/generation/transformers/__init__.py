"""A model run by transformers."""

from logitsieve.generation.transformers.runner import TransformersModel

__all__ = ["TransformersModel"]
