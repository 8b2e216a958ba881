"""Lets vLLM start with both `--return-sampling-mask` and our logits processor.

vLLM refuses the two together, since a trainer cannot in general repeat what a processor did.
`score` can repeat a chain, and our processor refuses a request whose mask would be wrong.

Every vLLM process loads this module, whatever its version, so it is apart from the adapter.
"""

import copy
import functools
from typing import Any

from logitsieve.support.extras import require

_CHECK = "_verify_sampling_replay_config"
_PACKAGE = "logitsieve.adapters.vllm"


def register() -> None:
    config_class = require("vllm.config", "vllm").VllmConfig
    if (check := getattr(config_class, _CHECK, None)) is None:
        return

    @functools.wraps(check)
    def check_without_our_processor(config: Any) -> None:
        if processors := config.model_config and config.model_config.logits_processors:
            config = copy.copy(config)
            config.model_config = copy.copy(config.model_config)
            config.model_config.logits_processors = [one for one in processors if not _is_ours(one)]
        check(config)

    setattr(config_class, _CHECK, check_without_our_processor)


def _is_ours(processor: str | type) -> bool:
    module = processor.partition(":")[0] if isinstance(processor, str) else processor.__module__
    return module in (_PACKAGE, f"{_PACKAGE}.processor")
