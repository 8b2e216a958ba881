"""Finds the model that some settings name, if it is on this disk. Nothing is downloaded."""

import contextlib
import os
from pathlib import Path

from logitsieve.settings.readers import gguf
from logitsieve.settings.readers.source import Source

_CONFIGS = ("generation_config.json", "config.json")


def find_model(source: Source, engine: str, folders: list[Path]) -> Path | None:
    """The file or folder that holds its settings. A relative path is tried in each of `folders`."""
    name = source.named_model()
    if not name or not all(layer.uses_model for layer in source.layers()):
        return None
    reads_configs = engine in ("transformers", "vllm", "sglang")
    if not reads_configs and engine not in ("llama.cpp", "ollama"):
        return None
    for folder in folders:
        # Any text can stand as a name, even one that no path could have.
        with contextlib.suppress(OSError, ValueError):
            path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on ~nobody)
            if _has_config(path) if reads_configs else _is_gguf(path):
                return path
    return _in_hub_cache(name) if reads_configs else None


def _has_config(path: Path) -> bool:
    return any((path / name).is_file() for name in _CONFIGS)


def _is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(gguf.MAGIC)) == gguf.MAGIC


def _in_hub_cache(name: str) -> Path | None:
    with contextlib.suppress(ImportError, OSError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        for file in _CONFIGS:
            # None means never fetched. Another object means that the model has no such file.
            found = try_to_load_from_cache(name, file)
            if found is None or isinstance(found, str):
                return Path(found).parent if found else None
    return None
