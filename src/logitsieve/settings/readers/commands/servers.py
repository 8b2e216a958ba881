"""The commands of vLLM, SGLang and mlx-lm, and of servers that take settings only by request.

They have hundreds of flags, of which only those named here bear on sampling.
"""

import re
from collections.abc import Iterator
from typing import Any

from logitsieve.settings.engines import PROFILES
from logitsieve.settings.findings import Topic
from logitsieve.settings.readers import fields, leftovers
from logitsieve.settings.readers.commands import curl, programs
from logitsieve.settings.readers.commands.llama import spelling
from logitsieve.settings.readers.commands.programs import Program
from logitsieve.settings.readers.commands.shell import FLAG, Word
from logitsieve.settings.readers.source import Format, Source, Unknown, number

_AS_JSON = {"vllm": "--override-generation-config", "sglang": "--preferred-sampling-params"}
_DEFAULTS = {
    "vllm": ("--generation-config", "auto", "vllm"),
    "sglang": ("--sampling-defaults", "model", "openai"),
}
"""The flag that says whether the model's own settings count, and its values for yes and no."""
_OF_MLX = "temp top-p min-p top-k xtc-probability xtc-threshold min-tokens-to-keep seed".split()
_FILES = ("--config", "--gendefaults", "--config-file")
_HARMLESS = re.compile(
    r"--(?:sampling-backend|guided-decoding-\w+|speculative-.*|.*lora.*|logprobs-mode)"
)
_TAKES_A_VALUE = re.compile(
    r"-[a-z]{1,3}|--(?:host|port|seed|model|tokenizer|prompt|quantization|revision|device|tp|dp|pp|ep"
    r"|.*-?(?:size|len|length|path|name|dtype|port|parser|utilization|backend|dir|key|model|tokens"
    r"|seqs|template|format|mode|static|requests|space|gb|prompt|level|bits|nodes|rank|addr|config))"
)


def read(program: Program) -> Source:
    engine = program.engine
    form = Format.COMMAND_LINE if engine == "mlx-lm" else Format.NAMES
    source = Source(form, engine, f"it is a command for {engine}", is_server=True)
    source.parent_key, source.openai_style = _AS_JSON.get(engine, ""), engine == "mlx-lm"
    source.model = _model_in(program.arguments)
    for written, values in _options(program.arguments, source):
        flag, _, key = spelling(written).partition(".")
        value, extra = (values[0], values[1:]) if values else (None, [])
        is_own = flag in (_AS_JSON.get(engine), _DEFAULTS.get(engine, "_")[0])
        if (is_own or (engine == "mlx-lm" and flag[2:] in _OF_MLX)) and value is None:
            raise ValueError(f"{written} needs a value")
        if value is not None and flag == _AS_JSON.get(engine):
            _take_json(source, written, key.replace("-", "_"), value)
        elif value is not None and is_own:
            _, yes, no = _DEFAULTS[engine]
            source.uses_model = value != no
            if value not in (yes, no):
                source.unread(f"{written} {value}", "the settings in it are not in the text")
        elif value is not None and engine == "mlx-lm" and flag[2:] in _OF_MLX:
            source.set(flag[2:].replace("-", "_"), _value(value))
        elif flag in _FILES or _is_suspect(flag, engine):
            why = "it is only named" if flag in _FILES else "it looks like a sampling flag"
            source.unread(" ".join([written, *values[:1]]), f"{why}, and logitsieve cannot read it")
        elif not _TAKES_A_VALUE.fullmatch(flag) or flag.startswith(
            ("--enable", "--disable", "--no-")
        ):
            extra = values
        _account_for(source, extra)
    return source


def _model_in(words: list[Word]) -> str:
    given = dict(_options(words, Source(Format.NAMES)))
    named = {spelling(flag): values for flag, values in given.items()}
    if "--revision" in named:  # The files on disk may be another revision's.
        return ""
    operand = [word for word in words[:1] if not FLAG.match(word)]
    return str(next(iter(named.get("--model-path") or named.get("--model") or operand), ""))


def _is_suspect(flag: str, engine: str) -> bool:
    """These servers also take a flag that is cut short."""
    own = (
        [f"--{name}" for name in _OF_MLX[:-1]] if engine == "mlx-lm" else [_AS_JSON.get(engine, "")]
    )
    is_cut_short = len(flag) > 3 and any(name.startswith(flag) for name in own)
    return is_cut_short or (not _HARMLESS.fullmatch(flag) and leftovers.is_suspect(flag, False))


def _options(words: list[Word], source: Source) -> Iterator[tuple[str, list[Word]]]:
    """Each flag, with the words up to the next. Words before the first name the model."""
    flag, values = "", list[Word]()
    for word in [*words, Word("-end")]:
        if not FLAG.match(word) or re.match(r"[^=]*\s", word):
            values.append(word)
            continue
        if flag:
            yield flag, values
        else:
            _account_for(
                source, values[1:] if values and not programs.is_script(values[0]) else values
            )
        flag, has_value, value = word.partition("=")
        values = [Word.holding(value, word.unknown)] if has_value else []
        if word.unknown and word.unknown in flag:
            source.unread(word.unknown, "its value is not in the text")


def _account_for(source: Source, words: list[Word]) -> None:
    for word in words:
        if word.unknown:
            source.unread(word.unknown, "its value is not in the text, and could be more flags")
        elif re.match(r"@|\.\.\.|…|\[", word) or programs.is_script(word):
            source.unread(word, "it could stand for more flags")
        else:
            leftovers.account_for_text(source, word, "it is no flag that logitsieve knows")


def _value(word: Word) -> Any:
    return Unknown(word.unknown) if word.unknown else number(word)


def _take_json(source: Source, flag: str, key: str, word: Word) -> None:
    """vLLM also takes one key at a time, after a dot."""
    data, unknown = ({key: _value(word)}, "") if key else curl.json_in(word, flag)
    if unknown:
        source.unread(unknown, f"it gives {flag}, and its value is not in the text")
    profile = PROFILES[source.engine]
    for name, value in data.items():
        if name in fields.NOT_SAMPLING:
            continue
        if source.engine == "vllm" and name not in profile.from_model:
            source.note(Topic.NO_EFFECT, name, f"vllm does not take it from {flag}")
        else:
            source.set(name, value)
    if source.engine == "sglang":
        message = "it holds for /generate; the OpenAI-style routes put their own defaults over it"
        source.note(Topic.NOTE, flag, message)
