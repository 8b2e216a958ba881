"""Finds the settings that a command's argument names: a file, a folder, a model, text or stdin."""

import functools
import os
import re
import sys
from pathlib import Path

from logitsieve.chain import Chain
from logitsieve.cli.options import load_plugins
from logitsieve.settings.engines import profile_of
from logitsieve.settings.findings import Topic
from logitsieve.settings.loading import (
    Reader,
    is_chain,
    looks_like_settings,
    path_reader,
    read_over,
    read_source,
    stream_reader,
)
from logitsieve.settings.local_models import find_model
from logitsieve.settings.readers.source import Format
from logitsieve.settings.settings import Settings, build
from logitsieve.support.extras import require
from logitsieve.syntax import parse

_HUB_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*")
_FILE_NAME = re.compile(
    r"(?i)(?:\.(?:json|txt|gguf|sh|bat|cmd|ps1|md|ya?ml|ini|py|env|service|log)|modelfile)$"
)


def find_source(argument: str, pick: str | None = None) -> Reader:
    if argument == "-":
        return stream_reader(sys.stdin.buffer, pick)
    if os.path.exists(argument):  # noqa: PTH110 (unlike Path's, it takes text too long for a name)
        return path_reader(Path(argument), pick)
    if re.fullmatch(r"(?i)https?://\S+", argument.strip()):
        raise ValueError(
            "this is an address, and settings are only read from text and files. "
            "To measure a running server, use: logitsieve probe URL"
        )
    if _HUB_NAME.fullmatch(argument) and not _FILE_NAME.search(argument):
        return _from_hub(argument, pick)
    if re.search(r"[\s={(]", argument) and looks_like_settings(argument):
        return functools.partial(read_source, argument, pick=pick)
    raise ValueError(f"there is no file or folder {argument!r}")


def _from_hub(name: str, pick: str | None) -> Reader:
    hub = require("huggingface_hub", "hf")
    for file in ("generation_config.json", "config.json"):
        try:
            return path_reader(Path(hub.hf_hub_download(name, file)).parent, pick)
        except hub.errors.EntryNotFoundError as error:
            reason = error
            is_offline = isinstance(error, hub.errors.LocalEntryNotFoundError)
            if is_offline and hub.try_to_load_from_cache(name, file) is None:
                break  # The model may well have this file.
        except OSError as error:
            reason = error
            break
    first_line = str(reason).strip().partition("\n")[0]
    raise ValueError(f"{name!r} is no file or folder here, nor a model on the hub: {first_line}")


def models_own(model: str) -> Settings:
    return build(find_source(model)(None), None, None, None)


def _read_settings(
    argument: str, engine: str | None, base: Settings | None, pick: str | None
) -> Settings:
    """With no `base`, they are laid over those of the model that they name, if it is on disk."""
    source, engine = read_over(base, find_source(argument, pick), engine)
    folders = [Path()]
    if os.path.isfile(argument):  # noqa: PTH113
        beside = Path(argument).parent
        folders = [beside] if source.format == Format.MODELFILE else [Path(), beside]
    family = profile_of(engine or source.engine).family
    if base is None and (path := find_model(source, family, folders)):
        try:
            base = build(path_reader(path)(None), None, None, None)
            source.note(Topic.ASSUMED, "", f"the model's own settings were read from {path}")
        except (OSError, ValueError) as error:
            source.note(Topic.NOTE, "", f"the model that is named could not be read: {error}")
    return build(source, engine, base, None)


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
    base = None if model is None else _read_settings(model, None, None, None)
    return _read_settings(argument, engine, base, pick)
