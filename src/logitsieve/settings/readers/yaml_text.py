"""YAML."""

import re
from collections import Counter
from typing import Any

from logitsieve.settings.readers import deployments, documents, pairs, sillytavern, vllm_config
from logitsieve.settings.readers.source import Format, NotThisFormatError, ReadOptions, Source
from logitsieve.support.limits import MAX_NESTING, MAX_SCRIPT_BYTES, refuse_a_long_script

_KEY = r"""(?:-[ ]+)?["']?[A-Za-z][\w./-]{0,80}["']?:"""
_NESTED = rf"[ \t]*+(?:\#.*)?\n(?:[ \t]*+(?:\#.*)?\n)*+[ \t]*+(?:-[ ]|{_KEY}(?!\S))"
_START = re.compile(rf"^[ ]*+{_KEY}(?:[ ]++[^\s\#]|{_NESTED})", re.MULTILINE)


def start(text: str) -> int | None:
    found = _START.search(text)
    return found.start() if found else None


def read(text: str, start: int, wanted: ReadOptions) -> Source:
    found = _load(text, start)
    data: Any = found[0] if len(found) == 1 else found
    if vllm_config.is_document(data, wanted.engine):
        return vllm_config.read_document(data)
    is_flat = isinstance(data, dict) and not deployments.is_document(data)
    if is_flat and not any(isinstance(value, dict) for value in data.values()):
        data = pairs.tidied(data)
        data = data if sillytavern.is_document(data) else pairs.translated(data, wanted.engine)
    return documents.read(data, wanted, Format.NAMES)


def _load(text: str, start: int) -> list[Any]:
    import yaml  # It takes a while, and most settings are not YAML.

    refuse_a_long_script(text[start:], "YAML", NotThisFormatError)
    # The blank lines keep line numbers true.
    body = "\n" * text.count("\n", 0, start) + re.sub(r"(?m)^```\s*\Z", "", text[start:])
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _check(yaml.parse(body, loader))
        return [document for document in yaml.load_all(body, loader) if document is not None]
    except yaml.YAMLError as error:
        problem = " ".join(re.sub(r'in "<[^>]*>",', "on", str(error)).split())
        is_nested = re.compile(rf"(?m)^[ ]*+{_KEY}{_NESTED}").match(text, start)
        is_vllms = re.search(r"(?m)^[ ]*+override[-_]generation[-_]config:", body)
        raise (ValueError if is_nested or is_vllms else NotThisFormatError)(
            f"the YAML is broken: {problem[:300]}"
        ) from None


def _check(events: Any) -> None:
    """Refuse what the loader would take badly: deep nesting, aliases that multiply, a key twice."""
    import yaml

    sizes: dict[str | None, int] = {}
    size = 0
    opened: list[tuple[Any, int, list[Any]]] = []  # Its event, the size before it, and its items.
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            first, before, items = opened.pop()
            sizes[first.anchor] = size - before
            keys = Counter(key for key in items[::2] if key not in (None, "<<"))
            if isinstance(first, yaml.MappingStartEvent) and keys.total() > len(keys):
                raise ValueError(f"the YAML gives {keys.most_common(1)[0][0][:80]} twice")
        elif isinstance(event, yaml.NodeEvent):
            if opened:
                opened[-1][2].append(getattr(event, "value", None))
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event, size, []))
            elif isinstance(event, yaml.ScalarEvent):
                sizes[event.anchor] = len(event.value)
            is_alias = isinstance(event, yaml.AliasEvent)
            size += 1 + (
                sizes.get(event.anchor, 0) if is_alias else len(getattr(event, "value", ""))
            )
        if len(opened) > MAX_NESTING:
            raise ValueError(f"the YAML is nested more than {MAX_NESTING} deep")
        if size > 2 * MAX_SCRIPT_BYTES:
            raise ValueError("the YAML's aliases make it larger than the limit of 2 MB")
