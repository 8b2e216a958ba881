"""The few ways in which a stage's parameters are more than copies of an engine's settings.

Each rule gets the copies and returns the parameters, or None if the stage does not run.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from logitsieve.core.tokenizer import TokenTexts
from logitsieve.settings.findings import Finding, Topic
from logitsieve.settings.profile import Profile, Slot
from logitsieve.stages.parameters import brief

Parameters = dict[str, Any]


@dataclass
class Assembly:
    """What is at hand while a chain is put together."""

    profile: Profile
    values: Mapping[str, Any]
    end_tokens: tuple[int, ...] = ()
    texts: TokenTexts | None = None
    findings: list[Finding] = field(default_factory=list)

    def leave_out(self, setting: str, message: str, moves_top: bool = True) -> None:
        finding = Finding(Topic.LEFT_OUT, setting, message, moves_top)
        if finding not in self.findings:
            self.findings.append(finding)


def _biases(at: Assembly, slot: Slot, given: Parameters) -> Parameters | None:
    biases: dict[tuple[int, ...], float] = {}
    unresolved = []
    for token, amount in given["bias"]:
        runs = [token]
        if isinstance(token, str):  # llama.cpp biases each token of the text.
            runs = [(piece,) for piece in at.texts.encode(token)] if at.texts else []
            unresolved += [] if at.texts else [token]
        for ids in runs:
            biases[ids] = amount + (biases.get(ids, 0.0) if at.profile.biases_add_up else 0.0)
    if unresolved:
        at.leave_out(slot.setting, f"the text {brief(unresolved)} needs a tokenizer")
    return {"bias": biases} if biases else None


def _end_tokens(at: Assembly, slot: Slot, given: Parameters) -> Parameters | None:
    if not at.end_tokens:
        at.leave_out(slot.setting, "it bans the model's end tokens, whose ids are not known here")
    ids = [*at.end_tokens, *at.values.get("stop_token_ids", ())]
    return given | {"ids": ids} if ids else None


def _all_but_end_tokens(at: Assembly, slot: Slot, given: Parameters) -> Parameters | None:
    ids = [run for run in given["ids"] if len(run) > 1 or run[0] not in at.end_tokens]
    return {"ids": ids} if ids else None


def _spare_the_newline(at: Assembly, slot: Slot, given: Parameters) -> Parameters:
    if at.values["penalize_nl"]:
        return given
    if at.values["newline_id"] is not None:
        return given | {"exempt": [at.values["newline_id"]]}
    if at.texts:  # llama.cpp takes the last token: SentencePiece puts a space before it.
        return given | {"exempt": at.texts.encode("\n")[-1:]}
    message = "sparing the newline needs a tokenizer or newline_id"
    at.leave_out("penalize_nl", message, moves_top=False)
    return given


def _spare_line_and_text_ends(at: Assembly, slot: Slot, given: Parameters) -> Parameters:
    if given["exempt"] or not at.values.get("xtc_spares_ends"):
        return given
    if at.texts and at.end_tokens:
        return given | {"exempt": [*at.texts.encode("\n"), *at.end_tokens]}
    message = "mlx-lm's programs spare the newline and the end tokens, whose ids need a tokenizer"
    at.leave_out(slot.setting, message, moves_top=False)
    return given


def _range_around_temperature(at: Assembly, slot: Slot, given: Parameters) -> Parameters:
    middle, reach = given["low"], given["high"]
    # Rounding keeps 0.8 - 0.5 from being shown as 0.30000000000000004.
    low, high = (float(f"{end:.12g}") for end in (middle - reach, middle + reach))
    return given | {"low": max(0.0, low), "high": high}


def _refuse_zero(at: Assembly, slot: Slot, given: Parameters) -> Parameters:
    if (value := at.values[slot.setting]) <= 0:
        raise ValueError(f"{at.profile.name} refuses to sample with {slot.setting} {value:g}")
    return given


def _at_least_a_hundredth(at: Assembly, slot: Slot, given: Parameters) -> Parameters:
    if given["t"] < 0.01:
        message = f"{at.profile.name} raises {given['t']:g} to 0.01; only 0 is greedy"
        at.findings.append(Finding(Topic.OUT_OF_RANGE, slot.setting, message))
    return {"t": max(given["t"], 0.01)}


def _ten_thousandths(at: Assembly, slot: Slot, given: Parameters) -> Parameters:
    return {"e": float(f"{given['e'] * 1e-4:.12g}")}


def _breakers_are_last_tokens(at: Assembly, slot: Slot, given: Parameters) -> Parameters:
    if at.texts:  # After a letter, the text is spelled as it would be in mid-sentence.
        return given | {"breakers": [at.texts.encode(f"a{s}")[-1] for s in given["breakers"]]}
    if given["breakers"]:
        message = "here each breaker is one token, and finding it needs a tokenizer"
        at.leave_out(slot.setting, message, moves_top=False)
    return given


def _breakers_are_penalised(at: Assembly, slot: Slot, given: Parameters) -> Parameters:
    if given["breakers"]:
        message = f"{at.profile.name} penalises a repeated breaker too, and the chain does not"
        at.leave_out(slot.setting, message, moves_top=False)
    return given


RULES: dict[str, Callable[[Assembly, Slot, Parameters], Parameters | None]] = {
    "": lambda at, slot, given: given,
    "biases": _biases,
    "end tokens": _end_tokens,
    "all but end tokens": _all_but_end_tokens,
    "spare the newline": _spare_the_newline,
    "spare line and text ends": _spare_line_and_text_ends,
    "range around temperature": _range_around_temperature,
    "refuse zero": _refuse_zero,
    "at least 0.01": _at_least_a_hundredth,
    "ten-thousandths": _ten_thousandths,
    "switched": lambda at, slot, given: {name: given[name] for name in given if name != "on"},
    "breakers are last tokens": _breakers_are_last_tokens,
    "breakers are penalised": _breakers_are_penalised,
}
