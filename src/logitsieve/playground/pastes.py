"""A chain coming in, as chain text or as an engine's settings."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from logitsieve.chain import Chain, Stage
from logitsieve.generation.metered_tokenizer import MeteredTokenizer
from logitsieve.generation.model import LoadedModel
from logitsieve.plan.queries import UnresolvedTexts, needs_negative, stage_names
from logitsieve.playground.chains import PageChain
from logitsieve.playground.messages import NotReadyError, PasteRequest, StageError
from logitsieve.playground.own_code import read_own_code
from logitsieve.settings.auditing import Audit, audit
from logitsieve.settings.auditing.report import Link
from logitsieve.settings.converting.convert import NEGATIVE_PROMPTS
from logitsieve.settings.findings import missing_from_chain, unread_in
from logitsieve.settings.loading import is_chain, looks_like_settings, read_source
from logitsieve.settings.profile import family_of
from logitsieve.settings.readers.source import Format, Source
from logitsieve.settings.settings import Settings, build, provenance
from logitsieve.support.terminal import inert, visible
from logitsieve.syntax import decimal_commas, stage_calls

Json = dict[str, Any]


def read_paste(
    paste: PasteRequest, classes: Sequence[type[Stage]], model: LoadedModel | None
) -> Json:
    """The text is only ever read as text: no file or model that it names is opened.

    The answer has a `chain` if that can run, and `stages` if those can be edited. It has `negative`
    if the text gives a negative prompt, and a `note` on what the page takes from the text.
    """
    text = paste.text
    if is_chain(text) or _is_valid_chain(text, classes):
        return _read_chain(text, classes, model)
    if code := read_own_code(text):
        found = _read_chain(code.chain, classes, model)
        if code.negative is None:
            return found | {"note": f"Only this {code.kind}'s chain is used."}
        note = f"Only this {code.kind}'s chain and negative prompt are used."
        return found | {"negative": code.negative, "note": note}
    if looks_like_settings(text):
        return _read_settings(paste, model)
    return _read_chain(text, classes, model)


def _is_valid_chain(text: str, classes: Sequence[type[Stage]]) -> bool:
    """One that starts with a comment and a plugin's stage has no other sign of being a chain."""
    try:
        return bool(stage_calls(text, classes))
    except ValueError:
        return False


def _read_chain(text: str, classes: Sequence[type[Stage]], model: LoadedModel | None) -> Json:
    found = _question(text, classes)
    try:
        written = PageChain(text, classes, model)
    except ValueError as error:
        return found | {"error": inert(str(error))}
    found["stages"] = written.cards()
    try:
        texts = written.stage_texts()
        with contextlib.suppress(NotReadyError):
            chain = written.chain()
            if model or not UnresolvedTexts(chain):
                found["audit"] = _audit_in_words(written.runnable() if model else chain, written)
    except StageError as error:
        return found | {"error": inert(str(error)), "stage": error.stage}
    return found | {"chain": " | ".join(texts)}


def _question(text: str, classes: Sequence[type[Stage]]) -> Json:
    """Whether commas between digits were meant as points, and the text if they were."""
    if not (calls := decimal_commas(text, classes)):
        return {}
    for start, written, mended in calls:
        text = text[:start] + mended + text[start + len(written) :]
    written = " and ".join(call.written for call in calls[:3])
    mended = " and ".join(call.mended for call in calls[:3])
    words = f"A comma separates arguments in {written}. Did you mean {mended}?"
    return {"question": {"message": inert(words), "text": text}}


def _audit_in_words(chain: Chain, written: PageChain) -> Json:
    links = tuple(Link(text, "", {}) for text in written.stage_texts())
    shown = _shown(dataclasses.replace(audit(chain), links=links))
    for with_ids, name in zip(stage_names(chain), written.names(), strict=True):
        shown["text"] = shown["text"].replace(with_ids, visible(name))
    return shown


def _read_settings(paste: PasteRequest, model: LoadedModel | None) -> Json:
    engine, usual = paste.engine, None
    with contextlib.suppress(ValueError):  # They may fit several engines.
        usual = read_source(paste.text, None)
    if engine and paste.is_new and usual and _is_plain(usual) and usual.engine != family_of(engine):
        engine = None
    source = usual if usual and not engine else read_source(paste.text, engine)
    if model and not any(layer.end_tokens for layer in source.layers()):
        source.end_tokens = model.end_tokens_for(is_chat=True)
    settings = build(source, engine, None, model and MeteredTokenizer(model.texts))
    found = {
        "engine": engine,
        "usual_engine": usual and usual.engine,
        "audit": _shown(audit(settings)),
    }
    if unread := unread_in(settings.findings):
        problem = f"these settings were not all read, so their chain is not known: {unread[0]}"
        return found | {"error": inert(problem)}
    missing = missing_from_chain(settings.findings)
    chain = Chain(step.stage for step in provenance(settings).steps)
    if model is None and (missing or UnresolvedTexts(chain)):
        return found | {
            "error": "These settings will be read when the model is ready.",
            "waits": True,
        }
    if missing:
        problem = f"these settings cannot all be put in a chain: {missing[0]}"
        return found | {"error": inert(f"{problem}. To go without that, paste: {chain}")}
    found |= _negative_prompt_in(settings) if needs_negative(chain) else {}
    return found | {"chain": str(chain), "stages": PageChain(str(chain), (), model).cards()}


def _negative_prompt_in(settings: Settings) -> Json:
    for name in filter(settings.values.get, NEGATIVE_PROMPTS):
        if name.endswith("negative_prompt"):
            return {"negative": settings.values[name]}
        return {"note": f"The page does not read {name}: type the negative prompt above."}
    return {}


def _is_plain(source: Source) -> bool:
    """Whether its engine is more than a guess."""
    return source.ignores_unknown or source.format not in (Format.REQUEST, Format.NAMES)


def _shown(report: Audit) -> Json:
    return {"engine": report.engine, "verdict": report.verdict, "text": str(report)}
