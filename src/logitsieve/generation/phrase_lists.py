"""Reading a list of phrases as people write, paste and export it."""

import ast
import csv
import json
import re

from logitsieve.stages.parameters import brief
from logitsieve.support.python_source import parse_expression

_EDGES = re.compile(r"^[\ufeff\u200b]+|(?<![\ufeff\u200b])[\ufeff\u200b]+$")
_FENCE = re.compile(r"(```|~~~)\s*\w*")
_LITERAL = re.compile(r"""\s*(?:\w+\s*=\s*)?(?=[\[({][\s\[(]*["'\u201c\u2018]|\[\s*\]\s*$)""")
# A space must follow `*` and `-`, which also begin "*ing" and "-esque".
_MARKER = re.compile(
    r"(?:[-+*\u2013]\s+(?:\[[ xX]\]\s+)?|[\u2022\u25e6\u25aa\u00b7]\s*|\(?\d+[.)]\s+)(?=\S)"
)
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_QUOTED = re.compile(
    r"['`\u2018\u201c\u201d\u201e\u00ab](.+?)['`\u2019\u201c\u201d\u00bb](?= *(?:[,;\t]|$))"
)
_NUMBER = r"[-+]?\d[\d.,]*+(?:[eE][-+]?\d+)? ?%?"
# In prose a space and a word follow a comma, or it is in a number such as 1,000.
_SEPARATOR = re.compile(
    rf"""\t|[,;](?! )(?!(?<=\d,)\d{{3}}\b)|(?<=")[,;]|[,;](?= +(?:"|{_NUMBER}$))"""
)
_COUNTED = re.compile(rf"^{_NUMBER}\s|[\s:=]\(?{_NUMBER}\)?$")
_HEADINGS = {"phrase", "phrases", "word", "words", "term", "terms", "text", "ngram"}
_WAY_OUT = "put one phrase on each line, in double quotes if it is meant just as it is written"


def read_phrase_list(text: str, name: str) -> list[str]:
    """The phrases in a text. An error names `name`, and the line that could be misread."""
    lines = _without_fence([_EDGES.sub("", line).strip() for line in text.splitlines()], name)
    whole = "\n".join(lines)
    if name.lower().endswith(".json") or _LITERAL.match(whole):
        return _from_literal(text if text.lstrip().startswith("[") else whole, name)
    filled = [line for line in lines if line]
    # The last item of a list often lacks its comma.
    is_table = all(map(_SEPARATOR.search, filled[:-1] or filled))
    has_commas = all("," in line for line in filled)
    has_counts = len(filled) > 1 and all(map(_COUNTED.search, filled))
    phrases: list[str] = []
    for number, line in enumerate(lines, 1):
        try:
            if line:
                phrases += _phrase_in(line, not phrases, is_table, has_commas, has_counts)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{name}, line {number}: {brief(line)} {error}: {_WAY_OUT}") from None
    return phrases


def _without_fence(lines: list[str], name: str) -> list[str]:
    """Markdown's fence becomes blank lines, so that the others keep their numbers."""
    fences = [index for index, line in enumerate(lines) if _FENCE.fullmatch(line)]
    if len(fences) < 2:  # Alone, it is a phrase.
        return lines
    for index, line in enumerate(lines):
        if line and not fences[0] <= index <= fences[1]:
            raise ValueError(f"{name}, line {index + 1}: {brief(line)} is outside the code block")
    return ["" if index in fences else line for index, line in enumerate(lines)]


def _from_literal(text: str, name: str) -> list[str]:
    try:
        listed = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        start = _LITERAL.match(text)
        try:
            literal = text[start.end() if start else 0 :].lstrip()
            listed = ast.literal_eval(parse_expression(literal))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise ValueError(f"{name} is not valid JSON: {error}") from None
        # Python would join them into one phrase.
        if joined := re.search(r"""["'] *\n\s*["']|["'] +["']\w""", text):
            number = text.count("\n", 0, joined.start()) + 1
            raise ValueError(f"{name}, line {number}: a comma is missing") from None
    if not isinstance(listed, list | tuple) or not all(isinstance(item, str) for item in listed):
        raise ValueError(f"{name} is JSON, so it must be a plain list of strings")
    return list(listed)


def _phrase_in(
    line: str, is_first: bool, is_table: bool, has_commas: bool, has_counts: bool
) -> list[str]:
    """The line's phrase, or none for a table's heading or empty row."""
    if marker := _MARKER.match(line):
        line = _BOLD.sub(r"\1", line[marker.end() :])
    if quoted := _QUOTED.match(line):
        if re.search(r"['\u2019\u201d] +['\u2018\u201c]", quoted[1]):
            raise ValueError("holds several phrases")
        line = '"{}"{}'.format(quoted[1].replace('"', '""'), line[quoted.end() :].lstrip(" "))
    is_quoted = line.startswith('"')
    if re.fullmatch(r'"(?:[^"]|"")++"', line):
        return [line[1:-1].replace('""', '"')]
    if separator := _SEPARATOR.search(re.sub(r'^"(?:[^"]|"")*+"', '"', line)):
        if not (is_table or is_quoted or separator[0] == "\t"):
            raise ValueError(f"has a {separator[0]!r} that may end a column, unlike other lines")
        return _phrase_in_row(line, "\t" if "\t" in line else separator[0], is_first)
    if is_quoted and len(line) > 2 and line.endswith('"') and '" "' not in line:
        return [line[1:-1]]
    if '" "' in line or _LITERAL.match(line) or line.count(", ") > (0 if has_commas else 2):
        raise ValueError("may be one phrase or several")
    has_note = re.search(r" [#|] |^\|.*\|$", line) or (
        marker and re.search(r": | [-\u2013\u2014] ", line)
    )
    if has_note or (has_counts and not marker):
        raise ValueError("seems to have a note or a number beside the phrase")
    return [line]


def _phrase_in_row(line: str, separator: str, is_first: bool) -> list[str]:
    (row,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    cells = [cell.strip() for cell in row if cell.strip()]
    words = [cell for cell in cells if not re.fullmatch(_NUMBER, cell)] or cells
    if len(words) < 2:
        return words
    if is_first and words[0].lower() in _HEADINGS:
        return []
    raise ValueError("has several columns that could be the phrase")
