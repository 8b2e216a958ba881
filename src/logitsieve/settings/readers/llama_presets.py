"""llama-server's presets: an .ini file with a section of flags for each model."""

import configparser
import re

from logitsieve.settings.readers import leftovers
from logitsieve.settings.readers.commands import flags, llama
from logitsieve.settings.readers.commands.shell import Word
from logitsieve.settings.readers.source import Format, NotThisFormatError, ReadOptions, Source
from logitsieve.support.limits import refuse_a_long_script

_START = re.compile(
    r'^[ \t]*+\[[^\[\]{"\n]{1,200}\](?:[ \t]*+(?:[;#].*)?\n)++[ \t]*+[\w-]++[ \t]*+=',
    re.MULTILINE,
)
_EVERY_MODEL = "*"
_ONLY_HERE = {"version", "load-on-startup", "stop-timeout", "dedup-cache-models"}


def start(text: str) -> int | None:
    found = _START.search(text)
    return found.start() if found else None


def read(text: str, start: int, wanted: ReadOptions) -> Source:
    refuse_a_long_script(text, "an .ini file")
    parser = configparser.ConfigParser(
        delimiters=("=",),
        inline_comment_prefixes=(";", "#"),
        strict=False,
        allow_no_value=True,
        interpolation=None,
        default_section="\0",
    )
    try:  # To configparser an indented line continues a value, but not to llama.cpp.
        parser.read_string(re.sub(r"(?m)^[ \t]++|^```.*", "", text[start:]), "the presets")
    except configparser.Error as error:
        raise NotThisFormatError(f"the .ini file is broken: {error}") from None
    if not any(flags.is_known(_flag(key)) for part in parser.values() for key in part):
        raise NotThisFormatError("the .ini file has none of llama.cpp's flags")
    models = [name for name in parser.sections() if name != _EVERY_MODEL]
    chosen = [models[wanted.choose(models, "model")]] if models else []
    source = None
    for name in filter(parser.has_section, [_EVERY_MODEL, *chosen]):
        source = Source(Format.PRESETS, "llama.cpp", "it is a file of presets", beneath=source)
        source.is_server = True
        for key, value in parser[name].items():
            _take(source, key, value)
    assert source
    return source


def _flag(key: str) -> str:
    name = key.removeprefix("llama_arg_").lstrip("-").replace("_", "-")
    return f"-{name}" if flags.is_known(f"-{name}") else f"--{name}"


def _take(source: Source, key: str, value: str | None) -> None:
    flag = _flag(key)
    if value is None and not flags.is_known(flag):
        leftovers.account_for_text(source, key, "it is no line of an .ini file")
    elif flag in flags.SWITCHES or flag in flags.BUNDLES:
        if (value or "on").lower() not in ("off", "false", "0", "disabled"):
            llama.take_flags(source, [Word(flag)])
    elif key in _ONLY_HERE or flag in flags.OTHER_SWITCHES:
        return
    elif not key.startswith("llama_arg_") or leftovers.is_suspect(key):
        llama.take_flags(source, [Word(flag), Word.from_template(value or "")])
