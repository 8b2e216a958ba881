"""The tokens that keep a text within a JSON schema, or another grammar."""

import copy
import json
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from logitsieve.core.arrays import Array
from logitsieve.generation.grammar_tokenizer import plain_text_tokenizer
from logitsieve.generation.model import LoadedModel
from logitsieve.generation.schemas import checked_schema
from logitsieve.stages.parameters import brief
from logitsieve.support.extras import require
from logitsieve.support.limits import MAX_SCHEMA_BYTES, is_over
from logitsieve.support.sequences import shared_length

# Where any whitespace is allowed, a model can write nothing else until its tokens run out.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def plain_schema(schema: Any) -> Mapping[str, Any]:
    if not isinstance(schema, Mapping):
        raise TypeError(f"schema must be a JSON schema as a dict, not {brief(schema)}")
    try:
        text = json.dumps(dict(schema), allow_nan=False)
        if is_over(text, MAX_SCHEMA_BYTES):
            raise ValueError(f"it is over the limit of {MAX_SCHEMA_BYTES:,} bytes")
        return checked_schema(json.loads(text))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema cannot be used: {error}") from None


def schema_rules(schema: Any) -> str:
    """The schema as a grammar in llguidance's own form."""
    text = json.dumps(plain_schema(schema))
    try:
        convert = require("llguidance", "hf").LLMatcher.grammar_from_json_schema
        return str(convert(text, defaults=LAYOUT))
    except ValueError as error:
        raise ValueError(f"the schema cannot be used: {error}") from None


class Grammar:
    """Like a cache, it is given the whole text each time, and rewinds as far as it must."""

    def __init__(self, model: LoadedModel, rules: str) -> None:
        try:
            tokenizer = plain_text_tokenizer(model)
        except ValueError as error:
            raise ValueError(f"a schema cannot be used with this tokenizer: {error}") from None
        self._matcher = require("llguidance", "hf").LLMatcher(tokenizer, rules, log_level=0)
        self._tokens: list[int] = []
        self._end_tokens = model.end_tokens
        self._words = -(-model.vocabulary // 32)
        self._check("cannot be used")

    def fresh(self, end_tokens: list[int]) -> Self:
        """A copy for one reply. A chat has more end tokens than llguidance was told of."""
        twin = copy.copy(self)
        twin._end_tokens = end_tokens
        twin._matcher, twin._tokens = self._matcher.deep_copy(), list(self._tokens)
        return twin

    def allowed(self, tokens: list[int]) -> Array:
        """The packed mask for the token after these."""
        self._follow(tokens)
        mask = np.frombuffer(self._matcher.compute_bitmask(), "<u4")[: self._words].copy()
        self._check("cannot go on")
        for token in self._end_tokens if self._matcher.is_accepting() else ():
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask

    def is_complete(self, tokens: list[int]) -> bool:
        self._follow(tokens)
        return bool(self._matcher.is_stopped())

    def _follow(self, tokens: list[int]) -> None:
        kept = shared_length(self._tokens, tokens)
        if kept < len(self._tokens):
            self._matcher.rollback(len(self._tokens) - kept)
        if kept < len(tokens):
            self._matcher.consume_tokens(tokens[kept:])
        self._tokens[kept:] = tokens[kept:]
        self._check("cannot go on")

    def _check(self, words: str) -> None:
        if self._matcher.is_error():  # The matcher never raises.
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise ValueError(f"the schema {words}: {reason[:300]}")
