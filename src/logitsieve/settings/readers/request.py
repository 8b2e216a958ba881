"""JSON: requests to a server, `generation_config.json`, and bare mappings."""

import json
import re
from collections.abc import Mapping
from typing import Any

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.findings import Topic
from logitsieve.settings.readers.source import Source

# Names that are not about sampling, by the engine that they give away.
_MARKS = {
    "transformers": set(
        """transformers_version _from_model_config bos_token_id eos_token_id pad_token_id
        decoder_start_token_id max_length use_cache cache_implementation num_return_sequences
        output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
        renormalize_logits remove_invalid_values early_stopping diversity_penalty max_time
        stop_strings""".split()
    ),
    "llama.cpp": set(
        """n_predict n_probs n_keep n_indent cache_prompt id_slot slot_id t_max_predict_ms
        return_tokens timings_per_token post_sampling_probs response_fields image_data""".split()
    ),
    "ollama": set(
        """keep_alive num_predict num_ctx num_keep num_batch num_gpu num_thread main_gpu use_mmap
        use_mlock low_vram numa think raw template context images format""".split()
    ),
    "sglang": set("text input_ids return_logprob logprob_start_len top_logprobs_num".split()),
}
_OPENAI_MARKS = {"model", "messages", "prompt", "input", "extra_body"}
_CONSTRAINTS = set(
    """grammar json_schema response_format regex ebnf structured_outputs guided_json guided_regex
    guided_choice guided_grammar""".split()
)
NOT_SAMPLING = _OPENAI_MARKS.union(
    *_MARKS.values(),
    """stream stream_options stop n max_tokens max_completion_tokens max_new_tokens logprobs
    top_logprobs prompt_logprobs tools tool_choice parallel_tool_calls user echo suffix best_of
    system chat_template chat_template_kwargs add_generation_prompt skip_special_tokens store lora
    reasoning_effort reasoning_format metadata length_penalty include_stop_str_in_output""".split(),
)

# Where a request keeps more settings, and whose habit that is.
_NESTS = {"extra_body": "", "options": "ollama", "sampling_params": "sglang"}
_PREFERENCE = ("vllm", "llama.cpp", "sglang", "mlx-lm", "llama-cpp-python", "llama.cpp-2024")


def start(text: str) -> int | None:
    found = re.search(r'^[ \t]*(?=\{|\[\s*[\[{"\d\]])', text, re.MULTILINE)
    return found.end() if found else None


def read(text: str, start: int, engine: str | None) -> Source:
    repeated: list[tuple[str, Any]] = []

    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            repeated.extend(pair for pair in pairs if mapping[pair[0]] is not pair[1])
        return mapping

    try:
        data, end = json.JSONDecoder(object_pairs_hook=to_dict).raw_decode(text, start)
    except ValueError as error:
        raise ValueError(f"the JSON is broken: {error}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if text[end:].strip().strip("`"):  # Backticks may close a block pasted from Markdown.
        line = text.count("\n", 0, end) + 1
        raise ValueError(f"the JSON is broken: more follows its end on line {line}")
    if not isinstance(data, dict):
        raise ValueError("the JSON must be an object of settings, not a list")
    source = read_mapping(data, engine)
    for name in dict(repeated):
        if name in source.entries:
            source.note(Topic.NO_EFFECT, name, "it is given more than once, and the last counts")
    return source


def read_mapping(data: Mapping[str, Any], engine: str | None) -> Source:
    source = Source("request")
    top = _folded(data, source)
    nests = {name: top.pop(name) for name in _NESTS if name in top}
    names = {*top, *nests}
    if nests.get("options") is not None and engine in (None, "ollama"):
        for name in [name for name in top if PROFILES["ollama"].can_state(name)]:
            source.note(Topic.NO_EFFECT, name, 'Ollama reads it only inside "options"')
            del top[name]
    levels = [top]
    for name, nest in nests.items():
        if not isinstance(nest, Mapping | None):
            raise ValueError(f"{name} must be an object of settings, not {type(nest).__name__}")
        levels.append(_folded(nest or {}, source))
    for level in levels:
        names |= set(level)
        for name, value in level.items():
            if name == "eos_token_id":
                source.end_tokens = [value] if type(value) is int else value
            elif name in _CONSTRAINTS:
                if value and value != {"type": "text"}:
                    source.note(Topic.NOTE, name, "it masks tokens before the chain sees them")
            elif name not in NOT_SAMPLING:
                source.set(name, value)

    if engine is None:
        source.engine, source.reason = _recognise(names, set(source.entries))
    if source.engine == "transformers" or names & _MARKS["transformers"]:
        source.format, source.engine = "generation config", "transformers"
    through_openai = bool(source.entries or "max_tokens" in names) and "options" not in names
    is_ollama = (engine or source.engine) == "ollama"
    source.openai_style = (
        through_openai and bool(names & _OPENAI_MARKS) if is_ollama else "messages" in names
    )
    return source


def _folded(mapping: Mapping[Any, Any], source: Source) -> dict[str, Any]:
    folded = {}
    for key, value in mapping.items():
        if not isinstance(key, str):
            raise ValueError(f"a setting's name must be a string, not {key!r:.40}")
        name = key.strip().lower().replace("-", "_")
        if name != key and name not in NOT_SAMPLING:
            source.note(Topic.SPELLING, key, f"read as {name[:80]}, which is how engines spell it")
        if name in folded:
            raise ValueError(f"{name[:80]} is given twice, in different spellings")
        folded[name] = value
    return folded


def _recognise(names: set[str], settings: set[str]) -> tuple[str, str]:
    """The engine that these names point to, and why."""
    for name, engine in _NESTS.items():
        if engine and name in names:
            return engine, f'it has "{name}"'
    misses = {
        engine: sum(
            not profile.knows(name) and (name, engine) != ("ignore_eos", "vllm")
            for name in settings
        )
        for engine, profile in PROFILES.items()
    }
    fitting = [engine for engine, count in misses.items() if count == min(misses.values())]
    for engine, marks in _MARKS.items():
        if found := sorted(names & marks):
            is_old = engine == "llama.cpp" and misses["llama.cpp-2024"] < misses[engine]
            return "llama.cpp-2024" if is_old else engine, f'it has "{found[0]}"'
    if names & _OPENAI_MARKS:
        engine = min(_PREFERENCE, key=misses.__getitem__)
        if engine == "vllm":
            return engine, "it is an OpenAI-style request with no other engine's names"
        return engine, "it is an OpenAI-style request with that engine's names"
    if len(fitting) == 1 or fitting == ["llama.cpp", "llama.cpp-2024"]:
        return fitting[0], "no other engine has all these names"
    raise ValueError(
        "these settings could be several engines', each with its own order and defaults: "
        f"name the engine, one of {', '.join(fitting)}"
    )
