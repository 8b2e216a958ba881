"""Which settings that were not seen, such as the model's own, could overturn a verdict."""

from collections.abc import Iterator
from typing import Any

from logitsieve.settings import values as forms
from logitsieve.settings.auditing.bounds import carry
from logitsieve.settings.engines import profile_of
from logitsieve.settings.profile import Profile
from logitsieve.settings.settings import Settings, changed, provenance

UNSTATED_DO_SAMPLE = "do_sample is not stated, and the model's own settings were not read"

_SEARCHES = ("num_beams", "use_beam_search", "beam_width")  # These do not draw token by token.
_RUNS = {"logit_bias": [[1, 1.0]], "sequence_bias": [[[1], 1.0]], "bad_words_ids": [[1, 2]]}


def is_a_search(name: str) -> bool:
    return name in _SEARCHES


def is_argmax(settings: Settings) -> bool:
    moves_top = any(finding.moves_top for finding in settings.findings)
    return carry(settings.partial_chain)[-1].is_argmax and not moves_top


def _proved(settings: Settings) -> tuple[bool, bool]:
    return is_argmax(settings), carry(settings.partial_chain, ties=False)[-1].is_deterministic


def could_overturn(settings: Settings) -> tuple[str, ...]:
    """The unseen settings for which some other value changes what can be proved."""
    profile, proved = profile_of(settings.engine), _proved(changed(settings, {}))

    def matters(name: str) -> bool:
        if name in profile.unmodelled:
            return proved[0] or is_a_search(name)
        return any(_proved(trial) != proved for trial in _trials(settings, profile, name))

    return tuple(filter(matters, provenance(settings).unseen))


def _trials(settings: Settings, profile: Profile, name: str) -> Iterator[Settings]:
    for value in _telling_values(profile, name):
        try:
            clean = forms.clean(profile, name, value, [])
            if clean not in (None, settings.values[name]):
                yield changed(settings, {name: clean})
        except ValueError:  # The engine refuses it.
            continue


def _telling_values(profile: Profile, name: str) -> list[Any]:
    """Values that turn a setting's stage off, turn it on, and have it leave one token."""
    default = profile.settings[name].default
    if name == profile.order.setting:
        return [[], *([stage] for stage in default)]
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, list):
        return [_RUNS.get(name, [1])]
    return [0, 1, 2] if isinstance(default, int) else [0.0, 1e-9, 0.5, 1.0]
