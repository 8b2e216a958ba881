"""Parsing a user's Python text, on any thread and with no warning about its escapes."""

import ast
import gc
import warnings
from typing import cast

from logitsieve.support.forking import fork_safe_lock

_FILE_NAME = "<logitsieve>"
_parsing = fork_safe_lock()


def parse_module(source: str) -> ast.Module:
    return cast(ast.Module, _parse(source, "exec"))


def parse_expression(source: str) -> ast.expr:
    return cast(ast.Expression, _parse(source, "eval")).body


def _parse(source: str, mode: str) -> ast.AST:
    with _parsing:
        # Not `catch_warnings`: two threads that overlap in it leave every warning silenced.
        warnings.filterwarnings("ignore", module=_FILE_NAME)
        # Before Python 3.11.8, a collection lets other threads run in the middle of a parse. If one
        # of them parses too, this one raises SystemError (python/cpython#106905).
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(source, _FILE_NAME, mode)
        finally:
            if was_collecting:
                gc.enable()
