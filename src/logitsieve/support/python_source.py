"""Parsing a user's Python text, on any thread and with no warning about its escapes."""

import ast
import gc
import os
import threading
import warnings
from typing import cast

_FILE_NAME = "<logitsieve>"
_parsing = threading.RLock()

if hasattr(os, "register_at_fork"):  # A child would inherit a lock that nothing frees.
    os.register_at_fork(
        before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release
    )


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
