"""Finds the settings that a command's argument names: a file, a folder, a model, text or stdin."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from logitsieve.chain import Chain
from logitsieve.cli.options import load_plugins
from logitsieve.settings.loading import (
    is_chain,
    looks_like_settings,
    read_path,
    read_source,
    read_stream,
)
from logitsieve.settings.readers.source import Source
from logitsieve.settings.settings import Settings, build
from logitsieve.support.extras import require
from logitsieve.syntax import parse

_HUB_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*")
_FILE_NAME = re.compile(
    r"(?i)(?:\.(?:json|txt|gguf|sh|bat|cmd|ps1|md|ya?ml|ini|py|env|service|log)|modelfile)$"
)


def find_source(argument: str, engine: str | None, pick: str | None = None) -> Source:
    if argument == "-":
        return read_stream(sys.stdin.buffer, engine, pick)
    if os.path.exists(argument):  # noqa: PTH110 (unlike Path's, it takes text too long for a name)
        return read_path(Path(argument), engine, pick)
    if _HUB_NAME.fullmatch(argument) and not _FILE_NAME.search(argument):
        return _from_hub(argument, engine, pick)
    if re.search(r"[\s={(]", argument) and looks_like_settings(argument):
        return read_source(argument, engine, pick)
    raise ValueError(f"there is no file or folder {argument!r}")


def _from_hub(name: str, engine: str | None, pick: str | None) -> Source:
    hub = require("huggingface_hub", "hf")
    for file in ("generation_config.json", "config.json"):
        try:
            return read_path(Path(hub.hf_hub_download(name, file)).parent, engine, pick)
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
    argument: str,
    engine: str | None,
    model: str | None,
    pick: str | None,
    plugins: list[Path] | None,
) -> Settings | Chain:
    stages = load_plugins(plugins)
    if is_chain(argument) and not os.path.exists(argument):  # noqa: PTH110
        if engine or model or pick:
            raise ValueError(
                "a chain says all there is, so --engine, --model and --pick do not go with it"
            )
        return parse(argument, stages)
    return read_settings(find_source(argument, engine, pick), engine, model)
