"""The public ways to read settings."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from logitsieve.settings.engines import profile_of
from logitsieve.settings.findings import Topic
from logitsieve.settings.readers import documents, formats, gguf, python
from logitsieve.settings.readers.source import Format, Source, Wanted
from logitsieve.settings.settings import Settings, build
from logitsieve.support.limits import MAX_SETTINGS_BYTES, is_over
from logitsieve.syntax import looks_like_chain

_TOO_LARGE = f"a settings text is limited to 16 MB ({MAX_SETTINGS_BYTES:,} bytes)"


def parse_settings(
    source: str | Mapping[str, Any],
    engine: str | None = None,
    *,
    base: Settings | None = None,
    tokenizer: Any = None,
    pick: str | None = None,
) -> Settings:
    """Read an engine's sampling settings from text or a mapping. No file is opened.

    Args:
        source: A mapping, or text of up to 16 MB: a command or script, JSON, YAML, Python, a
            Modelfile, what an engine prints, or a list of names and values. Nothing in it is run.
        engine: Whose settings these are: "llama.cpp", "llama.cpp-2024", "llama-cpp-python",
            "transformers", "vllm", "sglang", "ollama", "mlx-lm", "koboldcpp" or
            "text-generation-webui". A version may follow, as in "ollama@0.24.0". By default the
            engine is recognised from the content, and its newest version is meant.
        base: Settings that these override, such as a model's own. If they are another engine's,
            only those that this engine would pick up from a model are used.
        tokenizer: A tokenizer, as in `resolve_text`, for settings that name text or need the end
            token's id. Without one they are left out of the chain, with a warning.
        pick: The name of the model or service that is meant, if the source has several.

    Returns:
        The settings, with the engine's defaults filled in and the chain that the engine runs. If a
        part of the source could hold a setting and was not understood, a finding names it, and
        using the chain gives a warning.

    Examples:
        >>> parse_settings("llama-cli --temp 0.6 --top-k 0").chain
        TopP(0.95) | MinP(0.05) | Temperature(0.6)
    """
    return _finish(read_source(source, engine, pick), engine, base, tokenizer)


def load_settings(
    path: str | os.PathLike[str],
    engine: str | None = None,
    *,
    base: Settings | None = None,
    tokenizer: Any = None,
    pick: str | None = None,
) -> Settings:
    """Read an engine's sampling settings from a file or a model's folder.

    Args:
        path: A file with any text that `parse_settings` reads, or a GGUF file, whose weights are
            not read. A folder is searched for `generation_config.json`, then `Modelfile`, then a
            single GGUF model.
        engine: Whose settings these are, as in `parse_settings`. By default it is recognised.
        base: Settings that these override, such as a model's own.
        tokenizer: A tokenizer, for settings that name text or need the end token's id.
        pick: The name of the model or service that is meant, if the file has several.

    Returns:
        The settings, with the engine's defaults filled in and the chain that the engine runs.
    """
    return _finish(read_path(Path(path), engine, pick), engine, base, tokenizer)


def _finish(source: Source, engine: str | None, base: Settings | None, tokenizer: Any) -> Settings:
    if base is not None and not isinstance(base, Settings):
        raise TypeError(f"base must be Settings, such as load_settings returns, not {base!r:.80}")
    settings = build(source, engine, base, tokenizer)
    for finding in settings.findings:
        if finding.topic == Topic.LEFT_OUT:
            warnings.warn(str(finding), stacklevel=3)
    return settings


def read_source(
    source: str | Mapping[str, Any], engine: str | None, pick: str | None = None
) -> Source:
    if not isinstance(pick, str | None):
        raise TypeError(f"pick must be a name, not {pick!r:.80}")
    wanted = Wanted(None if engine is None else profile_of(engine).family, pick)
    if isinstance(source, Mapping):
        found = documents.read(source, wanted)
    elif not isinstance(source, str):
        raise TypeError(
            f"settings must be text or a mapping, not {type(source).__name__}; "
            "load_settings reads files"
        )
    elif is_over(source, MAX_SETTINGS_BYTES):
        raise ValueError(_TOO_LARGE)
    else:
        found = formats.read(source, wanted)
    return found if wanted.was_picked else _unpicked(found, pick)


def _unpicked(source: Source, pick: str | None) -> Source:
    if pick is not None:
        raise ValueError(f"these settings name no models, so {pick!r} cannot be picked")
    return source


def looks_like_settings(text: str) -> bool:
    return formats.is_recognised(text)


def is_chain(text: str) -> bool:
    return looks_like_chain(text) and not python.is_call(text)


def read_stream(file: BinaryIO, engine: str | None, pick: str | None = None) -> Source:
    data = file.read(len(gguf.MAGIC))
    if data == gguf.MAGIC:
        return _unpicked(gguf.read(file), pick)
    data += file.read(MAX_SETTINGS_BYTES)
    if len(data) > MAX_SETTINGS_BYTES:
        raise ValueError(_TOO_LARGE)
    try:
        return read_source(data.decode("utf-8-sig"), engine, pick)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not UTF-8 text (see byte {error.start}): save it as UTF-8"
        ) from None


def read_path(path: Path, engine: str | None, pick: str | None = None) -> Source:
    if path.is_dir():
        candidates = [path / "generation_config.json", path / "Modelfile"]
        # Later parts of a split model, and projectors, hold no sampling settings.
        weights = [
            file
            for file in sorted(path.glob("*.gguf"))
            if "mmproj" not in file.name and ("-of-" not in file.name or "-00001-of-" in file.name)
        ]
        found = [file for file in candidates if file.is_file()][:1] or weights
        if not found and (path / "config.json").is_file():
            return _unpicked(
                Source(Format.GENERATION_CONFIG, "transformers", "the model states no settings"),
                pick,
            )
        if len(found) != 1:
            problem = (
                "several GGUF files: name one"
                if found
                else "no generation_config.json, Modelfile or GGUF file"
            )
            raise ValueError(f"the folder {path} holds {problem}")
        path = found[0]
    with path.open("rb") as file:
        try:
            is_config = path.name.lower() == "generation_config.json"
            source = read_stream(file, "transformers" if is_config else engine, pick)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    if is_config:
        source.format, source.engine = Format.GENERATION_CONFIG, "transformers"
        source.reason = "it is a generation config"
    return source
