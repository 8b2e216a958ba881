"""Sizes past which input is refused at once."""

MAX_VOCABULARY = 2**24
MAX_STAGES = 256
MAX_CHAIN_BYTES = 2**20
# `probs` mixes every combination of coin tosses, so its cost doubles with each one.
MAX_COINS = 4
MAX_SETTINGS_BYTES = 2**24


def is_over(text: str, limit: int) -> bool:
    """Whether text takes more than `limit` bytes. Far too long a text is not even encoded."""
    return len(text) > limit or len(text.encode(errors="replace")) > limit
