"""Turn a language model's logits into the next token: exactly, quickly and reproducibly."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from logitsieve import classic
from logitsieve.chain import Chain, Context, Stage
from logitsieve.core.results import Draw
from logitsieve.core.tokenizer import resolve_text
from logitsieve.custom import Bias, Cut
from logitsieve.explaining import Explanation, explain
from logitsieve.prepared import PreparedBatch
from logitsieve.sampler import Sampler
from logitsieve.sampling import draw, logprobs, probs, sample
from logitsieve.scoring import Head, Scored, score
from logitsieve.speculative import Verified, verify
from logitsieve.stages.base import STAGES as _STAGES
from logitsieve.stages.control import *
from logitsieve.stages.edit import *
from logitsieve.stages.entropy import *
from logitsieve.stages.feedback import *
from logitsieve.stages.history import *
from logitsieve.stages.rank import *
from logitsieve.stages.scale import *
from logitsieve.stages.threshold import *
from logitsieve.support.late_import import import_whole as _import_whole
from logitsieve.support.pickling import public as _public
from logitsieve.support.pickling import register_moved_classes as _register_moved_classes
from logitsieve.syntax import parse

if _TYPE_CHECKING:
    from logitsieve.generation import Model, Reply, generate, load_model
    from logitsieve.probing import Probe, ProbeError, probe
    from logitsieve.settings.auditing import Audit, audit
    from logitsieve.settings.converting import Conversion, convert
    from logitsieve.settings.loading import load_settings, parse_settings
    from logitsieve.settings.settings import Settings

__version__ = "0.1.0"
__all__ = [
    "Audit", "Bias", "Chain", "Context", "Conversion", "Cut", "Draw", "Explanation", "Head",
    "Model", "PreparedBatch", "Probe", "ProbeError", "Reply", "Sampler", "Scored", "Settings",
    "Stage", "Verified", "audit", "classic", "convert", "draw", "explain", "generate", "load_model",
    "load_settings", "logprobs", "parse", "parse_settings", "probe", "probs", "resolve_text",
    "sample", "score", "verify",
]  # fmt: skip

# Type checkers know the stages by the imports above. A new one is public without being listed.
globals().update(_STAGES)
__all__.extend(_STAGES)

# These take longer to import than all that a first token needs.
_ON_FIRST_USE = {
    **dict.fromkeys(["Model", "Reply", "generate", "load_model"], "generation"),
    **dict.fromkeys(["Probe", "ProbeError", "probe"], "probing"),
    **dict.fromkeys(["Audit", "audit"], "settings.auditing"),
    **dict.fromkeys(["Conversion", "convert"], "settings.converting"),
    **dict.fromkeys(["load_settings", "parse_settings"], "settings.loading"),
    "Settings": "settings.settings",
}

if not _TYPE_CHECKING:  # A type checker would then accept any name.

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_import_whole(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


for _name in __all__:
    if isinstance(globals().get(_name), type):
        _public(globals()[_name])
_register_moved_classes()
