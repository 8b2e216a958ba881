"""The public ways to read settings."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from logitsieve.settings.engines import profile_of
from logitsieve.settings.findings import Topic
from logitsieve.settings.profile import family_of
from logitsieve.settings.readers import documents, formats, gguf, python
from logitsieve.settings.readers.recognition import UndecidedError
from logitsieve.settings.readers.source import Format, ReadOptions, Source
from logitsieve.settings.settings import Settings, build, provenance
from logitsieve.support.limits import MAX_SETTINGS_BYTES, is_over
from logitsieve.syntax import looks_like_chain, starts_with_stage

Reader = Callable[[str | None], Source]
"""Reads one source as the settings of an engine, or of whichever it seems to be for."""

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
        base: Settings that these override, such as a model's own or a server's. If the source does
            not show its engine, it is taken for the engine that these run on. If they are another
            engine's, only those that this engine would pick up from a model are used.
        tokenizer: A tokenizer, as in `resolve_text`, for settings that name text or need the end
            token's id. Without one, banned words and DRY's breakers stay in the chain as text.
        pick: The name of the model or service that is meant, if the source has several.

    Returns:
        The settings, with the engine's defaults filled in and the chain that the engine runs. If a
        part of the source was not understood, or cannot be put in a chain, a finding names it, and
        reading `.chain` raises.

    Examples:
        >>> parse_settings("llama-cli --temp 0.6 --top-k 0").chain
        TopP(0.95) | MinP(0.05) | Temperature(0.6)
    """
    return _finish(functools.partial(read_source, source, pick=pick), engine, base, tokenizer)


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
    return _finish(path_reader(Path(path), pick), engine, base, tokenizer)


def _finish(read: Reader, engine: str | None, base: Settings | None, tokenizer: Any) -> Settings:
    if base is not None and not isinstance(base, Settings):
        raise TypeError(f"base must be Settings, such as load_settings returns, not {base!r:.80}")
    return build(*read_over(base, read, engine), base, tokenizer)


def read_over(base: Settings | None, read: Reader, engine: str | None) -> tuple[Source, str | None]:
    """The source and its engine's name. A request goes to the engine that runs its base."""
    known = base and provenance(base)
    runs_base = known and (known.is_server or known.format in (Format.MODELFILE, Format.GGUF))
    if engine is not None or not (base and known and runs_base):
        return read(engine), engine
    with contextlib.suppress(UndecidedError):
        source = read(None)
        own, theirs = (family_of(e).removesuffix("-2024") for e in (source.engine, base.engine))
        is_for_it = known.is_server and own == theirs and source.format == Format.REQUEST
        if not source.is_guess and not is_for_it:
            if known.is_server and known.has_base and own != theirs:
                raise ValueError(
                    f"these are {source.engine}'s settings, and those beneath them are from a "
                    f"{base.engine} server: name the engine"
                )
            return source, None
    source = read(base.engine)
    message = f"taken for {base.engine} settings, because those beneath them are {base.engine}'s"
    source.note(Topic.ASSUMED, "", message)
    return source, base.engine


def read_source(
    source: str | Mapping[str, Any], engine: str | None, pick: str | None = None
) -> Source:
    if not isinstance(pick, str | None):
        raise TypeError(f"pick must be a name, not {pick!r:.80}")
    wanted = ReadOptions(None if engine is None else profile_of(engine).family, pick)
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
    return starts_with_stage(text) or (looks_like_chain(text) and not python.is_call(text))


def stream_reader(file: BinaryIO, pick: str | None = None) -> Reader:
    """The stream is read at once, since a pipe can be read only once."""
    data = file.read(len(gguf.MAGIC))
    if data == gguf.MAGIC:
        source = _unpicked(gguf.read(file), pick)
        source.is_models_own = True
        return lambda engine: source
    data += file.read(MAX_SETTINGS_BYTES)
    if len(data) > MAX_SETTINGS_BYTES:
        raise ValueError(_TOO_LARGE)
    try:
        return functools.partial(read_source, data.decode("utf-8-sig"), pick=pick)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not UTF-8 text (see byte {error.start}): save it as UTF-8"
        ) from None


def path_reader(path: Path, pick: str | None = None) -> Reader:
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
            source = _unpicked(_in_model_config(path / "config.json"), pick)
            return lambda engine: source
        if len(found) != 1:
            problem = (
                "several GGUF files: name one"
                if found
                else "no generation_config.json, Modelfile or GGUF file"
            )
            raise ValueError(f"the folder {path} holds {problem}")
        path = found[0]
    with path.open("rb") as file, _naming(path):
        read = stream_reader(file, pick)

    def read_file(engine: str | None) -> Source:
        is_config = path.name.lower() == "generation_config.json"
        with _naming(path):
            source = read("transformers" if is_config else engine)
        if is_config:
            source.format, source.engine = Format.GENERATION_CONFIG, "transformers"
            source.reason, source.is_models_own = "it is a generation config", True
        return source

    return read_file


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        kind = UndecidedError if isinstance(error, UndecidedError) else ValueError
        raise kind(f"{path}: {error}") from None


def _in_model_config(path: Path) -> Source:
    """Where a model has no generation config, transformers looks for settings in this file."""
    with path.open("rb") as file, _naming(path):
        try:
            config = json.loads(file.read(MAX_SETTINGS_BYTES))
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None
        if not isinstance(config, dict):
            raise ValueError("the JSON must be an object")
    knows = profile_of("transformers").knows
    entries = {name: value for name, value in config.items() if knows(name)}
    reason = "they are in a model's config.json" if entries else "the model states no settings"
    return Source(Format.GENERATION_CONFIG, "transformers", reason, entries, is_models_own=True)
