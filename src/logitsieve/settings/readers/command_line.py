"""A llama.cpp command line, as people paste it. It is only read, never run."""

import math
import re
from collections.abc import Iterator
from typing import Any

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.findings import Topic
from logitsieve.settings.readers import flags, shell
from logitsieve.settings.readers.source import MOST_NOTES, Source, number
from logitsieve.stages.parameters import brief
from logitsieve.syntax import closest

_NEW_PROGRAM = r"llama-(?:cli|server|run|completion|simple)"
_PROGRAM = re.compile(
    rf"(?:^|[/\\])(?:{_NEW_PROGRAM}|(?P<old>main|server))(?:\.exe)?$|llama\.cpp:\w|llamafile", re.I
)
_OTHER_PROGRAMS = {"vllm", "ollama", "curl", "sglang.launch_server", "llama_cpp.server"}
_FLAG = re.compile(r"(?:--?|[–—])[A-Za-z]")  # Word processors turn "--" into a dash.
_START = re.compile(
    rf"^(?![ \t]*+(?:#|::|rem )).*?(?:(?<!\S){_FLAG.pattern}|"
    rf"(?:{_NEW_PROGRAM}|[/\\](?:main|server))(?:\.exe)?[\"']?[ \t]*+[\\^`]?[ \t]*+$)",
    re.IGNORECASE | re.MULTILINE,
)
_BIAS = re.compile(r"(\d{1,9})([+-](?:inf(?:inity)?|[\d.]+(?:e[+-]?\d+)?))", re.IGNORECASE)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}


def start(text: str) -> int | None:
    found = _START.search(text)
    return found.start() if found else None


def read(text: str, start: int, engine: str | None) -> Source:
    source = Source("command line", "llama.cpp", "it is a llama.cpp command line")
    program, words = _the_command(text[start:])
    unread = []
    for written, flag, value in _options(iter(words), source):
        if flag in flags.SWITCHES:
            source.set(*flags.SWITCHES[flag])
        elif flag in flags.SAMPLING:
            _take(source, flag, value)
        elif flag in flags.CONSTRAINTS:
            source.note(Topic.NOTE, written, "it masks tokens before the chain sees them")
        elif flag not in flags.OTHERS_WITH_A_VALUE and flag not in flags.OTHERS:
            unread += [] if flag.startswith(flags.OTHER_FAMILIES) else [written]
    for written in list(dict.fromkeys(unread))[:MOST_NOTES]:
        near = closest(written, [*flags.SAMPLING, *flags.SWITCHES], cutoff=0.75)
        hint = f"did you mean {near}?" if near else "it was taken to be about something else"
        source.note(Topic.UNKNOWN, written, f"llama.cpp has no such sampling flag; {hint}")

    old, new = (
        [name for name in source.entries if not PROFILES[other].can_state(name)]
        for other in ("llama.cpp", "llama.cpp-2024")
    )
    if (old or (program and program["old"])) and not new:
        sign = old[0] if old or not program else f"a program called {program['old']}"
        source.engine, source.reason = "llama.cpp-2024", f"today's llama.cpp no longer has {sign}"
    return source


def _the_command(text: str) -> tuple[re.Match[str] | None, list[str]]:
    """The program's name, if it is there, and the words after it."""
    commands: list[list[str]] = []
    for words in shell.commands(text):
        if commands and _FLAG.match(words[0]):  # The line before lost its continuation sign.
            commands[-1] += words
        else:
            commands.append(words)
    named, unnamed = [], []
    for words in commands:
        first_flag = next((i for i, word in enumerate(words) if _FLAG.match(word)), len(words))
        lead = words if {"docker", "podman"} & set(words[:2]) else words[:first_flag]
        if others := [w for w in words[:3] if w in _OTHER_PROGRAMS or w.startswith("mlx_lm")]:
            if words[0] != "curl" or len(commands) == 1:
                raise ValueError(
                    f"this is a command for {others[0]}; only llama.cpp's command lines are read. "
                    "Give the request's JSON, or the model's settings"
                )
        elif programs := [(i, m) for i, word in enumerate(lead) if (m := _PROGRAM.search(word))]:
            if words[0] not in ("cd", "chmod"):
                named.append((programs[-1][1], words[programs[-1][0] + 1 :]))
        elif {_spelling(w.partition("=")[0]) for w in words} & _KNOWN_FLAGS:
            unnamed.append((None, words[first_flag:]))
    found: list[Any] = named or unnamed
    if len(found) != 1:
        problem = f"{len(found)} llama.cpp commands: give one" if found else "no llama.cpp command"
        raise ValueError(f"the text holds {problem}")
    return found[0][0], found[0][1]


_KNOWN_FLAGS = {*flags.SAMPLING, *flags.SWITCHES, "-m", "--model"} - {"-l", "-s"}


def _spelling(word: str) -> str:
    return re.sub("^[–—]", "--", word).lower().replace("_", "-")


def _options(words: Iterator[str], source: Source) -> Iterator[tuple[str, str, str]]:
    """Each flag as written and as llama.cpp spells it, with its value if it takes one."""
    for word in filter(_FLAG.match, words):
        written, has_value, value = word.partition("=")
        flag = _spelling(written)
        if flag in flags.SAMPLING and (has_value or flag != written.replace("_", "-")):
            source.note(Topic.SPELLING, word, f"llama.cpp refuses this; write {flag} and a space")
        if not has_value and (flag in flags.SAMPLING or flag in flags.OTHERS_WITH_A_VALUE):
            following = next(words, None)
            if following is None and flag in flags.SAMPLING:
                raise ValueError(f"{written} needs a value")
            value = following or ""
        yield written, flag, value


def _take(source: Source, flag: str, text: str) -> None:
    name = flags.SAMPLING[flag]
    if name == "logit_bias":
        found = _BIAS.fullmatch(text)
        if not found:
            raise ValueError(
                f"{flag} (logit_bias) must look like 15043+1 or 2-inf, not {brief(text)}"
            )
        amount = number(found[2])
        pair = [int(found[1]), False if amount == -math.inf else amount]
        source.entries.setdefault(name, []).append(pair)
    elif name == "dry_sequence_breakers":
        breakers = source.entries.setdefault(name, [])
        if text == "none":
            breakers.clear()
        else:
            breakers.append(re.sub(r"\\(x[0-9a-fA-F]{2}|.)", _unescape, text))
    elif flag == "--samplers":
        source.set(name, [item for item in text.split(";") if item.strip()])
    elif name == "dry_base" and isinstance(base := number(text), int | float) and base < 1:
        source.note(Topic.OUT_OF_RANGE, name, f"llama.cpp ignores {text}, since it is below 1")
    else:
        source.set(name, text if name == "samplers" else number(text))


def _unescape(found: re.Match[str]) -> str:
    code = found[1]
    return chr(int(code[1:], 16)) if len(code) == 3 else _ESCAPES.get(code, found[0])
