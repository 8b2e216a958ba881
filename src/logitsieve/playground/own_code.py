"""Finding the chain in a `logitsieve` command or program, such as those that the page copies."""

import ast
import contextlib
import itertools
import re
import shlex
from typing import NamedTuple

from logitsieve.support.python_source import parse_module
from logitsieve.syntax import starts_with_stage

_COMMAND = re.compile(r"(?<![^\s/\\])logitsieve(?:\.exe)?\s+(?:generate|chat|explain|serve)\b")
_ASSIGNMENT = re.compile(r"^\w+ *= *", re.MULTILINE)


class OwnCode(NamedTuple):
    kind: str
    chain: str
    negative: str | None


def read_own_code(text: str) -> OwnCode | None:
    return _read_program(text) or _read_command(text)


def _read_command(text: str) -> OwnCode | None:
    found = _COMMAND.search(text)
    if not found or re.search("[\"']", text[: found.start()]):  # Another command's prompt.
        return None
    try:
        words = shlex.split(re.sub(r"(?<=\s)[\\^`]\r?\n", "", text[found.end() :]))
    except ValueError:
        raise ValueError("this command has a quote that is not closed") from None
    words = list(itertools.takewhile("--".__ne__, words))
    options = dict(itertools.pairwise(words)) | dict(
        word.partition("=")[::2] for word in words if "=" in word
    )
    if "--chain" not in options:
        raise ValueError("this command has no --chain. If it has --settings, paste those alone")
    return OwnCode("command", options["--chain"], options.get("--negative-prompt"))


def _read_program(text: str) -> OwnCode | None:
    if not any(starts_with_stage(text[found.end() :]) for found in _ASSIGNMENT.finditer(text)):
        return None
    try:
        tree = parse_module(text)
    except (SyntaxError, RecursionError, MemoryError):
        return None
    values = (node.value for node in tree.body if isinstance(node, ast.Assign))
    codes = (ast.get_source_segment(text, value) or "" for value in values)
    match list(filter(starts_with_stage, codes)):
        case []:
            return None
        case [chain]:
            return OwnCode("program", chain, _negative_prompt(tree))
    raise ValueError("this program has several chains: paste one of them")


def _negative_prompt(tree: ast.AST) -> str | None:
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and node.arg == "negative_prompt":
            with contextlib.suppress(ValueError, TypeError):
                match ast.literal_eval(node.value):
                    case str(text) | [{"role": "user", "content": str(text)}]:
                        return text
    return None
