"""Splits pasted commands into words, as sh, cmd or PowerShell would.

`shlex` knows only sh, takes quadratic time over a long word, and forgets what was quoted.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from logitsieve.support.limits import MAX_WORDS

FLAG = re.compile(r"(?:--?|[–—])[A-Za-z]")  # Word processors turn "--" into a dash.

_PROMPT = r"""(?:\(\S{1,80}\)[ ])?(?: PS[ ][^>\n]{0,260}> | [A-Za-z]:\\[^>\n]{0,260}>
    | >{1,3} | !
    | (?:\[?\S{1,80}@\S{1,260}(?:[ ]\S{1,260})?[ ]?[$%\#❯] | [$%❯])(?=[ \t]|llama-|\./) )"""
_TEMPLATE = r"\{\{[^{}\n]{0,200}\}\}"
_DOLLAR = rf"""\$(?: \{{?{_TEMPLATE}\}}? | \{{(?:[^{{}}\n]|\{{[^{{}}\n]{{0,200}}\}}){{0,400}}\}}
    | \((?:[^()]|\([^()]{{0,400}}\)){{0,2000}}\) | (?:env:)?[A-Za-z_]\w*+ | [\d@*] )
    | {_TEMPLATE}"""
_EXPANSION = re.compile(_DOLLAR, re.VERBOSE | re.IGNORECASE)


class Word(str):
    """A word after expansion."""

    unknown = ""
    """The first variable or macro in it whose value is not in the text."""

    @classmethod
    def holding(cls, text: str, unknown: str) -> "Word":
        word = cls(text)
        word.unknown = unknown
        return word

    @classmethod
    def from_template(cls, text: str) -> "Word":
        """Text that some other program will fill in."""
        found = _EXPANSION.search(text)
        return cls.holding(text, found[0] if found else "")


class Part(NamedTuple):
    text: str
    expands: bool = False
    is_quoted: bool = False


@dataclass
class Command:
    words: list[list[Part]] = field(default_factory=list)
    after: str = ""
    """The operator that joins it to the command before, if any."""
    stdin: list[Part] | None = None
    lines: list[str] = field(default_factory=list)
    comment: str = ""
    """The first that stands among its continued lines. The shell ends the command there."""
    last_comment: str = ""
    """One that ends it just where it seems to go on."""
    indent: int = 0

    @property
    def text(self) -> str:
        return "".join(self.lines)


class Dialect(NamedTuple):
    escape: str
    """Outside quotes, and before a line end to continue the line."""
    escape_in_quotes: str
    single_quotes: bool
    expansions: str


SH = Dialect("\\", "\\", True, r"`[^`]{1,400}`")
CMD = Dialect("^", "\\", False, r"%[\w:~=,-]{1,80}% | %%?[~\w*]++ | !\w++!")
POWERSHELL = Dialect("`", "`", True, r"(?<!\S)@\w++")


def _dialect(text: str) -> Dialect:
    for dialect in (SH, CMD, POWERSHELL):
        if re.search(rf"[ \t]{re.escape(dialect.escape)}[ \t]*+$", text, re.MULTILINE):
            return dialect
    if re.match(r"\s*+(?:PS |& |\.\\)", text) or re.search(r"(?mi)^\$(?:env:)?\w++ *+=", text):
        return POWERSHELL
    is_cmd = re.match(r"(?i)[^\n]{0,400}?(?:\.exe\b|\b[a-z]:\\)", text)
    return CMD if is_cmd or re.search(r'(?mi)^(?:@echo off|set "?\w++=)', text) else SH


@functools.cache
def _pieces(dialect: Dialect) -> re.Pattern[str]:
    escape, inner = re.escape(dialect.escape), re.escape(dialect.escape_in_quotes)
    single = r"""\$?'(?P<single>[^']*+)' | ‘(?P<curly>[^’]*+)’ |""" if dialect.single_quotes else ""
    unclosed = "\"'“‘" if dialect.single_quotes else '"“'
    return re.compile(
        rf"""(?P<joined> {escape}[ \t]*+(?:\n\s*+(?:(?:>>?|More\?)[ \t])?|\Z) | `\#[^`\n]*+` )
        | (?P<redirect> (?<!\S)(?:[\d&]?>>?&?|<<<|<(?![\w ./-]{{1,80}}>|<)) )
        | (?P<line> \n ) | (?P<end> &&|\|\|?|;;?(?!\S)|(?<!\S)&(?!\S) )
        | (?P<space> [^\S\n]++ | (?<!\S)\#.* | (?i:(?<![^\n])(?:::|rem\ ).*) )
        | <<-?[ ]*+(?P<heredoc>['"]?\w++['"]?)
        | {single} "(?P<double>(?:[^"{inner}]|{inner}(?s:.))*+)" | “(?P<smart>[^”]*+)”
        | (?P<unclosed> [{unclosed}] ) | {escape}(?P<escaped>.)
        | (?P<expansion> (?i:{_DOLLAR}) | {dialect.expansions} | <[\w ./-]{{1,80}}> )
        | (?P<plain> [\w./:=,+-]++ | . )
        """,
        re.VERBOSE,
    )


def _quoted(text: str, dialect: Dialect) -> list[Part]:
    escaped = rf'{re.escape(dialect.escape_in_quotes)}(["$`\\\n])'
    parts, offset = [], 0
    for found in re.finditer(rf"(?x){escaped} | (?i:{_DOLLAR}) | {dialect.expansions}", text):
        kept = found[1].strip("\n") if found[1] else found[0]
        parts += [Part(text[offset : found.start()], False, True), Part(kept, not found[1], True)]
        offset = found.end()
    return [*parts, Part(text[offset:], False, True)]


class _Splitter:
    def __init__(self, text: str) -> None:
        self.text, self.dialect = text + "\n", _dialect(text)
        self.offset = self.begun = 0
        self.command, self.parts = Command(), list[Part]()
        self.redirect = ""
        self.heredoc: tuple[Command, str] | None = None
        self.in_array, self.subshells = False, 0

    def commands(self) -> Iterator[Command]:
        pieces = _pieces(self.dialect)
        self._skip_prompt()
        continues = False
        for count in itertools.count():
            if not (piece := pieces.match(self.text, self.offset)):
                break
            if count > 2 * MAX_WORDS:
                raise ValueError(f"a script is limited to {MAX_WORDS:,} words and signs")
            self.offset, kind = piece.end(), piece.lastgroup or ""
            if kind == "unclosed":
                rest = self.text[piece.start() : piece.start() + 40]
                raise ValueError(f"the command has a quote that is never closed: {rest!r}")
            if kind == "space" and piece[0].strip():
                self._comment(piece[0].strip(), continues)
            is_blank = kind == "space" and not piece[0].strip()
            is_joint = kind == "joined" and not piece[0].startswith("`#")
            continues = is_joint or piece["escaped"] in (" ", "\t") or (continues and is_blank)
            if piece[0] in "()" and (ends := self._bracket(piece[0])) is not None:
                yield from self._end(piece[0]) if ends else ()
            elif kind == "end" or (kind == "line" and not self.in_array):
                yield from self._end(piece[0].strip())
            elif kind in ("joined", "space", "line", "redirect", "heredoc"):
                self._end_word()
                self.redirect = piece[0] if kind == "redirect" else self.redirect
                self.heredoc = (self.command, piece[kind]) if kind == "heredoc" else self.heredoc
            elif kind in ("double", "smart"):
                self.parts += _quoted(piece[kind], self.dialect)
            else:
                self.parts.append(
                    Part(piece[kind], kind == "expansion", kind in ("single", "curly"))
                )
        yield from self._end("")

    def _comment(self, text: str, after_continuation: bool) -> None:
        has_begun = self.command.words or self.parts
        if has_begun and not self.in_array and (after_continuation or text[-1] in "\\^`"):
            self.command.last_comment = text

    def _skip_prompt(self) -> None:
        prompt = re.compile(rf"(?x)\s*+(?:{_PROMPT}|```.*)?").match(self.text, self.offset)
        self.offset = self.begun = prompt.end() if prompt else self.offset

    def _bracket(self, sign: str) -> bool | None:
        """Whether it ends a command, or None if it is only a character."""
        if sign == "(" and re.fullmatch(r"\w+\+?=", "".join(p.text for p in self.parts[:3])):
            self.parts.append(Part(sign))
            self.in_array = True
        elif sign == ")" and self.in_array:
            self.in_array = False
        elif sign == "(" and not self.parts and not self.command.words:
            self.subshells += 1
            return True
        elif sign == ")" and self.subshells:
            self.subshells -= 1
            return True
        else:
            return None
        self._end_word()
        return False

    def _end_word(self) -> None:
        if not self.parts:
            return
        if not self.redirect:
            self.command.words.append(self.parts)
        elif self.redirect == "<<<":
            self.command.stdin = self.parts
        self.parts, self.redirect = [], ""

    def _end(self, operator: str) -> Iterator[Command]:
        self._end_word()
        command, self.redirect = self.command, ""
        if not operator and self.heredoc:
            self._read_heredoc(*self.heredoc)
        command.lines = [self.text[self.begun : self.offset]]
        command.indent = len(self.text[max(self.begun - 200, 0) : self.begun].rpartition("\n")[2])
        self.begun = self.offset
        if not operator:
            self._skip_prompt()
        if command.words:
            yield command
            self.command = Command(after=operator)
        if operator in ("(", ")"):
            yield Command([[Part(operator)]])

    def _read_heredoc(self, command: Command, mark: str) -> None:
        name = mark.strip("'\"")
        closing = re.compile(rf"(?m)^[ \t]*+{name}[ \t]*+$|\Z").search(self.text, self.offset)
        assert closing
        body = self.text[self.offset : closing.start()]
        # Unlike a quoted word, it keeps the backslash before a quote.
        parts = _quoted(body.replace('\\"', '\\\\"'), self.dialect)
        command.stdin = parts if name == mark else [Part(body)]
        self.offset, self.heredoc = closing.end(), None


def _goes_on(before: Command, command: Command) -> bool:
    is_flag = FLAG.match("".join(part.text for part in command.words[0][:2]))
    return bool(is_flag or (before.last_comment and command.indent > before.indent))


def commands(text: str) -> list[Command]:
    """A line that begins with a flag has lost the continuation sign before it, and is rejoined."""
    found: list[Command] = []
    for command in _Splitter(text).commands():
        if found and not command.after and _goes_on(found[-1], command):
            found[-1].comment = found[-1].comment or found[-1].last_comment
            found[-1].last_comment = command.last_comment
            found[-1].words += command.words
            found[-1].lines += command.lines
            found[-1].stdin = command.stdin or found[-1].stdin
        else:
            found.append(command)
    return found
