"""An explanation's plain data, laid out as text or HTML."""

import html
from collections.abc import Callable
from typing import Any, NamedTuple

from logitsieve.support.late_import import import_whole
from logitsieve.support.terminal import visible

Data = dict[str, Any]
_WIDEST = 44


class Table(NamedTuple):
    rows: list[list[str]]
    """The first is the header."""
    numeric: set[int]


def quoted(text: str) -> str:
    """Token text in quotes, so that its spaces show, with all else that would not show escaped."""
    return '"' + visible(text.replace("\\", "\\\\")) + '"'


def percent(share: float) -> str:
    return f"{share:.2%}" if share >= 1e-4 else f"{100 * share:.1e}%" if share else "0%"


def _short(text: str) -> str:
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..."


def _effect(stage: Data) -> str:
    floor, ceiling = stage["floor"], stage["ceiling"]
    parts = [stage["note"]] if stage["note"] else []
    if floor is not None and ceiling is not None:
        parts.append(f"kept {percent(floor)} to {percent(ceiling)}")
    elif floor is not None:
        parts.append(f"kept down to {percent(floor)}")
    elif ceiling is not None:
        parts.append(f"kept up to {percent(ceiling)}")
    if stage["stage"].startswith("Between("):
        return str(stage["note"])
    return ", ".join(parts if stage["changed"] else [*parts, "changed nothing"])


def _stage_table(data: Data) -> Table:
    model = data["model"]
    rows = [
        ["stage", "tokens left", "mass removed", "entropy", "effect"],
        ["(model)", f"{model['kept']:,}", "", f"{model['entropy']:.3f}", ""],
    ]
    for stage in data["stages"]:
        numbers = [f"{stage['kept']:,}", percent(stage["mass_removed"]), f"{stage['entropy']:.3f}"]
        rows.append([_short(visible(stage["stage"])), *numbers, _effect(stage)])
    return Table(rows, {1, 2, 3})


def fate(token: Data, drawn: int) -> str:
    if token["id"] == drawn:
        return "drawn"
    if token["removed_by"] is None:
        return "kept"
    if token["removed_at"] is None:
        return "masked in the logits"
    return f"removed by {_short(visible(token['removed_by']))}"


def _token_table(data: Data) -> Table:
    rows = [["rank", "id", "before", "after", "token", "fate"]]
    for token in data["tokens"]:
        text = "" if token["text"] is None else quoted(token["text"])
        shares = [percent(token["before"]), percent(token["after"])]
        rows.append(
            [f"{token['rank']:,}", str(token["id"]), *shares, text, fate(token, data["token"])]
        )
    if all(token["text"] is None for token in data["tokens"]):
        rows = [row[:4] + row[5:] for row in rows]
    return Table(rows, {0, 1, 2, 3})


def _summary(data: Data) -> list[str]:
    name = f"token {data['token']}" if data["text"] is None else quoted(data["text"])
    lane = f", lane {data['lane']}" if data["lane"] else ""
    drawn = f"Drew {name} with seed {data['seed']} at step {data['step']}{lane}."
    if any(stage["note"].startswith("forced") for stage in data["stages"]):
        drawn = f"Between forced {name} at step {data['step']}, to close its span."
    return [drawn, *(f"Warning: {warning}" for warning in data["warnings"])]


def _text_table(table: Table) -> str:
    # It is imported here, to keep it out of `import logitsieve`.
    cell_len: Callable[[str], int] = import_whole("rich.cells").cell_len

    widths = [max(map(cell_len, column)) for column in zip(*table.rows, strict=True)]

    def pad(index: int, cell: str) -> str:
        space = " " * (widths[index] - cell_len(cell))
        return space + cell if index in table.numeric else cell + space

    header, *body = table.rows
    rows = [header, ["-" * width for width in widths], *body]
    return "\n".join("  ".join(pad(*item) for item in enumerate(row)).rstrip() for row in rows)


def as_text(data: Data) -> str:
    tables = map(_text_table, (_stage_table(data), _token_table(data)))
    return "\n\n".join([*tables, *_summary(data)])


def _html_table(table: Table) -> str:
    def cell(tag: str, index: int, text: str) -> str:
        side = "right" if index in table.numeric else "left"
        return f'<{tag} style="text-align:{side};white-space:pre">{html.escape(text)}</{tag}>'

    rows = (
        "".join(cell("td" if number else "th", *item) for item in enumerate(row))
        for number, row in enumerate(table.rows)
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def as_html(data: Data) -> str:
    tables = "".join(map(_html_table, (_stage_table(data), _token_table(data))))
    # Notebooks typeset whatever stands between dollar signs, unless told not to.
    classes = "tex2jax_ignore mathjax_ignore"
    lines = "".join(f"<p>{html.escape(line)}</p>" for line in _summary(data))
    return f'<div class="{classes}">{tables}{lines}</div>'
