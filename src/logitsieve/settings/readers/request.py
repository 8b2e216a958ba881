"""A mapping of settings: a request to a server, `generation_config.json`, or a call's arguments."""

from collections.abc import Mapping
from typing import Any

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.findings import Topic
from logitsieve.settings.readers import fields, leftovers, recognition
from logitsieve.settings.readers.recognition import NESTS, Guess
from logitsieve.settings.readers.source import Format, Source, Unknown

_OF_A_MODELS_FILE = {"transformers_version", "_from_model_config", "bos_token_id"}


def read(
    data: Mapping[str, Any],
    engine: str | None,
    form: Format = Format.REQUEST,
    url: str | None = None,
    known: Guess | None = None,
) -> Source:
    """`url` is given, if only as "", where the mapping goes to a server just as it is."""
    source = Source(form)
    top = _folded(data, source)
    nests = {name: top.pop(name) for name in NESTS if name in top}
    levels = {"": top} | {name: _nest(name, nest, source) for name, nest in nests.items()}
    names = {*nests, *(name for level in levels.values() for name in level)}
    settings = names - fields.NOT_SAMPLING - fields.CONSTRAINTS - {*nests}
    if names & fields.REPLIES and not settings & leftovers.known_names():
        raise ValueError("this is a server's reply, which does not say how it was sampled")

    known = known or recognition.by_address(url or "")
    if engine is None:
        known = known or _recognise(names, settings, levels, form)
    if known:
        source.engine, source.reason = known.engine, known.reason
    whose = engine or source.engine
    is_certain = engine is not None or (known is not None and known.is_certain)
    source.ignores_unknown = is_certain and form == Format.REQUEST
    source.is_guess = not is_certain
    is_config = source.engine == "transformers" or names & fields.MARKS["transformers"]
    if is_config and form == Format.REQUEST and whose not in ("koboldcpp", "text-generation-webui"):
        is_request = bool(names & fields.OPENAI) and whose != "transformers"
        if not is_request:
            source.format, source.engine = Format.GENERATION_CONFIG, "transformers"
            # Without these, it could as well be the arguments of a call.
            source.is_guess, source.is_models_own = False, bool(names & _OF_A_MODELS_FILE)
    by_address = recognition.is_openai_address(url or "")
    source.openai_style = _is_openai(whose, names, settings) if by_address is None else by_address

    if whose in ("vllm", "sglang") and isinstance(top.get("model"), str):
        source.model = top["model"]
    source.parent_key = next((nest for nest in nests if NESTS[nest] == whose), "")
    if whose == "ollama":
        _keep_to_ollamas_level(source, levels, names)
    for nest, level in levels.items():
        if url is not None and nest and NESTS[nest] != whose and level:
            source.unread(nest, f"{whose} does not look inside it; a client library may unpack it")
            continue
        for name, value in level.items():
            _take(source, name, value)
    return source


def _nest(name: str, nest: Any, source: Source) -> dict[str, Any]:
    if isinstance(nest, Unknown):
        source.unread(nest.text, f"it gives {name}, and its value is not in the text")
        return {}
    if not isinstance(nest, Mapping | None):
        raise ValueError(f"{name} must be an object of settings, not {type(nest).__name__}")
    return _folded(nest or {}, source)


def _folded(mapping: Mapping[Any, Any], source: Source) -> dict[str, Any]:
    folded = {}
    for key, value in mapping.items():
        if not isinstance(key, str):
            raise ValueError(f"a setting's name must be a string, not {key!r:.40}")
        name = key.strip().lower().replace("-", "_")
        if name != key and name not in fields.NOT_SAMPLING:
            source.note(Topic.SPELLING, key, f"read as {name[:80]}, which is how engines spell it")
        if name in folded:
            raise ValueError(f"{name[:80]} is given twice, in different spellings")
        folded[name] = value
    return folded


def _recognise(
    names: set[str], settings: set[str], levels: dict[str, dict[str, Any]], form: Format
) -> Guess:
    try:
        return recognition.by_names(names, settings, form == Format.REQUEST)
    except recognition.UndecidedError:
        strange = {name: levels[""].get(name) for name in settings - leftovers.known_names()}
        if inner := next(leftovers.suspects_in(strange), None):
            raise ValueError(
                f"these settings are in no known form: {inner[:120]} was not read"
            ) from None
        raise


def _is_openai(engine: str, names: set[str], settings: set[str]) -> bool:
    if engine == "ollama":
        is_native = names & {"options", *fields.MARKS["ollama"], *fields.HINTS["ollama"]}
        return bool(names & fields.OPENAI and (settings or "max_tokens" in names) and not is_native)
    if engine == "mlx-lm":
        return bool(names & fields.OPENAI)
    if engine in ("koboldcpp", "text-generation-webui", "sglang"):
        return "messages" in names or {"prompt", "max_tokens"} <= names
    return "messages" in names


def _keep_to_ollamas_level(
    source: Source, levels: dict[str, dict[str, Any]], names: set[str]
) -> None:
    """Its own routes read only `options`, and its OpenAI-style routes only the top level."""
    if source.openai_style:
        ignored, why = levels.get("options", {}), 'an OpenAI-style request has no "options"'
        source.parent_key = ""
    elif levels.get("options") is not None or names & {"model", "messages", "prompt"}:
        ignored, why = levels[""], 'Ollama reads it only inside "options"'
        source.parent_key = "options"
    else:
        return  # The mapping is the options themselves.
    for name in [name for name in ignored if PROFILES["ollama"].can_state(name)]:
        source.note(Topic.NO_EFFECT, name, why)
        del ignored[name]


def _take(source: Source, name: str, value: Any) -> None:
    if name == "eos_token_id":
        if not leftovers.unknown_in(value):
            source.end_tokens = [value] if type(value) is int else value
    elif name in fields.CONSTRAINTS:
        if value and value not in ({"type": "text"}, -1):
            source.note(Topic.NOTE, name, "it masks tokens before the chain sees them")
    elif name in fields.OPAQUE:
        if value and value != "None":
            source.unread(name, "it can stand for any settings, and logitsieve cannot follow it")
    elif name not in fields.NOT_SAMPLING:
        source.set(name, value)
    elif name not in fields.FREE_FORM and isinstance(value, Mapping):
        for key in [key for key in value if key in leftovers.known_names()][:1]:
            source.unread(name, f"it could hold sampling settings: {name}.{key}")
