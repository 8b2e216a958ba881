"""Nested data, from JSON, YAML or a mapping: which program's document it is."""

from collections.abc import Mapping
from typing import Any

from logitsieve.settings.readers import deployments, llama_server, ollama_show, request, sillytavern
from logitsieve.settings.readers.source import Format, NotThisFormatError, ReadOptions, Source


def read(data: Any, wanted: ReadOptions, form: Format = Format.REQUEST) -> Source:
    for reader in (llama_server, deployments, ollama_show, sillytavern):
        if reader.is_document(data):
            source: Source = reader.read_document(data, wanted)
            return source
    if not isinstance(data, Mapping):
        raise NotThisFormatError("the JSON must be an object of settings, not a list")
    return request.read(data, wanted.engine, form)
