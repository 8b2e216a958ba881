"""The engines whose settings can be read, and their older versions."""

import re
from dataclasses import replace

from logitsieve.settings.engines import llama
from logitsieve.settings.engines.kobold import KOBOLDCPP
from logitsieve.settings.engines.mlx import MLX_LM
from logitsieve.settings.engines.transformers import TRANSFORMERS
from logitsieve.settings.engines.vllm_sglang import SGLANG, VLLM
from logitsieve.settings.engines.webui import WEBUI
from logitsieve.settings.profile import Profile
from logitsieve.syntax import closest

_NEWEST = (
    *(llama.LLAMA_CPP, llama.LLAMA_CPP_2024, llama.LLAMA_CPP_PYTHON, TRANSFORMERS, VLLM, SGLANG),
    *(llama.OLLAMA, MLX_LM, KOBOLDCPP, WEBUI),
)
PROFILES = {profile.name: profile for profile in _NEWEST}
OLDER = (llama.LLAMA_CPP_B9222, llama.OLLAMA_0_30, llama.OLLAMA_0_24)

SYNONYMS = (
    {"temperature", "temp"},
    {"repeat_penalty", "repetition_penalty", "rep_pen"},
    {"repeat_last_n", "last_n_tokens_size", "repetition_context_size"}
    | {"rep_pen_range", "repetition_penalty_range"},
    {"typical_p", "typical"},
    {"tfs_z", "tfs"},
    {"top_n_sigma", "nsigma"},
    {"mirostat", "mirostat_mode"},
    {"min_tokens", "min_new_tokens"},
    {"ignore_eos", "ban_eos_token"},
    {"seed", "sampling_seed", "sampler_seed"},
    {"cfg_scale", "guidance_scale"},
    {"cfg_negative_prompt", "negative_prompt"},
)
"""One setting under several engines' names."""


def profile_of(engine: str) -> Profile:
    """The profile for a name such as "vllm" or "ollama@0.24.0"."""
    if not isinstance(engine, str):
        raise TypeError(f"engine must be a name such as 'vllm', not {engine!r}")
    family, has_version, version = engine.partition("@")
    name = closest(family, PROFILES, cutoff=1)  # Only case, hyphens and underscores may differ.
    if name is None:
        raise ValueError(f"unknown engine {engine!r}; the choices are {', '.join(PROFILES)}")
    if not has_version:
        return PROFILES[name]
    version = version.strip().lower().removeprefix("v")
    known = [p for p in (PROFILES[name], *older_than(PROFILES[name])) if p.releases[0]]
    for profile in known:
        if _is_within(version, *profile.releases):
            return replace(profile, name=f"{name}@{version}")
    listed = ", ".join(" to ".join(dict.fromkeys(profile.releases)) for profile in known)
    raise ValueError(
        f"logitsieve does not know version {version[:40]!r} of {name}"
        + (f"; it knows {listed}. " if known else ". ")
        + f"Write {name} alone for the newest rules that it knows"
    )


def older_than(profile: Profile) -> list[Profile]:
    """The older versions of an engine, if its version was left unsaid."""
    return [older for older in OLDER if older.family == profile.name]


def _is_within(version: str, first: str, last: str) -> bool:
    if not all(re.fullmatch(r"\d{1,9}\.\d{1,9}(\.\d{1,9})?", v) for v in (version, first)):
        return version == first
    low, this, high = ([*map(int, v.split(".")), 0][:3] for v in (first, version, last))
    return low <= this <= high


def native_name(name: str, profile: Profile) -> str | None:
    """What this engine calls another engine's setting."""
    names = next((group for group in SYNONYMS if name in group), {name})
    return next((own for own in profile.settings if own in names), None)
