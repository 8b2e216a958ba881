"""Reading what `--avoid`, `--avoid-file`, `--schema` and `--draft` name."""

import json
from pathlib import Path
from typing import Any

from logitsieve.cli.options import decoded
from logitsieve.cli.output import say
from logitsieve.generation.loading import is_gguf, open_model
from logitsieve.generation.model import LoadedModel, LoadOptions
from logitsieve.generation.phrase_lists import read_phrase_list
from logitsieve.generation.phrases import avoided_phrases
from logitsieve.generation.request import Draft, checked_draft

MAX_FILE_BYTES = 2**23


def _read(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MB")
    return decoded(data, str(path))


def _json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None


def read_phrases(phrases: list[str] | None, paths: list[Path] | None) -> list[str]:
    found = list(phrases or ())
    for path in paths or ():
        if not (in_file := read_phrase_list(_read(path), str(path))):
            raise ValueError(f"{path} has no phrases")
        say(f"{path}: {len(in_file):,} {'phrase' if len(in_file) == 1 else 'phrases'} to avoid")
        found += in_file
    avoided_phrases(found)  # A mistake is told before the model loads.
    return found


def read_schema(given: str | None) -> dict[str, Any] | None:
    if given is None:
        return None
    is_text = given.lstrip().startswith("{")
    schema = _json(given, "--schema") if is_text else _json(_read(Path(given)), given)
    if not isinstance(schema, dict):
        raise ValueError(f"{given} must hold a JSON schema, which is an object")
    return schema


def load_draft(name: str | None, model: LoadedModel, options: LoadOptions) -> Draft:
    if name is None or name == "lookup":
        return checked_draft(model, name)
    # It may be of the other kind, to which the model's dtype or layers do not apply.
    shared = LoadOptions(options.device, threads=options.threads)
    is_alike = is_gguf(name) == is_gguf(model.name)
    return checked_draft(
        model, open_model(name, shared._replace(dtype=options.dtype) if is_alike else shared)
    )
