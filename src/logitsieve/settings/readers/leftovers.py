"""Whether something that no reader understands could hold a sampling setting.

These tests lean towards yes. A wrong yes costs a verdict, and a wrong no gives a false one.
"""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.readers.source import MOST_NOTES, Source, Unknown
from logitsieve.syntax import closest

_SUSPECT = re.compile(
    r"""temper | penal | repeat | repetition | sampl(?:e|ing)(?!\ rate) | mirostat | dynatemp
    | typical | nucleus | tail\ ?free | sigma | smoothing | quadratic | cutoff | logit | greedy
    | guidance | suppress | watermark | adaptive | entropy | bad\ ?words | generation\ ?config
    | gen\ ?defaults | ignore\ ?eos | min\ (?:new\ )?tokens | allowed\ token | temp[re]*ature
    | (?<![a-z])(?:rep|freq|presence|pres)\ ?pen
    | (?<![a-z])(?: temps? | (?:top|min)\ ?[kpahn] | dry(?!\ run) | xtc | tfs | cfg | skew | bias
        | bans? | banned | beams? | presets? )(?![a-z])""",
    re.VERBOSE,
)
# A name with a value, a flag, or a setting spelled out in a sentence.
_GIVES_A_VALUE = re.compile(
    r"""[\w\ "'*`\]]{0,24}(?:=|:(?!\ *$)|\() | [a-z\ ,"'*`|]{0,24}[\ |(-]\.?\d
    | [a-z\ ]{0,24}\b(?:true|false|on|off|enabled|disabled)\b""",
    re.VERBOSE | re.MULTILINE,
)
_PROGRAM = re.compile(r"llama-(?:cli|server|completion)\ +-|vllm serve|env.?file|envfrom", re.I)


def _spaced(text: str) -> str:
    """In lower case, with a space between the words of each name."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower().replace("_", " ").replace("-", " ")


@functools.cache
def known_names() -> frozenset[str]:
    """The names that some engine takes as a sampling setting."""
    lists = (
        (*filter(p.can_state, p.settings), *p.aliases, *p.unmodelled, *p.ignores)
        for p in PROFILES.values()
    )
    return frozenset(name for names in lists for name in names)


def is_suspect(name: str, or_misspelled: bool = True) -> bool:
    """Whether a name looks like some engine's sampling setting."""
    spaced = _spaced(name[:200])
    if _SUSPECT.search(spaced):
        return True
    plain = "_".join(spaced.split())
    if plain in known_names():
        return "seed" not in plain  # A seed cannot change a verdict.
    return or_misspelled and len(plain) > 4 and bool(closest(plain, known_names(), cutoff=0.86))


def mentions(text: str) -> Iterator[str]:
    """The lines of some text that seem to give a sampling setting."""
    for line in text.splitlines():
        spaced = _spaced(line.replace("--", " \0"))
        if _PROGRAM.search(line) or any(
            "\0" in spaced[max(found.start() - 20, 0) : found.start()].rpartition("  ")[2]
            or _GIVES_A_VALUE.match(spaced, found.end())
            for found in _SUSPECT.finditer(spaced)
        ):
            yield line.strip()


def account_for_text(source: Source, text: str, why: str) -> None:
    """Mark as unread each line that seems to give a setting. Comments give none."""
    for count, line in enumerate(mentions(re.sub(r"(?m)^[ \t]*#.*", "", text))):
        source.unread(line, why)
        if count > MOST_NOTES:
            break


def suspects_in(data: Any, path: str = "", skipped: Collection[int] = ()) -> Iterator[str]:
    """The paths in nested data that seem to give a setting. `skipped` holds objects' ids."""
    seen, waiting = set(skipped), [(path, data)]
    while waiting:
        path, item = waiting.pop()
        path = path[-200:]
        if isinstance(item, Unknown):
            yield item.text
        elif isinstance(item, str):
            is_name = len(item) < 80 and re.fullmatch(r"[\w.-]+", item)
            if (is_name and is_suspect(item, or_misspelled=False)) or any(mentions(item)):
                yield item if is_name else f"{path}: {next(mentions(item))}"
        elif isinstance(item, Mapping | list | tuple) and id(item) not in seen:
            seen.add(id(item))
            if not isinstance(item, Mapping):
                waiting += [(path, inner) for inner in reversed(item)]
                continue
            for key, inner in item.items():
                key_path = f"{path}.{key}".lstrip(".")
                if is_suspect(str(key), or_misspelled=False) and id(inner) not in seen:
                    yield key_path
                else:
                    waiting.append((key_path, inner))


def unknown_in(value: Any, depth: int = 3) -> Unknown | None:
    """The first part of a setting's value that only running the source would give."""
    if isinstance(value, Unknown):
        return value
    items = [*value, *value.values()] if isinstance(value, Mapping) else value
    if depth == 0 or not isinstance(items, list | tuple):
        return None
    return next(filter(None, (unknown_in(item, depth - 1) for item in items)), None)
