"""The flags and environment variables of llama.cpp's programs."""

import math
import re
from collections.abc import Iterator

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.findings import Topic
from logitsieve.settings.readers import leftovers
from logitsieve.settings.readers.commands import flags
from logitsieve.settings.readers.commands.programs import Program
from logitsieve.settings.readers.commands.shell import FLAG, Word
from logitsieve.settings.readers.commands.variables import Scope
from logitsieve.settings.readers.llama_server import name_the_version
from logitsieve.settings.readers.source import MOST_NOTES, Format, Source, Unknown, number
from logitsieve.stages.parameters import brief
from logitsieve.syntax import closest

PREFIX = "LLAMA_ARG_"

_BIAS = re.compile(r"(\d{1,9})([+-](?:inf(?:inity)?|[\d.]+(?:e[+-]?\d+)?))", re.IGNORECASE)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_OPTIONAL_VALUE = re.compile(
    r"on|off|auto|true|false|enabled|disabled|-?\d+|distribute|isolate|numactl"
)


def setting_of(variable: str) -> str | None:
    name = variable.removeprefix(PREFIX).lower()
    return (
        name if variable.startswith(PREFIX) and name in PROFILES["llama.cpp"].environment else None
    )


def spelling(word: str) -> str:
    return re.sub("^[–—]", "--", word[:200]).lower().replace("_", "-")


def read(program: Program, scope: Scope) -> Source:
    source = Source(Format.COMMAND_LINE, "llama.cpp", "it is a llama.cpp command line")
    source.is_server, source.beneath = True, _environment(scope)
    if not program.name and not program.arguments:
        source.reason = "it sets llama.cpp's environment variables"
    take_flags(source, program.arguments, has_operands="llama-run" in program.name)
    for name in source.beneath.entries.keys() & source.entries.keys():
        source.note(Topic.NO_EFFECT, PREFIX + name.upper(), "the flag overrides it")
        del source.beneath.entries[name]
    is_old = program.engine == "llama.cpp-2024"
    name_the_version(source, f"a program called {program.name}" if is_old else "")
    return source


def _environment(scope: Scope) -> Source:
    source = Source(Format.ENVIRONMENT, "llama.cpp", is_server=True)
    for doubt in scope.doubts:
        source.unread(doubt, f"it could change the {PREFIX} variables that llama.cpp sees")
    for variable, value in scope.variables.items():
        if not variable.startswith(PREFIX) or not value:
            continue
        if name := setting_of(variable):
            source.set(name, Unknown(value.unknown) if value.unknown else number(value))
        elif variable == f"{PREFIX}MODEL":
            source.model = str(value)
        elif variable == f"{PREFIX}MODELS_PRESET":
            source.unread(variable, "the file that it names is not in the text")
        elif leftovers.is_suspect(variable.removeprefix(PREFIX)) and "BACKEND" not in variable:
            source.note(Topic.UNKNOWN, variable, "llama.cpp reads no such variable")
    return source


def take_flags(source: Source, words: list[Word], has_operands: bool = False) -> None:
    strange = []
    for written, flag, value in _options(iter(words), source, has_operands):
        if flag in flags.SWITCHES:
            source.set(*flags.SWITCHES[flag])
        elif flag in flags.BUNDLES:
            for name, bundled in flags.BUNDLES[flag].items():
                source.set(name, bundled)
        elif flag in flags.SAMPLING:
            _take(source, flag, value)
        elif flag in ("-m", "--model"):
            source.model = str(value)
        elif flag in flags.CONSTRAINTS:
            source.note(Topic.NOTE, written, "it masks tokens before the chain sees them")
        elif flag in flags.FILES:
            source.unread(f"{written} {value}", "the file is not in the text: give the file itself")
        elif flag == "--override-kv" and re.search("sampling|suppress", value):
            source.unread(f"{written} {value}", "it changes the model's own sampling settings")
        elif flag.endswith(("ui-config", "ui-config-file")) and _may_set_defaults(flag, value):
            source.unread(f"{written} {value}", "the web page sends these with each request")
        elif not flags.is_known(flag):
            strange.append(written)
    for written in list(dict.fromkeys(strange))[:MOST_NOTES]:
        near = closest(written, [*flags.SAMPLING, *flags.SWITCHES], cutoff=0.75)
        hint = f"did you mean {near}?" if near else "if it is about something else, leave it out"
        source.unread(written, f"llama.cpp has no such sampling flag; {hint}")


def _may_set_defaults(flag: str, value: Word) -> bool:
    return flag.endswith("file") or any(leftovers.mentions(value))


def _options(
    words: Iterator[Word], source: Source, has_operands: bool
) -> Iterator[tuple[str, str, Word]]:
    """Each flag as written and as llama.cpp spells it, with its value if it takes one."""
    before = "--model"
    for word in words:
        if not FLAG.match(word):
            _account_for(source, word, before, has_operands)
            before = "--model"
            continue
        written, has_value, attached = word.partition("=")
        flag, value = spelling(written), Word.holding(attached, word.unknown)
        if flag in flags.SAMPLING and (has_value or flag != written.replace("_", "-")):
            source.note(Topic.SPELLING, word, f"llama.cpp refuses this; write {flag} and a space")
        if not has_value and flags.takes_a_value(flag):
            following = next(words, None)
            if following is None and flag in flags.SAMPLING:
                raise ValueError(f"{written} needs a value")
            value = following or value
        before = "--model" if has_value else flag
        yield written, flag, value


def _account_for(source: Source, word: Word, before: str, has_operands: bool) -> None:
    """A word that is neither a flag nor sure to be a flag's value."""
    may_be_a_value = before in flags.MAY_HAVE_A_VALUE or before == "--control-vector-layer-range"
    if word.unknown:
        source.unread(word.unknown, "its value is not in the text, and could be more flags")
    elif (
        not word.strip() or has_operands or not flags.is_known(before)
    ):  # That flag is reported itself.
        return
    elif not (may_be_a_value and _OPTIONAL_VALUE.fullmatch(word.lower())):
        source.unread(word, "it is neither a flag nor a flag's value, so llama.cpp would refuse it")


def _take(source: Source, flag: str, text: Word) -> None:
    name = flags.SAMPLING[flag]
    if name.startswith("cfg_negative_prompt"):
        source.set(name, str(text))
    elif text.unknown and name == "seed":
        source.note(Topic.NOTE, text.unknown, "it gives the seed, and its value is not in the text")
    elif text.unknown:
        source.unread(text.unknown, f"it gives {name}, and its value is not in the text")
    elif name == "logit_bias":
        found = _BIAS.fullmatch(text)
        if not found:
            raise ValueError(
                f"{flag} (logit_bias) must look like 15043+1 or 2-inf, not {brief(str(text))}"
            )
        amount = number(found[2])
        pair = [int(found[1]), False if amount == -math.inf else amount]
        source.entries.setdefault(name, []).append(pair)
    elif name == "dry_sequence_breakers":
        breakers = source.entries.setdefault(name, [])
        if text == "none":
            breakers.clear()
        else:
            breakers.append(re.sub(r"\\(x[0-9a-fA-F]{2}|.)", _unescape, str(text)))
    elif flag == "--samplers":
        source.set(name, [item for item in str(text).split(";") if item.strip()])
    elif name == "dry_base" and isinstance(base := number(text), int | float) and base < 1:
        source.note(Topic.OUT_OF_RANGE, name, f"llama.cpp ignores {text}, since it is below 1")
    else:
        source.set(name, str(text) if name == "samplers" else number(str(text)))


def _unescape(found: re.Match[str]) -> str:
    code = found[1]
    return chr(int(code[1:], 16)) if len(code) == 3 else _ESCAPES.get(code, found[0])
