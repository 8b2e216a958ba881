"""The engines whose settings can be read."""

from logitsieve.settings.engines.llama import LLAMA_CPP, LLAMA_CPP_2024, LLAMA_CPP_PYTHON, OLLAMA
from logitsieve.settings.engines.mlx import MLX_LM
from logitsieve.settings.engines.servers import SGLANG, VLLM
from logitsieve.settings.engines.transformers import TRANSFORMERS
from logitsieve.settings.profile import Profile
from logitsieve.syntax import closest

_ALL = (LLAMA_CPP, LLAMA_CPP_2024, LLAMA_CPP_PYTHON, TRANSFORMERS, VLLM, SGLANG, OLLAMA, MLX_LM)
PROFILES = {profile.name: profile for profile in _ALL}

SYNONYMS = (
    {"temperature", "temp"},
    {"repeat_penalty", "repetition_penalty"},
    {"repeat_last_n", "last_n_tokens_size", "repetition_context_size"},
    {"mirostat", "mirostat_mode"},
    {"min_tokens", "min_new_tokens"},
    {"seed", "sampling_seed"},
    {"cfg_scale", "guidance_scale"},
)
"""One setting under several engines' names."""


def profile_of(engine: str) -> Profile:
    if not isinstance(engine, str):
        raise TypeError(f"engine must be a name such as 'vllm', not {engine!r}")
    name = closest(engine, PROFILES, cutoff=1)  # Only case, hyphens and underscores may differ.
    if name is None:
        raise ValueError(f"unknown engine {engine!r}; the choices are {', '.join(PROFILES)}")
    return PROFILES[name]


def native_name(name: str, profile: Profile) -> str | None:
    """What this engine calls another engine's setting."""
    names = next((group for group in SYNONYMS if name in group), {name})
    return next((own for own in profile.settings if own in names), None)
