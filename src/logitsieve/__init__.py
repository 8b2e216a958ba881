"""Turn a language model's logits into the next token: exactly, quickly and reproducibly."""

from logitsieve import classic, stages
from logitsieve.chain import Chain, Context, Stage
from logitsieve.explaining import Explanation, explain
from logitsieve.results import Draw
from logitsieve.sampler import Sampler
from logitsieve.sampling import draw, logprobs, probs, sample
from logitsieve.stages import *
from logitsieve.syntax import parse
from logitsieve.text import resolve_text

__all__ = [
    "Chain",
    "Context",
    "Draw",
    "Explanation",
    "Sampler",
    "Stage",
    "classic",
    "draw",
    "explain",
    "logprobs",
    "parse",
    "probs",
    "resolve_text",
    "sample",
]
__all__ += stages.__all__
