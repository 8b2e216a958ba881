"""Finds which format some pasted text is in."""

import contextlib
import re
from types import ModuleType

from logitsieve.settings.findings import unread_in
from logitsieve.settings.readers import (
    json_text,
    leftovers,
    llama_log,
    llama_presets,
    modelfile,
    ollama_show,
    pairs,
    python,
    systemd,
    yaml_text,
)
from logitsieve.settings.readers.commands import script
from logitsieve.settings.readers.commands.launches import lay_over
from logitsieve.settings.readers.recognition import OPENAI_STYLE, UndecidedError
from logitsieve.settings.readers.source import Format, NotThisFormatError, ReadOptions, Source

# Of two that start at the same offset, the earlier is tried first.
_READERS = (
    llama_log,
    systemd,
    llama_presets,
    json_text,
    modelfile,
    ollama_show,
    python,
    yaml_text,
    script,
)
_OTHER_SERVERS = r"(?i)ollama|kobold|llama[.-](?:cpp|server)|sglang|webui|:11434|/api/\w+"
_FENCE = re.compile(r"^[ \t]*+```[^`\n]*+$", re.MULTILINE)


def is_recognised(text: str) -> bool:
    return bool(_candidates(_tidied(text)))


def read(text: str, wanted: ReadOptions) -> Source:
    text = _tidied(text)
    if not text.strip():
        raise ValueError("the settings are empty")
    code, prose = _without_prose(text)
    problems = []
    for start, reader in _candidates(code):
        try:
            source: Source = reader.read(code, start, wanted)
        except NotThisFormatError as problem:
            problems.append((reader, problem))
            continue
        except UndecidedError:
            # Broken code can pass for a list, but then what is broken is the thing to say.
            if reader is not pairs or all(other is yaml_text for other, _ in problems):
                raise
            break
        if reader is script and unread_in(source.findings):
            source = _server_then_client(code, start, wanted) or source
        around = f"{code[:start]}\n{prose}"
        leftovers.account_for_text(source, around, "it is outside the part that was read")
        if source.reason.startswith(OPENAI_STYLE):
            named = re.findall(_OTHER_SERVERS, around)
            for name in [one for one in named if one[:5].lower() != source.engine[:5]][:1]:
                source.unread(
                    name, f"it suggests another server than {source.engine}: name the engine"
                )
        return source
    if problems:
        raise ValueError(str(problems[0][1]))
    raise ValueError(
        "these settings are in no known format: expected a command, JSON, YAML, Python, a "
        f"Modelfile or a list of names and values, not {text.strip()[:60]!r}"
    )


def _server_then_client(text: str, start: int, wanted: ReadOptions) -> Source | None:
    """A server's command, and then the JSON or the Python of a request to it."""
    for reader in (json_text, python):
        if not (found := reader.start(text[start:])):
            continue
        with contextlib.suppress(ValueError):
            server = script.read(text[: start + found], start, wanted)
            client: Source = reader.read(
                text, start + found, ReadOptions(wanted.engine or server.engine)
            )
            is_for_it = client.format == Format.REQUEST and client.engine in ("", server.engine)
            if is_for_it and server.format != Format.REQUEST:
                client.engine, client.reason = server.engine, server.reason
                lay_over(client, server)
                return client
    return None


def _tidied(text: str) -> str:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not re.search(r"(?m)^[^>\n]|^>>", text):  # It is all quoted, as in Markdown or a mail.
        text = re.sub(r"(?m)^> ?", "", text)
    return re.sub(r"\x1b\[[\d;]*+m", "", text)  # A terminal's colours.


def _candidates(text: str) -> list[tuple[int, ModuleType]]:
    """Each format can quote the others, so the one that starts first is tried first."""
    if opening := re.match(r"\s*+\{", text):  # A prompt can make it long, so look no further.
        return [(text.rfind("\n", 0, opening.end()) + 1, json_text)]
    starts = [(reader.start(text), reader) for reader in _READERS]
    found = sorted(((s, r) for s, r in starts if s is not None), key=lambda pair: pair[0])
    return found + [(0, pairs)] * (pairs.start(text) is not None)


def _without_prose(text: str) -> tuple[str, str]:
    """What Markdown's fences hold, on the lines where it stood, and the text around them."""
    parts = _FENCE.split(text)
    code = "".join(
        part if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts)
    )
    is_markdown = len(parts) > 1 and all(reader is pairs for _, reader in _candidates(parts[0]))
    if is_markdown and _candidates(code):
        return code, "\n".join(parts[::2])
    return text, ""
