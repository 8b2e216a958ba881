"""What one request may ask for. The limits are below the library's, since others wait on it."""

import functools
import json
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from logitsieve.server.errors import ApiError

MAX_CHOICES = 128
MAX_JSON_NODES, MAX_EXTRA_FIELDS, MAX_MESSAGES = 100_000, 256, 10_000
MAX_STOPS, MAX_PHRASES, MAX_STRINGS_LENGTH = 1_000, 20_000, 400_000
MAX_CHAIN_BYTES, MAX_SAMPLING_BYTES, MAX_SCHEMA_BYTES = 2**16, 2**19, 2**17
MAX_GRAMMAR_BYTES, MAX_SCHEMA_SECONDS = 2**20, 3
MAX_STAGES, MAX_MIXTURE_STAGES = 32, 64


def exceeded(param: str | None, limit: int, what: str) -> ApiError:
    message = f"a request is limited to {limit:,} {what}"
    return ApiError(f"{param}: {message}" if param else message, param)


def check_strings(param: str, given: str | list[str] | None, limit: int) -> None:
    strings = given if isinstance(given, list) else []
    if len(strings) > limit or sum(map(len, strings)) > MAX_STRINGS_LENGTH:
        raise exceeded(param, limit, f"strings here, with {MAX_STRINGS_LENGTH:,} characters in all")


_PROGRAM = "import sys, llguidance; llguidance.LLMatcher.validate_grammar(sys.stdin.read())"


def check_schema(schema: Mapping[str, Any]) -> None:
    if len(json.dumps(schema, ensure_ascii=False).encode()) > MAX_SCHEMA_BYTES:
        raise exceeded("response_format", MAX_SCHEMA_BYTES, "bytes of schema")


def check_grammar(rules: str, param: str) -> None:
    """Compile it first in a process that can be ended: llguidance itself cannot be stopped."""
    if len(rules) > MAX_GRAMMAR_BYTES:
        raise exceeded(param, MAX_GRAMMAR_BYTES, "bytes of grammar")
    _compile(rules, param)


@functools.lru_cache(64)  # An app sends the same few schemas again and again.
def _compile(rules: str, param: str) -> None:
    command, seconds = (
        [sys.executable, "-P", "-X", "utf8", "-c", _PROGRAM],
        MAX_SCHEMA_SECONDS,
    )
    try:
        child = subprocess.run(command, input=rules.encode(), capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise exceeded(param, seconds, "seconds to compile its schema") from None
    if child.returncode < 0:  # Other failures are left to the real compiler, which names them.
        raise ValueError("the schema cannot be used: llguidance crashed while compiling it")
