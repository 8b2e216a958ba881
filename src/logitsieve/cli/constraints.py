"""Reading what `--avoid`, `--avoid-file`, `--schema` and `--draft` name."""

import json
from pathlib import Path
from typing import Any

from logitsieve.cli.output import say
from logitsieve.generation.loading import load_runner
from logitsieve.generation.model import Runner
from logitsieve.generation.phrases import avoided_phrases
from logitsieve.generation.task import Draft, checked_draft

MAX_FILE_BYTES = 2**23


def _read(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MB")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (see byte {error.start}): save it as UTF-8"
        ) from None


def _json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None


def read_phrases(phrases: list[str] | None, paths: list[Path] | None) -> list[str]:
    found = list(phrases or ())
    for path in paths or ():
        if not (in_file := _phrases_in(_read(path), path)):
            raise ValueError(f"{path} has no phrases")
        say(f"{path}: {len(in_file):,} {'phrase' if len(in_file) == 1 else 'phrases'} to avoid")
        found += in_file
    avoided_phrases(found)  # A mistake is told before the model loads.
    return found


def _phrases_in(text: str, path: Path) -> list[str]:
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8")
    start = "".join(text[:200].split())
    if path.suffix.lower() == ".json" or start.startswith(('["', '[["', '{"')):
        listed = _json(text, str(path))
        if not isinstance(listed, list) or not all(isinstance(item, str) for item in listed):
            raise ValueError(f"{path} is JSON, so it must be a plain list of strings")
        return listed
    lines = filter(None, map(str.strip, text.splitlines()))
    # Spreadsheets and SillyTavern put phrases in quotes.
    return [line[1:-1] if len(line) > 2 and line[0] == line[-1] == '"' else line for line in lines]


def read_schema(given: str | None) -> dict[str, Any] | None:
    if given is None:
        return None
    is_text = given.lstrip().startswith("{")
    schema = _json(given, "--schema") if is_text else _json(_read(Path(given)), given)
    if not isinstance(schema, dict):
        raise ValueError(f"{given} must hold a JSON schema, which is an object")
    return schema


def load_draft(name: str | None, model: Runner, device: str | None) -> Draft:
    return checked_draft(model, name if name in (None, "lookup") else load_runner(name, device))
