"""Refusing a schema that is too costly, by compiling it first in a process that can be ended.

Once llguidance has begun, nothing can stop it, and a few kilobytes can keep it busy for minutes.
"""

import functools
import json
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from logitsieve.generation.grammar import schema_rules
from logitsieve.server import limits

_PROGRAM = "import sys, llguidance; llguidance.LLMatcher.validate_grammar(sys.stdin.read())"


def check_cost(schema: Mapping[str, Any]) -> None:
    if len(json.dumps(schema, ensure_ascii=False).encode()) > limits.MAX_SCHEMA_BYTES:
        raise limits.exceeded("response_format", limits.MAX_SCHEMA_BYTES, "bytes of schema")
    _compile(schema_rules(schema))


@functools.lru_cache(64)  # An app sends the same few schemas again and again.
def _compile(rules: str) -> None:
    command, seconds = (
        [sys.executable, "-P", "-X", "utf8", "-c", _PROGRAM],
        limits.MAX_SCHEMA_SECONDS,
    )
    try:
        child = subprocess.run(command, input=rules.encode(), capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise limits.exceeded("response_format", seconds, "seconds to compile its schema") from None
    if child.returncode < 0:  # Other failures are left to the real compiler, which names them.
        raise ValueError("the schema cannot be used: llguidance crashed while compiling it")
