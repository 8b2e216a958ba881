"""Turn a language model's logits into the next token: exactly, quickly and reproducibly."""

from logitsieve import classic as classic
from logitsieve.auditing import Audit as Audit
from logitsieve.auditing import audit as audit
from logitsieve.chain import Chain as Chain
from logitsieve.chain import Context as Context
from logitsieve.chain import Stage as Stage
from logitsieve.explaining import Explanation as Explanation
from logitsieve.explaining import explain as explain
from logitsieve.prepared import PreparedBatch as PreparedBatch
from logitsieve.results import Draw as Draw
from logitsieve.sampler import Sampler as Sampler
from logitsieve.sampling import draw as draw
from logitsieve.sampling import logprobs as logprobs
from logitsieve.sampling import probs as probs
from logitsieve.sampling import sample as sample
from logitsieve.settings.loading import load_settings as load_settings
from logitsieve.settings.loading import parse_settings as parse_settings
from logitsieve.settings.settings import Settings as Settings
from logitsieve.stages.edit import *
from logitsieve.stages.entropy import *
from logitsieve.stages.feedback import *
from logitsieve.stages.history import *
from logitsieve.stages.rank import *
from logitsieve.stages.scale import *
from logitsieve.stages.threshold import *
from logitsieve.syntax import parse as parse
from logitsieve.text import resolve_text as resolve_text
