"""Documents that start servers: Compose, Kubernetes, llama-swap, and others of their shape."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from logitsieve.settings.readers import fields, leftovers
from logitsieve.settings.readers.commands.script import Script
from logitsieve.settings.readers.commands.shell import Word
from logitsieve.settings.readers.commands.variables import Scope
from logitsieve.settings.readers.source import NotThisFormatError, ReadOptions, Source
from logitsieve.support.limits import MAX_NESTING, MAX_SCRIPT_BYTES

_COMMANDS = ("entrypoint", "command", "cmd", "args")
_STARTS = {"image", *_COMMANDS, "environment", "env"}
_HOLDERS = {"services", "containers", "spec", "models", "items"}
_HARMLESS = set(
    """name container_name description volumes volumeMounts ports aliases proxy macros metadata
    checkEndpoint""".split()
)
_FILES = ("env_file", "envFrom")


def is_document(data: Any) -> bool:
    if isinstance(data, Mapping):
        is_request = any(name in data for name in (*fields.OPENAI, *leftovers.known_names()))
        return not is_request and any(_services(data, ""))
    return isinstance(data, list) and any(_services(data, ""))


def read_document(data: Any, wanted: ReadOptions) -> Source:
    services = list(_services(data, ""))
    macros = data.get("macros") if isinstance(data, Mapping) else None
    scripts = [(name, service, *_run(service, macros)) for name, service in services]
    engines = [one for one in scripts if one[2].starts_an_engine(one[3])]
    if not engines:
        names = ", ".join(name for name, _ in services[:20] if name) or "the command"
        raise NotThisFormatError(f"no engine that logitsieve knows is started by {names}")
    _, chosen, script, scope = engines[wanted.choose([one[0] for one in engines], "model")]
    source = script.result(scope, wanted)
    others = {key: value for key, value in chosen.items() if key not in _STARTS | _HARMLESS}
    done = [id(one[1]) for one in engines] + [id(macros)]
    if isinstance(data, Mapping):  # Compose itself passes over these, which hold shared parts.
        done += [id(value) for key, value in data.items() if str(key).startswith("x-")]
    for key in ("extends", "<<", "include"):
        if key in chosen or (isinstance(data, Mapping) and key in data):
            source.unread(key, "it brings in settings from elsewhere")
    for key_path in (*leftovers.suspects_in(others), *leftovers.suspects_in(data, skipped=done)):
        source.unread(key_path, "it is outside the engine's command and environment")
    return source


def _services(data: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Each mapping that says how to start something, with its name."""
    if depth > MAX_NESTING:
        raise ValueError(f"the document is nested more than {MAX_NESTING} deep")
    if isinstance(data, Mapping) and _STARTS & data.keys() and not _HOLDERS & data.keys():
        yield str(data["name"] if "image" in data and "name" in data else name), data
    elif isinstance(data, Mapping):
        for key, value in data.items():
            if not str(key).startswith("x-") and key != "macros":
                yield from _services(value, str(key), depth + 1)
    elif isinstance(data, list):
        for item in data:
            yield from _services(item, name, depth + 1)


def _run(service: Mapping[Any, Any], macros: Any) -> tuple[Script, Scope]:
    script, scope = Script(), Scope()
    for name, value in _environment(service.get("environment", service.get("env"))):
        script.assign(scope, name, value)
    for key in filter(service.get, _FILES):
        scope.doubts.append(f"{key}: {service[key]}")
    parts = {key: service[key] for key in _COMMANDS if service.get(key) is not None}
    if isinstance(parts.get("cmd"), str):  # llama-swap's, which spans lines with no backslashes.
        known = [table for table in (macros, service.get("macros")) if isinstance(table, Mapping)]
        text = _with_macros(parts["cmd"], {k: v for table in known for k, v in table.items()})
        text = re.sub(r"""(?m)^[ \t]*+#.*|[ \t]#[^"'\n]*+$|\\?\n""", " ", text)
        script.run(text.replace(" #", " \\#"), scope)
        return script, scope
    words = {key: _words(part, script, scope) for key, part in parts.items()}
    image = Word.from_template(_text(service.get("image", "")))
    entrypoint = words.pop("entrypoint", None) or words.pop("command" * ("args" in words), [])
    script.run_container(
        image, entrypoint, [word for part in words.values() for word in part], scope
    )
    return script, scope


def _text(value: Any) -> str:
    if isinstance(value, Mapping | list):  # A template's {{ name }} reads as a nested mapping.
        return "{{ " + str(value)[:60].strip("{}") + " }}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _environment(given: Any) -> Iterator[tuple[str, Word]]:
    pairs: list[tuple[Any, Any]] = list(given.items()) if isinstance(given, Mapping) else []
    for item in given if isinstance(given, list) else ():
        if isinstance(item, Mapping):
            pairs.append((item.get("name"), item.get("value")))
        else:
            name, has_value, value = str(item).partition("=")
            pairs.append((name, value if has_value else None))
    for name, value in pairs:  # One with no value is taken from the host or from another document.
        yield str(name), Word.from_template(f"${name}" if value is None else _text(value))


def _words(part: Any, script: Script, scope: Scope) -> list[Word]:
    def in_container(found: re.Match[str]) -> str:
        # Kubernetes fills in $(NAME). In Compose, $$ is the container's and $ is the host's.
        if found["k8s"]:
            return str(scope.variables.get(found["k8s"], found[0]))
        if found["host"] in scope.variables:
            return f"${{{found['host']}?}}"
        return "$" if found[0] == "$$" else found[0]

    def filled(text: str) -> str:
        text = re.sub(r"\$\$|\$\((?P<k8s>\w+)\)|\$(\{)?(?P<host>\w+)(?(2)\})", in_container, text)
        script.spend(len(text))
        return text

    if isinstance(part, list):
        return [Word.from_template(filled(_text(item))) for item in part]
    return script.split(re.sub(r"\\\n", " ", filled(_text(part))))


def _with_macros(text: str, macros: Mapping[Any, Any]) -> str:
    size = 0

    def body(found: re.Match[str]) -> str:
        nonlocal size
        value = _text(macros[found[1]]) if found[1] in macros else found[0]
        if (size := size + len(value)) > MAX_SCRIPT_BYTES:
            raise ValueError("the macros expand to more than the limit of 1 MB")
        return value

    for _ in range(MAX_NESTING):
        text, before = re.sub(r"\$\{([\w-]+)\}", body, text), text
        if text == before:
            break
    return text
