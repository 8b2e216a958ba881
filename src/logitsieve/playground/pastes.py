"""A chain coming in, as chain text or as an engine's settings."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from logitsieve.chain import Chain, Stage
from logitsieve.generation.metered_tokenizer import MeteredTokenizer
from logitsieve.generation.model import LoadedModel
from logitsieve.plan.queries import UnresolvedTexts
from logitsieve.playground.chains import PageChain
from logitsieve.playground.messages import NotReadyError, PasteRequest, StageError
from logitsieve.settings.auditing import Audit, audit
from logitsieve.settings.auditing.report import Link
from logitsieve.settings.findings import missing_from_chain, unread_in
from logitsieve.settings.loading import is_chain, looks_like_settings, read_source
from logitsieve.settings.profile import family_of
from logitsieve.settings.readers.source import Format, Source
from logitsieve.settings.settings import build, provenance
from logitsieve.support.terminal import inert

Json = dict[str, Any]


def read_paste(
    paste: PasteRequest, classes: Sequence[type[Stage]], model: LoadedModel | None
) -> Json:
    """The text is only ever read as text: no file or model that it names is opened.

    The answer has a `chain` if that can run, and `stages` if those can be edited.
    """
    if is_chain(paste.text) or not looks_like_settings(paste.text):
        return _read_chain(PageChain(paste.text, classes, model), model) | {"engine": paste.engine}
    return _read_settings(paste, model)


def _read_chain(written: PageChain, model: LoadedModel | None) -> Json:
    try:
        found: Json = {"stages": written.cards(), "chain": written.text()}
        with contextlib.suppress(NotReadyError):
            chain = written.chain()
            if model or not UnresolvedTexts(chain):
                report = audit(written.runnable() if model else chain)
                links = tuple(Link(str(stage), "", {}) for stage in chain)
                found["audit"] = _shown(dataclasses.replace(report, links=links))
    except StageError as error:
        return {"stages": written.cards(), "error": inert(str(error)), "stage": error.stage}
    return found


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
        return found | {"error": "These settings will be read when the model is ready."}
    if missing:
        problem = f"these settings cannot all be put in a chain: {missing[0]}"
        return found | {"error": inert(f"{problem}. To go without that, paste: {chain}")}
    return found | {"chain": str(chain), "stages": PageChain(str(chain), (), model).cards()}


def _is_plain(source: Source) -> bool:
    """Whether its engine is more than a guess."""
    return source.ignores_unknown or source.format not in (Format.REQUEST, Format.NAMES)


def _shown(report: Audit) -> Json:
    return {"engine": report.engine, "verdict": report.verdict, "text": str(report)}
