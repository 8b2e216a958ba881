"""`score`: the log-probabilities of given tokens, by teacher forcing."""

from logitsieve.scoring.head import Head
from logitsieve.scoring.score import Scored, score

__all__ = ["Head", "Scored", "score"]
