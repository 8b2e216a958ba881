"""Which engine some names, or an address, point to."""

import re
from typing import NamedTuple

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.readers import fields

NESTS = {"extra_body": "", "options": "ollama", "sampling_params": "sglang"}
"""Where a request keeps more settings, and whose habit that is."""

OPENAI_STYLE = "it is an OpenAI-style request"
_OPENAI_SERVERS = ("vllm", "llama.cpp", "sglang", "mlx-lm", "llama-cpp-python", "llama.cpp-2024")
_BORROWERS = ("koboldcpp", "text-generation-webui")  # They took most of their names from others.
_ROUTES = {
    r"/api/(?:generate|chat)\b|:11434\b|OLLAMA_": "ollama",
    r"/api/(?:v1/generate|extra/generate)": "koboldcpp",
    r"(?<!/v1)/(?:completion|infill)/?(?:[? ]|$)": "llama.cpp",
}


class Guess(NamedTuple):
    engine: str
    reason: str
    is_certain: bool = False


def by_address(url: str) -> Guess | None:
    for pattern, engine in _ROUTES.items():
        if found := re.search(pattern, url):
            return Guess(engine, f"it is sent to {found[0].rstrip('? _')}", True)
    return None


def is_openai_address(url: str) -> bool | None:
    """None if the address does not show it."""
    if re.search(r"(?<!/api)/v1\b|/chat/completions", url):
        return True
    return False if re.search(r"/api/|/generate\b|/completion\b", url) else None


def by_names(names: set[str], settings: set[str], is_request: bool) -> Guess:
    """`settings` are those of the names that might be about sampling."""
    for name, engine in NESTS.items():
        if engine and name in names:
            return Guess(engine, f'it has "{name}"', True)
    misses = {
        engine: sum(
            not profile.knows(name) and (name, engine) != ("ignore_eos", "vllm")
            for name in settings
        )
        for engine, profile in PROFILES.items()
    }
    if guess := _by_marks(names, misses):
        return guess
    if names & fields.OPENAI and (is_request or "messages" in names):
        if "max_length" in names:
            raise _undecided(["koboldcpp", "transformers"])
        engine = min(_OPENAI_SERVERS, key=misses.__getitem__)
        whose = "no other engine's" if engine == "vllm" else "that engine's"
        return Guess(engine, f"{OPENAI_STYLE} with {whose} names")
    fitting = [engine for engine, count in misses.items() if count == min(misses.values())]
    lenders = [engine for engine in fitting if engine not in _BORROWERS] or fitting
    # Without do_sample, transformers is greedy and text-generation-webui is not.
    chosen = lenders if is_request and lenders != ["transformers"] else fitting
    chosen = lenders if "do_sample" in names else chosen
    is_one = len(chosen) == 1 or chosen == ["llama.cpp", "llama.cpp-2024"]
    if is_one and (is_request or "temp" not in names):  # People write "temp" for any engine.
        return Guess(chosen[0], "no other engine has all these names")
    raise _undecided(list(PROFILES) if is_one else fitting)


def _by_marks(names: set[str], misses: dict[str, int]) -> Guess | None:
    marked, hinted = (
        {engine: min(names & own) for engine, own in table.items() if names & own}
        for table in (fields.MARKS, fields.HINTS)
    )
    by_settings = {engine: hinted[engine] for engine in _BORROWERS if engine in hinted}
    found = marked or by_settings or hinted
    if len(found) > 1:
        raise _undecided(list(found))
    for engine, name in found.items():
        is_certain = bool(marked or name.startswith("sampler_")) and set(by_settings) <= {engine}
        is_old = engine == "llama.cpp" and misses["llama.cpp-2024"] < misses[engine]
        return Guess("llama.cpp-2024" if is_old else engine, f'it has "{name}"', is_certain)
    return None


class UndecidedError(ValueError):
    """The engine must be named."""


def _undecided(engines: list[str]) -> UndecidedError:
    return UndecidedError(
        "these settings could be several engines', each with its own order and defaults: "
        f"name the engine, one of {', '.join(engines)}"
    )
