"""What to give vLLM for a request that has no token.

A logits processor cannot fail a request: an exception stops the whole engine. It can only leave a
token at which the scheduler stops the request, which the scheduler does even before `min_tokens`.
"""

import itertools
import math
from typing import Any

from logitsieve.plan import Plan
from logitsieve.stages.op import Kind, Rule


def stop_token(params: Any, vocabulary: int) -> int | None:
    """A token that ends the request. vLLM sets the model's own only after `validate_params`."""
    tokens = [params.eos_token_id, *(params.stop_token_ids or ())]
    return next((token for token in tokens if token is not None and 0 <= token < vocabulary), None)


def unbanned_token(params: Any, plan: Plan, vocabulary: int, is_alone: bool) -> int | None:
    """A token that the chain never bans, or None unless it is certain always to leave a token.

    `is_alone` says that the server has no other logits processor, which could mask any token.
    """
    if plan.unlowered:
        return None
    if plan.between:
        tokens = [unbanned_token(params, one, vocabulary, is_alone) for one in plan.branches]
        return None if None in tokens else tokens[0]
    allowed = set(params.allowed_token_ids) if params.allowed_token_ids else None
    banned = {token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf}
    # Whether `allowed` and `banned` tell all that can have been removed so far.
    is_known = is_alone and not (params.structured_outputs or params.bad_words or params.min_tokens)
    for op, stage, *_ in plan.program:
        if not plan.all_stages[stage].traits.can_empty:
            is_known &= op.kind == Kind.EDIT or op.rule == Rule.TEMPERATURE
        elif is_known and op.rule == Rule.ALLOW:
            named = {ids[-1] for ids in op.sequences}
            allowed = named if allowed is None else allowed & named
        elif is_known and op.rule == Rule.BIAS:
            biases = zip(op.sequences, op.values, strict=True)
            banned |= {ids[-1] for ids, bias in biases if bias == -math.inf}
        else:
            return None
    candidates = range(vocabulary) if allowed is None else sorted(allowed)
    return next(itertools.filterfalse(banned.__contains__, candidates), None)
