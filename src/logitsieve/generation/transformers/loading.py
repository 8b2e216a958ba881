"""Loading a transformers checkpoint, and reading the limits in its config."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from logitsieve.support.extras import require

transformers = require("transformers", "hf")

_NO_CODE = {"trust_remote_code": False}
_NOT_FOR_TEXT = re.compile(r"vision|visual|image|audio|multi_modal")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def load_network(name: str, dtype: Any) -> Any:
    options = {"dtype": dtype, "output_loading_info": True, **_NO_CODE}
    try:
        network, report = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        config = transformers.AutoConfig.from_pretrained(name, **_NO_CODE)
        is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if config.is_encoder_decoder or not is_known:
            raise ValueError(f"{config.model_type} is not a causal language model") from None
        network, report = transformers.AutoModelForImageTextToText.from_pretrained(name, **options)
    # transformers would fill them with random numbers.
    if missing := sorted(key for key in report["missing_keys"] if not _NOT_FOR_TEXT.search(key)):
        more = f" and {len(missing) - 3:,} more" * (len(missing) > 3)
        raise ValueError(f"its checkpoint lacks the weights {', '.join(missing[:3])}{more}")
    return network


def load_tokenizer(name: str, config: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **_NO_CODE)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes from no files.
        raise ValueError("it has no tokenizer")
    if not tokenizer.chat_template and config.get_text_config() is not config:
        # A vision model may keep its template with its processor.
        found, _ = transformers.ProcessorMixin.get_processor_dict(name)
        tokenizer.chat_template = found.get("chat_template")
    tokenizer.model_max_length = sys.maxsize  # We refuse a long prompt; it would warn.
    return tokenizer


def context_size(network: Any) -> int:
    config = network.config.get_text_config()
    for name, table in network.named_modules():
        # RoBERTa numbers its positions from just after the padding token's id.
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return int(table.num_embeddings - table.padding_idx - 1)
    stated = next(filter(None, (getattr(config, name, None) for name in _CONTEXT_NAMES)), 0)
    if config.model_type == "moshi":  # Its cache keeps to the window, but its prefill does not.
        return int(min(stated, config.sliding_window))
    # YaRN's users add a factor to the config, and leave the stated length as it is.
    stretched = (
        int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", stated))
        for rope in _ropes(config, "yarn")
    )
    return max([stated, *stretched]) or sys.maxsize


def rope_switch(config: Any) -> int:
    """The length beyond which LongRoPE takes its long factors."""
    lengths = (rope["original_max_position_embeddings"] for rope in _ropes(config, "longrope"))
    return int(min(lengths, default=sys.maxsize))


def _ropes(config: Any, kind: str) -> list[dict[str, Any]]:
    """A config has one set of RoPE parameters, or one for each type of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    ropes = [given, *given.values()]
    return [rope for rope in ropes if isinstance(rope, dict) and rope.get("rope_type") == kind]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The settings are the whole program's, so they are put back."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
