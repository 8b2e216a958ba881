"""What Ollama prints of a model: `ollama show`, `/api/show`, and its chat's `/show` and `/set`."""

import re
from collections.abc import Mapping
from typing import Any

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.readers import fields, leftovers, modelfile
from logitsieve.settings.readers.source import Format, ReadOptions, Source
from logitsieve.support.limits import refuse_a_long_script

_OWN = {*filter(PROFILES["ollama"].can_state, PROFILES["ollama"].settings), "stop"}
_OWN |= {*PROFILES["ollama"].ignores, *fields.MARKS["ollama"]}
_HEADINGS = "Model|Capabilities|Projector|Parameters|Metadata|Tensors|System|License"
_START = re.compile(
    rf"""^[ \t]*+(?: (?:Model[ \t]*+\n\s*+(?:arch|remote)|Parameters[ \t]*+\n\s*+\w+[ \t]{{2}})
    | (?:Model|User)\ defined\ parameters: | (?:>>>[ ]*+)?/set\ parameter\b
    | (?:{"|".join(sorted(_OWN))})(?:[ ]{{4}}|\t)[ \t]*+[^\s=:|] )""",
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
)
_SETTING = re.compile(r"(?:(?:>>>[ ]*)?/set parameter[ ]+)?(\w+)[ \t]+(\S+|\".*\")", re.IGNORECASE)
_ECHO = re.compile(r"Set parameter '|(?:Model|User) defined parameters:", re.IGNORECASE)


def start(text: str) -> int | None:
    found = _START.search(text)
    return found.start() if found else None


def read(text: str, start: int, wanted: ReadOptions) -> Source:
    source = Source(Format.MODELFILE, "ollama", "it is how Ollama shows a model's parameters")
    refuse_a_long_script(text, "what Ollama shows")
    section, indent, models = "parameters", 0, 0
    may_override, of_user, is_users = re.search("(?i)/set|user defined", text), set[str](), False
    for line in text[start:].split("\n"):
        bare, depth = line.strip(), len(line) - len(line.lstrip())
        is_users = bare.lower().startswith("user") if "defined param" in bare else is_users
        if not bare or _ECHO.match(bare):
            continue
        is_inside = section != "parameters" and depth > indent
        if re.fullmatch(_HEADINGS, bare, re.IGNORECASE) and not (is_inside and indent):
            section, indent = bare.lower(), depth
            models += section == "model"
        elif is_inside or (section == "model" and not indent and not any(leftovers.mentions(bare))):
            continue
        elif (found := _SETTING.fullmatch(bare)) and section == "parameters":
            if found[1].lower() in source.entries and not may_override:
                source.unread(bare, "it is given a second time, as if for another model")
            if is_users or "/set" in bare:  # These win, in whichever order they are shown.
                of_user.add(found[1])
            elif found[1] in of_user:
                continue
            modelfile.take(source, found[1], found[2])
        else:
            leftovers.account_for_text(source, bare, "it is no part of what Ollama shows")
    source.is_models_own = not may_override or "model defined" in text.lower()
    if models > 1:
        raise ValueError(f"the text shows {models} models: give one")
    return source


def is_document(data: Any) -> bool:
    if not isinstance(data, Mapping):
        return False
    return isinstance(data.get("parameters"), str) or bool(
        {"modelfile", "model_info"} & data.keys()
    )


def read_document(data: Mapping[str, Any], wanted: ReadOptions) -> Source:
    """The reply of `/api/show`."""
    shown, file = data.get("parameters"), data.get("modelfile", "")
    if not isinstance(shown, str | None) or not isinstance(file, str):
        raise ValueError('"parameters" and "modelfile" must be strings, as /api/show gives them')
    source = modelfile.read(file, 0, wanted) if shown is None else read(shown, 0, wanted)
    source.is_models_own = True
    rest = {key: value for key, value in data.items() if key not in _SHOWN}
    for key_path in leftovers.suspects_in(rest):
        source.unread(key_path, "it is no part of what Ollama shows")
    return source


_SHOWN = {"parameters", "modelfile", "details", "model_info", "projector_info", "tensors"}
_SHOWN |= {"template", "system", "license", "messages", "capabilities"}
