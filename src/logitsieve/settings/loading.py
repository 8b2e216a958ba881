"""The public ways to read settings."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from logitsieve.settings.engines import profile_of
from logitsieve.settings.findings import Topic
from logitsieve.settings.readers import command_line, gguf, modelfile, request
from logitsieve.settings.readers.source import Source
from logitsieve.settings.settings import Settings, build
from logitsieve.support.limits import MAX_SETTINGS_BYTES, is_over

_READERS = (request, modelfile, command_line)
_TOO_LARGE = f"a settings text is limited to 16 MB ({MAX_SETTINGS_BYTES:,} bytes)"


def parse_settings(
    source: str | Mapping[str, Any],
    engine: str | None = None,
    *,
    base: Settings | None = None,
    tokenizer: Any = None,
) -> Settings:
    """Read an engine's sampling settings from text or a mapping. No file is opened.

    Args:
        source: A llama.cpp command line, a Modelfile or JSON text, of up to 16 MB, or a mapping.
        engine: Whose settings these are: "llama.cpp", "llama.cpp-2024", "llama-cpp-python",
            "transformers", "vllm", "sglang", "ollama" or "mlx-lm". By default the engine is
            recognised from the content.
        base: Settings that these override, such as a model's own. If they are another engine's,
            only those that this engine would pick up from a model are used.
        tokenizer: A tokenizer, as in `resolve_text`, for settings that name text or need the end
            token's id. Without one they are left out of the chain, with a warning.

    Returns:
        The settings, with the engine's defaults filled in and the chain that the engine runs.

    Examples:
        >>> parse_settings("llama-cli --temp 0.6 --top-k 0").chain
        TopP(0.95) | MinP(0.05) | Temperature(0.6)
    """
    return _finish(read_source(source, engine), engine, base, tokenizer)


def load_settings(
    path: str | os.PathLike[str],
    engine: str | None = None,
    *,
    base: Settings | None = None,
    tokenizer: Any = None,
) -> Settings:
    """Read an engine's sampling settings from a file or a model's folder.

    Args:
        path: A file with any text that `parse_settings` reads, or a GGUF file, whose weights are
            not read. A folder is searched for `generation_config.json`, then `Modelfile`, then a
            single GGUF model.
        engine: Whose settings these are, as in `parse_settings`. By default it is recognised.
        base: Settings that these override, such as a model's own.
        tokenizer: A tokenizer, for settings that name text or need the end token's id.

    Returns:
        The settings, with the engine's defaults filled in and the chain that the engine runs.
    """
    return _finish(read_path(Path(path), engine), engine, base, tokenizer)


def _finish(source: Source, engine: str | None, base: Settings | None, tokenizer: Any) -> Settings:
    if base is not None and not isinstance(base, Settings):
        raise TypeError(f"base must be Settings, such as load_settings returns, not {base!r:.80}")
    settings = build(source, engine, base, tokenizer)
    for finding in settings.findings:
        if finding.topic == Topic.LEFT_OUT:
            warnings.warn(str(finding), stacklevel=3)
    return settings


def read_source(source: str | Mapping[str, Any], engine: str | None) -> Source:
    engine = None if engine is None else profile_of(engine).name
    if isinstance(source, Mapping):
        return request.read_mapping(source, engine)
    if not isinstance(source, str):
        raise TypeError(
            f"settings must be text or a mapping, not {type(source).__name__}; "
            "load_settings reads files"
        )
    if is_over(source, MAX_SETTINGS_BYTES):
        raise ValueError(_TOO_LARGE)
    text = _tidied(source)
    if not text.strip():
        raise ValueError("the settings are empty")
    # Each format can quote the others, so the one that starts first is the one that it is.
    starts = [(reader.start(text), reader) for reader in _READERS]
    found = [(start, reader) for start, reader in starts if start is not None]
    if not found:
        raise ValueError(
            "these settings are in no known format: expected a llama.cpp command line, "
            f"a JSON object or a Modelfile, not {text.strip()[:60]!r}"
        )
    start, reader = min(found, key=lambda pair: pair[0])
    result: Source = reader.read(text, start, engine)
    return result


def looks_like_settings(text: str) -> bool:
    return any(reader.start(_tidied(text)) is not None for reader in _READERS)


def _tidied(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_stream(file: BinaryIO, engine: str | None) -> Source:
    data = file.read(len(gguf.MAGIC))
    if data == gguf.MAGIC:
        return gguf.read(file)
    data += file.read(MAX_SETTINGS_BYTES)
    if len(data) > MAX_SETTINGS_BYTES:
        raise ValueError(_TOO_LARGE)
    try:
        return read_source(data.decode("utf-8-sig"), engine)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not UTF-8 text (see byte {error.start}): save it as UTF-8"
        ) from None


def read_path(path: Path, engine: str | None) -> Source:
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
            return Source("generation config", "transformers", "the model states no settings")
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
            source = read_stream(file, "transformers" if is_config else engine)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    if is_config:
        source.format, source.engine = "generation config", "transformers"
        source.reason = "it is a generation config"
    return source
