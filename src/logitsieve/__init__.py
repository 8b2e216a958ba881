"""Turn a language model's logits into the next token: exactly, quickly and reproducibly."""

from logitsieve import classic
from logitsieve.chain import Chain, Context, Stage
from logitsieve.core.results import Draw
from logitsieve.core.tokenizer import resolve_text
from logitsieve.explaining import Explanation, explain
from logitsieve.generation import Model, Reply, generate, load_model
from logitsieve.prepared import PreparedBatch
from logitsieve.sampler import Sampler
from logitsieve.sampling import draw, logprobs, probs, sample
from logitsieve.scoring import Scored, score
from logitsieve.settings.auditing import Audit, audit
from logitsieve.settings.converting import Conversion, convert
from logitsieve.settings.loading import load_settings, parse_settings
from logitsieve.settings.settings import Settings
from logitsieve.speculative import Verified, verify
from logitsieve.stages.base import STAGES as _STAGES
from logitsieve.stages.edit import *
from logitsieve.stages.entropy import *
from logitsieve.stages.feedback import *
from logitsieve.stages.history import *
from logitsieve.stages.rank import *
from logitsieve.stages.scale import *
from logitsieve.stages.threshold import *
from logitsieve.support.pickling import register_moved_classes as _register_moved_classes
from logitsieve.syntax import parse

__version__ = "0.1.0"
__all__ = [
    "Audit", "Chain", "Context", "Conversion", "Draw", "Explanation", "Model", "PreparedBatch",
    "Reply", "Sampler", "Scored", "Settings", "Stage", "Verified", "audit", "classic", "convert",
    "draw", "explain", "generate", "load_model", "load_settings", "logprobs", "parse",
    "parse_settings", "probs", "resolve_text", "sample", "score", "verify",
]  # fmt: skip

# Type checkers know the stages by the imports above. A new one is public without being listed.
globals().update(_STAGES)
__all__.extend(_STAGES)

# A pickle names each class's module, and must not depend on our layout.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
_register_moved_classes()
