"""Calls on logits of shape `(..., T, V)`, whose second-last axis runs along a text."""

from logitsieve.along.scoring import Scored, score
from logitsieve.along.verifying import Verified, verify

__all__ = ["Scored", "Verified", "score", "verify"]
