"""Splits pasted commands into words, as sh, cmd or PowerShell would. Nothing is run or expanded.

`shlex` knows only sh, and takes quadratic time over a long word.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple


class Dialect(NamedTuple):
    escape: str
    """Outside quotes, and before a line end to continue the line."""
    escape_in_quotes: str
    single_quotes: bool


SH, CMD, POWERSHELL = Dialect("\\", "\\", True), Dialect("^", "\\", False), Dialect("`", "`", True)

_PROMPT = r"(?:PS[ ][^>\n]{0,260}>|[A-Za-z]:\\[^>\n]{0,260}>|(?:\S{1,80}@\S{1,260}[ ]?)?[$%❯]|>>?)"


def _dialect(text: str) -> Dialect:
    for dialect in (SH, CMD, POWERSHELL):
        if re.search(rf"[ \t]{re.escape(dialect.escape)}[ \t]*+$", text, re.MULTILINE):
            return dialect
    if re.match(r"\s*(?:PS |& |\.\\)", text):
        return POWERSHELL
    return CMD if re.match(r"(?i)[^\n]{0,400}?(?:\.exe\b|\b[a-z]:\\)", text) else SH


def _pieces(dialect: Dialect) -> re.Pattern[str]:
    escape, inner = re.escape(dialect.escape), re.escape(dialect.escape_in_quotes)
    single = r"""\$?'(?P<single>[^']*+)' | ‘(?P<curly>[^’]*+)’ |""" if dialect.single_quotes else ""
    unclosed = "\"'“‘" if dialect.single_quotes else '"“'
    return re.compile(
        rf"""(?P<joined> {escape}[ \t]*+(?:\n\s*+(?:(?:>>?|More\?)[ \t])?|\Z) )
        | (?P<end> \n\s*+(?:{_PROMPT}[ \t]|```.*)? | &&|\|\|?|;(?!\S)|(?<!\S)&(?!\S) )
        | (?P<space> [^\S\n]++ | (?<!\S)\#.* )
        | {single} "(?P<double>(?:[^"{inner}]|{inner}(?s:.))*+)" | “(?P<smart>[^”]*+)”
        | (?P<unclosed> [{unclosed}] )
        | {escape}(?P<escaped>.) | (?P<plain> \$\([^()\n]*+\) | [\w./:=,+-]++ | . )
        """,
        re.VERBOSE,
    )


def commands(text: str) -> Iterator[list[str]]:
    """The words of each command in the text."""
    dialect, words, parts = _dialect(text), list[str](), list[str]()
    unescape = re.compile(rf'{re.escape(dialect.escape_in_quotes)}(["$`\\\n])')
    prompt = re.match(rf"\s*{_PROMPT}", text)
    for piece in _pieces(dialect).finditer(text + "\n", prompt.end() if prompt else 0):
        kind = piece.lastgroup or ""
        if kind == "unclosed":
            rest = text[piece.start() : piece.start() + 40]
            raise ValueError(f"the command has a quote that is never closed: {rest!r}")
        if kind not in ("joined", "end", "space"):
            parts.append(unescape.sub(r"\1", piece[kind]) if kind == "double" else piece[kind])
            continue
        if parts:
            words.append("".join(parts))
            parts = []
        if kind == "end" and words:
            yield words
            words = []
    if words:
        yield words
