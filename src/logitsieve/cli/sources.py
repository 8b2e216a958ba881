"""Finds the settings that a command's argument names: a file, a folder, a model, text or stdin."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from logitsieve.chain import Chain
from logitsieve.cli.options import load_plugins
from logitsieve.settings.loading import read_path, read_source, read_stream
from logitsieve.settings.readers.source import Source
from logitsieve.settings.settings import Settings, build
from logitsieve.support.extras import require
from logitsieve.syntax import looks_like_chain, parse

_HUB_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*")
_FILE_NAME = re.compile(r"(?i)(?:\.(?:json|txt|gguf|sh|bat|cmd|ps1|md)|modelfile)$")


def find_source(argument: str, engine: str | None) -> Source:
    if argument == "-":
        return read_stream(sys.stdin.buffer, engine)
    if os.path.exists(argument):  # noqa: PTH110 (unlike Path's, it takes text too long for a name)
        return read_path(Path(argument), engine)
    if _HUB_NAME.fullmatch(argument) and not _FILE_NAME.search(argument):
        return _from_hub(argument, engine)
    if re.search(r"^\s*\{|(?:^|\s)--?[a-zA-Z]|(?i:parameter|from)\s", argument):
        return read_source(argument, engine)
    raise ValueError(f"there is no file or folder {argument!r}")


def _from_hub(name: str, engine: str | None) -> Source:
    hub = require("huggingface_hub", "hf")
    for file in ("generation_config.json", "config.json"):
        try:
            return read_path(Path(hub.hf_hub_download(name, file)).parent, engine)
        except hub.errors.EntryNotFoundError as error:
            reason = error
        except OSError as error:
            reason = error
            break
    first_line = str(reason).strip().partition("\n")[0]
    raise ValueError(f"{name!r} is no file or folder here, nor a model on the hub: {first_line}")


def read_settings(
    source: Source, engine: str | None, model: str | None, tokenizer: Any = None
) -> Settings:
    """The settings, laid over the model's own if a model is named."""
    base = None if model is None else build(find_source(model, None), None, None, None)
    return build(source, engine, base, tokenizer)


def read_settings_or_chain(
    argument: str, engine: str | None, model: str | None, plugins: list[Path] | None
) -> Settings | Chain:
    stages = load_plugins(plugins)
    if looks_like_chain(argument) and not os.path.exists(argument):  # noqa: PTH110
        if engine or model:
            raise ValueError("a chain says all there is, so --engine and --model do not go with it")
        return parse(argument, stages)
    return read_settings(find_source(argument, engine), engine, model)
