"""What each stage means: its parameters, its float64 definition and the ops it lowers to."""

from logitsieve.stages.base import STAGES
from logitsieve.stages.edit import *
from logitsieve.stages.entropy import *
from logitsieve.stages.feedback import *
from logitsieve.stages.history import *
from logitsieve.stages.rank import *
from logitsieve.stages.scale import *
from logitsieve.stages.threshold import *

__all__ = [*STAGES]
