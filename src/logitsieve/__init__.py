"""Turn a language model's logits into the next token: exactly, quickly and reproducibly."""

from logitsieve.chain import Chain, Context, Stage
from logitsieve.results import Draw
from logitsieve.sampling import draw, logprobs, probs, sample
from logitsieve.stages import *
from logitsieve.syntax import parse
